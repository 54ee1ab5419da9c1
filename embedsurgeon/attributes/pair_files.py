"""Reads a two-column file of word or sentence pairs."""

import re
import unicodedata
from pathlib import Path

from .. import tables
from ..errors import EmbedsurgeonError

HEADERS = """male/female masculine/feminine m/f a/b first/second left/right word1/word2 source/target
    männlich/weiblich maskulin/feminin masculin/féminin masculino/femenino masculino/feminino maschile/femminile"""
MOST_PAIRS = 10_000


def _header(row: list[str]) -> list[int]:
    """The male and the female column, if this row names them."""
    names = [re.sub(r"[\W_]|words?$|forms?$|terms?$|sentences?$", "", cell.lower()) for cell in row]
    known = (header.split("/") for header in HEADERS.split())
    return next(([names.index(name) for name in header] for header in known if set(header) <= set(names)), [])


def read_columns(path: Path, item: str) -> tuple[tuple[str, str], ...]:
    """The distinct rows of a two-column file, male column first. A title or header above them is passed over."""
    pairs: dict[tuple[str, str], None] = {}
    named: list[int] = []  # the columns that a header names
    for number, row in tables.rows(path):
        row = [unicodedata.normalize("NFC", " ".join(cell.split())) for cell in row]
        cells = [cell for cell in row if cell]
        if cells[0].startswith("#"):
            continue
        if not pairs and not named and (len(cells) == 1 or (named := _header(row))):
            continue  # further down, "male, female" is a pair like any other
        cells = [row[i] for i in named if i < len(row) and row[i]] if named else cells
        if len(cells) != 2:
            raise EmbedsurgeonError(f"{path}, row {number}, is not two {item}s; put exactly two on each row.")
        pairs[cells[0], cells[1]] = None
        if len(pairs) > MOST_PAIRS:
            raise EmbedsurgeonError(f"{path} has more than {MOST_PAIRS:,} pairs; give fewer.")
    if not pairs:
        raise EmbedsurgeonError(
            f"{path} has no pairs; put two {item}s on each row, split by a comma, semicolon or tab."
        )
    return tuple(pairs)
