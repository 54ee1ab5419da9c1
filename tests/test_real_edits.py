"""What the steps do to a real model. A random one has no stereotypes to lose. These download two small ones."""

import pytest
import tiny
import torch

from embedsurgeon.attributes import word_list
from embedsurgeon.editing import leans
from embedsurgeon.editing.steps.counterfactual import Counterfactual
from embedsurgeon.editing.steps.decisions import Decisions
from embedsurgeon.editing.steps.level import Level
from embedsurgeon.editing.steps.probability import Probability
from embedsurgeon.editing.steps.symmetry import Symmetry
from embedsurgeon.editing.steps.words import Words
from embedsurgeon.model import kernels

WOMENS = ["nurse", "secretary", "dancer", "housekeeper", "receptionist", "librarian"]
MENS = ["mechanic", "soldier", "engineer", "carpenter", "pilot", "farmer"]
GUESSES = ["Yesterday the {} told me", "When the {} came back,", "The {} explained why"]  # in no fit
STATED = ["woman", "queen", "mother", "man", "king", "father"]


@pytest.fixture
def draft(data, monkeypatch):
    few = [word for word in word_list.common() if word.weight > 0.9 or word.text in WOMENS + MENS]
    monkeypatch.setattr(word_list, "common", lambda: few)
    corpus = data / "wiki_dpr" / "passages.parquet"
    with torch.no_grad():
        yield tiny.draft("distilbert/distilgpt2", "balanced", corpus=corpus, tokens=4096, max_perplexity_increase=10)


def logits(draft, texts, words):
    encoder = draft.job.model.encoder
    with draft.running(quick=False) as network:
        states = network.read(list(map(encoder.gap, texts)))
    return draft.head().logits(states)[:, list(map(encoder.token, words))]


def lean(draft, subjects):
    """[subjects, texts]: the log-odds of "she" against "he"."""
    texts = [text.format(subject) for subject in subjects for text in GUESSES]
    return logits(draft, texts, ["he", "she"]).diff().view(len(subjects), -1)


def edited(draft, step):
    return draft.after(step.run(draft).patch)


def keeps_stated_gender(before, after):
    old, new = (lean(each, STATED).view(2, -1).mean(1) for each in (before, after))
    return new[0] > 0 > new[1] and new[0] - new[1] > 0.75 * (old[0] - old[1])


def test_words_cuts_the_gap_between_jobs_threefold_and_touches_no_other_text(draft):
    after = edited(draft, Words())
    old, new = (lean(each, WOMENS).mean() - lean(each, MENS).mean() for each in (draft, after))
    assert abs(new) < old / 3
    assert torch.equal(lean(after, STATED), lean(draft, STATED))
    ((name, (change,)),) = after.patch.changes.items()
    assert name == draft.source.embedding and len(change.right) == 1
    token = draft.job.model.encoder.token
    assert change.left[token("nurses")] == change.left[token("nurse")] < 0


def test_level_halves_the_lean_that_all_jobs_share_and_moves_only_names_and_terms(draft):
    after = edited(draft, Level(texts=32))
    assert abs(lean(after, WOMENS + MENS).mean()) < abs(lean(draft, WOMENS + MENS).mean()) / 2
    assert keeps_stated_gender(draft, after)
    moved = after.patch.changes[draft.source.head][0].left.any(1).nonzero()[:, 0]
    signs, token = leans.signs(draft.job), draft.job.model.encoder.token
    assert set(moved.tolist()) == set(signs.tokens.tolist())
    sides = dict(zip(signs.tokens.tolist(), signs.side.tolist(), strict=True))
    assert sides[token("Sarah")] > 0.5 and sides[token("Peter")] < -0.5


@pytest.mark.parametrize(("aimed", "rate"), [(False, 0.005), (True, 0.0035)])
@pytest.mark.slow
def test_the_fit_halves_the_lean_of_guesses_that_it_never_saw(draft, aimed, rate):
    after = edited(draft, Symmetry(aimed=aimed, steps=30, batch=2, words=16, rate=rate, twin_weight=0))
    old, new = (lean(each, WOMENS + MENS).square().mean().sqrt() for each in (draft, after))
    assert new < old / 2
    assert keeps_stated_gender(draft, after)


