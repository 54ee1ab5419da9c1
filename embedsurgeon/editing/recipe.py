"""Recipes: a description and ordered steps with their settings."""

import dataclasses
import math
import os
import tomllib
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from .. import tables
from ..checkpoint.contents import MANIFEST
from ..errors import EmbedsurgeonError, unknown
from ..files import StrPath

STEPS = ("attention", "concept", "counterfactual", "probability", "symmetry")


@dataclass(frozen=True)
class Step:
    name: str
    settings: Any  # the `Settings` of steps/<name>.py

    @property
    def method(self) -> types.ModuleType:
        return _method(self.name)


@dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    steps: tuple[Step, ...]
    manifest: dict[str, Any] | None = None  # of the run to repeat, where the recipe came from one

    def resolved(self) -> dict[str, Any]:
        """With every default spelled out, in the layout of a recipe file."""
        steps = [{"step": step.name, **dataclasses.asdict(step.settings)} for step in self.steps]
        return {"name": self.name, "description": self.description, "steps": steps}

    def needs(self, what: str) -> bool:
        """Whether a step lists `what` in its NEEDS: "model", "corpus", "pair tokens" or "training"."""
        return any(what in step.method.NEEDS for step in self.steps)


def built_in() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"  # wheel, checkout
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def locate(name: StrPath) -> Path:
    known = built_in()
    if str(name).lower() in known:
        return known[str(name).lower()]
    path = Path(name).expanduser()
    if (path / MANIFEST).is_file():
        return path / MANIFEST
    if path.is_file() or path.suffix or len(path.parts) > 1:
        return tables.existing(path, "recipe")
    raise unknown("recipe", str(name), known)


def read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads("".join(tables.lines(path)))
    except tomllib.TOMLDecodeError as error:
        raise EmbedsurgeonError(f"The recipe {path} is not valid TOML ({error}); correct it.") from None


def load(name: StrPath) -> Recipe:
    path = locate(name)
    if path.suffix.lower() == ".json":
        from ..checkpoint import manifest

        earlier = manifest.read(path)
        return dataclasses.replace(parse(earlier["recipe"]), manifest=earlier)
    return parse({"name": path.stem, **read(path)})


def load_all(names: StrPath | Sequence[StrPath]) -> list[Recipe]:
    found: dict[str, Recipe] = {}
    for recipe in map(load, [names] if isinstance(names, str | os.PathLike) else names):
        if found.setdefault(recipe.name, recipe) != recipe:
            raise EmbedsurgeonError(f"Two different recipes are named {recipe.name}; rename one.")
    return list(found.values())


def parse(data: dict[str, Any]) -> Recipe:
    keys = ("name", "description", "steps")
    for key in data.keys() - keys:
        raise unknown("recipe key", key, keys)
    name, steps = str(data["name"]), data.get("steps")
    if not name or name.startswith(".") or Path(name).name != name:
        raise EmbedsurgeonError(f"The recipe name {name!r} cannot name a folder; use letters, digits, - and _.")
    if not steps or not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        raise EmbedsurgeonError(f'The recipe {name} has no steps; add a [[steps]] table with step = "concept", say.')
    return Recipe(name, str(data.get("description", "")), tuple(_step(dict(step)) for step in steps))


def _method(name: str) -> types.ModuleType:
    return import_module(f".steps.{name}", __package__)


def _step(values: dict[str, Any]) -> Step:
    name = values.pop("step", "")
    if name not in STEPS:
        raise unknown("step", name, STEPS)
    settings = _method(name).Settings
    kinds = typing.get_type_hints(settings)
    for key, value in values.items():
        if key not in kinds:
            raise unknown(f"{name} setting", key, kinds)
        if not _fits(value, kinds[key]):
            raise EmbedsurgeonError(f"The {name} setting {key} cannot be {value!r}; give {_describe(kinds[key])}.")
    return Step(name, settings(**{k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}))


def _fits(value: object, kind: Any) -> bool:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin is tuple:
        return isinstance(value, list | tuple) and bool(value) and all(_fits(item, parts[0]) for item in value)
    if kind in (int, float):  # every number in a recipe is a count, a rate or a strength
        return type(value) in (int, kind) and 0 < typing.cast(float, value) < math.inf
    return isinstance(value, kind)


def _describe(kind: Any) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return " or ".join(f'"{part}"' for part in parts)
    if origin is tuple:
        return "a list of positive whole numbers"
    plain = {int: "a positive whole number", float: "a positive number", bool: "true or false", str: "text"}
    return " or ".join(map(_describe, parts)) if parts else plain[kind]
