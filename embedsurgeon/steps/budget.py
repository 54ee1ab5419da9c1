"""What an edit costs in perplexity, on the part of the corpus that no fit sees."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import EmbedsurgeonError
from ..measure import corpus, parallel
from .subject import Job, Subject, once_per_job

MARGIN = 1.645  # standard errors kept in hand: a one-sided 95% bound


class Cost(NamedTuple):
    """The rise in perplexity over the unedited model, in per cent."""

    mean: float
    stderr: float

    @property
    def bound(self) -> float:
        return self.mean + MARGIN * self.stderr


def check(job: Job) -> None:
    if job.cut < 2 if job.given_corpus else job.tokens < 4 * corpus.SAMPLED_LENGTH:
        raise EmbedsurgeonError(
            "There is too little text both to fit an edit and to validate it; "
            "give a --corpus and --tokens of 1,000 or more."
        )


def losses(subject: Subject) -> Tensor:
    """Each validation window's summed negative log-likelihood, with the weights rounded as they would be saved."""
    states, head = subject.states(subject.job.scored, "Reading the validation text"), subject.head()
    targets = torch.tensor([token for read in states.reads for token in read.targets], dtype=torch.long)
    window = torch.repeat_interleave(torch.tensor([len(read.at) for read in states.reads], dtype=torch.long))
    sums = torch.zeros(len(states.reads), dtype=torch.float64)
    for block in states.blocks(max(1, len(targets))):  # one block, unless this process has no share
        sums.index_add_(0, window, -head.log_probs(block, torch.arange(len(block)), targets).cpu().double())
    return torch.cat(parallel.gather(sums))


@once_per_job
def _unedited_losses(job: Job) -> Tensor:
    return losses(Subject(job))


def cost(subject: Subject) -> Cost:
    job = subject.job
    rise = losses(subject) - _unedited_losses(job)
    counts = torch.tensor([len(read.at) for read in job.scored])
    mean = float(rise.sum() / counts.sum())
    error = float((rise - mean * counts).norm() / counts.sum())
    return Cost(100 * math.expm1(min(mean, 50)), 100 * error)
