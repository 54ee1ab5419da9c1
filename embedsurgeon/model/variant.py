"""A model with some tensors replaced: by a patch, or by those of a saved checkpoint."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from torch import Tensor

from ..checkpoint.patch import Patch
from ..checkpoint.source import Source

Variant = Mapping[str, Callable[[], Tensor]]  # by name; each tensor is made when its turn comes


def patched(source: Source, patch: Patch) -> Variant:
    """Rounded exactly as the writer saves it."""

    def merged(name: str) -> Tensor:
        return patch.merged(name, source.tensor(name))

    return {name: partial(merged, name) for name in patch.changes}


def saved(source: Source, names: Iterable[str]) -> Variant:
    return {name: partial(source.tensor, name) for name in names}
