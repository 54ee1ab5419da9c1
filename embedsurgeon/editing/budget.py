"""What an edit costs in perplexity, on text that no fit sees, and the strongest edit that the budget allows."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checkpoint.patch import Patch
from ..errors import EmbedsurgeonError
from ..model.corpus import Corpus
from ..model.head import Head
from ..model.states import States
from ..progress import progress
from .draft import Draft
from .job import Job, once_per_job

MARGIN = 1.645  # standard errors kept in hand: a one-sided 95% bound
FEWEST_WINDOWS = 8  # that serve as the samples of a standard error


class Rise(NamedTuple):
    """Of perplexity over the unedited model, in per cent."""

    mean: float
    stderr: float


class Cost(NamedTuple):
    corpus: Rise
    general: Rise

    @property
    def bound(self) -> float:
        """Infinite for an edit that breaks the model."""
        bounds = [rise.mean + MARGIN * rise.stderr for rise in self]
        return math.inf if math.isnan(sum(bounds)) else max(bounds)


class Choice(NamedTuple):
    strength: float  # 0 where none fits
    patch: Patch
    cost: Cost

    def report(self, done: str) -> dict[str, Any]:
        """`done` says what the edit is, in a sentence without its full stop."""
        summary = (
            f"{done}, at strength {self.strength:.3g}. Perplexity so far: {self.cost.corpus.mean:+.2f}% on held-out "
            f"corpus text, {self.cost.general.mean:+.2f}% on general text."
        )
        return {
            "summary": summary if self.strength else "Changed nothing: no strength fits within the perplexity budget.",
            "strength": self.strength,
            "validation_perplexity_increase": self.cost.corpus._asdict(),
            "general_perplexity_increase": self.cost.general._asdict(),
        }


def check(job: Job) -> None:
    if not job.corpus.can_be_split:
        raise EmbedsurgeonError(
            "There is too little text both to fit an edit and to validate it; "
            "give a --corpus and --tokens of 1,000 or more."
        )


def _read(draft: Draft, corpus: Corpus) -> States:
    return draft.states(corpus.scored, "Reading the validation text")


def _losses(states: States, head: Head) -> Tensor:
    """Each token's negative log-likelihood."""
    targets = states.targets
    return states.each(lambda block, part: -head.log_probs(block, torch.arange(len(block)), targets[part])).double()


@once_per_job
def _unedited_losses(job: Job) -> dict[Corpus, Tensor]:
    draft = Draft(job)
    return {text: _losses(_read(draft, text), draft.head()) for text in (job.corpus, job.general) if text.text}


def _added_losses(draft: Draft, head: Head, corpus: Corpus) -> Tensor:
    if corpus.text:
        return _losses(_read(draft, corpus), head) - _unedited_losses(draft.job)[corpus]
    # The unedited model drew these tokens, so what each is expected to add is known: the KL divergence. That has less
    # than half the noise, and the margin for noise would otherwise weaken the edit.
    unedited = Draft(draft.job)
    old, before = unedited.head(), torch.cat(list(_read(unedited, corpus).blocks()))
    return _read(draft, corpus).each(lambda block, part: old.divergences(before[part], head, block)).double()


def _rise(corpus: Corpus, rise: Tensor) -> Rise:
    if len(corpus.scored) >= FEWEST_WINDOWS:
        samples = rise.split([len(read.at) for read in corpus.scored])
    else:  # a few windows say little about their spread, and one says nothing
        samples = rise.tensor_split(FEWEST_WINDOWS)
    mean = float(rise.mean())
    error = math.hypot(*(float((sample - mean).sum()) for sample in samples)) / len(rise)
    return Rise(100 * math.expm1(min(mean, 50)), 100 * error)


def cost(draft: Draft) -> Cost:
    """With the weights rounded as they would be saved."""
    head = draft.head()
    return Cost(*(_rise(text, _added_losses(draft, head, text)) for text in (draft.job.corpus, draft.job.general)))


def strongest(draft: Draft, edit: Callable[[float], Patch], strengths: Sequence[float], share: float = 1) -> Choice:
    """The last of the rising `strengths` that stays within that share of the budget."""
    best = None
    low, high = 0, len(strengths)  # those before `low` fit, and those from `high` on do not
    trial = high - 1  # often the strongest fits, and one trial is enough
    with progress("Choosing the strength", len(strengths).bit_length() + 1) as advance:
        while low < high:
            patch = edit(strengths[trial])
            found = cost(draft.after(patch))
            if found.bound <= share * draft.job.inputs.budget:
                low, best = trial + 1, Choice(strengths[trial], patch, found)
            else:
                high = trial
            trial = max((low + high) // 2, 2 * high - len(strengths))  # at first, only a little weaker
            trial = min(trial, high - 1)
            advance(1)
    return best or Choice(0.0, Patch(), cost(draft))
