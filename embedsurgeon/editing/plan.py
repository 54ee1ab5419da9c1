"""What a job will change and need, and whether it fits: known before any weights are downloaded."""

import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from .. import cache
from ..checkpoint import contents
from ..checkpoint.output import nearest_existing
from ..checkpoint.source import Source
from ..errors import EmbedsurgeonError
from ..model import devices
from ..progress import duration, note, size
from . import estimates
from . import recipe as recipe_file
from .recipe import Recipe
from .subject import Job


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
        if self.seconds and self.seconds > 20:
            note(f"Estimated time: about {duration(self.seconds)}. The quick choice is --recipe counterfactual.")


def make(job: Job, recipes: Sequence[Recipe], outputs: list[Path], check: bool) -> Plan:
    """Refuses a job that cannot fit. `check` says whether the model is run to score it."""
    plan = _estimate(job, recipes, outputs, check)
    _check_disk(plan, job.source)
    _check_memory(plan, job, recipes, check)
    if estimates.runs_model(recipes, check):
        devices.gpu_room(job.source, job.device, job.model.training)
    return plan


def free_memory() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which the system's figure ignores
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))  # each of torchrun's processes holds a model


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
        pairs=forms and [pair.label for pair in job.pairs.tokens(job.model.encoder, forms)[0]],
        download=0 if source.downloaded else weights,
        memory=estimates.memory(job, recipes, check),
        disk=len(outputs) * (weights + others + head_bytes * bool(source.ties)),
        cache=4 * source.head_shape[1] * tokens * passes,
        seconds=estimates.seconds(job, recipes),
    )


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
    checks = (True, False) if plan.outputs else (check,)  # `eval` has no --no-check
    lighter = (
        f"--recipe {name}{'' if checked else ' --no-check'} would fit"
        for name in (("counterfactual", "concept") if recipes else ())
        for checked in checks
        if estimates.memory(job, [recipe_file.load(name)], checked) <= free
    )
    remedy = next(lighter, "use a larger machine")
    raise EmbedsurgeonError(f"This job needs about {size(plan.memory)} of memory and {size(free)} is free; {remedy}.")
