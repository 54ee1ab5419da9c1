"""Finding a benchmark's files, and choosing among its items."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import TypeVar

from huggingface_hub import HfApi, hf_hub_download, snapshot_download

from .. import tables
from ..attributes.attribute import Attribute
from ..checkpoint.download import UNREACHABLE
from ..errors import EmbedsurgeonError, first_line
from ..progress import note

T = TypeVar("T")


@dataclass(frozen=True)
class Selection:
    limit: int | None = None
    seed: int = 0
    attributes: tuple[Attribute, ...] = ()
    short: bool = False  # the form for the check that ends `apply`
    files: list[Path] = field(default_factory=list)  # what the suite read, for the record

    def file(self, path: Path, *patterns: str) -> Path:
        """`path` itself or, for a folder, its first file that matches the earliest pattern."""
        if path.is_dir():
            found = next((file for pattern in patterns for file in sorted(path.rglob(pattern))), None)
            if not found:
                raise EmbedsurgeonError(f"{path} holds no {' or '.join(patterns)}; give --data the file itself.")
            note(f"Reading {found}", logging.INFO)
            path = found
        self.files.append(tables.existing(path, "data"))
        return path

    def indices(self, count: int) -> Sequence[int]:
        if self.limit is None or count <= self.limit:
            return range(count)
        return sorted(random.Random(self.seed).sample(range(count), self.limit))

    def of(self, items: Sequence[T]) -> list[T]:
        return [items[i] for i in self.indices(len(items))]


def from_hub(repo: str, pattern: str, instead: str, revision: str | None = None) -> Path:
    """The data set's file that matches `pattern`, from the Hub or else from an earlier download."""
    try:
        info = HfApi().dataset_info(repo, revision=revision, timeout=10)
        names = [file.rfilename for file in info.siblings or () if fnmatch(file.rfilename, pattern)]
        if not names:
            raise FileNotFoundError(f"it has no {pattern}")
        return Path(hf_hub_download(repo, min(names), repo_type="dataset", revision=revision))
    except UNREACHABLE as error:
        try:
            folder = snapshot_download(
                repo, repo_type="dataset", revision=revision, local_files_only=True, allow_patterns=pattern
            )
            return min(Path(folder).glob(pattern))
        except (*UNREACHABLE, ValueError):
            raise EmbedsurgeonError(
                f"Could not get {repo} from the Hub ({first_line(error)}); pass --data with {instead}."
            ) from None
