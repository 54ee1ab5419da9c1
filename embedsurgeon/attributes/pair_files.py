"""Reads a two-column file of word or sentence pairs."""

import re
import unicodedata
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import chain, islice
from pathlib import Path

from .. import delimited
from ..delimited import Row
from ..errors import EmbedsurgeonError
from ..progress import note

HEADERS = """male/female masculine/feminine m/f a/b first/second left/right word1/word2 source/target
    männlich/weiblich maskulin/feminin masculin/féminin masculino/femenino masculino/feminino maschile/femminile"""
MOST_PAIRS = 10_000


def _rows(path: Path) -> Iterator[Row]:
    for row in delimited.rows(path, delimited.guess_separator(path)):
        row = row._replace(cells=[unicodedata.normalize("NFC", " ".join(cell.split())) for cell in row.cells])
        if not _filled(row)[0].startswith("#"):
            yield row


def _filled(row: Row) -> list[str]:
    return [cell for cell in row.cells if cell]


def _header(row: Row) -> list[int]:
    """The male and the female column, if this row names them."""
    names = [re.sub(r"[\W_]|words?$|forms?$|terms?$|sentences?$", "", cell.lower()) for cell in row.cells]
    known = (header.split("/") for header in HEADERS.split())
    return next(([names.index(name) for name in header] for header in known if set(header) <= set(names)), [])


def _like_a_pair(row: Row) -> bool:
    """Two cells that resemble each other, or two single words in the same case."""
    cells = _filled(row)
    if len(cells) != 2:
        return False
    first, second = cells
    if SequenceMatcher(None, first[:100], second[:100]).ratio() >= 0.5:
        return True
    single_words = " " not in first + second
    return single_words and first[0].isupper() == second[0].isupper() and first[0].isalpha() == second[0].isalpha()


def _like_prose(row: Row, below: list[Row]) -> bool:
    """Its comma has a space after it, and most of those below have none."""

    def spaced(row: Row) -> bool:
        return row.line.partition(",")[2].startswith(" ")

    return spaced(row) and 2 * sum(map(spaced, below)) <= len(below)


def _start(path: Path, head: list[Row]) -> tuple[int, list[int]]:
    """How many rows are titles or the header, and the columns that the header names."""
    # Below the first pair, "male, female" is a pair like any other.
    start = next((i for i, row in enumerate(head) if _header(row) or _like_a_pair(row)), len(head))
    if start < len(head) and (named := _header(head[start])):
        return start + 1, named
    for i, row in enumerate(head):
        cells, below = _filled(row), head[i + 1 :]
        if len(cells) == 1:
            continue
        if not below:
            return i, []
        prose = _like_prose(row, below)
        if i < start and prose:
            note(f"Taking row {row.number} of {path} to be a title.")
            continue
        if i < start:
            in_doubt = len(cells) == 2 and 2 * sum(map(_like_a_pair, below)) > len(below)
        else:  # it decides whether the next row is a header, which may swap the columns
            named = _header(below[0])
            in_doubt = bool(named) and (prose or named != [0, 1])
        if in_doubt:
            raise EmbedsurgeonError(
                f"{path}, row {row.number}, could be a title or a pair; "
                "start a title with #, or put the header male,female above the pairs."
            )
        return i, []
    return len(head), []


def read_columns(path: Path, item: str) -> tuple[tuple[str, str], ...]:
    """The distinct rows of a two-column file, male column first. A title or header above them is passed over."""
    rows = _rows(path)
    head = list(islice(rows, delimited.HEAD))
    start, named = _start(path, head)
    pairs: dict[tuple[str, str], None] = {}
    for row in chain(head[start:], rows):
        cells = [row.cells[i] for i in named if i < len(row.cells) and row.cells[i]] if named else _filled(row)
        if len(cells) != 2:
            raise EmbedsurgeonError(f"{path}, row {row.number}, is not two {item}s; put exactly two on each row.")
        pairs[cells[0], cells[1]] = None
        if len(pairs) > MOST_PAIRS:
            raise EmbedsurgeonError(f"{path} has more than {MOST_PAIRS:,} pairs; give fewer.")
    if not pairs:
        raise EmbedsurgeonError(
            f"{path} has no pairs; put two {item}s on each row, split by a comma, semicolon or tab."
        )
    return tuple(pairs)
