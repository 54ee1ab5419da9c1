"""A bounded cache on disk. An entry's name is a hash of all that decides its content, so none can go stale."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from . import __version__
from .errors import EmbedsurgeonError
from .files import value_hash

DEFAULT_GIB = 8
ABANDONED = 2 * 24 * 3600  # seconds


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "embedsurgeon"
    # A subfolder of our own, so that trimming never meets a user's file.
    path = Path(os.environ.get("EMBEDSURGEON_CACHE") or default) / "embedsurgeon-entries"
    path.mkdir(mode=0o700, parents=True, exist_ok=True)  # states derive from text that may be private
    return path


def entry(kind: str, *key: object) -> Path:
    """Where the value for this key is, or is to be written."""
    path = folder() / f"{kind}-{value_hash(__version__, key)[:40]}"
    with suppress(FileNotFoundError):
        os.utime(path)
    return path


def limit() -> float:
    try:
        return float(os.environ.get("EMBEDSURGEON_CACHE_GIB", DEFAULT_GIB)) * 2**30
    except ValueError:
        raise EmbedsurgeonError("EMBEDSURGEON_CACHE_GIB is not a number; set it to a size such as 8.") from None


def trim() -> None:
    """Removes the least recently used entries until the rest fit the limit."""
    found = []
    for path in folder().iterdir():
        with suppress(FileNotFoundError):  # another process may be trimming too
            status = path.stat()
            found.append((status.st_mtime, status.st_size, path))
    room = limit()
    for touched, used, path in sorted(found, reverse=True):
        if path.is_dir():  # the copy of a model in memory: in use, or left by a killed run
            if time.time() - touched > ABANDONED:
                shutil.rmtree(path, ignore_errors=True)
        elif used <= room:
            room -= used
        else:
            path.unlink(missing_ok=True)
