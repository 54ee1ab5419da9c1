"""Where a model runs."""

import os
from typing import Any

import torch

from ..errors import EmbedsurgeonError
from ..progress import size

HEADROOM = 3 * 2**30  # bytes of a GPU kept free for activations, besides room for the heads


def choose(name: str | None) -> torch.device:
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(str(name).lower())
        if device.type == "cuda" and device.index is None and "LOCAL_RANK" in os.environ:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % max(1, torch.cuda.device_count()))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError):
        raise EmbedsurgeonError(f"The device {name!r} is not available; use cpu, or leave --device out.") from None
    return device


def for_float64(device: torch.device) -> torch.device:
    return device if device.type == "cuda" else torch.device("cpu")  # Apple GPUs have no float64


def gpu_room(device: torch.device, head_bytes: int) -> dict[int, int]:
    """Bytes free for the trunk on each GPU that may be used: the one named, or all of them."""
    indices = range(torch.cuda.device_count()) if device.index is None else [device.index]
    room = {}
    for i in indices:
        free = torch.cuda.mem_get_info(i)[0] + torch.cuda.memory_reserved(i) - torch.cuda.memory_allocated(i)
        room[i] = max(0, free - HEADROOM - (4 * head_bytes if i == indices[0] else 0))
    return room


def too_large(needed: int, room: dict[int, int]) -> EmbedsurgeonError:
    return EmbedsurgeonError(
        f"The model needs {size(needed)} of GPU memory and {size(sum(room.values()))} is free; "
        "use more GPUs, or --device cpu, which streams the layers from disk."
    )


def place(model: Any, device: torch.device, head_bytes: int) -> None:
    """Moves the model to one accelerator, or spreads it over several GPUs where one is too small."""
    needed = sum(p.nbytes for p in model.parameters())
    room = gpu_room(device, head_bytes) if device.type == "cuda" else {0: needed}
    if needed <= next(iter(room.values())):
        model.to(device)
        return
    from accelerate import dispatch_model, infer_auto_device_map

    layout = infer_auto_device_map(model, room, no_split_module_classes=list(model._no_split_modules or ()))
    if not set(layout.values()) <= set(room):
        raise too_large(needed, room)
    dispatch_model(model, layout)
