"""Write a Hugging Face checkpoint with less bias: `apply`, `evaluate` and `push`."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import EmbedsurgeonError

if TYPE_CHECKING:
    from .api.apply import apply
    from .api.evaluate import evaluate
    from .evaluation.gate import RequirementError
    from .publish.hub import push

__version__ = "0.2.0"
__all__ = ["EmbedsurgeonError", "RequirementError", "apply", "evaluate", "push"]

_HOMES = {
    "RequirementError": ".evaluation.gate",
    "apply": ".api.apply",
    "evaluate": ".api.evaluate",
    "push": ".publish.hub",
}


@contextmanager
def _uncollected() -> Iterator[None]:
    """Our imports make a million objects that stay, and looking for garbage among them takes a second."""
    if not gc.isenabled() or gc.get_freeze_count():  # the caller has plans of its own
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # this puts them all in the oldest generation, without a look at them
        gc.enable()


def __getattr__(name: str) -> Any:
    # torch and transformers take seconds to import, and `--help` needs neither.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _uncollected():
        found = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return found
