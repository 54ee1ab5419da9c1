"""Checks a job's inputs, then takes recipes through their steps."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import defaults, tables
from ..attributes import pairs as word_pairs
from ..checkpoint.patch import Patch
from ..checkpoint.source import Source
from ..errors import EmbedsurgeonError
from ..files import StrPath, file_hash
from ..model import corpus as corpora
from ..model import parallel
from ..model.model import Model
from .recipe import Recipe, Step
from .subject import Job, Subject

WHOLE = (int, "whole number")
KINDS: dict[str, tuple[Any, str]] = {"tokens": WHOLE, "seed": WHOLE, "max_perplexity_increase": (int | float, "number")}


class Inputs(NamedTuple):
    """As the user gave them; None stands for the default."""

    corpus: StrPath | None = None
    tokens: int | None = None
    pairs: StrPath | None = None
    sentences: StrPath | None = None
    seed: int | None = None
    max_perplexity_increase: float | None = None


class Edit(NamedTuple):
    recipe: Recipe
    patch: Patch
    reports: list[dict[str, Any]]


def prepare(source: Source, recipes: Sequence[Recipe], inputs: Inputs, device: torch.device) -> Job:
    """Refuses whatever can be known to fail without the weights."""
    for option, value in inputs._asdict().items():
        kind, name = KINDS.get(option, (str | os.PathLike, "path"))
        if value is not None and not isinstance(value, kind):
            raise EmbedsurgeonError(f"{option} is a {type(value).__name__}; give a {name}.")
    tokens = defaults.TOKENS if inputs.tokens is None else inputs.tokens
    budget = inputs.max_perplexity_increase
    budget = defaults.MAX_PERPLEXITY_INCREASE if budget is None else budget
    seed = inputs.seed or 0
    if not corpora.FEWEST_TOKENS <= tokens <= corpora.MOST_TOKENS:
        raise EmbedsurgeonError(f"--tokens is {tokens:,}; give {corpora.FEWEST_TOKENS} to {corpora.MOST_TOKENS:,}.")
    if not 0 < budget < math.inf:
        raise EmbedsurgeonError(f"--max-perplexity-increase is {budget}; give a positive percentage, such as 2.")
    if not 0 <= seed < 2**63:
        raise EmbedsurgeonError(f"--seed is {seed}; give a whole number from 0 to 2^63 - 1.")
    steps = [step for recipe in recipes for step in recipe.steps]
    if inputs.sentences and not any(step.name == "attention" for step in steps):
        raise EmbedsurgeonError(
            "--sentences serves attention guidance only; leave it out or choose an attention recipe."
        )

    model = Model(source, device, any(recipe.needs("training") for recipe in recipes))
    job = Job(model, word_pairs.load(inputs.pairs), None, tokens, seed, budget)
    if inputs.sentences:
        path = tables.existing(inputs.sentences, "sentences file")
        job.sentences = word_pairs.Pairs(word_pairs.read_columns(path, "sentence"), file_hash(path))
    if any(recipe.needs("corpus") for recipe in recipes):
        job.ready_corpus = parallel.on_first(lambda: corpora.prepare(inputs.corpus, tokens, seed, model))
    elif inputs.corpus not in (None, "self", "wikidpr"):
        tables.existing(str(inputs.corpus), "corpus")
    for step in steps:
        step.method.check(job, step.settings)
    return job


def perform(job: Job, recipes: Sequence[Recipe]) -> list[Edit]:
    """Recipes that begin with the same steps share them."""
    done: dict[tuple[Step, ...], tuple[Subject, list[dict[str, Any]]]] = {(): (Subject(job), [])}
    for recipe in recipes:
        for count, step in enumerate(recipe.steps):
            if recipe.steps[: count + 1] not in done:
                subject, reports = done[recipe.steps[:count]]
                with torch.no_grad():
                    patch, report = step.method.run(subject, step.settings)
                report = {"step": step.name, "credit": step.method.CREDIT, **report}
                done[recipe.steps[: count + 1]] = subject.after(patch), [*reports, report]
    return [Edit(recipe, done[recipe.steps][0].patch, done[recipe.steps][1]) for recipe in recipes]


def record(job: Job, recipes: Sequence[Recipe]) -> dict[str, Any]:
    """The inputs, for a manifest or a results file. Local files appear as hashes."""
    return {
        "pairs": job.pairs.record(),
        "sentences": job.sentences and job.sentences.record(),
        "corpus": job.corpus.record if any(recipe.needs("corpus") for recipe in recipes) else None,
        "tokens": job.tokens,
        "seed": job.seed,
        "max_perplexity_increase": job.budget,
    }
