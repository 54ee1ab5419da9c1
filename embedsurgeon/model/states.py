"""The corpus pass: the trunk's final states, kept on disk."""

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
from . import parallel
from .encoder import Read
from .network import Network

CHUNK = 16_384  # tokens sorted by length and run together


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
                    file.writelines(distinct[part].cpu().numpy().data for part in index.split(1024) if len(part))
                    del distinct  # before the next chunk's are made
            file.flush()
            os.fsync(file.fileno())
    return states
