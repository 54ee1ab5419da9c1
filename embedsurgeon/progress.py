"""Notes and progress, on standard error."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_EVERY = 15  # seconds between progress lines where there is no terminal


def speaks() -> bool:
    """Of several processes, the first prints."""
    return os.environ.get("RANK", "0") == "0"


def note(message: str) -> None:
    if speaks():
        print(message, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[float], None]]:
    """Yields `advance(amount)`. A terminal gets a bar; a log gets a line now and then. Both show the time left."""
    if speaks() and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    start = last = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, last
        done += amount
        now = time.monotonic()
        if now - last >= LOG_EVERY and 0 < done < total:
            note(f"{label}: {done / total:.0%}, about {duration((now - start) * (total - done) / done)} left")
            last = now

    yield advance
