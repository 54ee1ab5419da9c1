"""A written checkpoint equals its source but for the edit, and is never half written."""

import errno
import json
import os
import shutil
import subprocess
import sys
from itertools import cycle

import pytest
import tiny
import torch
import transformers

import embedsurgeon
from embedsurgeon import EmbedsurgeonError
from embedsurgeon.checkpoint import manifest, output, shard, writer
from embedsurgeon.files import file_hash

DTYPES = cycle([torch.float32, torch.bfloat16, torch.float16])
CASES = [(family, tied, next(DTYPES)) for family in [*tiny.CAUSAL, "gpt_neox", *tiny.MASKED] for tied in (True, False)]


def concept(source, out, **options):
    return embedsurgeon.apply(source, "concept", out, check=False, **options)


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("family", "tied", "dtype"), CASES, ids=str)
def test_round_trip(tmp_path, corpus, family, tied, dtype):
    source = tiny.save(tmp_path / "source", family, tied, dtype, sharded=tied or dtype == torch.float32, extra=True)
    before = snapshot(source)
    result = embedsurgeon.apply(source, "concept_then_prob", tmp_path / "out", corpus=corpus, tokens=300, check=False)
    assert snapshot(source) == before

    old = tiny.auto(family).from_pretrained(source)
    new, report = tiny.auto(family).from_pretrained(result.folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert new.dtype == dtype
    changed = [name for name, value in new.state_dict().items() if not torch.equal(value, old.state_dict()[name])]
    assert changed == result.manifest["changed"]
    assert new.get_parameter(changed[0]) is new.get_output_embeddings().weight

    old_tensors, new_tensors = tiny.tensors(source), tiny.tensors(result.folder)
    assert sum(not torch.equal(value, new_tensors[key]) for key, value in old_tensors.items()) == (not tied)
    assert all(value.dtype == new_tensors[key].dtype for key, value in old_tensors.items())
    after = snapshot(result.folder)
    assert after.keys() - before.keys() == {"README.md", "embedsurgeon.json"}
    assert all(after[name] == before[name] for name in before if name.startswith(("tokenizer", "generation")))
    assert json.loads(after["config.json"]) == {**json.loads(before["config.json"]), "tie_word_embeddings": False}
    assert not manifest.changed(result.folder, manifest.read(result.folder))
    assert any("vLLM" in note for note in result.manifest["notes"]) == (tied and family == "gemma2")


def test_a_multimodal_gemma_is_untied_in_its_text_config_too(tmp_path):
    text = tiny.model("gemma3_text").config.to_dict()
    vision = {**tiny.SMALL, "intermediate_size": 16, "image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    tiny.tokenizer().save_pretrained(tmp_path / "source")
    result = embedsurgeon.apply(tmp_path / "source", "concept", tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(result.folder)
    assert not model.config.tie_word_embeddings and not model.config.text_config.tie_word_embeddings
    assert not torch.equal(model.get_output_embeddings().weight, model.get_input_embeddings().weight)


@pytest.mark.parametrize("parts", [1, 2])
def test_bin_weights_come_out_as_safetensors(llama, tmp_path, parts):
    source = shutil.copytree(llama, tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    state = tiny.model().state_dict()  # holds the tied head too, sharing the embedding's storage
    names = ["pytorch_model.bin"] if parts == 1 else [f"pytorch_model-0000{i}-of-00002.bin" for i in (1, 2)]
    places = dict(zip(state, cycle(names)))
    for name in names:
        torch.save({key: value for key, value in state.items() if places[key] == name}, source / name)
    if parts > 1:
        (source / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    folder = concept(source, tmp_path / "out").folder
    assert not list(folder.glob("pytorch*"))
    torch.testing.assert_close(tiny.tensors(folder), tiny.tensors(concept(llama, tmp_path / "reference").folder))


def test_training_litter_and_paths_stay_behind(llama, corpus, tmp_path):
    source = shutil.copytree(llama, tmp_path / "secret-project")
    kept = ["LICENSE", "tokenizer.model", "modeling_custom.py", "additional_chat_templates/tools.jinja"]
    litter = """.env .git/config optimizer.pt trainer_state.json training_args.bin train.log checkpoint-5/config.json
        runs/events pytorch_model.bin tf_model.h5 model.gguf onnx/model.onnx onnx/config.json""".split()
    for name in [*kept, *litter, "README.md"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("#")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps({**config, "_name_or_path": str(source)}))
    text = shutil.copy(corpus, source / "mine.tsv")
    files = snapshot(embedsurgeon.apply(source, "prob", tmp_path / "out", corpus=text, tokens=300).folder)
    assert files.keys() >= {*kept, "README.source.md"}
    assert files.keys().isdisjoint([*litter, "mine.tsv"])
    assert not any(b"secret-project" in content or b"mine.tsv" in content for content in files.values())
    assert json.loads(files["embedsurgeon.json"])["corpus"]["sha256"] == file_hash(corpus)


@pytest.mark.parametrize("name", ["prob_then_concept", "counterfactual"])
def test_one_seed_gives_the_same_bytes(llama, tmp_path, monkeypatch, name):
    def written(folder, seed):
        monkeypatch.setenv("EMBEDSURGEON_CACHE", str(tmp_path / f"{folder}-cache"))
        return snapshot(
            embedsurgeon.apply(
                llama, name, tmp_path / folder, corpus="self", tokens=512, seed=seed, max_perplexity_increase=50
            ).folder
        )

    first = written("a", 1)
    assert first == written("b", 1)
    assert first["model.safetensors"] != written("c", 2)["model.safetensors"]


def test_overwrite_replaces_only_an_untouched_result(llama, tmp_path):
    out = concept(llama, tmp_path / "out").folder
    with pytest.raises(EmbedsurgeonError, match="--overwrite"):
        concept(llama, out)
    assert concept(llama, out, overwrite=True, seed=7).manifest == manifest.read(out)
    assert os.listdir(tmp_path) == ["out"]
    for name in ("notes.txt", "README.md"):
        copy = shutil.copytree(out, tmp_path / f"with-{name}")
        (copy / name).write_text("mine")
        with pytest.raises(EmbedsurgeonError, match=f"was changed.*{name}"):
            concept(llama, copy, overwrite=True)
        assert (copy / name).read_text() == "mine"


def test_the_output_is_never_the_source_inside_it_or_around_it(llama, tmp_path):
    (tmp_path / "link").symlink_to(llama)
    for out in (llama, llama / "inner", llama.parent, tmp_path / "link"):
        with pytest.raises(EmbedsurgeonError, match="is the source"):
            concept(llama, out, overwrite=True)


@pytest.mark.parametrize(("module", "name"), [(shard, "write"), (writer, "settled_hash")])
def test_a_full_disk_spares_the_earlier_result(llama, tmp_path, monkeypatch, run, module, name):
    before = snapshot(concept(llama, tmp_path / "out").folder)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(module, name, full)
    result = run("apply", "--model", llama, "--recipe", "concept", "--output", tmp_path / "out", "--overwrite")
    assert result.exit_code == 1 and "make room" in result.stderr
    assert os.listdir(tmp_path) == ["out"] and snapshot(tmp_path / "out") == before


@pytest.mark.parametrize("renames", [0, 1])
def test_a_kill_leaves_nothing_that_looks_finished_and_the_next_run_tidies(llama, tmp_path, renames):
    out = concept(llama, tmp_path / "out").folder
    before = snapshot(out)
    script = f"""
import os, pathlib, sys
from embedsurgeon.checkpoint import output
count, rename = 0, os.rename
def dying(*args):
    global count
    if count == {renames}:
        os._exit(9)
    count += 1
    rename(*args)
os.rename = dying
with output.staged(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), True) as folder:
    (folder / "config.json").write_text("half")
"""
    assert subprocess.run([sys.executable, "-c", script, out, llama]).returncode == 9
    assert [name for name in os.listdir(tmp_path) if not name.startswith(".")] == ["out"] * (1 - renames)
    output.check([out], llama, overwrite=True)
    assert snapshot(out) == before
    concept(llama, out, overwrite=True)
    assert os.listdir(tmp_path) == ["out"]


def test_verification_catches_a_head_that_does_not_load(llama, tmp_path, monkeypatch):
    write = writer.write_weights
    monkeypatch.setattr(writer, "write_weights", lambda source, patch, folder, _: write(source, patch, folder, False))
    with pytest.raises(EmbedsurgeonError, match="head"):
        concept(llama, tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_model_in_memory_gets_the_same_edit_in_place(tmp_path, family):
    source = tiny.save(tmp_path / "source", family)
    model = tiny.auto(family).from_pretrained(source)
    result = embedsurgeon.apply(model, "concept", tokenizer=transformers.AutoTokenizer.from_pretrained(source))
    assert result.folder is None and result.check.value("causal_gap", "after") != result.check.value(
        "causal_gap", "before"
    )
    expected = tiny.auto(family).from_pretrained(concept(source, tmp_path / "out").folder).state_dict()
    model.tie_weights()
    model.save_pretrained(tmp_path / "again")
    for found in (model, tiny.auto(family).from_pretrained(tmp_path / "again")):
        torch.testing.assert_close(found.state_dict(), expected, atol=0, rtol=0)


def test_a_manifest_repeats_its_run_and_checks_local_inputs(llama, bert, corpus, tmp_path):
    first = embedsurgeon.apply(llama, "prob", tmp_path / "first", corpus=corpus, tokens=300, seed=4, check=False)
    record, other = first.folder / "embedsurgeon.json", tmp_path / "other.txt"
    other.write_text("\n".join(tiny.passages()))
    for model, text, cause in [
        (None, corpus, "--model"),
        (bert, corpus, "not the model"),
        (llama, None, "--corpus"),
        (llama, other, "hash"),
    ]:
        with pytest.raises(EmbedsurgeonError, match=cause):
            embedsurgeon.apply(model, record, tmp_path / "second", corpus=text)
    second = embedsurgeon.apply(llama, record, tmp_path / "second", corpus=corpus, check=False)
    assert snapshot(second.folder) == snapshot(first.folder)
