"""What a step is given: the model as the steps before it left it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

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
from .job import Job


@dataclass(frozen=True)
class Draft:
    job: Job
    patch: Patch = field(default_factory=Patch)

    def after(self, patch: Patch) -> "Draft":
        return Draft(self.job, self.patch + patch)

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

    def running(self) -> AbstractContextManager[Network]:
        """The network with this draft's trunk, rounded as it would be saved."""
        return self.job.model.network.using(variant.patched(self.source, self.patch.without(self.source.head)))

    def states(self, reads: Sequence[Read], label: str = "Reading the corpus") -> States:
        model = self.job.model
        fingerprint = value_hash(model.fingerprint, self.patch.without(self.source.head).digest())
        return kept_states(reads, self.running, fingerprint, self.source.head_shape[1], model.device, label)
