"""Write a Hugging Face checkpoint with less bias: `apply`, `evaluate` and `push`."""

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


def __getattr__(name: str) -> Any:
    # torch and transformers take seconds to import, and `--help` needs neither.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
