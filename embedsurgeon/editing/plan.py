"""What a job will change and need, and whether it fits: known before any weights are downloaded."""

import logging
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from .. import cache
from ..checkpoint import contents, lora
from ..checkpoint.output import nearest_existing
from ..checkpoint.patch import Patch
from ..checkpoint.source import Source
from ..errors import EmbedsurgeonError
from ..model import devices, kernels, structure
from ..model.network import STREAM_FROM
from ..progress import duration, note, size
from . import recipe as recipe_file
from .job import Job
from .recipe import Recipe, needs
from .step import Forecast

WORKING = 2**29  # bytes for activations and blocks of logits on a small model
ADAPTER_RANK = 64  # taken for every matrix, to estimate an adapter's size
LIGHTER = ("counterfactual", "concept")  # recipes to suggest, the more thorough first


@dataclass(frozen=True)
class Plan:
    outputs: list[Path]
    tensors: list[str]  # that change
    pairs: list[str] | None  # usable; None where no step reads them as tokens
    download: int  # bytes, as are the next three
    memory: int
    disk: int
    cache: int
    seconds: float | None  # a rough time, where the job is a long one on a CPU

    def announce(self) -> None:
        if self.seconds and self.seconds > 60:
            note(f"Estimated time: about {duration(self.seconds)}.", logging.INFO)


def make(job: Job, recipes: Sequence[Recipe], outputs: list[Path], check: bool, adapter: bool = False) -> Plan:
    """Refuses a job that cannot fit. `check` says whether the model is run to score it."""
    source, forecasts, needed = job.source, _forecasts(job, recipes), needs(recipes)
    if adapter:
        _require_low_rank(job, recipes)
    rows, width = source.head_shape
    weights = _weight_bytes(source)
    others = sum((source.folder / name).stat().st_size for name in contents.companions(source.files))
    tokens = job.corpus.record["tokens"] if job.corpus.text else job.inputs.tokens
    passes = len(needed & {"corpus", "training"}) if "corpus" in needed else 0  # a fit changes the trunk
    tensors = list(dict.fromkeys(name for forecast in forecasts for name in forecast.tensors))
    copy = weights + others + source.dtype.itemsize * rows * width * bool(source.ties)
    plan = Plan(
        outputs=outputs,
        tensors=tensors,
        pairs=next((forecast.pairs for forecast in forecasts if forecast.pairs), None),
        download=0 if source.downloaded else weights,
        memory=_memory(job, recipes, check),
        disk=len(outputs) * (_adapter_bytes(source, tensors) if adapter else copy),
        cache=4 * width * tokens * passes,
        seconds=_seconds(job, sum(forecast.tokens for forecast in forecasts), tokens),
    )
    _check_disk(plan, source)
    _check_memory(plan, job, recipes, check)
    if check or "model" in needed:
        devices.gpu_room(source, job.model.device, job.model.training)
    return plan


def free_memory() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which the system's figure ignores
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))  # each of torchrun's processes holds a model


def _forecasts(job: Job, recipes: Sequence[Recipe]) -> list[Forecast]:
    return [step.forecast(job) for recipe in recipes for step in recipe.steps]


def _require_low_rank(job: Job, recipes: Sequence[Recipe]) -> None:
    for recipe in recipes:
        if any(forecast.dense for forecast in _forecasts(job, [recipe])):
            raise EmbedsurgeonError(
                f"The recipe {recipe.name} makes a dense change, which no adapter can hold; use --format checkpoint."
            )


def _adapter_bytes(source: Source, tensors: Sequence[str]) -> int:
    """On the high side, since the steps choose their ranks as they run."""
    own = lora.whole(source, Patch()).changes.values()  # refuses an adapter that cannot be added to
    held = sum(c.left.nbytes + c.right.nbytes for changes in own for c in changes if c.right is not None)
    return held + 4 * ADAPTER_RANK * sum(sum(source.skeleton.get_parameter(name).shape) for name in tensors)


def _weight_bytes(source: Source) -> int:
    if source.downloaded:
        return sum((source.folder / name).stat().st_size for name in source.weight_files)
    listed = sum(source.snapshot.sizes.get(name, 0) for name in source.weight_files) if source.snapshot else 0
    return listed or source.dtype.itemsize * source.skeleton.num_parameters()


