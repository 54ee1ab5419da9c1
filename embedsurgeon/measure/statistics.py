"""The corpus pass, kept on disk, and the additive statistics taken from it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .. import cache
from ..files import replacing, value_hash
from ..progress import progress
from . import devices, parallel
from .encoder import Read
from .head import Head, log_sum_exp_
from .network import Network

CHUNK = 16_384  # tokens sorted by length and run together
LOGITS = 512  # states whose logits are held at once


@dataclass(frozen=True)
class States:
    """This process's share of the final states at the places of some reads: float32 rows in files."""

    paths: tuple[Path, ...]
    reads: Sequence[Read]
    width: int
    device: torch.device

    def __len__(self) -> int:
        return sum(len(read.at) for read in self.reads)

    def __add__(self, other: "States") -> "States":
        return States(self.paths + other.paths, [*self.reads, *other.reads], self.width, self.device)

    def blocks(self, size: int) -> Iterator[Tensor]:
        for path in self.paths:
            with path.open("rb") as file:
                while len(values := np.fromfile(file, np.float32, size * self.width)):
                    yield torch.from_numpy(values).view(-1, self.width).to(self.device)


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
    trunk: Callable[[], AbstractContextManager[Network]],
    fingerprint: str,
    width: int,
    device: torch.device,
    label: str,
) -> States:
    """Runs the trunk over this process's share of `reads`, unless an earlier run left the same states."""
    reads = parallel.share(reads)
    path = cache.entry("states", fingerprint, [value_hash(read.ids, list(read.at)) for read in reads])
    states = States((path,), reads, width, device)
    if not path.exists() or path.stat().st_size != 4 * width * len(states):
        with trunk() as network, replacing(path) as scratch, scratch.open("wb") as file:
            with progress(label, len(reads)) as advance:
                for chunk in chunks(reads):
                    distinct, index = network.states(chunk, advance, len(chunk))
                    file.write(distinct[index].cpu().numpy().data)
            file.flush()
            os.fsync(file.fileno())
    return states


def second_moment(blocks: Iterable[Tensor], width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """E[h h^T] and E[h] in float64, over all processes."""
    wide = devices.for_float64(device)
    sums = torch.zeros(width + 1, width + 1, dtype=torch.float64, device=wide)
    for block in blocks:
        rows = torch.nn.functional.pad(block.to(wide).double(), (0, 1), value=1.0)
        sums.addmm_(rows.T, rows)
    sums = parallel.total(sums.cpu()).to(wide)
    sums /= sums[-1, -1].clamp(min=1).item()
    return sums[:-1, :-1], sums[-1, :-1]


def log_sum_probability(head: Head, blocks: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Each token's probability summed over states [rows], as a logarithm; and each state's log normaliser [n].

    Rare tokens' probabilities underflow float32 on some models, so no probability is formed outside log space.
    """
    parts = [head.select(rows) for rows in head.blocks()]
    log_sum = torch.full((len(head.weight),), -torch.inf, dtype=torch.float64)
    normalisers = [torch.empty(0)]
    room: list[Tensor] = []  # logits wait here for their normaliser; reused, as fresh pages cost as much as the product
    for states in (piece for block in blocks for piece in block.split(LOGITS)):
        if not room or len(room[0]) < len(states):
            room = [states.new_empty(len(states), len(part.weight)) for part in parts]
        held, totals = [logits[: len(states)] for logits in room], []
        for part, kept in zip(parts, held, strict=True):
            kept.copy_(logits := part.logits(states))
            totals.append(log_sum_exp_(logits, 1))
        normaliser = torch.stack(totals).logsumexp(0)
        sums = torch.cat([log_sum_exp_(logits.sub_(normaliser[:, None]), 0) for logits in held])
        log_sum = log_sum.logaddexp(sums.cpu().double())
        normalisers.append(normaliser.cpu())
    return log_sum, torch.cat(normalisers)
