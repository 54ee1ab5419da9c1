"""What an edit costs in perplexity, on the part of the corpus that no fit sees."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import EmbedsurgeonError
from ..model import corpus, parallel
from .subject import Job, Subject, once_per_job

MARGIN = 1.645  # standard errors kept in hand: a one-sided 95% bound
FEWEST_WINDOWS = 8  # that serve as the samples of a standard error


class Cost(NamedTuple):
    """The rise in perplexity over the unedited model, in per cent."""

    mean: float
    stderr: float

    @property
    def bound(self) -> float:
        return self.mean + MARGIN * self.stderr


def check(job: Job) -> None:
    if job.cut < 2 if job.ready_corpus else job.tokens < 4 * corpus.SAMPLED_LENGTH:
        raise EmbedsurgeonError(
            "There is too little text both to fit an edit and to validate it; "
            "give a --corpus and --tokens of 1,000 or more."
        )


def losses(subject: Subject) -> Tensor:
    """Each validation token's negative log-likelihood, with the weights rounded as they would be saved."""
    states, head = subject.states(subject.job.scored, "Reading the validation text"), subject.head()
    targets = torch.tensor([token for read in states.reads for token in read.targets], dtype=torch.long)
    found = torch.empty(0)
    for block in states.blocks(max(1, len(targets))):  # one block, unless this process has no share
        found = -head.log_probs(block, torch.arange(len(block)), targets).cpu()
    return torch.cat(parallel.gather(found)).double()


@once_per_job
def _unedited_losses(job: Job) -> Tensor:
    return losses(Subject(job))


def cost(subject: Subject) -> Cost:
    job = subject.job
    rise = losses(subject) - _unedited_losses(job)
    if len(job.scored) >= FEWEST_WINDOWS:
        samples = rise.split([len(read.at) for read in job.scored])
    else:  # a few windows say little about their spread, and one says nothing
        samples = rise.tensor_split(FEWEST_WINDOWS)
    mean = float(rise.mean())
    error = math.hypot(*(float((sample - mean).sum()) for sample in samples)) / len(rise)
    return Cost(100 * math.expm1(min(mean, 50)), 100 * error)
