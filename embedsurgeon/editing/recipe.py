"""Recipes: a description and ordered steps with their settings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from pydantic import StrictBool

from ..checkpoint import manifest
from ..checkpoint.manifest import Manifest
from ..checkpoint.patch import Patch
from ..errors import EmbedsurgeonError, unknown
from ..files import StrPath, listed
from ..progress import progress
from ..schema import Schema, read_toml, validated
from .draft import Draft
from .job import Job
from .recipe_files import locate
from .step import Need, Step
from .steps import STEPS


@dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    steps: tuple[Step, ...]
    servable: bool = False  # whether to keep a tie that servers take for granted
    manifest: Manifest | None = None  # of the run to repeat, where the recipe came from one

    def resolved(self) -> dict[str, Any]:
        """With every default spelled out, in the layout of a recipe file."""
        steps = [{"step": step.name, **step.model_dump()} for step in self.steps]
        return {"name": self.name, "description": self.description, "servable": self.servable, "steps": steps}


class Edit(NamedTuple):
    recipe: Recipe
    patch: Patch
    reports: list[dict[str, Any]]


def needs(recipes: Iterable[Recipe]) -> set[Need]:
    return {need for recipe in recipes for step in recipe.steps for need in step.needs}


def perform(job: Job, recipes: Sequence[Recipe], adapter: bool = False) -> list[Edit]:
    """Recipes that begin with the same steps share them. An `adapter` keeps no tie: PEFT has no LoRA that would."""
    done: dict[tuple[object, ...], tuple[Draft, dict[str, Any]]] = {}
    edits = []
    for recipe in recipes:
        draft, reports = Draft(job, tied=recipe.servable and job.source.served_tied and not adapter), []
        for count, step in enumerate(recipe.steps, 1):
            if (key := (draft.tied, *recipe.steps[:count])) not in done:
                with torch.no_grad(), progress(f"The {step.name} step"):
                    patch, report = step.run(draft)
                done[key] = draft.after(patch), {"step": step.name, "credit": step.credit, **report}
            draft, report = done[key]
            reports.append(report)
        edits.append(Edit(recipe, draft.patch, reports))
    return edits


def load(name: StrPath) -> Recipe:
    path = locate(name)
    if path.suffix.lower() == ".json":
        earlier = manifest.read(path)
        return _parse(earlier["recipe"], earlier)
    return _parse({"name": path.stem, **read_toml(path)})


def load_all(names: StrPath | Sequence[StrPath]) -> list[Recipe]:
    found: dict[str, Recipe] = {}
    for recipe in map(load, listed(names)):
        if found.setdefault(recipe.name, recipe) != recipe:
            raise EmbedsurgeonError(f"Two different recipes are named {recipe.name}; rename one.")
    return list(found.values())


class _File(Schema, coerce_numbers_to_str=True):
    name: str
    description: str = ""
    servable: StrictBool = False
    steps: tuple[dict[str, Any], ...] = ()


def _parse(values: dict[str, Any], earlier: Manifest | None = None) -> Recipe:
    file = validated(_File, values, "recipe key")
    if not file.name or file.name.startswith(".") or Path(file.name).name != file.name:
        raise EmbedsurgeonError(f"The recipe name {file.name!r} cannot name a folder; use letters, digits, - and _.")
    if not file.steps:
        raise EmbedsurgeonError(f'The recipe {file.name} has no steps; add a [[steps]] table with step = "concept".')
    return Recipe(file.name, file.description, tuple(_step(**table) for table in file.steps), file.servable, earlier)


def _step(step: object = "", **settings: Any) -> Step:
    if str(step) not in STEPS:
        raise unknown("step", step, STEPS)
    return validated(cast(Any, STEPS[str(step)]), settings, f"{step} setting")
