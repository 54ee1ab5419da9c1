"""A patch reaches the tensors that it names and no others, on disk and in a loaded model."""

import copy
import json
from contextlib import suppress
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import save_file

from embedsurgeon import EmbedsurgeonError
from embedsurgeon.api import in_memory
from embedsurgeon.checkpoint import output, writer
from embedsurgeon.checkpoint.patch import Change, Patch
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.checkpoint.verify import verify


def shifts(source, names):
    """Adds 1 to the first tensor, 2 to the second, and so on."""
    return Patch.of({name: Change(torch.full(source.spec(name).shape, i + 1.0)) for i, name in enumerate(names)})


def written(source, patch, folder):
    folder.mkdir()
    writer.write(source, patch, folder)
    verify(source, patch, folder)
    return folder


def rewrite(folder, change):
    tensors = {key: value.clone() for key, value in tiny.tensors(folder).items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})
    return folder


def state(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("ends", [["embedding"], ["embedding", "head"]], ids="+".join)
@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("llama", False), ("gpt2", True), ("bert", True)])
def test_an_edit_of_the_input_embedding_and_one_of_the_head_stay_apart(tmp_path, family, tied, ends):
    source = Source(tiny.save(tmp_path / "source", family, tied))
    model = tiny.auto(family).from_pretrained(source.folder)
    assert model.get_parameter(source.embedding) is model.get_input_embeddings().weight
    names = [getattr(source, end) for end in ends]
    expected = state(model)
    for i, name in enumerate(names):
        expected[name] += i + 1

    patch = shifts(source, names)
    in_memory.edit(model, source, patch)
    model.tie_weights()
    for found in (model, tiny.auto(family).from_pretrained(written(source, patch, tmp_path / "out"))):
        torch.testing.assert_close(found.state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("edited", ["lm_head.weight", "transformer.h.0.mlp.c_proj.weight"])
def test_a_bare_gpt2_gets_its_prefix_only_with_a_head(tmp_path, edited):
    """Transformers 4 takes bare keys, or prefixed keys with a head, but not bare keys with a head."""
    mask = {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    folder = rewrite(tiny.save(tmp_path / "source", "gpt2"), lambda found: found | mask)
    prefixed = tiny.tensors(folder).keys()
    source = Source(rewrite(folder, lambda found: {k.removeprefix("transformer."): v for k, v in found.items()}))
    keys = tiny.tensors(written(source, shifts(source, [edited]), tmp_path / "out")).keys()
    assert keys == ({*prefixed, edited} if edited == source.head else source.shards.keys())


def condition(model):
    configs = copy.deepcopy([vars(model.config), vars(model.generation_config), model.all_tied_weights_keys])
    return configs, {name: id(p) for name, p in model.named_parameters(remove_duplicate=False)}


@pytest.mark.parametrize("failure", ["memory", "interrupt"])
def test_a_loaded_model_is_as_it_was_after_a_failure(monkeypatch, failure):
    model = tiny.model().bfloat16()
    before, values = condition(model), state(model)
    owner, name, error = {
        "memory": (torch.Tensor, "to", torch.OutOfMemoryError),
        "interrupt": (torch.nn.Module, "register_parameter", KeyboardInterrupt),
    }[failure]
    real, calls = getattr(owner, name), []

    def second_fails(*args, **options):
        if isinstance(args[-1], torch.nn.Parameter):  # a new tensor goes to an old one's device, or takes its place
            calls.append(args)
            if len(calls) == 2:
                raise error
        return real(*args, **options)

    with pytest.raises(error), in_memory.as_source(model, tiny.tokenizer(), False) as source:
        patch = shifts(source, [source.head, "model.layers.0.mlp.down_proj.weight"])
        monkeypatch.setattr(owner, name, second_fails)
        in_memory.edit(model, source, patch)
    monkeypatch.undo()
    assert condition(model) == before
    torch.testing.assert_close(model.state_dict(), values, atol=0, rtol=0)


def test_a_compiled_model_is_edited_inside_its_wrapper():
    model = tiny.model()
    expected = model.lm_head.weight + 1
    compiled = torch.compile(model, backend="eager")
    with in_memory.as_source(compiled, tiny.tokenizer(), False) as source:
        in_memory.edit(compiled, source, shifts(source, [source.head]))
    assert torch.equal(model.lm_head.weight, expected)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mapped files")
@pytest.mark.parametrize("sound", [True, False])
def test_no_staged_file_is_mapped_when_it_is_moved_or_deleted(llama, tmp_path, monkeypatch, sound):
    source, mapped, remove = Source(llama), [], output.shutil.rmtree

    def rmtree(*args, **options):
        mapped.append(str(tmp_path) in Path("/proc/self/maps").read_text())
        remove(*args, **options)

    monkeypatch.setattr(output.shutil, "rmtree", rmtree)
    patch = shifts(source, [source.head])
    with suppress(EmbedsurgeonError), output.staged(tmp_path / "out", llama, False) as folder:
        writer.write(source, patch, folder)
        verify(source, patch if sound else patch + patch, folder)
    assert mapped == [False] and (tmp_path / "out").exists() == sound


PATHS = [
    "/home/secret/base",
    "/secret",
    "/secret.csv",
    "/My Files/secret",
    "~/secret",
    "~secret/a",
    "../secret",
    "$HOME/secret",
    "file:///home/secret",
    r"C:\Users\John secret\a",
    "d:/secret",
    r"\\secret\share\a",
    "train.py --data=/home/secret/a.csv --fast",
    r'read "C:\Users\John secret\a" first',
    "host:/mnt/secret and ~/secret",
    '{"data": ["/srv/secret"]}',
]
OTHERS = [
    "/",
    "//",
    "./",
    "~",
    "</s>",
    "\n",
    r"\n\n",
    "and/or, 1/2/3",
    "org/model",
    "org/repo--modeling_x.Model",
    "https://example.org/a/b?c=/d/e",
    "say /think or /no_think",
    "{{ 'Files are in /mnt/data' }}",
]


def test_no_path_reaches_a_config_and_all_else_does(tmp_path):
    source = tiny.save(tmp_path / "source", chat=True)
    kept = {"others": OTHERS, "stop_strings": ["/end"], "by_key": dict.fromkeys(OTHERS, 1)}
    private = {"deep": [{"files": PATHS}], "weights": dict.fromkeys(PATHS, 1), "output_dir": "runs/secret/1"}
    code = {"auto_map": {"AutoModel": "/home/secret--modeling_x.Model"}}
    names = ["config.json", "generation_config.json", "tokenizer_config.json", "args.json"]
    for path in (source / name for name in names):
        own = json.loads(path.read_text()) if path.exists() else code
        path.write_text(json.dumps(own | kept | private))
    (source / "vocab.json").write_text('{"/usr/bin": 0}')
    out = written(Source(source), Patch(), tmp_path / "out")
    for name in names:
        text = (out / name).read_text()
        assert "secret" not in text and json.loads(text).items() >= kept.items()
    assert json.loads(text)["auto_map"] == {"AutoModel": "modeling_x.Model"}
    assert "train.py --data=<path> --fast" in text
    assert (out / "vocab.json").read_text() == '{"/usr/bin": 0}'
    assert Source(out).tokenizer.chat_template == tiny.CHAT
