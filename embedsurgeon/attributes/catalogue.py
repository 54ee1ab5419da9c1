"""Where attributes come from: a built-in name, a user's TOML file, or a user's word pairs."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from .. import defaults, tables
from ..errors import EmbedsurgeonError, unknown
from ..files import StrPath, file_hash, listed
from ..schema import read_toml, validated
from .attribute import Attribute
from .pair_files import read_columns

FOLDER = Path(__file__).parent


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}


def load(name: StrPath = defaults.ATTRIBUTE) -> Attribute:
    if known := built_in().get(str(name).lower()):
        return _load_built_in(known)
    path = Path(name).expanduser()
    if not (path.is_file() or path.suffix or len(path.parts) > 1):
        raise unknown("attribute", str(name), built_in())
    return _parse(tables.existing(path, "attribute file"), file_hash(path))


def load_all(names: StrPath | Sequence[StrPath]) -> tuple[Attribute, ...]:
    """By default, gender."""
    found: dict[str, Attribute] = {}
    for attribute in map(load, listed(names) or [defaults.ATTRIBUTE]):
        if found.setdefault(attribute.name, attribute).sha256 != attribute.sha256:
            raise EmbedsurgeonError(f"Two different attributes are named {attribute.name}; rename one's file.")
    return tuple(found.values())


@cache
def _load_built_in(path: Path) -> Attribute:
    return _parse(path, None)


def _parse(path: Path, sha256: str | None) -> Attribute:
    values = {"name": path.stem, **read_toml(path), "sha256": sha256}
    return validated(Attribute, values, f"{path.name} key")


def from_pairs(name: StrPath) -> Attribute:
    """Two groups that are known by their terms alone."""
    path = tables.existing(name, "pairs file")
    pairs = read_columns(path, "word")
    _check_order(path, pairs)
    return Attribute(name="pairs", sha256=file_hash(path), groups=("first", "second"), terms=pairs)


def _check_order(path: Path, pairs: tuple[tuple[str, str], ...]) -> None:
    """Pairs in opposite orders cancel each other's direction. Only those that a built-in attribute has can be told."""
    known = {*load().terms, *load().pairs}
    lowered = [(first.lower(), second.lower()) for first, second in pairs]
    backward = [pair for pair in lowered if pair[::-1] in known and pair[::-1] not in lowered]
    if backward and not known.isdisjoint(lowered):
        raise EmbedsurgeonError(f"{path} has {'/'.join(backward[0])} in the other order; put every male word first.")
