"""What a step is given: the model as the steps before it left it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ..checkpoint.patch import BLOCK, Patch
from ..checkpoint.source import Source
from ..files import value_hash
from ..model import variant
from ..model.encoder import Read
from ..model.head import Head
from ..model.network import Network
from ..model.states import States, kept_states
from .job import Job, once_per_job

GENERAL = 0.25  # the share of general text in a moment, beside the corpus
RIDGE = 1e-3  # of the states' mean variance


@once_per_job
def _moments(_: Job) -> dict[str, Tensor]:
    return {}


@dataclass(frozen=True)
class Draft:
    job: Job
    patch: Patch = field(default_factory=Patch)
    tied: bool = False  # whether the head and the input embedding stay one matrix, which takes the changes of both

    def after(self, patch: Patch) -> Draft:
        patch = patch.shared(self.source.embedding, self.source.head) if self.tied else patch
        return Draft(self.job, self.patch + patch, self.tied)

    @property
    def source(self) -> Source:
        return self.job.source

    def rows(self, rows: slice | Tensor) -> Tensor:
        """Rows of the head in float32, unrounded. Loads no model."""
        return self.patch.exact(self.source.head, self.source.tensor(self.source.head), rows)

    def token_rows(self, size: int = BLOCK) -> Iterator[tuple[slice, Tensor]]:
        """The head without its padding, a block at a time."""
        for start in range(0, self.source.vocabulary, size):
            rows = slice(start, min(start + size, self.source.vocabulary))
            yield rows, self.rows(rows)

    def head(self, dtype: torch.dtype | None = None) -> Head:
        """By default rounded as it would be saved."""
        name = self.source.head
        return self.job.model.network.head.with_weight(self.patch.merged(name, self.source.tensor(name), dtype))

    @contextmanager
    def running(self, quick: bool = True) -> Iterator[Network]:
        """The network with this draft's trunk, rounded as it would be saved."""
        network = self.job.model.network
        with network.quick(quick), network.using(variant.patched(self.source, self.patch.without(self.source.head))):
            yield network

    def states(self, reads: Sequence[Read], label: str = "Reading the corpus") -> States:
        model, quick = self.job.model, self.job.model.in_bfloat16
        fingerprint = value_hash(model.fingerprint, self.patch.without(self.source.head).digest(), quick)
        running = partial(self.running, quick)
        return kept_states(reads, running, fingerprint, self.source.head_shape[1], model.device, label)

    def text_moment(self) -> Tensor:
        """E[h h^T] on ordinary text, kept positive definite. It prices a change to a row of the head."""
        known, trunk = _moments(self.job), self.patch.without(self.source.head).digest()
        if trunk not in known:
            known.clear()  # steps move on, and each is large
            known[trunk] = self._text_moment()
        return known[trunk]

    def _text_moment(self) -> Tensor:
        own, general = (self.states(text.fitting).moments() for text in (self.job.corpus, self.job.general))
        moment, mean = (torch.lerp(ours, theirs, GENERAL) for ours, theirs in zip(own, general, strict=True))
        return moment + RIDGE * (moment.trace() - mean @ mean) / len(mean) * torch.eye(len(mean)).to(moment)
