"""A user's text, from a file or a folder, in pieces of about a paragraph."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from . import tables, textfiles
from .errors import EmbedsurgeonError
from .files import StrPath, file_hash, value_hash
from .progress import counted, note

PASSAGE = 600  # characters; a text file's lines are joined or cut to about this length
PART = 2**16  # characters of a long line that are read at a time
TEXT_COLUMNS = ("text", "hard_text", "content", "contents", "passage", "body", "document", "sentence")
PLAIN = (".txt", ".text", ".md", ".rst")
HIDDEN = (".", "~$", "__MACOSX", "__pycache__")
ABOUT_THE_FOLDER = re.compile(r"(readme|licen[cs]e)\.", re.I)


def passages_in(path: Path) -> Iterator[str]:
    """The texts of a table's rows, a text file in pieces of about a paragraph, or those of a folder's files."""
    if path.is_dir():
        for file in filter(_holds_text, _visible(path)):
            yield from passages_in(file)
    elif tables.is_table(path):
        for (text,) in tables.records(path, TEXT_COLUMNS):
            if not isinstance(text, str | None):
                raise EmbedsurgeonError(f"{path} holds {type(text).__name__} values as its text; give strings.")
            yield from _pieces(f"{line}\n" for line in (text or "").splitlines())
    else:
        yield from _pieces(textfiles.parts(path, PART))


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    """The pieces do not depend on where a line was broken into parts."""
    held, within_line = "", False
    for part in parts:
        if within_line:
            held += part
        elif part.strip():
            held = f"{held} {part.lstrip()}" if held else part.lstrip()
        else:
            continue
        start, end = 0, len(held.rstrip())
        while end - start > 3 * PASSAGE:
            cut = held.rfind(" ", start + PASSAGE, start + 2 * PASSAGE)
            cut = cut if cut > 0 else start + 2 * PASSAGE
            yield held[start:cut].strip()
            start = cut
        within_line = not part.endswith("\n")
        if within_line:
            held = held[start : end + PART]  # an endless run of spaces must not pile up
            continue
        held = held[start:].strip()
        if len(held) >= PASSAGE:
            yield held
            held = ""
    if held:
        yield held.strip()


def _visible(folder: Path) -> list[Path]:
    """The files at any depth, in an order that is the same on every system."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(HIDDEN)]
        found += (Path(parent, name) for name in names if not name.startswith(HIDDEN))
    return sorted(filter(Path.is_file, found), key=lambda path: path.parts)


def _holds_text(path: Path) -> bool:
    if not tables.is_table(path):
        return textfiles.suffix(path) in PLAIN and not ABOUT_THE_FOLDER.match(path.name)
    try:
        return next(tables.records(path, TEXT_COLUMNS), None) is not None
    except EmbedsurgeonError:  # such as an index or settings
        return False


def located(name: StrPath) -> tuple[Path, str]:
    """Where a user's text is, and the SHA-256 that a manifest knows it by."""
    path = Path(name).expanduser()
    if not (name and path.is_dir()):
        return path, file_hash(textfiles.existing(name, "corpus"))
    visible = _visible(path)
    files = list(filter(_holds_text, visible))
    if not files:
        raise EmbedsurgeonError(
            f"{path} holds no {', '.join(PLAIN)} file and no table with a 'text' column; give the file itself."
        )
    if left := sorted(set(visible) - set(files)):
        examples = ", ".join(str(file.relative_to(path)) for file in left[:3])
        note(f"Reading {counted(len(files), 'file')} in {path}, and leaving out {len(left):,}, such as {examples}.")
    return path, value_hash([(textfiles.suffix(file), file_hash(file)) for file in files])
