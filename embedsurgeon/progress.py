"""Notes and progress. Both go to the logger "embedsurgeon": notes as warnings, progress as information."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

lazy from rich.console import Console
lazy from rich.progress import Progress

log = logging.getLogger("embedsurgeon")

LOG_EVERY = 10.0  # seconds between progress lines where there is no terminal


def speaks() -> bool:
    """Of several processes, the first prints."""
    return os.environ.get("RANK", "0") == "0"


def note(message: str, level: int = logging.WARNING) -> None:
    if speaks():
        log.log(level, message)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


@dataclass(eq=False)
class _Task:
    label: str
    total: float
    done: float = 0
    start: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        spent = time.monotonic() - self.start
        if not 0 < self.done < self.total:
            return f"{self.label}: {duration(spent)} so far"
        return (
            f"{self.label}: {self.done / self.total:.0%}, about {duration(spent * (self.total / self.done - 1))} left"
        )


_tasks: list[_Task] = []  # those under way, innermost last


@contextmanager
def _heartbeat() -> Iterator[None]:
    """From a thread of its own, since one batch of a large model can outlast the interval."""
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(LOG_EVERY):
            for task in _tasks[-1:]:
                log.info(str(task))

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


@contextmanager
def progress(label: str, total: float = 0) -> Iterator[Callable[[float], None]]:
    """Yields `advance(amount)`. A terminal gets a bar, and a log gets the innermost task's line now and then."""
    task, bar = _Task(label, total), None
    with ExitStack() as stack:
        shown = speaks() and log.isEnabledFor(logging.INFO)
        if shown and sys.stderr.isatty() and total:
            bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True, redirect_stdout=False))
            bar.add_task(label, total=total)
        elif shown and not sys.stderr.isatty() and not _tasks:
            stack.enter_context(_heartbeat())
        _tasks.append(task)
        stack.callback(_tasks.remove, task)

        def advance(amount: float) -> None:
            task.done += amount
            if bar:
                bar.advance(bar.task_ids[0], amount)

        yield advance
