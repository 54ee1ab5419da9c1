"""Splits CSV and TSV files into rows of cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from .errors import EmbedsurgeonError
from .textfiles import LONGEST, lines

SEPARATORS = "\t;,|"
ONE_COLUMN = "\x1f"  # a separator that text does not hold
HEAD = 100  # lines in which the separator and the header are sought
QUOTED = re.compile(r'\s*"((?:[^"]++|"")*+)"\s*')


class Row(NamedTuple):
    number: int  # of the line on which it starts
    cells: list[str]
    line: str  # that line as it was typed


@contextmanager
def _long_cells() -> Iterator[None]:
    """The csv module has one limit for the whole process, so ours holds only while a row is split."""
    theirs = csv.field_size_limit(LONGEST)
    try:
        yield
    finally:
        csv.field_size_limit(theirs)


def _cells(text: Iterable[str], separator: str, strict: bool = False) -> list[str]:
    """The first row. It takes from `text` only the lines that it needs."""
    with _long_cells():
        return next(csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict), [])


def _as_typed(line: str, separator: str) -> list[str]:
    """Quotation marks are part of the text, unless they enclose a whole cell."""
    cells = line.split(separator)
    return [quoted[1].replace('""', '"') if (quoted := QUOTED.fullmatch(cell)) else cell for cell in cells]


def _noting(text: Iterable[str], taken: list[str]) -> Iterator[str]:
    for line in text:
        taken.append(line)
        yield line


def head(path: Path, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The first rows, each with its last line's number. No quotation mark is refused: the separator is a guess."""
    taken: list[str] = []
    text = _noting(islice(lines(path), HEAD), taken)
    for line in text:
        try:
            cells = _cells(chain([line], text), separator)
        except csv.Error:
            return
        yield len(taken), cells


def guess_separator(path: Path) -> str:
    """The one that splits the most rows."""
    return max(SEPARATORS, key=lambda s: sum(sum(map(bool, cells)) > 1 for _, cells in head(path, s)))


def _row(line: str, following: Iterator[str], separator: str) -> list[str]:
    """Raises csv.Error where a stray quotation mark would swallow the rows after it."""
    if '"' not in line:
        return line.split(separator)
    more: list[str] = []
    try:
        cells = _cells(chain([line], _noting(following, more)), separator, strict=True)
    except csv.Error:
        if more:
            raise
        typed = _as_typed(line, separator)
        # Such files often quote nothing, so `"No," she said` is a cell. In any other, a mark may hide a separator.
        if separator in ("\t", ONE_COLUMN) or not any(cell.count('"') % 2 for cell in typed):
            return typed
        return _cells([re.sub(rf'" +(?=[{separator}]|$)', '"', line)], separator, strict=True)
    tabs = line.count("\t")
    if separator == "\t" and tabs and more and all(other.count("\t") == tabs for other in more):
        raise csv.Error  # each of these lines is a whole row
    return cells


def rows(path: Path, separator: str, skip: int = 0) -> Iterator[Row]:
    """The non-empty rows after the first `skip` lines."""
    numbered = islice(enumerate(lines(path), 1), skip, None)
    following = (line for _, line in numbered)
    for number, line in numbered:
        try:
            cells = [cell.strip() for cell in _row(line, following, separator)]
        except csv.Error as error:
            cause = "a stray quotation mark; quote the whole cell and double the marks in it"
            if "field limit" in str(error):
                cause = f"a quoted cell of more than {LONGEST:,} characters; close its quotation mark or split it"
            raise EmbedsurgeonError(f"{path}, row {number}, has {cause}.") from None
        if any(cells) and not (number == 1 and cells[0].lower().startswith("sep=")):
            yield Row(number, cells, line)
