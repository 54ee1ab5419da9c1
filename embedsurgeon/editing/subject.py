"""What a step is given: the model as the earlier steps left it, and the job's inputs."""

import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .. import defaults
from ..attributes.pairs import Pairs
from ..checkpoint.patch import BLOCK, Patch
from ..checkpoint.source import Source
from ..files import value_hash
from ..model import corpus as corpora
from ..model.encoder import Read
from ..model.head import Head
from ..model.model import Model
from ..model.network import Network
from ..model.states import States, kept_states

T = TypeVar("T")

VALIDATION_POSITIONS = 6144


@dataclass(eq=False)
class Job:
    """Shared by all steps of all recipes in one command. The model is loaded when a step first asks."""

    model: Model
    pairs: Pairs
    ready_corpus: corpora.Corpus | None = None  # from a file or WikiDPR; None where the model writes its own
    tokens: int = defaults.TOKENS
    seed: int = 0
    budget: float = defaults.MAX_PERPLEXITY_INCREASE  # per cent of perplexity
    sentences: Pairs | None = None  # a user's sentence pairs, for attention guidance

    @property
    def source(self) -> Source:
        return self.model.source

    @property
    def device(self) -> torch.device:
        return self.model.device

    @cached_property
    def corpus(self) -> corpora.Corpus:
        return self.ready_corpus or corpora.sampled(self.model, self.tokens, self.seed)

    @cached_property
    def reads(self) -> list[Read]:
        """One for each window of the corpus."""
        encoder, rng = self.model.encoder, random.Random(self.seed)
        return [encoder.predict(ids, encoder.readable(range(len(ids)), rng)) for ids in self.corpus.windows]

    @cached_property
    def cut(self) -> int:
        """Steps that choose a strength fit on the windows before this one. The rest, at most a quarter, validate."""
        count, positions = len(self.reads) - 1, len(self.reads[-1].at)
        while positions < VALIDATION_POSITIONS and 4 * (count - 1) >= 3 * len(self.reads):
            count -= 1
            positions += len(self.reads[count].at)
        return count

    @property
    def fitting(self) -> list[Read]:
        return self.reads[: self.cut]

    @property
    def validation(self) -> list[Read]:
        return self.reads[self.cut :]

    @cached_property
    def scored(self) -> list[Read]:
        """The validation text as perplexity is measured on it. One masking would score too few tokens."""
        if not self.source.masked:
            return self.validation
        passes = (list(self.model.encoder.predict_all(ids))[::2] for ids in self.corpus.windows[self.cut :])
        return [read for reads in passes for read in reads if read.at]


def once_per_job(work: Callable[[Job], T]) -> Callable[[Job], T]:
    """For what one step works out and another can use. It is kept as long as the job is."""
    found: WeakKeyDictionary[Job, T] = WeakKeyDictionary()

    @wraps(work)
    def remembered(job: Job) -> T:
        if job not in found:
            found[job] = work(job)
        return found[job]

    return remembered


@dataclass(frozen=True)
class Subject:
    job: Job
    patch: Patch = field(default_factory=Patch)

    def after(self, patch: Patch) -> "Subject":
        return dataclasses.replace(self, patch=self.patch + patch)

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

    def trunk_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The changed tensors below the head, rounded as they would be saved."""
        for name in self.patch.without(self.source.head).changes:
            yield name, self.patch.merged(name, self.source.tensor(name))

    @contextmanager
    def trunk(self) -> Iterator[Network]:
        with self.job.model.network.using(self.trunk_tensors()):
            yield self.job.model.network

    @property
    def fingerprint(self) -> str:
        return value_hash(self.job.model.fingerprint, self.patch.without(self.source.head).digest())

    def states(self, reads: Sequence[Read], label: str = "Reading the corpus") -> States:
        return kept_states(reads, self.trunk, self.fingerprint, self.source.head_shape[1], self.job.device, label)


class Outcome(NamedTuple):
    patch: Patch
    report: dict[str, Any]  # for the manifest; its "summary" is a sentence for people
