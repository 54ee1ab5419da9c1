"""A user's text, in pieces of about a paragraph."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from . import tables
from .errors import EmbedsurgeonError
from .files import StrPath, file_hash

PASSAGE = 600  # characters; a text file's lines are joined or cut to about this length
TEXT_COLUMNS = ("text", "hard_text", "content", "contents", "passage", "body", "document", "sentence")


def passages_in(path: Path) -> Iterator[str]:
    """The texts of a table's rows, or a text file in pieces of about a paragraph."""
    if path.suffix.lower() in tables.TABLES:
        for (text,) in tables.records(path, TEXT_COLUMNS):
            if not isinstance(text, str | None):
                raise EmbedsurgeonError(f"{path} holds {type(text).__name__} values as its text; give strings.")
            yield from _pieces((text or "").splitlines())
    else:
        yield from _pieces(tables.lines(path))


def _pieces(lines: Iterable[str]) -> Iterator[str]:
    held = ""
    for line in filter(None, map(str.strip, lines)):
        held = f"{held} {line}" if held else line
        start = 0
        while len(held) - start > 3 * PASSAGE:
            cut = held.rfind(" ", start + PASSAGE, start + 2 * PASSAGE)
            cut = cut if cut > 0 else start + 2 * PASSAGE
            yield held[start:cut].strip()
            start = cut
        held = held[start:].strip()
        if len(held) >= PASSAGE:
            yield held
            held = ""
    if held:
        yield held


def located(name: StrPath) -> tuple[Path, str]:
    """Where a user's text is, and the SHA-256 that a manifest knows it by."""
    path = tables.existing(name, "corpus")
    return path, file_hash(path)
