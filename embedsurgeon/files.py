"""Hashing and all-or-nothing writing."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


def listed(names: StrPath | Sequence[StrPath]) -> list[StrPath]:
    """A repeatable option, which Python callers may also give once."""
    return [names] if isinstance(names, str | os.PathLike) else list(names)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` only if the block finishes."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def to_json(value: object, allow_nan: bool = False) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=allow_nan) + "\n"
