"""A checkpoint's files, in a folder or at a pinned revision on the Hub. It knows nothing about models."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..errors import EmbedsurgeonError
from ..files import StrPath, file_hash, value_hash
from . import contents
from .download import Snapshot
from .shard import Shard


class Location(NamedTuple):
    label: str
    place: Path | Snapshot
    files: list[str]


def locate(model: StrPath, revision: str | None = None, label: str = "") -> Location:
    """Lists a folder or a repository, and downloads no weights."""
    label, path = label or str(model), Path(model).expanduser()
    if path.is_dir() and label:
        if revision:
            raise EmbedsurgeonError(f"{model} is a folder, which has no revisions; leave --revision out.")
        return Location(label, path.resolve(), contents.listing(path))
    if path.is_file() or label.startswith((".", "/", "~")):
        raise EmbedsurgeonError(f"{model} is not a folder; give the folder that holds config.json, or a Hub id.")
    snapshot = Snapshot.find(label, revision)
    return Location(label, snapshot, list(snapshot.sizes))


class Storage:
    """Opening one fetches and checks the small files. The weights are downloaded when first needed."""

    CONFIG = "config.json"

    def __init__(self, location: Location) -> None:
        self.label, place, self.files = location
        self._hashes: dict[str, str] = {}
        self.snapshot = place if isinstance(place, Snapshot) else None
        self.entry_point = self._entry_point(self.files)
        if isinstance(place, Snapshot):
            index = [self.entry_point] if self.entry_point.endswith(".json") else []
            place = place.fetch([*{*contents.companions(self.files), self.CONFIG}, *index], quiet=True)
        self.folder = place

    def _entry_point(self, names: Collection[str]) -> str:
        return contents.entry_point(names, self.label)

    def _refuse(self, reason: str) -> EmbedsurgeonError:
        return EmbedsurgeonError(f"{self.label} {reason}")

    @cached_property
    def weight_files(self) -> list[str]:
        if not self.entry_point.endswith(".json"):
            return [self.entry_point]
        names = sorted(set(contents.read_json(self.folder / self.entry_point).get("weight_map", {}).values()))
        if not names or any(Path(name).name != name for name in names):
            raise self._refuse(f"has a broken {self.entry_point}; it must list shards that lie beside it.")
        return names

    @property
    def downloaded(self) -> bool:
        return not self.snapshot or all((self.folder / name).exists() for name in self.weight_files)

    @cached_property
    def shards(self) -> dict[str, Shard]:
        """By key."""
        if self.snapshot and not self.downloaded:
            self.snapshot.fetch(self.weight_files)
        shards = [Shard(self.folder / name) for name in self.weight_files]
        return {key: shard for shard in shards for key in shard.specs}

    def file_hash(self, name: str) -> str:
        if name not in self._hashes:
            self._hashes[name] = file_hash(self.folder / name)
        return self._hashes[name]

    @cached_property
    def digest(self) -> str:
        """Of the bytes that decide what the model computes: weights, config and any code."""
        assert self.shards  # downloaded
        names = [*self.weight_files, self.CONFIG, *sorted(name for name in self.files if fnmatch(name, "*.py"))]
        with ThreadPoolExecutor(4) as pool:
            return value_hash(list(pool.map(self.file_hash, [name for name in names if (self.folder / name).exists()])))
