"""The manifest: what a checkpoint was made from, what the edit did, and a hash of each file."""

import importlib.metadata
import platform
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NotRequired, TypedDict, cast

from .. import __version__
from ..defaults import CHECKPOINT
from ..errors import EmbedsurgeonError
from ..files import file_hash
from .contents import MANIFEST, read_json

NAME = MANIFEST
CARD = "README.md"
VERSION = 1
VIEWED = (".DS_Store", "Thumbs.db")  # left by merely opening a folder
KEYS = ("source", "recipe", "pairs", "corpus", "tokens", "seed", "steps", "check", "files")
LIBRARIES = ("torch", "transformers", "tokenizers", "safetensors", "huggingface-hub", "numpy", "statsmodels")


class Origin(TypedDict):
    repo: str | None
    revision: str | None
    sha256: str | None  # of a local model
    model_type: str
    kind: Literal["causal", "masked"]
    remote_code: bool
    gated: NotRequired[Literal["auto", "manual", False] | None]  # None where the Hub could not be asked
    base: NotRequired[Origin]  # where the source is an adapter


class Settings(TypedDict):
    """The inputs of an edit. Local files appear as hashes."""

    attributes: NotRequired[list[dict[str, Any]]]  # without it: gender, or the pairs
    pairs: dict[str, Any]
    sentences: dict[str, Any] | None
    corpus: dict[str, Any] | None
    tokens: int
    seed: int
    max_perplexity_increase: float


class Manifest(Settings):
    version: int
    format: NotRequired[str]  # without it: a checkpoint
    source: Origin
    recipe: dict[str, Any]
    device: str
    versions: dict[str, str]
    steps: list[dict[str, Any]]
    changed: list[str]
    refuses_merging: NotRequired[bool]  # whether it is an adapter that stops a merge into its tied base
    notes: list[str]
    check: dict[str, Any] | None
    rose_later: NotRequired[dict[str, list[str]]]  # by suite, the biases that rose in results added to the card
    files: dict[str, str]
    unrecognised: list[str]


def versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in LIBRARIES}
    return {"embedsurgeon": __version__, "python": platform.python_version(), **libraries}


def read(path: Path) -> Manifest:
    """From the file, or from the folder that holds it."""
    file = path / NAME if path.is_dir() else path
    if not file.is_file():
        if inner := sorted(path.glob(f"*/{NAME}")):
            raise EmbedsurgeonError(f"{path} holds several results; give one, such as {inner[0].parent}.")
        raise EmbedsurgeonError(f"{path} has no {NAME}; give a folder that `embedsurgeon apply` wrote.")
    manifest = read_json(file)
    if isinstance(manifest.get("version"), int) and manifest["version"] > VERSION:
        raise EmbedsurgeonError(f"{file} has format version {manifest['version']}; upgrade embedsurgeon to read it.")
    complete = manifest.get("version") == VERSION and all(key in manifest for key in KEYS)
    if not complete or not isinstance(manifest["files"], dict) or not all(map(_stays_inside, manifest["files"])):
        raise EmbedsurgeonError(f"{file} is not a complete embedsurgeon manifest; restore it or run `apply` again.")
    return cast(Manifest, manifest)


def attributes(manifest: Manifest) -> list[dict[str, Any]]:
    """Manifests that list none are of an edit for gender, or along a user's pairs."""
    own = manifest["pairs"]["sha256"]
    implied = (
        {"name": "pairs", "groups": ["first", "second"]} if own else {"name": "gender", "groups": ["male", "female"]}
    )
    return manifest.get("attributes", [{**implied, "sha256": own}])


def form(manifest: Manifest) -> str:
    return manifest.get("format", CHECKPOINT)


def base(source: Origin) -> Origin:
    """The model without any adapter."""
    return source.get("base", source)


def _stays_inside(name: str) -> bool:
    return not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts


def changed(folder: Path, manifest: Manifest) -> list[str]:
    """The listed files that are missing or no longer match their hashes."""
    files = manifest["files"].items()
    return [name for name, digest in files if not (folder / name).is_file() or file_hash(folder / name) != digest]


def added(folder: Path, manifest: Manifest) -> list[str]:
    listed = {PurePosixPath(name) for name in (NAME, *manifest["files"])}
    listed |= {parent for path in listed for parent in path.parents}
    found = (path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")))
    return [name for name in found if PurePosixPath(name) not in listed and name not in VIEWED]
