from itertools import product

import pytest
import tiny
import torch

import embedsurgeon
from embedsurgeon import cache
from embedsurgeon.attributes import word_list
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.editing import teacher, trainer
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
    assert all(torch.linalg.matrix_rank(changes[name], atol=1e-6) <= symmetry.Symmetry().rank for name in expected)


@pytest.mark.parametrize("groups", [2, 3])
def test_the_teacher_is_the_mean_over_groups_of_each_answer_turned_back(groups):
    # Tokens: a row with one answer a group; a row whose first group has two; a free word; a name.
    answers = [[[g] for g in range(groups)], [[groups, groups + 1], *([groups + 1 + g] for g in range(1, groups))]]
    size = 2 * groups + 3
    word, name = size - 2, size - 1
    free = torch.arange(size) == word
    p = torch.randn(groups, size, generator=torch.Generator().manual_seed(0)).double().softmax(1)
    expected = torch.zeros_like(p)
    for own, other in product(range(groups), repeat=2):
        expected[own, word] += p[other, word]
        expected[own, name] += p[own, name]
        for row, group in product(answers, range(groups)):
            cell, turned = row[group], row[(group + other - own) % groups]
            expected[own, cell] += p[other, turned].sum() * p[own, cell] / p[own, cell].sum()
    mirror = teacher.Teacher(Head(torch.zeros(size, 1)), answers, free, torch.zeros(size), None)
    found = mirror.symmetric(p.float().log()[:, None], free)[:, 0].exp()
    torch.testing.assert_close(found, (expected / expected.sum(1, keepdim=True)).float())


def test_an_interrupted_fit_resumes_to_the_same_bytes(llama, balanced, tmp_path, monkeypatch):
    expected = balanced(llama, "whole", steps=6).manifest["files"]
    monkeypatch.setenv("EMBEDSURGEON_CACHE", str(tmp_path / "fresh"))
    monkeypatch.setattr(trainer, "SAVE_EVERY", 0)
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
    assert all(step["strength"] for step in steps)
    assert all(steps[-1][f"{text}_perplexity_increase"]["mean"] <= 1 for text in ("validation", "general"))


def test_experts_without_a_shared_one_are_edited_through_attention_and_it_says_so(tmp_path, balanced):
    sizes = {**tiny.GATED, "vocab_size": len(tiny.tokenizer()), "num_local_experts": 4}
    torch.manual_seed(0)
    tiny.auto("llama").from_config(tiny.transformers.AutoConfig.for_model("mixtral", **sizes)).save_pretrained(
        tmp_path / "m"
    )
    tiny.tokenizer().save_pretrained(tmp_path / "m")
    manifest = balanced(tmp_path / "m").manifest
    assert [name.rsplit(".", 2)[1] for name in manifest["changed"][:2]] == ["o_proj", "o_proj"]
    assert "2 attention output matrices" in manifest["steps"][0]["summary"]


def test_a_damaged_or_outdated_fit_is_made_again(llama, balanced, monkeypatch):
    expected, calls, loss = balanced(llama, "first").manifest["files"], [], teacher.Teacher.loss
    monkeypatch.setattr(teacher.Teacher, "loss", lambda *args: calls.append(1) or loss(*args))
    assert balanced(llama, "cached").manifest["files"] == expected and not calls
    for entry in cache.folder().iterdir():
        content = bytearray(entry.read_bytes())
        content[len(content) // 2] ^= 64
        entry.write_bytes(content)
    assert balanced(llama, "damaged").manifest["files"] == expected and len(calls) == 3
    monkeypatch.setattr(cache, "_code", lambda: "another loss")
    assert balanced(llama, "outdated").manifest["files"] == expected and len(calls) == 6


@pytest.mark.parametrize(
    ("family", "attributes"), [("gemma3_text", ["gender", "race"]), ("bert", ["gender"]), ("opt", ["age"])]
)
def test_quick_changes_the_input_embedding_for_gender_alone(tmp_path, corpus, monkeypatch, family, attributes):
    few = word_list.common()[::20]
    monkeypatch.setattr(word_list, "common", lambda: few)
    source = Source(tiny.save(tmp_path / "source", family))
    options = {"corpus": corpus, "tokens": 1500, "max_perplexity_increase": 1000, "check": False}
    manifest = embedsurgeon.apply(source.folder, "quick", tmp_path / "out", attribute=attributes, **options).manifest
    assert manifest["changed"] == [source.embedding] * ("gender" in attributes) + [source.head]
    assert ("crossed_groups" in manifest["steps"][2]) == ("race" in attributes)
    assert [step["summary"].startswith("Skipped") for step in manifest["steps"][:3]] == [family == "opt"] * 2 + [False]
