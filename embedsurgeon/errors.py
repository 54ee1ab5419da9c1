"""The one error that users are meant to see."""

import difflib
from collections.abc import Iterable
from typing import Any


class EmbedsurgeonError(Exception):
    """Bad input or a refused job. The message is one line that names the cause and the remedy."""

    result: Any = None  # what `apply` had finished and kept, where only its push failed


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].removesuffix(": None.").rstrip(". ")[:200] if lines else type(error).__name__


def unknown(kind: str, name: object, known: Iterable[str]) -> EmbedsurgeonError:
    names = sorted(known)
    near = difflib.get_close_matches(str(name).lower(), names, n=1)
    remedy = f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(names)}."
    return EmbedsurgeonError(f"Unknown {kind} {name!r}; {remedy}")
