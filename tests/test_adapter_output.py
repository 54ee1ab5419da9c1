"""`--format adapter`, against the full checkpoint as PEFT and transformers load each."""

import json
import re

import hub_server
import peft
import pytest
import tiny
import torch
import transformers
from adapters import PEFT_WARNINGS, adapted, agree, edit_of, logits, plain
from huggingface_hub import ModelCard
from safetensors.torch import load_file

import embedsurgeon
from embedsurgeon import EmbedsurgeonError
from embedsurgeon.api import edit
from embedsurgeon.checkpoint import lora, merging
from embedsurgeon.checkpoint.patch import Change, Patch
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.checkpoint.verify import verify_adapter
from embedsurgeon.editing import recipe
from embedsurgeon.editing.recipe import Edit
from embedsurgeon.model import structure

hub = hub_server.hub
pytestmark = pytest.mark.filterwarnings(PEFT_WARNINGS, "ignore:Use 'content=:DeprecationWarning")


@pytest.fixture
def both(tmp_path, monkeypatch):
    """Writes a hand-made edit of a tiny model as a checkpoint and as an adapter."""

    def write(family, tied=True, embedding=True, **options):
        def perform(job, recipes, adapter):
            report = {"step": "hand", "summary": "Made by hand.", "credit": "None"}
            return [Edit(recipes[0], edit_of(job.source, embedding), [report])]

        monkeypatch.setattr(edit, "perform", perform)
        base = tiny.save(tmp_path / "base", family, tied, **options)
        forms = ("checkpoint", "adapter")
        return base, *(embedsurgeon.apply(base, "concept", tmp_path / f, format=f, check=False).folder for f in forms)

    return write


@pytest.mark.parametrize(
    ("family", "tied"),
    [("llama", True), ("llama", False), ("gpt2", True), ("bert", True), ("gemma3_text", True), ("opt", True)],
)
def test_an_adapter_gives_the_checkpoints_logits(both, family, tied):
    base, checkpoint, adapter = both(family, tied)
    expected = logits(plain(checkpoint, family))
    assert agree(adapted(base, adapter, family), expected) and not agree(plain(base, family), expected, 0.05)
    assert any(".lora_" not in key for key in load_file(adapter / "adapter_model.safetensors")) == tied
    assert not any(str(base.parent).encode() in content for content in hub_server.files_in(adapter).values())
    if not tied:
        assert agree(adapted(base, adapter).merge_and_unload(), expected)


def test_float16_factors_differ_by_rounding_alone(both, monkeypatch):
    monkeypatch.setattr(lora, "FULL_PRECISION", 0)
    base, checkpoint, adapter = both("llama", tied=False)
    assert {t.dtype for t in load_file(adapter / "adapter_model.safetensors").values()} == {torch.float16}
    assert agree(adapted(base, adapter), plain(checkpoint), 2e-3)


def test_on_a_bfloat16_model_it_is_as_near_the_exact_edit_as_the_checkpoint(both):
    base, checkpoint, adapter = both("llama", dtype=torch.bfloat16)
    exact = logits(adapted(base, adapter).float())
    assert (logits(adapted(base, adapter)) - exact).norm() < 2 * (logits(plain(checkpoint)) - exact).norm()


def test_an_adapter_for_a_model_of_1_7_billion_parameters_is_under_20_megabytes(tmp_path, monkeypatch):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 18, "vocab_size": 49152}
    transformers.LlamaConfig(**sizes, tie_word_embeddings=True).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()  # only the shapes are read
    source, (words, fit, *_, head, _) = Source(tmp_path), recipe.load("balanced").steps
    monkeypatch.setattr(source, "tensor", lambda _: torch.zeros(1, dtype=torch.bfloat16).expand(49152, 2048))
    moved = (torch.arange(49152) < words.most_tokens).float()[:, None]
    changes = {source.embedding: Change(moved, torch.ones(1, 2048))}
    changes[source.head] = Change(torch.ones(49152, head.rank + 3), torch.ones(head.rank + 3, 2048))
    for name in structure.mlp_outputs(source.skeleton):
        changes[f"{name}.weight"] = Change(torch.ones(2048, fit.rank), torch.ones(fit.rank, 8192))
    (tmp_path / "out").mkdir()
    lora.write(source, Patch.of(changes), tmp_path / "out")
    assert 13e6 < sum(path.stat().st_size for path in (tmp_path / "out").iterdir()) < 20e6


@pytest.mark.parametrize("embedding", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "bert"])
def test_a_tied_merge_is_right_or_stops_with_an_error(both, tmp_path, family, embedding):
    base, checkpoint, adapter = both(family, embedding=embedding)
    model, expected = adapted(base, adapter, family), logits(plain(checkpoint, family))
    assert agree(model, expected)
    if family == "bert":  # its head has a bias, so PEFT cannot be made to refuse
        model.merge_and_unload().save_pretrained(tmp_path / "merged")
        assert agree(plain(tmp_path / "merged", family), expected)
    else:
        with pytest.raises(RuntimeError, match="Impossible to merge"):
            model.merge_and_unload()
    with merging.opened(adapter, base=base) as reopened:
        assert agree(reopened.load(), expected)


