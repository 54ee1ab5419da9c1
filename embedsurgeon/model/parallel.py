"""Splitting work over the processes that `torchrun` or `accelerate launch` started. One process needs none of it."""

import atexit
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from ..errors import EmbedsurgeonError

T = TypeVar("T")

_alone = False  # inside `on_first`, where the others are waiting


def join() -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        # Sums cross processes only a few times, so gloo serves GPUs too. The others may wait hours for a fit.
        dist.init_process_group("gloo", timeout=timedelta(days=2))
        atexit.register(dist.destroy_process_group)


def rank_and_count() -> tuple[int, int]:
    together = not _alone and dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if together else (0, 1)


def share(items: Sequence[T]) -> Sequence[T]:
    """This process's part. Parts are contiguous and in rank order."""
    rank, count = rank_and_count()
    return items[len(items) * rank // count : len(items) * (rank + 1) // count]


def gather(value: T) -> list[T]:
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


def on_first(work: Callable[[], T]) -> T:
    """Runs `work` in the first process alone; all get its result, or its refusal.

    Never call it while an exception unwinds: the other processes are waiting somewhere else.
    """
    global _alone
    rank, count = rank_and_count()
    if count == 1:
        return work()
    outcome: list[Any] = [None]
    if rank == 0:
        _alone = True
        try:
            outcome = [work()]
        except EmbedsurgeonError as error:
            outcome = [error]
        finally:
            _alone = False
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], EmbedsurgeonError):
        raise outcome[0]
    return outcome[0]
