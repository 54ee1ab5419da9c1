"""The one place that reads users' text and table files."""

import csv
import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from .errors import EmbedsurgeonError, first_line
from .files import StrPath

SEPARATORS = "\t;,|"
DELIMITED = (".csv", ".tsv")
JSON_LINES = (".jsonl", ".ndjson", ".json")
TABLES = (*DELIMITED, *JSON_LINES, ".parquet")
HEAD = 50  # lines in which the separator and the header are sought


def existing(name: StrPath, what: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise EmbedsurgeonError(f"The {what} {path} {cause}; give the path of a file.")
    return path


def lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line in file:
                if "\0" in line:
                    raise UnicodeError
                yield line
    except UnicodeError:
        raise EmbedsurgeonError(f"{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from None


def _split(text: Iterator[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
    csv.field_size_limit(2**30)
    return csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict)


def _filled(path: Path, separator: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """With `strict`, a quote that is never closed is refused; it would swallow the rows after it."""
    number = 0
    try:
        for number, row in enumerate(_split(lines(path), separator, strict), 1):
            cells = [cell.strip() for cell in row]
            if any(cells) and not (number == 1 and cells[0].lower().startswith("sep=")):
                yield number, cells
    except csv.Error:
        raise EmbedsurgeonError(
            f"{path}, row {number + 1}, has a stray quotation mark; quote the whole cell and double the marks in it."
        ) from None


def rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The non-empty rows of a delimited file that may lack a header, with their numbers."""
    head = list(islice(lines(path), HEAD))
    separator = max(SEPARATORS, key=lambda s: sum(sum(map(bool, row)) > 1 for row in _split(iter(head), s)))
    return _filled(path, separator)


def _key(name: object) -> str:
    return "_".join(str(name).lower().replace("-", " ").split())


def _choose(names: Sequence[object], wanted: Sequence[Sequence[str]]) -> list[int] | None:
    keys = [_key(name) for name in names]
    for first, *others in wanted:
        if first not in keys and len(rivals := [name for name in others if name in keys]) > 1:
            raise EmbedsurgeonError(f"Both {rivals[0]!r} and {rivals[1]!r} could be meant; rename one to {first!r}.")
    found = [next((keys.index(name) for name in choices if name in keys), -1) for choices in wanted]
    return None if -1 in found else found


def records(path: Path, *wanted: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """Streams the wanted columns of a CSV, TSV, JSON Lines or parquet file. Each is given as the names it may have."""
    needs = ", ".join(repr(choices[0]) for choices in wanted)
    missing = EmbedsurgeonError(
        f"{path} needs {'columns' if wanted[1:] else 'a column'} named {needs}; add a header or rename the columns."
    )
    suffix = path.suffix.lower()
    reader = _parquet if suffix == ".parquet" else _json_lines if suffix in JSON_LINES else _delimited
    return reader(path, wanted, missing)


def _parquet(path: Path, wanted: Sequence[Sequence[str]], missing: Exception) -> Iterator[tuple[Any, ...]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            if not (found := _choose(names, wanted)):
                raise missing
            columns = [names[i] for i in found]
            for batch in file.iter_batches(1024, columns=columns):
                yield from zip(*(batch[name].to_pylist() for name in columns), strict=True)
    except pyarrow.ArrowException as error:
        raise EmbedsurgeonError(f"{path} is not readable parquet ({first_line(error)}); export it again.") from None


def _json_lines(path: Path, wanted: Sequence[Sequence[str]], missing: Exception) -> Iterator[tuple[Any, ...]]:
    for number, line in enumerate(lines(path), 1):
        if not line.strip():
            continue
        try:
            record = dict(json.loads(line).items())
        except (ValueError, AttributeError):
            raise EmbedsurgeonError(f"{path}, line {number}, is not a JSON object; put one on each line.") from None
        if not (found := _choose(list(record), wanted)):
            raise EmbedsurgeonError(f"Line {number} of {missing}")
        values = list(record.values())
        yield tuple(values[i] for i in found)


def _delimited(path: Path, wanted: Sequence[Sequence[str]], missing: Exception) -> Iterator[tuple[Any, ...]]:
    # The header is the first row that names every wanted column under some separator; above it are titles.
    separators = ",\t;|" if path.suffix.lower() == ".csv" else SEPARATORS
    headers = [
        (number, len(cells), separator, found)
        for separator in separators
        for number, cells in islice(_filled(path, separator), HEAD)
        if (found := _choose(cells, wanted))
    ]
    if not headers:
        raise missing
    header, width, separator, found = min(headers, key=lambda h: (h[0], -h[1]))
    for number, cells in _filled(path, separator, strict=True):
        if number <= header or _choose(cells, wanted) == found:  # joined files repeat their header
            continue
        if any(cells[width:]):
            raise EmbedsurgeonError(
                f"{path}, row {number}, has more cells than the header; quote text that holds {separator!r}."
            )
        yield tuple(cells[i] if i < len(cells) else "" for i in found)
