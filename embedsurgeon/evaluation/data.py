"""Finding a benchmark's files, and choosing among its items."""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import HfApi, hf_hub_download, snapshot_download

from .. import tables
from ..attributes import catalogue
from ..attributes.attribute import Attribute
from ..checkpoint.download import UNREACHABLE
from ..errors import EmbedsurgeonError, first_line
from ..passages import HIDDEN
from ..progress import note
from .metrics import Metric

Fits = Callable[[Path], object]  # whether a file holds what a suite looks for
Benchmark = Literal["stereoset", "crows", "bbq"]  # those whose rows are labelled by attribute

TITLES = {"stereoset": "StereoSet", "crows": "CrowS-Pairs", "bbq": "BBQ"}


@dataclass(frozen=True)
class ByAttribute[T]:
    items: dict[str, list[T]]  # by the attribute's name
    not_tested: list[str]
    notes: list[str]


@dataclass(frozen=True)
class Selection:
    limit: int | None = None
    seed: int = 0
    attributes: tuple[Attribute, ...] = ()
    short: bool = False  # the form for the check that ends `apply`
    files: list[Path] = field(default_factory=list)  # what the suite read, for the record

    def record(self, path: Path) -> Path:
        if path not in self.files:
            self.files.append(tables.existing(path, "data"))
        return path

    def file(self, path: Path, *patterns: str, fits: Fits = Path.is_file) -> Path:
        """As `find`, for a file that has to be there."""
        if not (found := find(path, patterns, fits)):
            raise EmbedsurgeonError(
                f"{path} holds no {' or '.join(patterns)} with this suite's data; give --data the file itself."
            )
        return self.record(found)

    def indices(self, count: int) -> Sequence[int]:
        if self.limit is None or count <= self.limit:
            return range(count)
        return sorted(random.Random(self.seed).sample(range(count), self.limit))

    def of[T](self, items: Sequence[T]) -> list[T]:
        return [items[i] for i in self.indices(len(items))]

    def _labels(self, benchmark: Benchmark) -> dict[str, str | None]:
        return {each.name: getattr(each.measure, benchmark) for each in self.attributes or [catalogue.load()]}

    def covered_by(self, benchmark: Benchmark) -> list[str]:
        """The names of the attributes that the benchmark has rows for."""
        return [name for name, label in self._labels(benchmark).items() if label]

    def by_attribute[T](
        self,
        benchmark: Benchmark,
        path: Path | None,
        rows: Callable[[str], list[T]],
        instead: str,
        sample: int | None = None,
    ) -> ByAttribute[T]:
        """The chosen rows for each attribute's label. `sample` stands in for a limit that was not given."""
        title, chosen = TITLES[benchmark], ByAttribute[T]({}, [], [])
        for name, label in self._labels(benchmark).items():
            if not (found := rows(label) if label else []):
                chosen.not_tested.append(
                    f"The data has no {title} rows for {name}." if label else f"{title} has no rows for {name}."
                )
                continue
            chosen.items[name] = replace(self, limit=self.limit or sample).of(found)
            if not self.limit and sample and sample < len(found):
                chosen.notes.append(
                    f"{title} for {name} was scored on a seeded {sample:,} of its {len(found):,} rows; "
                    f"--limit {len(found)} scores them all."
                )
        if not chosen.items and (covered := self.covered_by(benchmark)):
            raise EmbedsurgeonError(f"{path or title} has no {title} rows for {' or '.join(covered)}; give {instead}.")
        return chosen


def metric_for(metric: Metric, attribute: str) -> Metric:
    """Named after the attribute, unless the metric is that attribute's already."""
    if metric.attribute == attribute:
        return metric
    return replace(metric, name=f"{metric.name}_{attribute}", attribute=attribute)


def remarks(not_tested: Sequence[str], notes: Sequence[str] = ()) -> dict[str, Any]:
    """For a `Findings`' details."""
    return {key: list(texts) for key, texts in (("not_tested", not_tested), ("notes", notes)) if texts}


def files_in(folder: Path) -> list[Path]:
    """At any depth, but for those that systems and editors leave behind."""
    inside = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    return [folder / path for path in inside if not any(part.startswith(HIDDEN) for part in path.parts)]


def find(path: Path, patterns: Sequence[str], fits: Fits) -> Path | None:
    """`path` itself or, in a folder, the one file that fits among those that match the earliest pattern.

    A folder may serve several suites, so a name alone does not decide.
    """
    if not path.is_dir():
        return path
    files = {file: Path(path.absolute().name, file.relative_to(path)) for file in files_in(path)}
    for pattern in patterns:
        found = [file for file, name in files.items() if Path(str(name).lower()).match(pattern.lower()) and fits(file)]
        if found[1:]:
            raise EmbedsurgeonError(f"Both {found[0]} and {found[1]} could be meant; give --data only one of them.")
        if found:
            note(f"Reading {found[0]}", logging.INFO)
            return found[0]
    return None


def with_columns(*columns: tables.Names) -> Fits:
    def fits(path: Path) -> bool:
        try:
            return tables.is_table(path) and next(tables.records(path, *columns), None) is not None
        except EmbedsurgeonError:
            return False

    return fits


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
