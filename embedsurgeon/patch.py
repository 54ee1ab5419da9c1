"""What a step returns: changes to tensors, by parameter name."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

import torch
from torch import Tensor

BLOCK = 2048  # rows widened to float32 at a time


@dataclass(frozen=True)
class Change:
    """Adds `left @ right` to a matrix, or `left` itself to any tensor where `right` is None. Float32, on the CPU."""

    left: Tensor
    right: Tensor | None = None

    def scaled(self, strength: float) -> "Change":
        return Change(self.left * strength, self.right)


@dataclass(frozen=True)
class Patch:
    changes: Mapping[str, tuple[Change, ...]] = field(default_factory=dict)

    @staticmethod
    def of(changes: Mapping[str, Change]) -> "Patch":
        return Patch({name: (change,) for name, change in changes.items()})

    def __post_init__(self) -> None:
        object.__setattr__(self, "changes", MappingProxyType(dict(self.changes)))

    def __add__(self, later: "Patch") -> "Patch":
        names = {**self.changes, **later.changes}
        return Patch({name: self.changes.get(name, ()) + later.changes.get(name, ()) for name in names})

    def without(self, name: str) -> "Patch":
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

    def merged(self, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The changed tensor, rounded once: to its own dtype, as it is saved, unless another is given."""
        dtype = dtype or tensor.dtype
        if name not in self.changes:
            return tensor.to(dtype)
        result = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
        for start in range(0, len(tensor), BLOCK):
            rows = slice(start, start + BLOCK)
            result[rows] = self.exact(name, tensor, rows)
        return result

    def digest(self) -> str:
        state = hashlib.sha256()
        for name, changes in sorted(self.changes.items()):
            state.update(name.encode())
            for factor in (f for change in changes for f in (change.left, change.right) if f is not None):
                state.update(factor.contiguous().numpy().data)
        return state.hexdigest()
