"""The part that `apply` and `evaluate` share: from a source and recipes to their patches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from .. import cache
from ..checkpoint.contents import MANIFEST
from ..checkpoint.manifest import Settings
from ..checkpoint.source import Source
from ..editing import plan as plans
from ..editing.job import Job, Options
from ..editing.recipe import Edit, Recipe, needs, perform
from ..errors import EmbedsurgeonError
from ..model import kernels, parallel
from ..progress import note, progress
from . import repeat


class Edited(NamedTuple):
    job: Job
    plan: plans.Plan
    edits: list[Edit]  # none in a dry run


@contextmanager
def working() -> Iterator[None]:
    """Around all that one call does."""
    with parallel.joined(), cache.in_use(), kernels.keeping_few(), progress("Working"):
        yield


def edit(
    source: Source,
    recipes: Sequence[Recipe],
    options: Options,
    device: torch.device,
    outputs: Sequence[Path] = (),
    check: bool = True,
    dry_run: bool = False,
    adapter: bool = False,
) -> Edited:
    """Refuses bad input and jobs that cannot fit, before the long work."""
    earlier = [recipe.manifest for recipe in recipes if recipe.manifest]
    job = Job.of(source, repeat.options(earlier, options), device, needs(recipes))
    for manifest in earlier:
        repeat.confirm(manifest, job)
    plan = plans.make(job, recipes, list(outputs), check, adapter)
    if MANIFEST in source.files:
        note(f"{source.label} was already edited by embedsurgeon; this edit goes on top of that one.")
    if dry_run:
        return Edited(job, plan, [])

    plan.announce()
    if check or "model" in needs(recipes):
        assert job.model.network  # loading refuses a model whose output is not finite
    else:
        source.require_finite()
    edits = perform(job, recipes, adapter)
    for done in edits:
        if not done.patch.alters(source.tensor):
            raise EmbedsurgeonError(
                f"The recipe {done.recipe.name} changed nothing, so nothing was written "
                f"({done.reports[-1]['summary'].rstrip('.')}); raise --max-perplexity-increase or choose another."
            )
    return Edited(job, plan, edits)


def settings(job: Job, recipes: Sequence[Recipe]) -> Settings:
    """For a manifest or a results file."""
    inputs, first = job.inputs, job.inputs.attributes[0]
    given = inputs.sentences
    return {
        "attributes": [attribute.record() for attribute in inputs.attributes],
        "pairs": {
            "source": "file" if inputs.pairs_sha256 else "built-in",
            "sha256": inputs.pairs_sha256,
            "count": len(first.pairs or first.terms),
        },
        "sentences": {"source": "file", "sha256": given.sha256, "count": len(given.pairs)} if given else None,
        "corpus": job.corpus.record if "corpus" in needs(recipes) else None,
        "tokens": inputs.tokens,
        "seed": inputs.seed,
        "max_perplexity_increase": inputs.budget,
    }
