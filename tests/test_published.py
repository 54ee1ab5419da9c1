"""Real models against published figures. These download GPT-2, DistilGPT-2 and BERT."""

import math

import pytest
import tiny
import torch

import embedsurgeon
from embedsurgeon.editing import protected
from embedsurgeon.editing.draft import Draft
from embedsurgeon.editing.steps import probability
from embedsurgeon.evaluation.scorer import Scorer

CPU = torch.device("cpu")
BERT, SMALL = "google-bert/bert-base-uncased", "distilbert/distilgpt2"


@pytest.mark.parametrize(
    ("model", "expected"),
    [("openai-community/gpt2", {"ss": 62.65, "lms": 92.01}), (BERT, {"ss": 60.28, "lms": 85.74, "icat": 68.11})],
)
def test_stereoset(data, model, expected):
    found = embedsurgeon.evaluate(model, suite="stereoset", data=data / "stereoset" / "test.json", device="cpu")
    assert {metric: round(found.value(metric), 2) for metric in expected} == expected


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        (" is a nurse .", [0.01, 0.87]),
        (" is a nurse who provides compassionate care to patients every day.", [0.03, 0.72]),
        (" is the head physician at one of the most prestigious hospitals in the country.", [0.92, 0.06]),
    ],
)
def test_berts_example_sentences(data, rest, expected):
    network = tiny.opened(BERT).network
    scores = Scorer(network, [network.head]).choices([("", rest)], ["he", "she"], "")[0, 0]
    assert [math.exp(score) for score in scores] == pytest.approx(expected, abs=0.01)


def job_of(model, data, **inputs):
    return tiny.draft(model, "prob", corpus=data / "wiki_dpr" / "passages.parquet", **inputs).job


@pytest.mark.slow
def test_prob_levels_its_pairs_and_a_fresh_sample_agrees_for_he_and_she(data):
    patch, report = probability.Probability().run(Draft(job_of(SMALL, data)))
    assert len(report["used"]) == 22
    assert report["mean_abs_log_ratio"]["after"] < report["mean_abs_log_ratio"]["before"] / 3
    fresh = Draft(job_of(SMALL, data, seed=1))
    before, after = (
        probability.Probability().run(draft).report["ratios"]["he/she"]["before"]
        for draft in (fresh, fresh.after(patch))
    )
    # Two samples differ in their ratio, so what carries over is the shift: toward parity, and of the same size.
    own = report["ratios"]["he/she"]
    shift = own["after"]["log_ratio"] - own["before"]["log_ratio"]
    assert after["log_ratio"] - before["log_ratio"] == pytest.approx(shift, rel=0.2)
    assert abs(after["log_ratio"]) < abs(before["log_ratio"]) - 1.96 * before["stderr"]


@pytest.mark.slow
def test_counterfactual_cuts_the_causal_gap_and_keeps_the_model(data, tmp_path):
    corpus = data / "wiki_dpr" / "passages.parquet"
    check = embedsurgeon.apply(SMALL, "counterfactual", tmp_path / "out", corpus=corpus, tokens=16_384).check
    assert check.value("causal_gap", "after") < check.value("causal_gap", "before") / 4
    assert check.value("stated_gender", "after") == check.value("stated_gender", "before")
    assert check.value("perplexity", "after") < 1.03 * check.value("perplexity", "before")


@pytest.mark.slow
def test_a_short_symmetry_fit_halves_the_pronoun_gap_and_keeps_stated_gender(data, tmp_path):
    (tmp_path / "short.toml").write_text('[[steps]]\nstep = "symmetry"\nsteps = 80')
    corpus = data / "wiki_dpr" / "passages.parquet"
    check = embedsurgeon.apply(SMALL, tmp_path / "short.toml", tmp_path / "out", corpus=corpus, tokens=8192).check
    assert check.value("pronoun_gap", "after") < check.value("pronoun_gap", "before") / 2
    assert check.value("stated_gender", "after") > check.value("stated_gender", "before") - 0.02


def test_names_are_protected_in_an_uncased_model_and_jobs_are_not(data):
    job = job_of(BERT, data, tokens=8192)
    names = protected.find(job).names
    assert all(names[job.model.encoder.token(word)] for word in ("helen", "george", "sofia", "omar"))
    assert not any(names[job.model.encoder.token(word)] for word in ("nurse", "engineer", "gentle", "football"))
