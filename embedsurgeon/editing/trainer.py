"""The one training loop. It runs in the first process alone, and takes up an interrupted fit where it stopped."""

import io
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import cache
from ..model import parallel
from ..progress import note, progress

SAVE_EVERY = 20  # seconds


@dataclass(frozen=True)
class Fit[T]:
    optimiser: torch.optim.Optimizer
    steps: int
    loss: Callable[[int], Tensor]  # of one step, counted from 0
    result: Callable[[], T]
    rate: Callable[[int], float] | None = None  # for each step
    clip: float | None = None  # the gradient's largest norm
    float16: bool = False  # whose small gradients would underflow unscaled
    key: Sequence[object] | None = None  # all that decides the fit; without one, no progress is saved


def train[T](label: str, prepared: AbstractContextManager[Fit[T]]) -> T:
    """Every process gets the result."""

    def work() -> T:
        with prepared as fit:
            with torch.enable_grad():
                _loop(label, fit)
            return fit.result()

    return parallel.on_first(work)


def _loop(label: str, fit: Fit[Any]) -> None:
    optimiser = fit.optimiser
    parameters = optimiser.param_groups[0]["params"]
    scaler = torch.amp.GradScaler(parameters[0].device.type, 1024, enabled=fit.float16)
    parts: list[Any] = [torch.nn.ParameterList(parameters), optimiser, scaler]
    saved = cache.Entry.of("fit", *fit.key) if fit.key else None
    done = 0
    if saved and (content := saved.read()):
        done, *states = torch.load(io.BytesIO(content), "cpu", weights_only=True)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        note(f"Resuming the fit after step {done} of {fit.steps}.")
    last_saved = time.monotonic()
    with progress(label, fit.steps - done) as advance:
        for step in range(done, fit.steps):
            optimiser.zero_grad()
            scaler.scale(fit.loss(step)).backward()
            scaler.unscale_(optimiser)
            if fit.clip:
                torch.nn.utils.clip_grad_norm_(parameters, fit.clip)
            if fit.rate:
                optimiser.param_groups[0]["lr"] = fit.rate(step)
            scaler.step(optimiser)
            scaler.update()
            if saved and (step + 1 == fit.steps or time.monotonic() - last_saved >= SAVE_EVERY):
                torch.save([step + 1, *(part.state_dict() for part in parts)], buffer := io.BytesIO())
                saved.write(buffer.getvalue())
                last_saved = time.monotonic()
            advance(1)
