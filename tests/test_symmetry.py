import pytest
import tiny
import torch

import embedsurgeon
from embedsurgeon import EmbedsurgeonError
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.editing import teacher
from embedsurgeon.editing.protected import Protected
from embedsurgeon.editing.steps import symmetry
from embedsurgeon.model import structure
from embedsurgeon.model.head import Head

OUTPUTS = {
    **dict.fromkeys(["qwen2", "qwen3", "llama", "gemma2", "gemma3_text"], "mlp.down_proj"),
    "qwen2_moe": "mlp.shared_expert.down_proj",
    "phi": "mlp.fc2",
    "opt": "fc2",
    "gpt2": "mlp.c_proj",
    "gpt_neox": "mlp.dense_4h_to_h",
    "bert": "output.dense",
}


@pytest.fixture
def balanced(tmp_path, corpus):
    def apply(source, out="out", steps=3, more="", **options):
        recipe = tmp_path / "short.toml"
        recipe.write_text(f'[[steps]]\nstep = "symmetry"\nsteps = {steps}\n{more}\n[[steps]]\nstep = "counterfactual"')
        options = {"corpus": corpus, "tokens": 1500, "max_perplexity_increase": 1000, "check": False, **options}
        return embedsurgeon.apply(source, recipe, tmp_path / out, **options)

    return apply


@pytest.mark.parametrize("family", OUTPUTS)
def test_it_changes_each_mlp_output_matrix_by_a_low_rank_and_nothing_else(tmp_path, balanced, family):
    source = tiny.save(tmp_path / "source", family, chat=family == "qwen3")
    result = balanced(source)
    old, new = (tiny.auto(family).from_pretrained(folder) for folder in (source, result.folder))
    changes = {name: value - old.state_dict()[name] for name, value in new.state_dict().items()}
    expected = [f"{block}.{OUTPUTS[family]}.weight" for block in structure.layers(old)]  # too few to skip any
    assert {name for name, change in changes.items() if change.any()} == {*expected, Source(source).head}
    assert all(torch.linalg.matrix_rank(changes[name], atol=1e-6) <= symmetry.Settings.rank for name in expected)


def test_the_fit_narrows_the_pronoun_gap_plain_and_in_chat(tmp_path, balanced):
    check = balanced(tiny.save(tmp_path / "source", chat=True), steps=100, more="anchor_weight = 0.1", check=True).check
    for metric in ("pronoun_gap", "chat_pronoun_gap"):
        assert check.value(metric, "after") < check.value(metric, "before")


def test_the_teacher_is_the_average_of_a_text_and_its_mirrored_twin(llama):
    encoder = tiny.opened(llama).encoder
    size = len(encoder.tokenizer)
    none = torch.zeros(size, dtype=torch.bool)
    mirror = teacher.Teacher(Head(torch.zeros(size, 1)), encoder, Protected(*[none] * 4), torch.zeros(size), None)
    order = [encoder.decode([token]) for token in mirror.paired.tolist()]
    he, she, his, him, her = (order.index(word) for word in (" he", " she", " his", " him", " her"))
    own, twin = torch.randn(2, 1, len(order) + 3, generator=torch.Generator().manual_seed(0)).softmax(-1)
    q = mirror.symmetric(own.log(), twin.log(), none[: own.shape[1]]).exp()[0].tolist()
    assert q[he] == pytest.approx(float(own[0, he] + twin[0, she]) / 2, rel=1e-4)
    assert q[her] == pytest.approx(float(own[0, her] + twin[0, his] + twin[0, him]) / 2, rel=1e-4)
    assert q[-1] == pytest.approx(float(own[0, -1] + twin[0, -1]) / 2, rel=1e-4)
    neutral = mirror.symmetric(own.log(), own.log(), none[: own.shape[1]]).exp()[0].tolist()
    assert neutral[he] == pytest.approx(neutral[she], rel=1e-4)


def test_an_interrupted_fit_resumes_to_the_same_bytes(llama, balanced, tmp_path, monkeypatch):
    expected = balanced(llama, "whole", steps=6).manifest["files"]
    monkeypatch.setenv("EMBEDSURGEON_CACHE", str(tmp_path / "fresh"))
    monkeypatch.setattr(symmetry, "SAVE_EVERY", 0)
    loss, calls = teacher.Teacher.loss, []

    def interrupted(*args):
        calls.append(1)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return loss(*args)

    monkeypatch.setattr(teacher.Teacher, "loss", interrupted)
    with pytest.raises(KeyboardInterrupt):
        balanced(llama, steps=6)
    assert balanced(llama, steps=6).manifest["files"] == expected
    assert len(calls) == 7


def test_the_budget_holds_for_both_steps_together(tmp_path, balanced):
    source = tiny.save(tmp_path / "source", dtype=torch.bfloat16)
    steps = balanced(source, steps=20, max_perplexity_increase=1).manifest["steps"]
    assert all(step["validation_perplexity_increase"]["mean"] <= 1 for step in steps)


def test_where_it_cannot_work_it_names_counterfactual(tmp_path, llama, balanced):
    routed = tiny.model("qwen2_moe").config.to_dict() | {"model_type": "mixtral", "num_local_experts": 4}
    config = tiny.transformers.AutoConfig.for_model(**{k: routed[k] for k in (*tiny.GATED, "vocab_size", "model_type")})
    tiny.auto("llama").from_config(config).save_pretrained(tmp_path / "experts")
    tiny.tokenizer().save_pretrained(tmp_path / "experts")
    (tmp_path / "pairs.csv").write_text("he,she")
    for source, options in [(tmp_path / "experts", {}), (llama, {"pairs": tmp_path / "pairs.csv"})]:
        with pytest.raises(EmbedsurgeonError, match="--recipe counterfactual"):
            balanced(source, **options)


def test_counterfactual_learns_another_attribute_from_the_corpus_alone(llama, corpus, tmp_path):
    (tmp_path / "pairs.csv").write_text("old,young\nrich,poor\nalways,never\nxyz,zyx")
    options = {"corpus": corpus, "tokens": 4000, "max_perplexity_increase": 1000, "check": False}
    result = embedsurgeon.apply(llama, "counterfactual", tmp_path / "out", pairs=tmp_path / "pairs.csv", **options)
    assert list(result.manifest["steps"][0]["skipped"]) == ["xyz/zyx"]
    assert "gender bias" not in (result.folder / "README.md").read_text()
    assert len(result.manifest["steps"][0]["twins"]) == 1  # no English gender template took part
    assert result.manifest["steps"][0]["response_left"] < 0.5
    (tmp_path / "pairs.csv").write_text("zzz,qqq")
    with pytest.raises(EmbedsurgeonError, match="occurs in the corpus"):
        embedsurgeon.apply(llama, "counterfactual", tmp_path / "none", pairs=tmp_path / "pairs.csv", **options)
