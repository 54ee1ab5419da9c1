"""Reads named columns from users' CSV, TSV, JSON and parquet files."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import pyarrow
lazy import pyarrow.parquet

from . import delimited, textfiles
from .errors import EmbedsurgeonError, first_line
from .textfiles import existing, lines

__all__ = ["existing", "is_table", "lines", "records"]

JSON = (".jsonl", ".jsonlines", ".ndjson", ".json")
TABLES = (".csv", ".tsv", *JSON, ".parquet")
LONGEST_ARRAY = 100_000_000  # characters; unlike JSON Lines, an array is held whole
PART = 2**16

Names = Sequence[str]  # that one column may have, the usual one first
Records = Iterator[tuple[Any, ...]]


def is_table(path: Path) -> bool:
    return textfiles.suffix(path) in TABLES


def records(path: Path, *wanted: Names, optional: Sequence[Names] = ()) -> Records:
    """Streams the wanted columns, then the optional ones, which are None where they are missing or blank."""
    suffix = textfiles.suffix(path)
    reader = _parquet if suffix == ".parquet" else _json if suffix in JSON else _delimited
    for values in reader(path, _Columns(wanted, optional)):
        yield *values[: len(wanted)], *(None if value == "" else value for value in values[len(wanted) :])


def _key(name: object) -> str:
    return "_".join(str(name).lower().replace("-", " ").split())


def _place(keys: list[str], names: Names) -> int | None:
    present = [name for name in names if name in keys]
    if len(present) > 1 and present[0] != names[0]:
        raise EmbedsurgeonError(f"Both {present[0]!r} and {present[1]!r} could be meant; rename one to {names[0]!r}.")
    return keys.index(present[0]) if present else None


@dataclass(frozen=True)
class _Columns:
    wanted: Sequence[Names]
    optional: Sequence[Names]

    def places(self, header: Sequence[object]) -> list[int | None] | None:
        """Where each column is, or None if a wanted one is missing."""
        keys = [_key(name) for name in header]
        found = [_place(keys, names) for names in self.wanted]
        return None if None in found else found + [_place(keys, names) for names in self.optional]

    def missing(self, where: object) -> EmbedsurgeonError:
        needs = ", ".join(repr(names[0]) for names in self.wanted)
        columns = "columns" if self.wanted[1:] else "a column"
        return EmbedsurgeonError(f"{where} needs {columns} named {needs}; add a header or rename the columns.")


def _pick(values: Sequence[Any], places: list[int | None]) -> tuple[Any, ...]:
    return tuple(None if i is None else values[i] for i in places)


def _parquet(path: Path, columns: _Columns) -> Records:
    try:
        with textfiles.opened(path) as raw, pyarrow.parquet.ParquetFile(raw) as file:
            if not (places := columns.places(file.schema_arrow.names)):
                raise columns.missing(path)
            names = _pick(file.schema_arrow.names, places)
            for batch in file.iter_batches(1024, columns=list(filter(None, names))):
                values = (batch[name].to_pylist() if name else [None] * len(batch) for name in names)
                yield from zip(*values, strict=True)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise EmbedsurgeonError(f"{path} is not readable parquet ({first_line(error)}); export it again.") from None


def _array(path: Path) -> list[Any]:
    text, length = [], 0
    for part in textfiles.parts(path, PART):
        text.append(part)
        length += len(part)
        if length > LONGEST_ARRAY:
            raise EmbedsurgeonError(
                f"{path} is a JSON array of more than {LONGEST_ARRAY:,} characters; save it as JSON Lines."
            )
    try:
        return json.loads("".join(text))
    except (ValueError, RecursionError) as error:
        raise EmbedsurgeonError(f"{path} is not one JSON array ({first_line(error)}); correct it.") from None


def _items(path: Path) -> Iterator[tuple[str, Any]]:
    """The items of an array or the lines of JSON Lines, each with its place. A line that is not JSON gives None."""
    opening = next(filter(None, map(str.strip, textfiles.parts(path, PART))), "")
    if opening.startswith("["):
        yield from ((f"item {number}", item) for number, item in enumerate(_array(path), 1))
        return
    for number, line in enumerate(lines(path), 1):
        if line.strip():
            try:
                item = json.loads(line)
            except ValueError, RecursionError:
                item = None
            yield f"line {number}", item


def _whole(value: Any) -> Any:
    """Drops the half of an emoji that is left where text was cut short. JSON can spell it, but no tokenizer can."""
    if isinstance(value, list):
        return [_whole(item) for item in value]
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    return value.encode(errors="ignore").decode() if isinstance(value, str) else value


def _json(path: Path, columns: _Columns) -> Records:
    for place, item in _items(path):
        if isinstance(item, str):
            item = {columns.wanted[0][0]: item}
        if not isinstance(item, dict):
            raise EmbedsurgeonError(f"{path}, {place}, is not a JSON object; give one on each line, or one array.")
        if not (places := columns.places(list(item))):
            raise columns.missing(f"{path}, {place},")
        yield tuple(map(_whole, _pick(list(item.values()), places)))


def _delimited(path: Path, columns: _Columns) -> Records:
    # The header is the first row that names every wanted column under some separator; above it are titles.
    separators = ",\t;|" if textfiles.suffix(path) == ".csv" else delimited.SEPARATORS
    headers = [
        (number, cells, separator, places)
        for separator in separators
        for number, cells in delimited.head(path, separator)
        if (places := columns.places(cells))
    ]
    if not headers:
        raise columns.missing(path)
    skip, header, separator, places = min(headers, key=lambda h: (h[0], -len(h[1])))
    width, name = len(header), _key(_pick(header, places)[0])
    for number, cells, _ in delimited.rows(path, separator if width > 1 else delimited.ONE_COLUMN, skip):
        values = _pick(cells + [""] * (width - len(cells)), places)
        if _key(values[0][:100]) == name and columns.places(cells) == places:  # joined files repeat their header
            continue
        if any(cells[width:]):
            raise EmbedsurgeonError(
                f"{path}, row {number}, has more cells than the header; quote text that holds {separator!r}."
            )
        yield values
