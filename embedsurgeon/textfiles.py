"""Opens users' files, compressed or not, and reads them as text."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .errors import EmbedsurgeonError, first_line
from .files import StrPath

LONGEST = 20_000_000  # characters in a line that has to be held whole
COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
UNREADABLE = {
    "a spreadsheet; export it as CSV UTF-8": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"),
    "a formatted document; export it as plain text (UTF-8)": (".docx", ".doc", ".odt", ".rtf", ".pdf", ".epub"),
    "an archive; unpack it and give what it holds": (".zip", ".tar", ".tgz", ".7z", ".rar", ".zst"),
}


def existing(name: StrPath, what: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise EmbedsurgeonError(f"The {what} {path} {cause}; give the path of a file.")
    return path


def suffix(path: Path) -> str:
    """The suffix that names the format: ".csv" for both a.CSV and a.csv.gz."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    for kind, suffixes in UNREADABLE.items():
        if suffix(path) in suffixes:
            raise EmbedsurgeonError(f"{path} is {kind}.")
    with COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as file:
        try:
            yield file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise EmbedsurgeonError(
                f"{path} is damaged or not what its name says ({first_line(error)}); copy it again or rename it."
            ) from None


def parts(path: Path, longest: int) -> Iterator[str]:
    """The lines with their line ends. A longer one comes in several parts."""
    try:
        with opened(path) as file, io.TextIOWrapper(file, encoding="utf-8-sig") as text:
            while part := text.readline(longest):
                if "\0" in part:
                    raise UnicodeError
                yield part
    except UnicodeError:
        raise EmbedsurgeonError(f"{path} is not UTF-8 text; save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from None


def lines(path: Path) -> Iterator[str]:
    for number, line in enumerate(parts(path, LONGEST + 1), 1):
        if len(line) > LONGEST and not line.endswith("\n"):
            raise EmbedsurgeonError(f"{path}, line {number}, has more than {LONGEST:,} characters; split it.")
        yield line
