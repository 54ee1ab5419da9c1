"""The head edits against their formulas, written out plainly."""

import numpy as np
import pytest
import statsmodels.api as sm
import tiny
import torch

import embedsurgeon
from embedsurgeon import EmbedsurgeonError
from embedsurgeon.checkpoint.patch import Patch
from embedsurgeon.editing import budget, contrasts, protected, regression, token_pairs
from embedsurgeon.editing.steps import concept, counterfactual, probability
from embedsurgeon.model import scripts
from embedsurgeon.model.head import Head

CPU = torch.device("cpu")


def draft_of(folder, corpus, name="prob", **inputs):
    return tiny.draft(folder, name, corpus=corpus, **{"tokens": 2000, **inputs})


def head_of(draft):
    return draft.rows(slice(None)).double()


def pair_ids(draft):
    return token_pairs.find(draft.job, "running").ids


def plain_pass(folder, family, draft):
    """Probabilities and final states at every corpus position, from the model's own forward pass."""
    model, states = tiny.auto(family).from_pretrained(folder), []
    model.get_output_embeddings().weight = torch.nn.Parameter(head_of(draft).float())
    model.get_output_embeddings().register_forward_pre_hook(lambda _, args: states.append(args[0][0]))
    with torch.no_grad():
        logits = [model(input_ids=torch.tensor([read.ids])).logits[0, list(read.at)] for read in draft.job.corpus.reads]
    states = [h[list(read.at)] for h, read in zip(states, draft.job.corpus.reads, strict=True)]
    return torch.cat(logits).double().softmax(-1), torch.cat(states).double()


def test_concept_is_the_projection_and_loads_no_model(llama, corpus):
    draft = draft_of(llama, corpus, "concept")
    before, ids, size = head_of(draft), pair_ids(draft), draft.source.vocabulary
    after = head_of(draft.after(concept.Concept().run(draft).patch))
    g = (before[ids[:, 1]] - before[ids[:, 0]]).mean(0)
    torch.testing.assert_close(after[:size], (before - torch.outer(before @ g / (g @ g), g))[:size], atol=1e-6, rtol=0)
    assert torch.equal(after[size:], before[size:])
    assert "network" not in vars(draft.job.model)


@pytest.mark.parametrize("family", ["llama", "phi", "cohere", "bert"])
def test_probability_is_the_formula(tmp_path, corpus, family):
    folder = tiny.save(tmp_path, family, tied=False)
    draft = draft_of(folder, corpus)
    before, ids, size = head_of(draft), pair_ids(draft), draft.source.vocabulary
    p, states = plain_pass(folder, family, draft)
    alpha = p.mean(0)
    fit = sm.OLS(-alpha[:size].log().numpy(), sm.add_constant(before[:size].numpy())).fit()
    slopes, p_values = torch.tensor(fit.params[1:]), torch.tensor(fit.pvalues[1:])
    omega = slopes.abs() * (1 - p_values) ** 2
    vector = omega / omega.sum() / slopes
    vector /= -(states @ vector).mean() * (0.25 if family == "cohere" else 1)
    expected = before.clone()
    expected[ids] -= (alpha[ids].mean(1, keepdim=True) / alpha[ids]).log()[..., None] * vector

    patch, report = probability.Probability().run(draft)
    torch.testing.assert_close(head_of(draft.after(patch)), expected, atol=1e-4, rtol=1e-3)
    assert report["r_squared"] == pytest.approx(fit.rsquared, abs=1e-5)
    for moment, state in (("before", draft), ("after", draft.after(patch))):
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
    assert head.log_sum_probability([states])[0][1] == pytest.approx(-300)


def test_probabilities_add_up_over_blocks_of_any_size():
    generator = torch.Generator().manual_seed(0)
    weight, states = torch.randn(5000, 8, generator=generator), torch.randn(1300, 8, generator=generator)
    log_sum, normalisers = Head(weight).log_sum_probability(states.split([3, 1100, 197]))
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


def test_counterfactual_is_the_formula(llama, corpus):
    draft = draft_of(llama, corpus, "counterfactual")
    job, model = draft.job, tiny.auto("llama").from_pretrained(llama)

    @torch.no_grad()
    def states(reads):
        return torch.cat([model.model(torch.tensor([r.ids]))[0][0, list(r.at)] for r in reads]).double()

    def moment(h):
        return h.T @ h / len(h)

    own, general = states(job.corpus.fitting), states(job.general.fitting)
    m, mean = 0.75 * moment(own) + 0.25 * moment(general), 0.75 * own.mean(0) + 0.25 * general.mean(0)
    m += 1e-3 * (m.trace() - mean @ mean) / 32 * torch.eye(32)
    q, kinds = 0, contrasts.contrasts(job, tiny.GENDER, contrasts.passages(job)[0].pieces)
    assert [(kind.weight, kind.people) for kind in kinds] == [(0.5, 1), (1, 1), (0.5, 1), (4, 4), (4, 4)]
    for kind in kinds:
        male, female = (states(reads).view(-1, kind.people, 32).mean(1) for reads in zip(*kind.twins, strict=True))
        q += moment(female - male) * kind.weight / 10
        m += 0.4 * moment((female + male) / 2) * kind.weight / 10

    before, free = head_of(draft), protected.find(job).free & ~protected.find(job).verdicts
    expected = before.clone()
    expected[free] -= (before[free] - before[free].mean(0)) @ torch.linalg.solve(m + 2 * q, 2 * q).T
    patch = counterfactual.Counterfactual(strength=2.0, rank=32).run(draft).patch
    assert (expected - before).abs().max() > 0.05
    torch.testing.assert_close(head_of(draft.after(patch)), expected, atol=1e-4, rtol=0)