def _memory(job: Job, recipes: Sequence[Recipe], check: bool) -> int:
    """Anonymous memory beyond the libraries' own. Mapped weights are left out: the system drops them as it needs."""
    source, device, needed = job.source, job.model.device, needs(recipes)
    (rows, width), itemsize = source.head_shape, source.dtype.itemsize
    total, trunk = source.skeleton.num_parameters(), structure.trunk_size(source.skeleton)
    writing = WORKING // 2 + itemsize * (rows * width + source.stacked)
    if not check and "model" not in needed:
        return writing
    if not devices.shares_memory(device):  # an edited trunk's original matrices wait on the host
        return writing + (itemsize * trunk // 3 if "training" in needed else 0)
    if device.type != "cpu":
        loaded = itemsize * total
    elif total <= STREAM_FROM:
        loaded = 4 * total + 4 * trunk * kernels.NATIVE_BFLOAT16  # with a bfloat16 copy for each direction
    else:  # one layer at a time
        loaded = 4 * trunk // max(1, len(structure.layers(source.skeleton))) + 2**18 * width
    phases = [forecast.memory for forecast in _forecasts(job, recipes)]
    if "corpus" in needed:
        phases.append(4 * rows * (width + 512) + 64 * width**2)
    if check or ("corpus" in needed and not job.corpus.text):
        phases.append(4 * rows * width + min(2**31, 8 * total))  # sampling's keys and values
    return writing + WORKING + loaded + max(phases, default=0)


def _seconds(job: Job, step_tokens: int, corpus_tokens: int) -> float | None:
    """A rough time on a CPU, where the steps have work of their own to do."""
    if not step_tokens or job.model.device.type != "cpu":
        return None
    matrix = torch.ones(1024, 1024)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        kernels.linear(matrix, matrix)
        times.append(time.perf_counter() - start)
    rate = 0.7 * 1024**3 / min(times)  # parameters times tokens a second; small batches fall short of the peak
    rate *= 2 if kernels.NATIVE_BFLOAT16 else 1
    tokens = step_tokens + corpus_tokens * (2 if job.corpus.text else 4)
    rows, width = job.source.head_shape
    return tokens * (structure.trunk_size(job.source.skeleton) + rows * width / 4) / rate


def _check_disk(plan: Plan, source: Source) -> None:
    cache_folder = cache.folder() if plan.cache else Path()  # not created for a job that keeps nothing
    fewer = "fewer recipes at a time, or " if plan.outputs[1:] else ""
    uses = [
        (source.folder, plan.download, "the download", "a larger disk for HF_HOME"),
        (cache_folder, plan.cache, "the cache", "fewer --tokens, or move EMBEDSURGEON_CACHE"),
        *((out.parent, plan.disk, "the output", f"{fewer}a larger disk for --output") for out in plan.outputs[:1]),
    ]
    disks = defaultdict(list)  # they may share one
    for place, needed, purpose, remedy in uses:
        if needed:
            place = nearest_existing(place)
            disks[place.stat().st_dev].append((needed, purpose, remedy, place))
    for parts in disks.values():
        _, _, remedy, place = max(parts)
        if sum(part[0] for part in parts) > (free := shutil.disk_usage(place).free):
            needs = " and ".join(f"{size(needed)} of disk for {purpose}" for needed, purpose, *_ in parts)
            raise EmbedsurgeonError(
                f"This job needs {needs}, and {size(free)} is free at {place}; make room, or use {remedy}."
            )


def _check_memory(plan: Plan, job: Job, recipes: Sequence[Recipe], check: bool) -> None:
    if plan.memory <= (free := free_memory()):
        return
    remedy = _lighter(job, free, (True, False) if plan.outputs else (check,)) if recipes else None
    raise EmbedsurgeonError(
        f"This job needs about {size(plan.memory)} of memory and {size(free)} is free; "
        f"{remedy or 'use a larger machine'}."
    )


def _lighter(job: Job, free: int, checks: Sequence[bool]) -> str | None:
    for name in LIGHTER:
        for check in checks:
            with suppress(EmbedsurgeonError):  # that recipe cannot take this input
                if _memory(job, [recipe_file.load(name)], check) <= free:
                    return f"--recipe {name}{'' if check else ' --no-check'} would fit"
    return None
