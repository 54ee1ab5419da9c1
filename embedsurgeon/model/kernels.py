"""Matrix products at the CPU's full rate, on weights that may stay in 16 bits on disk.

They are taken in float32, and under `torch.autocast` in bfloat16.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

# torch sends float32 products to MKL, which runs at half speed on AMD processors. oneDNN ships with torch too.
# Its operators are private, so the plain product stands in where they are gone.
ONEDNN = torch.backends.cpu.get_cpu_capability().startswith("AVX") and all(
    hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight")
)
# Without these instructions, bfloat16 is emulated and many times slower than float32.
NATIVE_BFLOAT16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
FEW_ROWS, PIECE = 256, 2**21
CAPACITIES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")


@contextmanager
def keeping_few() -> Iterator[None]:
    """oneDNN and torch each keep a compiled kernel for the last 1,024 shapes, which takes gigabytes over a long job.

    Batches seldom repeat a shape. The limits have no setter, and are read from the environment at the first product.
    """
    unset = [name for name in CAPACITIES if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "96"))
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


class Scratch:
    """Room for one matrix in float32, shared by all layers. Fresh pages for each would cost a fifth of a pass."""

    def __init__(self) -> None:
        self._room = torch.empty(0)

    def widened(self, weight: Tensor) -> Tensor:
        """Valid until the next call."""
        if not weight.is_contiguous() and weight.T.is_contiguous():
            return self.widened(weight.T).T
        if len(self._room) < weight.numel():
            self._room = torch.empty(weight.numel())
        return self._room[: weight.numel()].view(weight.shape).copy_(weight)


def packed(weight: Tensor) -> Tensor:
    """A bfloat16 copy for `linear`, laid out once and not again for every product."""
    weight = weight.bfloat16().contiguous()
    return torch.ops.mkldnn._reorder_linear_weight(weight, 256) if ONEDNN else weight


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, scratch: Scratch | None) -> Tensor:
    if scratch and weight.dtype != x.dtype and weight.is_contiguous() and x.numel() <= FEW_ROWS * x.shape[-1]:
        # For few rows, widening takes longer than the product, unless each piece stays in the processor's cache.
        size = max(1, PIECE // weight.shape[1])
        pieces = [_product(x, scratch.widened(piece), None, None) for piece in weight.split(size)]
        return torch.cat(pieces, -1) if bias is None else torch.cat(pieces, -1) + bias
    if weight.dtype != x.dtype:
        weight = scratch.widened(weight) if scratch and x.dtype == torch.float32 else weight.to(x.dtype)
    bias = None if bias is None else bias.to(x.dtype)
    if weight.is_mkldnn or (ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel()):
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class _FrozenProduct(torch.autograd.Function):
    """Keeps neither a float32 copy of the weight nor any activation for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, scratch: Scratch | None, back: Any) -> Tensor:
        ctx.back, ctx.scratch = back, scratch
        return _product(x, weight, bias, scratch)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _product(grads[0], ctx.back, None, ctx.scratch), None, None, None, None


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    scratch: Scratch | None = None,
    transposed: Callable[[], Tensor] | None = None,
) -> Tensor:
    """`x @ weight.T + bias` in the dtype of `x`. Gradients reach `x` alone; a packed weight needs its `transposed`."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return _product(x, weight, bias, scratch)
    return _FrozenProduct.apply(x, weight, bias, scratch, transposed() if transposed else weight.T)


def matrix_shape(module: nn.Module) -> tuple[int, int] | None:
    """(outputs, inputs) of a linear layer, whichever way it stores its weight."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    return (module.out_features, module.in_features) if isinstance(module, nn.Linear) else None


def _is_plain_product(kind: Any) -> bool:
    """Falcon, for one, respells `nn.Linear` in a subclass. One with no settings of its own is tried on a sample."""
    if kind in (nn.Linear, Conv1D):
        return True
    if not issubclass(kind, nn.Linear) or kind.__init__ is not nn.Linear.__init__:
        return False
    with torch.random.fork_rng([]), torch.no_grad():
        layer, x = kind(8, 8), 1000 * torch.randn(2, 3, 8)
        found = layer(x)
        return isinstance(found, Tensor) and torch.allclose(found, nn.Linear.forward(layer, x), atol=1e-2)


class _Linear(nn.Module):
    def __init__(self, original: Any, scratch: Scratch, packs: bool) -> None:
        super().__init__()
        self.stored, self.bias, self.scratch, self.packs = original.weight, original.bias, scratch, packs
        self.transposed = isinstance(original, Conv1D)
        self.out_features, self.in_features = matrix_shape(original) or (0, 0)
        self._copies: dict[bool, tuple[Tensor, Tensor]] = {}  # the weight that each was made from, and the copy

    @property
    def weight(self) -> Tensor:  # a few models reach past their layers
        return self.stored.float()

    def _packed(self, transposed: bool) -> Tensor:
        weight = self.stored.data
        if transposed not in self._copies or not self._copies[transposed][0].is_set_to(weight):
            self._copies[transposed] = weight, packed(weight.T if transposed else weight)
        return self._copies[transposed][1]

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled("cpu"):
            return linear(x, self.stored.T if self.transposed else self.stored, self.bias, self.scratch)
        if self.packs and x.numel():
            return linear(
                x.bfloat16(), self._packed(self.transposed), self.bias, None, lambda: self._packed(not self.transposed)
            )
        return linear(x.bfloat16(), self.stored.T if self.transposed else self.stored, self.bias)


class _Widen(nn.Module):
    def forward(self, stored: Tensor) -> Tensor:
        return stored.float()


def _widen_used_rows(embedding: Any) -> None:
    """Makes a lookup widen only the rows that it needs, before whatever scaling the module adds."""
    stored = embedding.weight
    del embedding.weight
    embedding.weight, embedding.padding_idx = stored[:1].float(), None

    def select(module: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        used, places = args[0].unique(return_inverse=True)
        module.weight = stored[used].float()
        return places, *args[1:]

    embedding.register_forward_pre_hook(select)


def rewire(model: Any, stream: bool) -> None:
    """Rewires a model on the CPU. With `stream`, matrices stay mapped from disk and are widened as they are used."""
    if stream:
        _widen_used_rows(model.get_input_embeddings())
    scratch = Scratch()
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if _is_plain_product(type(child)):
                setattr(parent, name, _Linear(child, scratch, packs=not stream))
            elif type(child) in (NewGELUActivation, FastGELUActivation):  # the same function in one pass, not eight
                setattr(parent, name, nn.GELU(approximate="tanh"))
    for module in list(model.modules()):
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if not tensor.is_floating_point() or (stream and name == "stored"):
                continue
            if stream and tensor.ndim > 2 and isinstance(tensor, nn.Parameter):  # stacked experts
                parametrize.register_parametrization(module, name, _Widen(), unsafe=True)
            else:
                tensor.data = tensor.data.float()
