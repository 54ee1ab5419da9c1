"""Splitting work over the processes that `torchrun` or `accelerate launch` started. One process needs none of it."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..errors import EmbedsurgeonError

PATIENCE = timedelta(days=2)  # the others may wait hours for a fit

_together = False  # whether collectives reach other processes
_calls = itertools.count()


@cache
def _rendezvous() -> tuple[Any, int, int]:
    return next(dist.rendezvous("env://", timeout=PATIENCE))


@contextmanager
def joined() -> Iterator[None]:
    """Shares the work of the block. A caller that has a process group of its own keeps it, and works alone."""
    global _together
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield
        return
    store, rank, size = _rendezvous()
    own_keys = dist.PrefixStore(f"embedsurgeon-{next(_calls)}", store)
    # Sums cross processes only a few times, so gloo serves GPUs too.
    dist.init_process_group("gloo", timeout=PATIENCE, world_size=size, rank=rank, store=own_keys)
    _together = True
    try:
        yield
    finally:
        _together = False
        dist.destroy_process_group()


def rank_and_count() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if _together else (0, 1)


def share[T](items: Sequence[T]) -> Sequence[T]:
    """This process's part. Parts are contiguous and in rank order."""
    rank, count = rank_and_count()
    return items[len(items) * rank // count : len(items) * (rank + 1) // count]


def gather[T](value: T) -> list[T]:
    """Every process's value, in rank order. Tensors must be on the CPU."""
    count = rank_and_count()[1]
    values: list[Any] = [value] * count
    if count > 1:
        dist.all_gather_object(values, value)
    return values


def total(values: Tensor) -> Tensor:
    """The sum over all processes, in place. The tensor must be on the CPU."""
    if rank_and_count()[1] > 1:
        dist.all_reduce(values)
    return values


def on_first[T](work: Callable[[], T]) -> T:
    """Runs `work` in the first process alone; all get its result, or its refusal.

    Never call it while an exception unwinds: the other processes are waiting somewhere else.
    """
    global _together
    rank, count = rank_and_count()
    if count == 1:
        return work()
    outcome: list[Any] = [None]
    if rank == 0:
        _together = False
        try:
            outcome = [work()]
        except EmbedsurgeonError as error:
            outcome = [error]
        finally:
            _together = True
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], EmbedsurgeonError):
        raise outcome[0]
    return outcome[0]
