"""The output folder: where it may be, and how it gets its name only once it is whole."""

import gc
import glob
import os
import shutil
import traceback
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import EmbedsurgeonError
from . import manifest


def nearest_existing(path: Path) -> Path:
    return next(parent for parent in (path, *path.parents) if parent.exists())


def _aside(target: Path) -> Path:
    return target.with_name(f".{target.name}.replaced")


def check(targets: Iterable[Path], source: Path, overwrite: bool) -> None:
    """Refuses places that a result must not take. All paths are resolved."""
    for target in targets:
        _check(target, source, overwrite)


def _check(target: Path, source: Path, overwrite: bool) -> None:
    if target.is_relative_to(source) or source.is_relative_to(target):
        raise EmbedsurgeonError(f"The output {target} is the source, inside it or around it; choose another --output.")
    parent = nearest_existing(target.parent)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise EmbedsurgeonError(f"Cannot create the output in {parent}; choose another --output.")
    if not target.exists() and _aside(target).is_dir():  # a kill between the two renames of an overwrite
        _aside(target).rename(target)
    if os.path.ismount(target) or target == Path.cwd():
        raise EmbedsurgeonError(f"{target} is in use as a mount or working folder; give --output a folder inside it.")
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not (target / manifest.NAME).is_file():
        raise EmbedsurgeonError(f"{target} exists and embedsurgeon did not write it; choose another --output.")
    if not overwrite:
        raise EmbedsurgeonError(f"{target} holds an earlier result; pass --overwrite or choose another --output.")
    earlier = manifest.read(target)
    if touched := manifest.added(target, earlier) or manifest.changed(target, earlier):
        raise EmbedsurgeonError(
            f"{target} was changed after it was written ({touched[0]}); move it away or choose another --output."
        )


@contextmanager
def unmapping() -> Iterator[None]:
    """Frees the mapped tensors that the block has done with, since Windows cannot move or delete their files."""
    try:
        yield
    except BaseException as error:
        cause: BaseException | None = error
        while cause:  # a traceback keeps its frames' variables alive
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
    finally:
        gc.collect()  # a model refers to itself


@contextmanager
def staged(target: Path, source: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty hidden folder, which becomes `target` if the block finishes and is removed if not."""
    created = [parent for parent in target.parents if not parent.exists()]
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target)
    workshop = target.with_name(f".{target.name}.incomplete-{uuid.uuid4().hex[:8]}")
    try:
        with FileLock(workshop / "lock"):
            folder = workshop / "checkpoint"
            folder.mkdir()
            with unmapping():
                yield folder
            _check(target, source, overwrite)  # again: the work was long
            if target.exists():
                if _aside(target).exists():
                    _aside(target).rename(workshop / "older")
                target.rename(_aside(target))
            try:
                folder.rename(target)
            finally:
                if _aside(target).exists():
                    _aside(target).rename(target if folder.exists() else workshop / "old")
    finally:
        shutil.rmtree(workshop, ignore_errors=True)
        for parent in created:
            with suppress(OSError):  # it holds the result
                parent.rmdir()


def _remove_abandoned(target: Path) -> None:
    """What killed runs left. A live run holds its lock."""
    for workshop in target.parent.glob(f".{glob.escape(target.name)}.incomplete-????????"):
        with suppress(Timeout):
            with FileLock(workshop / "lock", timeout=0):
                pass  # released first, since Windows cannot delete an open file
            shutil.rmtree(workshop, ignore_errors=True)
