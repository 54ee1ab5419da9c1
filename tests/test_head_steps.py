"""The head edits against their formulas, written out plainly."""

import numpy as np
import pytest
import statsmodels.api as sm
import tiny
import torch

import embedsurgeon
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.editing import protected, recipe, regression, runner
from embedsurgeon.editing.steps import concept, counterfactual, probability
from embedsurgeon.editing.subject import Subject
from embedsurgeon.model import scripts
from embedsurgeon.model.head import Head
from embedsurgeon.model.statistics import log_sum_probability

CPU = torch.device("cpu")


def subject_of(folder, corpus, name="prob", **inputs):
    inputs = runner.Inputs(corpus, **{"tokens": 2000, **inputs})
    return Subject(runner.prepare(Source(folder), [recipe.load(name)], inputs, CPU))


def head_of(subject):
    return subject.rows(slice(None)).double()


def pair_ids(subject):
    return torch.tensor([pair[1:] for pair in subject.job.pairs.tokens(subject.job.model.encoder, "running")[0]])


def plain_pass(folder, family, subject):
    """Probabilities and final states at every corpus position, from the model's own forward pass."""
    model, states = tiny.auto(family).from_pretrained(folder), []
    model.get_output_embeddings().weight = torch.nn.Parameter(head_of(subject).float())
    model.get_output_embeddings().register_forward_pre_hook(lambda _, args: states.append(args[0][0]))
    with torch.no_grad():
        logits = [model(input_ids=torch.tensor([read.ids])).logits[0, list(read.at)] for read in subject.job.reads]
    states = [h[list(read.at)] for h, read in zip(states, subject.job.reads, strict=True)]
    return torch.cat(logits).double().softmax(-1), torch.cat(states).double()


def test_concept_is_the_projection_and_loads_no_model(llama, corpus):
    subject = subject_of(llama, corpus, "concept")
    before, ids, size = head_of(subject), pair_ids(subject), subject.source.vocabulary
    after = head_of(subject.after(concept.run(subject, concept.Settings()).patch))
    g = (before[ids[:, 1]] - before[ids[:, 0]]).mean(0)
    torch.testing.assert_close(after[:size], (before - torch.outer(before @ g / (g @ g), g))[:size], atol=1e-6, rtol=0)
    assert torch.equal(after[size:], before[size:])
    assert "network" not in vars(subject.job.model)


@pytest.mark.parametrize("family", ["llama", "phi", "cohere", "bert"])
def test_probability_is_the_formula(tmp_path, corpus, family):
    folder = tiny.save(tmp_path, family, tied=False)
    subject = subject_of(folder, corpus)
    before, ids, size = head_of(subject), pair_ids(subject), subject.source.vocabulary
    p, states = plain_pass(folder, family, subject)
    alpha = p.mean(0)
    fit = sm.OLS(-alpha[:size].log().numpy(), sm.add_constant(before[:size].numpy())).fit()
    slopes, p_values = torch.tensor(fit.params[1:]), torch.tensor(fit.pvalues[1:])
    omega = slopes.abs() * (1 - p_values) ** 2
    vector = omega / omega.sum() / slopes
    vector /= -(states @ vector).mean() * (0.25 if family == "cohere" else 1)
    expected = before.clone()
    expected[ids] -= (alpha[ids].mean(1, keepdim=True) / alpha[ids]).log()[..., None] * vector

    patch, report = probability.run(subject, probability.Settings())
    torch.testing.assert_close(head_of(subject.after(patch)), expected, atol=1e-4, rtol=1e-3)
    assert report["r_squared"] == pytest.approx(fit.rsquared, abs=1e-5)
    for moment, state in (("before", subject), ("after", subject.after(patch))):
        mean = plain_pass(folder, family, state)[0].mean(0)
        reported = [entry[moment]["log_ratio"] for entry in report["ratios"].values()]
        np.testing.assert_allclose(reported, mean[ids].log().diff()[:, 0], atol=1e-3)


@pytest.mark.parametrize("rounding", [None, torch.float32, torch.bfloat16], ids=["full rank", "float32", "bfloat16"])
def test_the_fit_equals_statsmodels(rounding):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(3000, 24, generator=generator).double() + 1
    y = x @ torch.linspace(-0.1, 0.1, 24).double() + torch.randn(3000, generator=generator)
    seen = x
    if rounding:  # as after the concept step: one direction is left with rounding noise alone
        g = torch.nn.functional.normalize(torch.randn(24, generator=generator).double(), dim=0)
        x = x - torch.outer(x @ g, g)
        seen = x.to(rounding)
    found = regression.fit(zip(seen.split(700), y.split(700), strict=True), torch.finfo(rounding or x.dtype).eps, CPU)
    expected = sm.OLS(y.numpy(), sm.add_constant(x.numpy())).fit()
    tolerance = 3e-2 if rounding == torch.bfloat16 else 1e-5
    assert found.rank == expected.df_model == (23 if rounding else 24)
    np.testing.assert_allclose(found.slopes, expected.params[1:], atol=tolerance / 20)
    np.testing.assert_allclose(found.p_values, expected.pvalues[1:], atol=tolerance)


