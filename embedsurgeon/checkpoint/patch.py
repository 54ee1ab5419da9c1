"""What a step returns: changes to tensors, by parameter name."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

import torch
from torch import Tensor

BLOCK = 512  # rows widened to float32 at a time; few enough to stay in the processor's cache


@dataclass(frozen=True)
class Change:
    """Adds `left @ right` to a matrix, or `left` itself to any tensor where `right` is None. Float32, on the CPU."""

    left: Tensor
    right: Tensor | None = None

    def scaled(self, strength: float) -> Change:
        return Change(self.left * strength, self.right)


@dataclass(frozen=True)
class Patch:
    changes: Mapping[str, tuple[Change, ...]] = field(default_factory=dict)

    @staticmethod
    def of(changes: Mapping[str, Change]) -> Patch:
        return Patch({name: (change,) for name, change in changes.items()})

    def __post_init__(self) -> None:
        object.__setattr__(self, "changes", MappingProxyType(dict(self.changes)))

    def __add__(self, later: Patch) -> Patch:
        names = {**self.changes, **later.changes}
        return Patch({name: self.changes.get(name, ()) + later.changes.get(name, ()) for name in names})

    def shared(self, first: str, second: str) -> Patch:
        """For two names of one tensor: each gets the changes of both."""
        both = self.changes.get(first, ()) + self.changes.get(second, ())
        return Patch({**self.changes, first: both, second: both}) if both else self

    def without(self, name: str) -> Patch:
        return Patch({key: value for key, value in self.changes.items() if key != name})

    def exact(self, name: str, tensor: Tensor, rows: slice | Tensor = slice(None)) -> Tensor:
        """Rows of the changed tensor in float32, before any rounding."""
        result = tensor[rows].to(torch.float32, copy=True)
        for change in self.changes.get(name, ()):
            left = change.left[rows].to(result.device)
            if change.right is None:
                result += left
            else:
                result.addmm_(left, change.right.to(result.device))
        return result

    def blocks(self, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Iterator[Tensor]:
        """The changed tensor, BLOCK rows at a time, rounded once: by default to its own dtype, as it is saved."""
        for start in range(0, len(tensor), BLOCK):
            yield self.exact(name, tensor, slice(start, start + BLOCK)).to(dtype or tensor.dtype)

    def merged(self, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`blocks` in one piece."""
        if name not in self.changes:
            return tensor.to(dtype or tensor.dtype)
        result = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device)
        for rows, block in zip(result.split(BLOCK), self.blocks(name, tensor, dtype), strict=True):
            rows.copy_(block)
        return result

    def alters(self, stored: Callable[[str], Tensor]) -> bool:
        """Whether any change survives rounding."""
        for name in self.changes:
            tensor = stored(name)
            if not all(map(torch.equal, self.blocks(name, tensor), tensor.split(BLOCK), strict=True)):
                return True
        return False

    def digest(self) -> str:
        state = hashlib.sha256()
        for name, changes in sorted(self.changes.items()):
            state.update(name.encode())
            for factor in (f for change in changes for f in (change.left, change.right) if f is not None):
                state.update(factor.contiguous().numpy().data)
        return state.hexdigest()
