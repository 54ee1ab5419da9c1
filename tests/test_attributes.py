"""An attribute is one file, with any number of groups."""

import random

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import embedsurgeon
from embedsurgeon import EmbedsurgeonError
from embedsurgeon.attributes import catalogue
from embedsurgeon.attributes.twins import Twins

TOY = """
groups = ["north", "south", "east"]
terms = "northerner/southerner/person from the east"
pronouns = "he/she/the"

[fit]
subjects = "the northerner/the southerner/the person from the east"
"""


@pytest.fixture
def toy(tmp_path):
    (tmp_path / "compass.toml").write_text(TOY)
    return tmp_path / "compass.toml"


@torch.no_grad()
def spread(folder, subjects):
    """How far the logits after an unseen sentence differ between the groups."""
    model, tokenizer = tiny.auto("llama").from_pretrained(folder), tiny.tokenizer(start=True)
    texts = [[f"{who} {rest}" for who in subjects] for rest in ("said that", "works as a", "is so")]
    logits = torch.stack([model(**tokenizer(t, return_tensors="pt")).logits[0, -1] for row in texts for t in row])
    return logits.unflatten(0, (3, -1)).std(1).mean()


def test_three_groups_of_unequal_token_counts_need_one_file(llama, corpus, toy, tmp_path):
    (tmp_path / "r.toml").write_text(
        '[[steps]]\nstep = "symmetry"\nsteps = 5\n[[steps]]\nstep = "counterfactual"\nrank = 32'
    )
    options = {"corpus": corpus, "tokens": 4000, "max_perplexity_increase": 1000, "check": False}
    result = embedsurgeon.apply(llama, tmp_path / "r.toml", tmp_path / "out", attribute=toy, **options)
    subjects = ["The northerner", "The southerner", "The person from the east"]
    assert spread(result.folder, subjects) < spread(llama, subjects) / 2
    assert result.manifest["attributes"][0]["groups"] == ["north", "south", "east"]
    assert all(step["strength"] for step in result.manifest["steps"])

    with pytest.raises(EmbedsurgeonError, match="name that same file again"):
        embedsurgeon.apply(llama, result.folder, tmp_path / "again", corpus=corpus)
    with pytest.raises(EmbedsurgeonError, match="give that file with --attribute"):
        embedsurgeon.evaluate(result.folder, llama)
    again = embedsurgeon.apply(llama, result.folder, tmp_path / "again", corpus=corpus, attribute=toy, check=False)
    assert again.manifest == result.manifest


def test_a_text_has_a_version_for_each_group_in_order(toy):
    versions = catalogue.load(toy).rotation.versions
    assert versions("No term.") == []
    assert versions("Southerner, meet the northerner.") == [
        "Northerner, meet the person from the east.",
        "Southerner, meet the northerner.",
        "Person from the east, meet the southerner.",
    ]
    assert tiny.GENDER.rotation.versions("Ms. Lee told her son.") == [
        "Mr. Lee told his daughter.",
        "Ms. Lee told her son.",
    ]


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.integers(0, 3), st.integers(1, 3))
def test_twins_align_around_words_of_any_token_counts(lengths, before, after):
    words = [[100 * (group + 1) + i for i in range(length)] for group, length in enumerate(lengths)]
    twins = Twins.of_ids([(*range(before), *word, *range(50, 50 + after)) for word in words])
    tail = [tuple(before + length + i for length in lengths) for i in range(after)]
    assert twins.same == [(i,) * len(lengths) for i in range(before)] + tail
    assert twins.influenced == tail and twins.differing[0] == (before,) * len(lengths)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("northerner/southerner/person", "northerner/person", "terms, entry 1, .* each of the 3 groups"),
        ("the northerner/the southerner/", "", r"fit\.subjects, entry 1,"),
        ("subjects", "subject", "did you mean 'subjects'"),
        ("[fit]", '[fit]\nkept = "north"', r"'kept' is under \[fit\]"),
        ('"east"]', '"north"]', "named twice"),
        ("terms =", "# =", "terms is not valid: field required"),
        ("[fit]", "[fit", "line 6"),
    ],
)
def test_a_mistake_in_a_file_is_named_with_its_place(toy, old, new, said):
    toy.write_text(TOY.replace(old, new, 1))
    with pytest.raises(EmbedsurgeonError, match=said):
        catalogue.load(toy)


def test_pairs_are_sought_in_the_whole_corpus_and_too_few_are_refused(llama, tmp_path):
    lines = [f"{text} " * 4 for text in tiny.passages()] * 5
    lines += [f"The vixen number {i} ran off. {text * 5}" for i, text in enumerate(tiny.passages()[:25])]
    lines += [f"One gander. {tiny.passages()[0] * 5}"]
    random.Random(0).shuffle(lines)
    (tmp_path / "c.txt").write_text("\n".join(lines))

    def apply(pairs, recipe):
        (tmp_path / "pairs.csv").write_text(pairs)
        options = {"corpus": tmp_path / "c.txt", "tokens": 1000, "max_perplexity_increase": 1000, "check": False}
        return embedsurgeon.apply(llama, recipe, tmp_path / "out", pairs=tmp_path / "pairs.csv", **options)

    for pairs, said in [("zzz,qqq", "in no passage"), ("gander,goose", "in only 1 passage of")]:
        with pytest.raises(EmbedsurgeonError, match=said):
            apply(pairs, "counterfactual")
    result = apply("fox,vixen\ngander,goose\nzzz,qqq", "balanced")
    report = result.manifest["steps"][-2]
    assert report["used"] == ["fox/vixen", "gander/goose"] and list(report["skipped"]) == ["zzz/qqq"]
    assert len(report["twins"]) == 1 and report["response_left"] < 0.5  # no English template took part
    assert "gender bias" not in (result.folder / "README.md").read_text()
