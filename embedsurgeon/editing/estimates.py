"""The memory and time that a job will take, from the model's shape alone."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from ..checkpoint.source import Source
from ..model import kernels
from ..model.network import STREAM_FROM
from .recipe import Recipe
from .subject import Job

WORKING = 2**29  # bytes for activations and blocks of logits on a small model
TOKENS_PER_PAIR = 75  # that a step of the symmetry edit runs for each unit of its batch


def _trunk_size(source: Source) -> int:
    """Parameters outside the embedding and the head."""
    model = source.skeleton
    tables = {id(m.weight) for m in (model.get_input_embeddings(), model.get_output_embeddings())}
    return sum(p.numel() for p in model.parameters() if id(p) not in tables)


def _symmetry_settings(recipes: Sequence[Recipe]) -> list[Any]:
    return [step.settings for recipe in recipes for step in recipe.steps if step.name == "symmetry"]


def runs_model(recipes: Sequence[Recipe], check: bool) -> bool:
    return check or any(recipe.needs("model") for recipe in recipes)


def memory(job: Job, recipes: Sequence[Recipe], check: bool) -> int:
    """Anonymous memory beyond the libraries' own. Mapped weights are left out: the system drops them as it needs."""
    source = job.source
    (rows, width), itemsize = source.head_shape, source.dtype.itemsize
    total, trunk = source.skeleton.num_parameters(), _trunk_size(source)
    needed = WORKING // 2 + itemsize * (rows * width + source.stacked)
    steps = {step.name for recipe in recipes for step in recipe.steps}
    if job.device.type != "cpu":  # an edited trunk's original matrices wait on the host
        return needed + any(recipe.needs("training") for recipe in recipes) * itemsize * trunk // 3
    if not runs_model(recipes, check):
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


def seconds(job: Job, recipes: Sequence[Recipe]) -> float | None:
    """A rough time for recipes with a symmetry edit, on a CPU."""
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
    passes = sum(3 * fit.steps * fit.batch * TOKENS_PER_PAIR for fit in fits)
    passes += job.tokens * (2 if job.ready_corpus else 4)
    return passes * (_trunk_size(job.source) + job.source.head_shape[0] * job.source.head_shape[1] / 4) / rate
