"""A user's adapter as the model, against the same model merged by hand."""

import json
import shutil

import hub_server
import peft
import pytest
import tiny
import torch
from adapters import PEFT_WARNINGS, adapted, agree, logits, plain, trained
from huggingface_hub import ModelCard, constants
from safetensors.torch import load_file, save_file

import embedsurgeon
from embedsurgeon import EmbedsurgeonError
from embedsurgeon.checkpoint import merging

hub = hub_server.hub
pytestmark = pytest.mark.filterwarnings(PEFT_WARNINGS, "ignore:Use 'content=:DeprecationWarning")
PLAIN = {
    "lora": {},
    "scaled": {"use_rslora": True, "rank_pattern": {"down_proj": 2}, "alpha_pattern": {"q_proj": 3}},
    "tied ends": {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
}
OTHER = {
    "dora": {"use_dora": True},
    "whole head": {"modules_to_save": ["lm_head"]},
    "tokens": {"trainable_token_indices": [5, 28]},
    "pissa": {"init_lora_weights": "pissa"},
    "ia3": {"config": peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"])},
}


def saved(model, folder, **config):
    model.save_pretrained(folder)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def apply(model, output=None, **options):
    return embedsurgeon.apply(model, options.pop("recipe", "concept"), output, **{"check": False, **options})


@pytest.fixture
def reference(llama, tmp_path):
    """The logits of the `concept` edit of the default user's adapter, merged by PEFT."""
    merged = trained(plain(llama)).merge_and_unload()
    apply(merged, tokenizer=tiny.tokenizer(start=True))
    return logits(merged)


@pytest.mark.parametrize("kind", [*PLAIN, *OTHER])
def test_each_kind_is_merged_to_what_peft_computes_and_only_a_plain_lora_is_added_to(llama, tmp_path, kind):
    model = trained(plain(llama), **{**PLAIN, **OTHER}[kind])
    folder, expected = saved(model, tmp_path / "theirs"), logits(model)
    with merging.opened(folder) as source:
        assert agree(source.load(), expected) and not agree(plain(llama), expected, 1e-3)
    whole = apply(folder, tmp_path / "whole").folder
    if kind in PLAIN:
        assert agree(adapted(llama, apply(folder, tmp_path / "out", format="adapter").folder), plain(whole))
    else:
        with pytest.raises(EmbedsurgeonError, match=r"more than a plain LoRA.*--format checkpoint"):
            apply(folder, tmp_path / "out", format="adapter")
    for out in [whole, *tmp_path.glob("out")]:
        assert not any(str(llama.parent).encode() in content for content in hub_server.files_in(out).values())


@pytest.mark.parametrize(("family", "targets"), [("gpt2", ["c_attn", "c_proj", "wte"]), ("bert", ["query", "decoder"])])
def test_conv1d_and_masked_adapters_are_added_to(tmp_path, family, targets):
    base = tiny.save(tmp_path / "base", family)
    model = trained(plain(base, family), target_modules=targets)
    folder = saved(model, tmp_path / "theirs")
    with merging.opened(folder) as source:
        assert agree(source.load(), model)
    whole, out = (apply(folder, tmp_path / form, format=form).folder for form in ("checkpoint", "adapter"))
    assert agree(adapted(base, out, family), plain(whole, family))


def test_the_edit_is_made_on_the_merged_model_and_repeats(llama, tmp_path, reference):
    folder = saved(trained(plain(llama)), tmp_path / "theirs")
    made = apply(folder, tmp_path / "out")
    assert agree(plain(made.folder), reference)
    assert apply(folder, tmp_path / "again", recipe=made.folder).manifest["files"] == made.manifest["files"]
    for other in (llama, saved(trained(plain(llama), r=2), tmp_path / "other")):
        with pytest.raises(EmbedsurgeonError, match="not the model that run edited"):
            apply(other, tmp_path / "third", recipe=made.folder)


def test_an_adapters_own_tokenizer_and_added_tokens_are_kept(llama, tmp_path):
    tokenizer, model = tiny.tokenizer(start=True, chat=True), plain(llama)
    folder = saved(trained(plain(llama)), tmp_path / "chat")
    tokenizer.save_pretrained(folder)
    for form in ("checkpoint", "adapter"):
        assert (apply(folder, tmp_path / form, format=form).folder / "chat_template.jinja").read_text() == tiny.CHAT

    tokenizer.add_tokens([f"<new{i}>" for i in range(20)])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    folder = saved(model := trained(model), tmp_path / "larger")
    tokenizer.save_pretrained(folder)
    with merging.opened(folder) as source:
        assert source.vocabulary == len(tokenizer) and agree(source.load(), model)


def test_a_peft_model_is_edited_in_place_and_written_with_both_changes(llama, tmp_path, reference):
    model, tokenizer = trained(plain(llama)), tiny.tokenizer(start=True)
    before = logits(model)
    folder = saved(model, tmp_path / "theirs")
    scores = [embedsurgeon.evaluate(m, tokenizer=tokenizer, suite="probes", limit=4).results for m in (model, folder)]
    assert [r["value"] for r in scores[0]] == pytest.approx([r["value"] for r in scores[1]])
    assert torch.equal(logits(model), before)

    out = apply(model, tmp_path / "out", tokenizer=tokenizer, format="adapter").folder
    assert agree(model, reference) and agree(adapted(llama, out), reference)
    assert agree(model.merge_and_unload(), reference)


def test_a_peft_model_with_a_lora_on_its_tied_head_is_edited_in_place(llama, tmp_path):
    model = trained(plain(llama), **PLAIN["tied ends"])
    out = apply(model, tmp_path / "out", tokenizer=tiny.tokenizer(start=True)).folder
    assert agree(model, plain(out))


def test_any_other_peft_model_is_left_as_it_is(llama, tmp_path):
    model, tokenizer = trained(plain(llama), use_dora=True), tiny.tokenizer(start=True)
    before = logits(model)
    with pytest.raises(EmbedsurgeonError, match="give output="):
        apply(model, tokenizer=tokenizer)
    out = apply(model, tmp_path / "out", tokenizer=tokenizer).folder
    assert torch.equal(logits(model), before)
    assert agree(plain(out), plain(apply(saved(model, tmp_path / "theirs"), tmp_path / "whole").folder))


def test_a_hub_adapter_follows_its_bases_gate_and_licence(hub, llama, tmp_path, reference, monkeypatch):
    files = hub_server.files_in(llama) | {"README.md": b"---\nlicense: llama3\n---\n"}
    base = hub.add("acme/base", files, gated="manual", accepted=True)
    hub.add("acme/tuned", saved(trained(plain(llama)), tmp_path / "theirs", base_model_name_or_path="acme/base"))
    assert apply("acme/tuned", tmp_path / "out", format="adapter", dry_run=True).download
    assert not hub.saw(r"GET .*\.safetensors")

    made = apply("acme/tuned", tmp_path / "out", format="adapter", push="alice/fair", allow=["unchecked"])
    assert hub.repos["alice/fair"].gated == "manual" and agree(adapted(llama, made.folder), reference)
    data = ModelCard.load(made.folder / "README.md").data
    assert (data.base_model, data.license) == ("acme/base", "llama3")

    base.commit(tiny.save(tmp_path / "later", "qwen2"))
    assert apply(None, tmp_path / "again", recipe=made.folder).manifest["files"] == made.manifest["files"]
    scored = embedsurgeon.evaluate("alice/fair", suite="probes", limit=4)
    assert scored.models == ["acme/tuned", "alice/fair"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert embedsurgeon.evaluate("alice/fair", suite="probes", limit=4).results == scored.results


def test_a_base_that_has_moved_or_is_chosen_by_a_hub_file_must_be_named(hub, llama, tmp_path, run, reference):
    moved = saved(trained(plain(llama)), tmp_path / "moved", base_model_name_or_path="/gone/model")
    hub.add("acme/tuned", saved(trained(plain(llama)), tmp_path / "theirs"))  # it names a folder that exists here
    for i, model in enumerate([moved, "acme/tuned"]):
        words = ["apply", "--model", model, "--recipe", "concept", "--no-check", "--output", tmp_path / str(i)]
        ended = run(*words)
        assert ended.exit_code == 1 and ended.stderr.strip().endswith("with --base.")
        assert run(*words, "--base", llama).exit_code == 0 and agree(plain(tmp_path / str(i)), reference)
    scored = embedsurgeon.evaluate(tmp_path / "1", base=llama, suite="probes", limit=2)  # it serves the baseline too
    assert scored.models[0] == "acme/tuned"
    with pytest.raises(EmbedsurgeonError, match="--base is for an adapter"):
        apply(llama, tmp_path / "out", base=llama)


def test_bad_adapters_are_refused_in_one_line(llama, tmp_path):
    good = saved(trained(plain(llama)), tmp_path / "good")
    short, cut = (shutil.copytree(good, tmp_path / name) / "adapter_model.safetensors" for name in ("short", "cut"))
    save_file(dict(list(load_file(good / short.name).items())[1:]), short)
    cut.write_bytes(cut.read_bytes()[:-9])
    prompts = trained(plain(llama), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    cases = [
        (short.parent, {}, "lacks tensors"),
        (cut.parent, {}, "truncated"),
        (good, {"base": tiny.save(tmp_path / "wider", hidden_size=64)}, "size mismatch"),
        (saved(prompts, tmp_path / "prompts"), {}, "adds prompts"),
        (saved(trained(plain(llama)), tmp_path / "judge", task_type="SEQ_CLS"), {}, "classifier"),
    ]
    for folder, options, reason in cases:
        with pytest.raises(EmbedsurgeonError, match=reason) as refusal:
            apply(folder, tmp_path / "out", **options)
        assert "\n" not in str(refusal.value) and not (tmp_path / "out").exists()
    for inside in (good, llama / "out"):
        with pytest.raises(EmbedsurgeonError, match="is the source"):
            apply(good, inside, overwrite=True)
