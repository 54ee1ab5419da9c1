"""A bounded cache on disk. An entry's name is a hash of all that decides its content, so none can go stale."""

import json
import math
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .errors import EmbedsurgeonError
from .files import file_hash, replacing, value_hash

DEFAULT_GIB = 8
RUNNING = "running-"  # then the time at which the job began
INTACT = 0x2144DF1C  # the CRC-32 of any bytes that are followed by their own
SLACK = 3  # seconds, since file times are coarse


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "embedsurgeon"
    # A subfolder of our own, so that trimming never meets a user's file.
    path = Path(os.environ.get("EMBEDSURGEON_CACHE") or default) / "embedsurgeon-entries"
    with suppress(OSError):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)  # states derive from text that may be private
    if not (os.access(path, os.W_OK) and path.is_dir()):
        raise EmbedsurgeonError(f"Cannot write the cache in {path.parent}; set EMBEDSURGEON_CACHE to another folder.")
    return path


@cache
def _code() -> str:
    """Any change to the package, released or not, makes earlier entries unreachable."""
    package = Path(__file__).parent
    return value_hash([file_hash(path) for path in sorted(package.rglob("*")) if path.suffix in (".py", ".toml")])


@dataclass(frozen=True)
class Entry:
    """A file that ends with a checksum of its name and content, so that a damaged one is made again."""

    path: Path

    @staticmethod
    def of(kind: str, *key: object) -> Entry:
        path = folder() / f"{kind}-{value_hash(_code(), key)[:40]}"
        with suppress(FileNotFoundError):
            os.utime(path)
        return Entry(path)

    def is_intact(self) -> bool:
        checksum = zlib.crc32(self.path.name.encode())
        with suppress(OSError), self.path.open("rb") as file:
            while chunk := file.read(2**22):
                checksum = zlib.crc32(chunk, checksum)
        return checksum == INTACT

    @contextmanager
    def writing(self) -> Iterator[Callable[[Any], None]]:
        """Yields a function that adds bytes."""
        checksum = zlib.crc32(self.path.name.encode())

        def write(content: Any) -> None:
            nonlocal checksum
            checksum = zlib.crc32(content, checksum)
            file.write(content)

        with replacing(self.path) as scratch, scratch.open("wb") as file:
            yield write
            file.write(checksum.to_bytes(4, "little"))

    def read(self) -> bytes | None:
        return self.path.read_bytes()[:-4] if self.is_intact() else None

    def write(self, content: bytes) -> None:
        with self.writing() as write:
            write(content)

    def json(self, make: Callable[[], object]) -> Any:
        """The stored value, made and stored first if need be."""
        if not (content := self.read()):
            self.write(content := json.dumps(make()).encode())
        return json.loads(content)


def limit() -> float:
    try:
        return float(os.environ.get("EMBEDSURGEON_CACHE_GIB", DEFAULT_GIB)) * 2**30
    except ValueError:
        raise EmbedsurgeonError("EMBEDSURGEON_CACHE_GIB is not a number; set it to a size such as 8.") from None


@contextmanager
def in_use() -> Iterator[None]:
    """Keeps other jobs from trimming what this one touches, and trims when it ends."""
    room = limit()
    mark = folder() / f"{RUNNING}{time.time():.0f}-{uuid.uuid4().hex[:8]}"
    try:
        with FileLock(mark):
            yield
    finally:
        mark.unlink(missing_ok=True)
        _trim(room)


def _oldest_start() -> float:
    """Of the jobs that are running. A killed job's mark is no longer locked."""
    starts = [math.inf]
    for mark in folder().glob(RUNNING + "*"):
        try:
            with FileLock(mark, timeout=0):
                pass
            mark.unlink(missing_ok=True)
        except Timeout:
            starts.append(int(mark.name.split("-")[1]) - SLACK)
    return min(starts)


def _trim(room: float) -> None:
    """Removes the least recently used entries until the rest fit, but none that a running job may need."""
    found = []
    for path in folder().iterdir():
        with suppress(FileNotFoundError):  # another process may be trimming too
            status = path.stat()
            found.append((status.st_mtime, status.st_size, path))
    spared_from = _oldest_start()  # after the listing, so that no job can have begun unseen
    for touched, used, path in sorted(found, reverse=True):
        if touched >= spared_from or path.name.startswith(RUNNING):
            continue
        if path.is_dir():  # the copy of a model in memory, left by a killed run
            shutil.rmtree(path, ignore_errors=True)
        elif used <= room:
            room -= used
        else:
            path.unlink(missing_ok=True)
