"""Where a model runs."""

import gc
import math
import os
import re
from typing import Any

import torch
lazy from accelerate import dispatch_model, infer_auto_device_map

from ..checkpoint.source import Source
from ..errors import EmbedsurgeonError
from ..progress import size

HEADROOM = 3 * 2**30  # bytes of a GPU kept free for activations, besides room for the heads
FIT_SHARE = 1 / 8  # of the weights' size, kept free for what a fit's backward pass needs
NO_MEMORY = re.compile(
    r"out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc|ALLOC_FAILED|invalid buffer size",
    re.IGNORECASE,
)


def choose(name: str | None) -> torch.device:
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(str(name).lower())
        if device.type == "cuda" and device.index is None and "LOCAL_RANK" in os.environ:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % max(1, torch.cuda.device_count()))
        torch.zeros(1, device=device).item()
    except RuntimeError, AssertionError, ImportError:
        raise EmbedsurgeonError(f"The device {name!r} is not available; use cpu, or leave --device out.") from None
    return device


def for_float64(device: torch.device) -> torch.device:
    return device if device.type == "cuda" else torch.device("cpu")  # Apple GPUs have no float64


def shares_memory(device: torch.device) -> bool:
    """Whether what is put on the device takes the system's own memory."""
    return device.type in ("cpu", "mps")


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an error class for it; the CPU's allocator and mps raise a plain RuntimeError."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(NO_MEMORY.search(str(error)))


def gpu_room(source: Source, device: torch.device, training: bool) -> dict[int, int]:
    """Bytes that the trunk may take on each GPU that it needs: one where that is enough, else the one named or all.

    Refuses a model that does not fit.
    """
    if device.type != "cuda":
        return {}
    gc.collect()  # accelerate's hooks keep an earlier model alive in cycles
    head, itemsize = math.prod(source.head_shape), source.dtype.itemsize
    weights = itemsize * (source.skeleton.num_parameters() - head * (not source.ties))
    graph = 1 + training * FIT_SHARE
    room: dict[int, int] = {}
    for i in range(torch.cuda.device_count()) if device.index is None else [device.index]:
        free = torch.cuda.mem_get_info(i)[0] + torch.cuda.memory_reserved(i) - torch.cuda.memory_allocated(i)
        heads = 0 if room else head * (2 * itemsize + 4)  # the stored one, an edited one, and one in float32
        room[i] = max(0, int((free - HEADROOM - heads) / graph))
    if weights > sum(room.values()):
        raise _too_large(weights, room)
    first = next(iter(room))
    return {first: room[first]} if weights <= room[first] else room


def _too_large(weights: int, room: dict[int, int]) -> EmbedsurgeonError:
    return EmbedsurgeonError(
        f"The model's weights need {size(weights)} of GPU memory and this job leaves {size(sum(room.values()))} for "
        "them; use more GPUs, or --device cpu, which streams the layers from disk."
    )


def move(model: Any, device: torch.device, room: dict[int, int]) -> None:
    """To one accelerator, or spread over the GPUs of `room`."""
    if len(room) < 2:
        model.to(device)
        return
    layout = infer_auto_device_map(model, dict(room), no_split_module_classes=list(model._no_split_modules or ()))
    if not set(layout.values()) <= set(room):
        raise _too_large(sum(p.nbytes for p in model.parameters()), room)
    dispatch_model(model, layout)