@pytest.mark.parametrize("embedding", [True, False])
def test_the_cards_code_loads_and_merges_a_tied_model_rightly(both, tmp_path, embedding, family="llama"):
    base, checkpoint, adapter = both(family, embedding=embedding)
    card, expected = (adapter / "README.md").read_text(), logits(plain(checkpoint, family))
    load, merge = re.findall(r"```python\n(.*?)```", card.replace("BASE_FOLDER", base.as_posix()), re.S)
    names = {"adapter": str(adapter)}
    exec(load, names)
    assert agree(names["model"], expected)
    names["base"] = plain(base, family)
    exec(merge, names)
    names["merged"].save_pretrained(tmp_path / "merged")
    assert agree(names["merged"], expected) and agree(plain(tmp_path / "merged", family), expected)


def test_verification_catches_a_wrong_scale_and_a_layer_that_is_never_called(llama, tmp_path):
    source = Source(llama)
    lora.write(source, patch := edit_of(source), tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"alpha_pattern": {}}))
    with pytest.raises(EmbedsurgeonError, match="does not reload"):
        verify_adapter(source, patch, tmp_path)

    source = Source(tiny.save(tmp_path / "mamba", "mamba"))  # it multiplies by this layer's weight itself
    name = "backbone.layers.0.mixer.dt_proj.weight"
    rows, columns = source.spec(name).shape
    lora.write(source, patch := Patch.of({name: Change(torch.ones(rows, 1), torch.ones(1, columns))}), tmp_path)
    with pytest.raises(EmbedsurgeonError, match="--format checkpoint"):
        verify_adapter(source, patch, tmp_path)


def test_a_dense_recipe_is_refused_before_the_work(bert, tmp_path, run, monkeypatch):
    monkeypatch.delattr(Source, "load")
    ended = run(
        "apply", "--model", bert, "--recipe", "attention_auto", "--format", "adapter", "--output", tmp_path / "o"
    )
    assert ended.exit_code == 1 and "dense change" in ended.stderr and not (tmp_path / "o").exists()


def test_the_plan_counts_an_adapters_disk(llama, tmp_path):
    plan = embedsurgeon.apply(llama, "concept", tmp_path / "out", format="adapter", dry_run=True)
    whole = embedsurgeon.apply(llama, "concept", tmp_path / "out", dry_run=True)
    written = embedsurgeon.apply(llama, "concept", tmp_path / "out", format="adapter", check=False).folder
    assert (written / "adapter_model.safetensors").stat().st_size < plan.disk < whole.disk


def test_it_is_checked_scored_repeated_and_overwritten_as_a_checkpoint_is(bert, tmp_path):
    whole = embedsurgeon.apply(bert, "concept", tmp_path / "whole")
    made = embedsurgeon.apply(bert, "concept", tmp_path / "out", format="adapter")
    figures = [[result["value"] for result in each.check.results] for each in (made, whole)]
    assert figures[0] == pytest.approx(figures[1], abs=1e-4)

    again = embedsurgeon.apply(bert, made.folder, made.folder, overwrite=True)
    assert again.manifest["files"] == made.manifest["files"]

    with pytest.raises(EmbedsurgeonError, match="--base"):
        embedsurgeon.evaluate(made.folder, suite="probes")
    found = embedsurgeon.evaluate(made.folder, base=bert, suite="probes", limit=8, update_card=True)
    expected = embedsurgeon.evaluate(whole.folder, bert, suite="probes", limit=8)
    assert [r["value"] for r in found.results] == pytest.approx([r["value"] for r in expected.results], abs=1e-4)
    assert "<!-- embedsurgeon:probes -->" in (made.folder / "README.md").read_text()


def test_on_the_hub_it_names_its_base_and_loads_by_its_id(hub, llama, tmp_path):
    files = hub_server.files_in(llama) | {"README.md": b"---\nlicense: mit\n---\n", "LICENSE": b"Terms"}
    base = hub.add("acme/base", files)
    whole = embedsurgeon.apply("acme/base", "concept", tmp_path / "whole", check=False, push="a", allow=["unchecked"])
    options = {"format": "adapter", "check": False, "push": "alice/a"}
    with pytest.raises(EmbedsurgeonError, match="other-model"):  # it would remove the checkpoint
        embedsurgeon.apply("acme/base", "concept", tmp_path / "out", allow=["unchecked"], **options)
    embedsurgeon.apply("acme/base", "concept", tmp_path / "out", allow=["unchecked", "other-model"], **options)

    held = hub.repos["alice/a"].files
    assert "config.json" not in held and "model.safetensors" not in held and held["LICENSE"] == b"Terms"
    data = ModelCard(held["README.md"].decode()).data
    found = data.base_model, data.base_model_relation, data.library_name, data.license
    assert found == ("acme/base", "adapter", "peft", "mit")
    pinned = base.head
    base.commit(tiny.save(tmp_path / "later", "qwen2"))
    assert agree(peft.AutoPeftModelForCausalLM.from_pretrained("alice/a"), plain(whole.folder))
    scored = embedsurgeon.evaluate("alice/a", suite="probes", limit=4)
    assert scored.models == ["acme/base", "alice/a"] and scored.settings["baseline_revision"] == pinned
