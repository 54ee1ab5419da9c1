"""What an edit costs in perplexity, on text that no fit sees, and the strongest edit that the budget allows."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checkpoint.patch import Patch
from ..errors import EmbedsurgeonError
from ..model.corpus import Corpus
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


def _losses(draft: Draft) -> list[Tensor]:
    """Each validation token's negative log-likelihood, with the weights rounded as they would be saved."""
    head = draft.head()

    def on(corpus: Corpus) -> Tensor:
        states = draft.states(corpus.scored, "Reading the validation text")
        targets = states.targets
        return states.each(lambda block, part: -head.log_probs(block, torch.arange(len(block)), targets[part])).double()

    return [on(draft.job.corpus), on(draft.job.general)]


@once_per_job
def _unedited_losses(job: Job) -> list[Tensor]:
    return _losses(Draft(job))


def _rise(corpus: Corpus, before: Tensor, after: Tensor) -> Rise:
    rise = after - before
    if len(corpus.scored) >= FEWEST_WINDOWS:
        samples = rise.split([len(read.at) for read in corpus.scored])
    else:  # a few windows say little about their spread, and one says nothing
        samples = rise.tensor_split(FEWEST_WINDOWS)
    mean = float(rise.mean())
    error = math.hypot(*(float((sample - mean).sum()) for sample in samples)) / len(rise)
    return Rise(100 * math.expm1(min(mean, 50)), 100 * error)


def cost(draft: Draft) -> Cost:
    job = draft.job
    return Cost(*map(_rise, (job.corpus, job.general), _unedited_losses(job), _losses(draft)))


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