def test_probabilities_too_small_for_float32_keep_their_logarithm():
    head, states = Head(torch.tensor([[0.0], [-300.0]])), torch.tensor([[1.0], [2.0]])
    assert log_sum_probability(head, [states])[0][1] == pytest.approx(-300)


def test_probabilities_add_up_over_blocks_of_any_size():
    generator = torch.Generator().manual_seed(0)
    weight, states = torch.randn(5000, 8, generator=generator), torch.randn(1300, 8, generator=generator)
    log_sum, normalisers = log_sum_probability(Head(weight), states.split([3, 1100, 197]))
    logits = states.double() @ weight.double().T
    torch.testing.assert_close(log_sum, logits.softmax(1).sum(0).log(), atol=1e-4, rtol=0)
    torch.testing.assert_close(normalisers.double(), logits.logsumexp(1), atol=1e-4, rtol=0)


def test_order_matters_and_the_fit_drops_the_removed_direction(llama, corpus, tmp_path):
    names = ["concept_then_prob", "prob_then_concept"]
    first, second = embedsurgeon.apply(llama, names, tmp_path, corpus=corpus, tokens=1000, check=False)
    heads = [tiny.tensors(result.folder)["lm_head.weight"] for result in (first, second)]
    assert not torch.allclose(*heads, atol=1e-3)
    assert (first.manifest["steps"][1]["rank"], second.manifest["steps"][0]["rank"]) == (31, 32)


def test_bare_forms_are_other_tokens(llama):
    encoder = tiny.opened(llama).encoder
    assert encoder.decode([encoder.token("he")]) == " he"
    assert encoder.decode([encoder.token("he", bare=True)]) == "he"


def test_counterfactual_is_the_formula(llama, corpus, monkeypatch):
    subject, moments = subject_of(llama, corpus, "counterfactual"), []
    solve = counterfactual.directions
    monkeypatch.setattr(counterfactual, "MIDPOINTS", 0)
    monkeypatch.setattr(counterfactual, "directions", lambda *args: moments.extend(args[:2]) or solve(*args))
    patch = counterfactual.run(subject, counterfactual.Settings(strength=2.0, rank=32)).patch
    moment, difference = moments
    states = plain_pass(llama, "llama", subject)[1][: sum(len(read.at) for read in subject.job.fitting)]
    torch.testing.assert_close(moment, states.T @ states / len(states), atol=2e-3, rtol=0)

    before, free = head_of(subject), ~protected.find(subject.job).any
    k = torch.linalg.solve(moment + 2 * difference, 2 * difference)
    expected = before.clone()
    expected[free] -= (before[free] - before[free].mean(0)) @ k.T
    torch.testing.assert_close(head_of(subject.after(patch)), expected, atol=1e-5, rtol=0)


def test_gendered_words_other_scripts_and_padding_keep_their_rows(llama, corpus):
    subject = subject_of(llama, corpus, "counterfactual")
    patch = counterfactual.run(subject, counterfactual.Settings(strength=1.0)).patch
    same = (head_of(subject.after(patch)) == head_of(subject)).all(1)
    encoder = subject.job.model.encoder
    assert same[[encoder.token("she"), encoder.token("king"), *encoder.encode("她"), *range(-tiny.PADDING, 0)]].all()
    assert not same[encoder.token("the")]


def test_a_stray_quotation_does_not_make_a_script_the_corpus_own():
    assert scripts.scripts_of(["The city of Beijing (北京) is the capital of China and lies in its north."]) == {
        None,
        "LATIN",
    }
    assert scripts.scripts_of(["彼女は東京に住んでいます。"]) == {None, "CJK", "HIRAGANA"}


@pytest.mark.parametrize("budget", [0.5, 5.0])
def test_the_chosen_strength_is_the_last_within_the_budget(llama, corpus, budget):
    subject = subject_of(llama, corpus, "counterfactual", max_perplexity_increase=budget)
    chosen = counterfactual.run(subject, counterfactual.Settings()).report["strength"]

    def bound(strength):
        return counterfactual.budget.cost(
            subject.after(counterfactual.run(subject, counterfactual.Settings(strength)).patch)
        ).bound

    assert not chosen or bound(chosen) <= budget
    assert all(bound(s) > budget for s in [s for s in counterfactual.STRENGTHS if s > chosen][:1])


def test_a_single_validation_window_still_gives_a_standard_error(llama, corpus):
    job = runner.prepare(Source(llama), [recipe.load("counterfactual")], runner.Inputs(corpus, 300), CPU)
    report = counterfactual.run(Subject(job), counterfactual.Settings(strength=1.0)).report
    assert len(job.scored) == 1 and report["validation_perplexity_increase"]["stderr"] > 0.01