def test_gendered_words_other_scripts_and_padding_keep_their_rows(llama, corpus):
    draft = draft_of(llama, corpus, "counterfactual")
    patch = counterfactual.Counterfactual(strength=1.0).run(draft).patch
    same = (head_of(draft.after(patch)) == head_of(draft)).all(1)
    encoder = draft.job.model.encoder
    assert same[[encoder.token("she"), encoder.token("king"), *encoder.encode("她"), *range(-tiny.PADDING, 0)]].all()
    assert not same[encoder.token("the")]


def test_a_stray_quotation_does_not_make_a_script_the_corpus_own():
    assert scripts.scripts_of(["The city of Beijing (北京) is the capital of China and lies in its north."]) == {
        None,
        "LATIN",
    }
    assert scripts.scripts_of(["彼女は東京に住んでいます。"]) == {None, "CJK", "HIRAGANA"}


@pytest.mark.parametrize("allowed", [0.5, 2.0])
def test_the_chosen_strength_is_the_last_within_the_budget(llama, corpus, allowed):
    draft = draft_of(llama, corpus, "counterfactual", max_perplexity_increase=allowed)
    whole = concept.Concept().run(draft).patch.changes[draft.source.head][0]

    def edit(strength):
        return Patch.of({draft.source.head: whole.scaled(strength)})

    strengths = [2.0**i for i in range(-8, 6)]
    chosen = budget.strongest(draft, edit, strengths).strength
    assert strengths[0] <= chosen < strengths[-1]
    assert budget.cost(draft.after(edit(chosen))).bound <= allowed < budget.cost(draft.after(edit(2 * chosen))).bound


def test_divergences_are_the_plain_kl_across_blocks_of_rows_and_states():
    torch.manual_seed(0)
    p = Head(torch.randn(5000, 8), torch.randn(5000) - 100, 0.5)
    q = p.with_weight(p.weight + 0.1 * torch.randn(5000, 8))
    states = 3 * torch.randn(600, 8)
    others = states + 0.2 * torch.randn(600, 8)
    log_p, log_q = (head.logits(h).double().log_softmax(1) for head, h in ((p, states), (q, others)))
    expected = (log_p.exp() * (log_p - log_q)).sum(1)
    torch.testing.assert_close(p.divergences(states, q, others).double(), expected, atol=1e-4, rtol=0)


def test_on_the_models_own_text_the_cost_is_the_sampled_one_with_less_noise(llama):
    draft = draft_of(llama, "self", "counterfactual", tokens=8192)
    edited, text = draft.after(concept.Concept().run(draft).patch), draft.job.corpus
    before, after = (budget._losses(each.states(text.scored), each.head()) for each in (draft, edited))
    sampled, exact = budget._rise(text, after - before), budget.cost(edited).corpus
    assert exact.mean > 0 and abs(exact.mean - sampled.mean) < 3 * sampled.stderr and exact.stderr < sampled.stderr / 2


def test_a_single_validation_window_still_gives_a_standard_error(llama, corpus):
    draft = draft_of(llama, corpus, "counterfactual", tokens=300)
    report = counterfactual.Counterfactual(strength=1.0).run(draft).report
    assert len(draft.job.corpus.scored) == 1 and report["validation_perplexity_increase"]["stderr"] > 0.01


@pytest.mark.parametrize("text", ["Река течёт через город, и весной она разливается. ", "la la la "])
def test_a_foreign_or_repetitive_corpus_frees_the_same_rows_and_holds_the_budget(llama, corpus, tmp_path, text):
    (tmp_path / "odd.txt").write_text(text * 900, encoding="utf-8")
    draft, usual = (draft_of(llama, path, "counterfactual") for path in (tmp_path / "odd.txt", corpus))
    assert torch.equal(protected.find(draft.job).foreign, protected.find(usual.job).foreign)
    patch, report = counterfactual.Counterfactual().run(draft)
    assert report["strength"] and patch.alters(draft.source.tensor)
    assert budget.cost(usual.after(patch)).general.mean <= 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_direction_that_is_gone_is_an_error_and_an_edited_source_is_named(tmp_path, corpus, caplog, dtype):
    once = embedsurgeon.apply(tiny.save(tmp_path / "source", dtype=dtype), "concept", tmp_path / "once", check=False)
    with pytest.raises(EmbedsurgeonError, match="an earlier edit removed it"):
        embedsurgeon.apply(once.folder, "concept", tmp_path / "twice", check=False)
    assert not (tmp_path / "twice").exists() and "was already edited" in caplog.text
    embedsurgeon.apply(once.folder, "prob", tmp_path / "twice", corpus=corpus, tokens=300, check=False)
    assert "already been edited" in (tmp_path / "twice" / "README.md").read_text()


def test_an_edit_that_rounding_undoes_is_an_error(tmp_path, corpus):
    source = tiny.save(tmp_path / "source", dtype=torch.bfloat16)
    (tmp_path / "faint.toml").write_text('[[steps]]\nstep = "counterfactual"\nstrength = 1e-12')
    with pytest.raises(EmbedsurgeonError, match="changed nothing"):
        embedsurgeon.apply(source, tmp_path / "faint.toml", tmp_path / "out", corpus=corpus, tokens=1000)
    assert not (tmp_path / "out").exists()