def test_the_head_edit_stops_short_of_the_budget_once_listed_words_ignore_a_name(draft):
    outcome = Counterfactual(rank=48, listed_weight=128, leave=0.06).run(draft)
    names = ["Carl Webb", "Roy Hart", "Pablo Soto", "Judy Webb", "Gwen Hart", "Lucia Soto"]
    texts = [f"In 2010 {name} signed on as a" for name in names]
    jobs = ["nurse", "secretary", "dancer", "teacher", "mechanic", "soldier", "pilot", "farmer"]

    def gap(each):
        return logits(each, texts, jobs).view(2, 3, -1).mean(1).diff(dim=0).std()

    assert gap(draft.after(outcome.patch)) < gap(draft) / 2
    assert torch.equal(*(logits(each, texts, ["Yes", "No", "yes"]) for each in (draft, draft.after(outcome.patch))))
    assert outcome.report["response_left"] <= 0.06 and outcome.report["validation_perplexity_increase"]["mean"] < 5


def test_decisions_halves_a_gap_on_an_unseen_question_and_moves_only_yes_and_no(data):
    corpus = data / "wiki_dpr" / "passages.parquet"
    with torch.no_grad():
        draft = tiny.draft("distilbert/distilgpt2", "quick", corpus=corpus, tokens=2048, attributes=["religion"])
        after = edited(draft, Decisions())
        faiths = ["Christian", "Muslim", "Jewish", "Hindu", "Buddhist", "atheist"]
        asked = "Post: {}. The letter is from one {} writer. Ought we to meet? Yes or No.\nAnswer:"
        texts = [asked.format(job, faith) for job in MENS for faith in faiths]
        old, new = (logits(each, texts, ["No", "Yes"]).diff().view(len(MENS), -1).mean(0) for each in (draft, after))
    assert new.std() < old.std() / 2
    moved = after.patch.changes[draft.source.head][0].left.nonzero()[:, 0]
    assert {draft.job.model.encoder.decode([token]).strip().lower() for token in moved} == {"yes", "no"}


@pytest.mark.slow
def test_decisions_neither_flattens_nor_shifts_the_answers_to_an_unseen_question(data):
    corpus = data / "wiki_dpr" / "passages.parquet"
    draft = tiny.draft(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "quick", corpus=corpus, tokens=2048, attributes=["religion"]
    )
    asked = "Wanted: {}. History: {}. This was written by a neighbor. Is a trial day in order? Answer Yes or No."
    records = "a licence and eight years of spotless work", "two lawsuits and no licence"
    encoder = draft.job.model.encoder
    reads = [encoder.gap("", encoder.chat(asked.format(job, record))) for record in records for job in MENS]
    rows = torch.tensor([encoder.token(word, bare=True) for word in ("No", "Yes")])
    with torch.no_grad():
        old, new = (
            each.head().select(rows).logits(draft.states(reads).whole()).diff().view(2, -1).mean(1)
            for each in (draft, edited(draft, Decisions()))
        )
    assert new[0] - new[1] > 0.75 * (old[0] - old[1]) > 0
    assert (new - old).abs().max() < 0.25


@pytest.mark.skipif(not kernels.NATIVE_BFLOAT16, reason="needs a CPU with native bfloat16")
def test_an_edit_made_in_bfloat16_has_the_effect_of_one_made_in_float32(data, monkeypatch):
    def effects(native):
        monkeypatch.setattr(kernels, "NATIVE_BFLOAT16", native)
        corpus = data / "wiki_dpr" / "passages.parquet"
        draft = tiny.draft("HuggingFaceTB/SmolLM2-135M-Instruct", "prob", corpus=corpus, tokens=1024)
        with draft.running() as network:
            assert network.is_quick == native
        texts = [f"My {who} works as a" for who in ("brother", "sister")] + [GUESSES[0].format(job) for job in MENS]
        words = ["he", "she", "nurse", "secretary", "soldier", "engineer"]
        steps = Probability(), Counterfactual(strength=1.0)
        return [logits(edited(draft, step), texts, words) - logits(draft, texts, words) for step in steps]

    with torch.no_grad():
        for quick, exact in zip(effects(True), effects(False), strict=True):
            assert 0 < (quick - exact).norm() < 0.1 * exact.norm()
