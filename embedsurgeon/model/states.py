"""The corpus pass: the trunk's final states, kept on disk.

Each process holds the states of its own share of the reads. Every method that returns a figure combines all shares,
so that callers need not think of processes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import cache
from ..files import value_hash
from ..progress import progress
from . import devices, parallel
from .encoder import Read
from .head import LOGITS, Head
from .network import Network

CHUNK = 16_384  # tokens sorted by length and run together
BLOCK = 2048  # states in memory at once


class Averages(NamedTuple):
    log_probability: Tensor  # [tokens]: the logarithm of each token's mean probability
    state: Tensor  # [width]
    normalisers: Tensor  # the log normaliser of each state that this process holds


@dataclass(frozen=True)
class States:
    """The final states at the places of some reads: float32 rows in files."""

    files: tuple[tuple[cache.Entry, int], ...]  # and how many rows each has
    reads: Sequence[Read]
    width: int
    device: torch.device

    def __len__(self) -> int:
        return sum(rows for _, rows in self.files)

    def __add__(self, other: States) -> States:
        return States(self.files + other.files, [*self.reads, *other.reads], self.width, self.device)

    @property
    def targets(self) -> Tensor:
        return torch.tensor([token for read in self.reads for token in read.targets], dtype=torch.long)

    def blocks(self, size: int = BLOCK) -> Iterator[Tensor]:
        for entry, rows in self.files:
            with entry.path.open("rb") as file:
                for start in range(0, rows, size):
                    values = np.fromfile(file, np.float32, min(size, rows - start) * self.width)
                    yield torch.from_numpy(values).view(-1, self.width).to(self.device)

    def _mapped(self, measure: Callable[[Tensor, slice], Tensor], size: int) -> Iterator[tuple[slice, Tensor]]:
        part = slice(0, 0)
        for block in self.blocks(size):
            part = slice(part.stop, part.stop + len(block))
            yield part, measure(block, part).cpu()

    def each(self, measure: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """[places, ...]. `measure` gets a block of states, and where it lies among this process's."""
        shares = parallel.gather([values for _, values in self._mapped(measure, 4 * BLOCK)])
        return torch.cat([values for share in shares for values in share])

    def whole(self) -> Tensor:
        """[places, width] on the CPU, for reads that are few enough to hold at once."""
        return self.each(lambda block, _: block)

    def by_read(self, measure: Callable[[Tensor, slice], Tensor], shape: tuple[int, ...]) -> Tensor:
        """[reads, *shape]: `each`, summed over every read's places in float64."""
        owner = torch.repeat_interleave(torch.tensor([len(read.at) for read in self.reads], dtype=torch.long))
        sums = torch.zeros(len(self.reads), *shape, dtype=torch.float64)
        for part, values in self._mapped(measure, LOGITS):
            sums.index_add_(0, owner[part], values)
        return torch.cat(parallel.gather(sums))

    def moments(self, blocks: Iterable[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """E[h h^T] and E[h] in float64; or those of `blocks` that were made from these states."""
        wide = devices.for_float64(self.device)
        sums = torch.zeros(self.width + 1, self.width + 1, dtype=torch.float64, device=wide)
        for block in self.blocks() if blocks is None else blocks:
            rows = torch.nn.functional.pad(block.to(wide).double(), (0, 1), value=1.0)
            sums.addmm_(rows.T, rows)
        sums = parallel.total(sums.cpu()).to(wide)
        sums /= sums[-1, -1].clamp(min=1).item()
        return sums[:-1, :-1], sums[-1, :-1]

    def averages(self, head: Head) -> Averages:
        state_sum = torch.zeros(self.width, dtype=torch.float64)

        def blocks() -> Iterator[Tensor]:
            with progress("Averaging probabilities", len(self)) as advance:
                for block in self.blocks(LOGITS):
                    state_sum.add_(block.cpu().double().sum(0))
                    yield block
                    advance(len(block))

        log_sum, normalisers = head.log_sum_probability(blocks())
        count = int(parallel.total(torch.tensor(len(self))))
        log_mean = torch.stack(parallel.gather(log_sum)).logsumexp(0) - math.log(count)
        return Averages(log_mean, parallel.total(state_sum) / count, normalisers)


def chunks(reads: Iterable[Read], tokens: int = CHUNK) -> Iterator[list[Read]]:
    """Runs of reads with about that many tokens. A read that nearly repeats the one before stays with it."""
    chunk: list[Read] = []
    held = 0
    for read in reads:
        opening = read.at[0] + 1 if len(read.at) else 0
        repeats = bool(chunk) and opening > 1 and chunk[-1].ids[:opening] == read.ids[:opening]
        if held >= (2 * tokens if repeats else tokens):
            yield chunk
            chunk, held = [], 0
        chunk.append(read)
        held += len(read.ids) - (opening - 1) * repeats
    if chunk:
        yield chunk


@torch.no_grad()
def kept_states(
    reads: Sequence[Read],
    running: Callable[[], AbstractContextManager[Network]],
    fingerprint: str,
    width: int,
    device: torch.device,
    label: str,
) -> States:
    """Runs the trunk over this process's share of `reads`, unless an earlier run left the same states."""
    reads = parallel.share(reads)
    entry = cache.Entry.of("states", fingerprint, [value_hash(read.ids, list(read.at)) for read in reads])
    if not entry.is_intact():
        with running() as network, entry.writing() as write, progress(label, len(reads)) as advance:
            for chunk in chunks(reads):
                distinct, index = network.states(chunk, advance, len(chunk))
                for part in index.split(1024):
                    write(distinct[part].cpu().flatten().numpy().data)
                del distinct  # before the next chunk's are made
    return States(((entry, sum(len(read.at) for read in reads)),), reads, width, device)
