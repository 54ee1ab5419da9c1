"""What a job will change and need, known before any weights are downloaded."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from . import cache
from . import recipe as recipe_file
from .checkpoint import contents
from .checkpoint.output import nearest_existing
from .checkpoint.source import Source
from .errors import EmbedsurgeonError
from .measure import devices, kernels
from .measure.network import STREAM_FROM
from .progress import duration, note, size
from .recipe import Recipe
from .steps.subject import Job

WORKING = 2**29  # bytes for activations and blocks of logits on a small model
TOKENS_PER_PAIR = 75  # that a step of the symmetry edit runs for each unit of its batch


@dataclass(frozen=True)
class Plan:
    outputs: list[Path]
    tensors: list[str]  # that change
    pairs: list[str] | None  # usable; None where no step reads them as tokens
    download: int  # bytes, as are the next three
    memory: int
    disk: int
    cache: int
    seconds: float | None  # a rough time for the symmetry edit, on a CPU

    def announce(self) -> None:
        if self.seconds and self.seconds > 20:
            note(f"Estimated time: about {duration(self.seconds)}. The quick choice is --recipe counterfactual.")


def make(job: Job, recipes: Sequence[Recipe], outputs: list[Path], check: bool) -> Plan:
    """Refuses a job that cannot fit. `check` says whether the model is run to score it."""
    plan = _estimate(job, recipes, outputs, check)
    _refuse_if_too_large(plan, job, recipes, check)
    return plan


def _trunk_size(source: Source) -> int:
    """Parameters outside the embedding and the head."""
    model = source.skeleton
    tables = {id(m.weight) for m in (model.get_input_embeddings(), model.get_output_embeddings())}
    return sum(p.numel() for p in model.parameters() if id(p) not in tables)


def _symmetry_settings(recipes: Sequence[Recipe]) -> list[Any]:
    return [step.settings for recipe in recipes for step in recipe.steps if step.name == "symmetry"]


def memory(job: Job, recipes: Sequence[Recipe], check: bool) -> int:
    """Anonymous memory beyond the libraries' own. Mapped weights are left out: the system drops them as it needs."""
    source = job.source
    (rows, width), itemsize = source.head_shape, source.dtype.itemsize
    total, trunk = source.skeleton.num_parameters(), _trunk_size(source)
    needed = WORKING // 2 + itemsize * (rows * width + source.stacked)
    steps = {step.name for recipe in recipes for step in recipe.steps}
    if job.device.type != "cpu":  # an edited trunk's original matrices wait on the host
        return needed + any(recipe.needs("training") for recipe in recipes) * itemsize * trunk // 3
    if not (check or any(recipe.needs("model") for recipe in recipes)):
        return needed
    layers = source.config.get_text_config().num_hidden_layers
    needed += WORKING + (4 * total if total <= STREAM_FROM else 4 * trunk // layers + 2**18 * width)
    phases = [0]
    if any(recipe.needs("corpus") for recipe in recipes):
        phases += [4 * rows * (width + 512) + 64 * width**2, 0 if job.ready_corpus else 4 * rows * width + 2**31]
    for fit in _symmetry_settings(recipes):  # the merged matrices, and the activations that the backward pass needs
        phases.append(itemsize * trunk // 3 + 16 * TOKENS_PER_PAIR * fit.batch * trunk // width)
    if "attention" in steps:
        phases.append(4 * total + 12 * trunk + 4 * trunk * len(recipes))
    return needed + max(phases)


def free_memory() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which the system's figure ignores
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))  # each of torchrun's processes holds a model


def _seconds(job: Job, recipes: Sequence[Recipe]) -> float | None:
    fits = _symmetry_settings(recipes)
    if not fits or job.device.type != "cpu":
        return None
    matrix = torch.ones(1024, 1024)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        kernels.linear(matrix, matrix)
        times.append(time.perf_counter() - start)
    rate = 0.7 * 1024**3 / min(times)  # parameters times tokens a second; small batches fall short of the peak
    passes = sum(3 * fit.steps * fit.batch * TOKENS_PER_PAIR for fit in fits) + job.tokens * (
        2 if job.ready_corpus else 4
    )
    return passes * (_trunk_size(job.source) + job.source.head_shape[0] * job.source.head_shape[1] / 4) / rate


def _estimate(job: Job, recipes: Sequence[Recipe], outputs: list[Path], check: bool) -> Plan:
    source = job.source
    steps = [step for recipe in recipes for step in recipe.steps]
    forms = next((step.settings.forms for step in steps if "pair tokens" in step.method.NEEDS), None)
    head_bytes = source.dtype.itemsize * source.head_shape[0] * source.head_shape[1]
    if source.downloaded:
        weights = sum((source.folder / name).stat().st_size for name in source.weight_files)
    else:
        listed = source.snapshot.sizes if source.snapshot else {}
        weights = (
            sum(listed.get(name, 0) for name in source.weight_files)
            or source.dtype.itemsize * source.skeleton.num_parameters()
        )
    others = sum((source.folder / name).stat().st_size for name in contents.companions(source.files))
    passes = max((recipe.needs("corpus") * (1 + recipe.needs("training")) for recipe in recipes), default=0)
    tokens = job.ready_corpus.record["tokens"] if job.ready_corpus else job.tokens
    return Plan(
        outputs=outputs,
        tensors=list(dict.fromkeys(name for step in steps for name in step.method.tensors(source, step.settings))),
        pairs=forms and [pair.label for pair in job.pairs.tokens(source.encoder, forms)[0]],
        download=0 if source.downloaded else weights,
        memory=memory(job, recipes, check),
        disk=len(outputs) * (weights + others + head_bytes * bool(source.ties)),
        cache=4 * source.head_shape[1] * tokens * passes,
        seconds=_seconds(job, recipes),
    )


def _refuse_if_too_large(plan: Plan, job: Job, recipes: Sequence[Recipe], check: bool) -> None:
    source = job.source
    fewer = "fewer recipes at a time, or " if plan.outputs[1:] else ""
    uses = [
        (source.folder, plan.download, "the download", "a larger disk for HF_HOME"),
        (
            cache.folder() if plan.cache else Path(),
            plan.cache,
            "the cache",
            "fewer --tokens, or move EMBEDSURGEON_CACHE",
        ),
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
    if plan.memory > (free := free_memory()):
        checks = (True, False) if plan.outputs else (check,)  # `eval` has no --no-check
        lighter = [(name, checked) for name in ("counterfactual", "concept") if recipes for checked in checks]
        fitting = [(n, c) for n, c in lighter if memory(job, [recipe_file.load(n)], c) <= free]
        remedy = (
            f"--recipe {fitting[0][0]}{'' if fitting[0][1] else ' --no-check'} would fit"
            if fitting
            else "use a larger machine"
        )
        raise EmbedsurgeonError(
            f"This job needs about {size(plan.memory)} of memory and {size(free)} is free; {remedy}."
        )
    if check or any(recipe.needs("model") for recipe in recipes):
        devices.gpu_room(source, job.device, job.training)
