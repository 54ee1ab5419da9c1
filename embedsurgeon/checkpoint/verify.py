"""Reloads what was written through transformers or PEFT, as its users will, and compares it with what was meant."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import EmbedsurgeonError
from . import lora
from .patch import BLOCK, Patch
from .source import Source
lazy from . import peft_models

TOLERANCE = 5e-3  # as a share; float16 factors are good to a tenth of it


def verify(source: Source, patch: Patch, folder: Path) -> Source:
    # Under the source's name, since whatever it lacks, the source did; and by its class, so that the names agree.
    saved = Source(folder, trust_remote_code=source.trust_remote_code, label=source.label, loader=source.loader)
    model = saved.load()  # refuses missing tensors, which transformers would fill at random
    # Tied parameters are where a load goes wrong silently: the head tied over, or the input embedding edited.
    for name in {*patch.changes, *source.ties, *source.ties.values()} & source.keys.keys():
        loaded, original = model.get_parameter(name).detach(), source.tensor(name)
        blocks = patch.blocks(name, original) if name in patch.changes else original.split(BLOCK)
        for found, meant in zip(loaded.split(BLOCK), blocks, strict=True):
            if name in patch.changes and not meant.sum(dtype=torch.float32).isfinite():
                raise EmbedsurgeonError(f"The edit leaves {name} with values that are not finite; try another recipe.")
            if not torch.equal(found, meant.to(loaded.dtype)):
                raise EmbedsurgeonError(
                    f"{name} does not reload as it was written, so {type(model).__name__} cannot carry this edit; "
                    "nothing was saved."
                )
    return saved


def verify_adapter(source: Source, edit: Patch, folder: Path) -> Patch:
    """Returns the whole adapter as PEFT reads it."""
    base, patch = source.base, lora.whole(source, edit)
    remedy = "use --format checkpoint."
    model = peft_models.load(base.load(), folder, "this edit", remedy)
    saved, layers = peft_models.low_rank_part(model), peft_models.layers(model)
    if guard := lora.tie_guard(base, patch):
        held = lora.held(base, guard)
        saved += Patch({name: changes for name, changes in patch.changes.items() if name == held})
        if held in layers and not _holds(layers.pop(held), patch.merged(held, base.tensor(held))):
            raise EmbedsurgeonError(f"The change to {held} does not reload as it was written; {remedy}")
    # Only the edit's layers: the source's own adapter may have some that text never reaches.
    layers = {name: layer for name, layer in layers.items() if name in edit.changes}
    # A model may compute with a layer's weight and never call the layer, and would then ignore its adapter.
    calls: dict[Any, tuple[Any, Tensor]] = {}
    for layer in layers.values():
        layer.register_forward_hook(lambda layer, inputs, output: calls.update({layer: (inputs, output.clone())}))
    with torch.no_grad():
        model.get_base_model()(input_ids=_trial(base, patch))
        for name in patch.changes:
            probe = torch.linspace(-1, 2, base.spec(name).shape[1])
            if not _close(_times(saved, name, probe), _times(patch, name, probe)):
                raise EmbedsurgeonError(f"The change to {name} does not reload as it was written; {remedy}")
        for name, layer in layers.items():
            if layer not in calls or not _acts_as(layer, saved.merged(name, layer.weight), *calls[layer]):
                raise EmbedsurgeonError(f"{type(base.skeleton).__name__} does not apply a LoRA on {name}; {remedy}")
    return saved


@torch.no_grad()
def _holds(wrapper: Any, weight: Tensor) -> bool:
    """Whether PEFT's copy of a module, or its trainable tokens, compute with this weight."""
    plain = wrapper.token_adapter.base_layer if hasattr(wrapper, "token_adapter") else wrapper.original_module
    lookup = isinstance(plain, torch.nn.Embedding)
    probe = torch.arange(len(weight)) if lookup else torch.linspace(-1, 2, weight.shape[1]).to(plain.weight)
    expected = torch.func.functional_call(plain, {"weight": weight.to(plain.weight)}, probe[None])
    return torch.equal(wrapper(probe[None]), expected)


def _trial(base: Source, patch: Patch) -> Tensor:
    """A few tokens, those first whose input embedding changes most."""
    moved = sum((change.left.norm(dim=1) for change in patch.changes.get(base.embedding, ())), torch.zeros(1))
    return moved.topk(4).indices[None] if len(moved) > 1 else torch.arange(4)[None] + base.head_shape[0] // 2


def _times(patch: Patch, name: str, vector: Tensor) -> Tensor:
    parts = (c.left @ (c.right @ vector) for c in patch.changes.get(name, ()) if c.right is not None)
    return sum(parts, torch.zeros(1))


def _acts_as(layer: Any, weight: Tensor, inputs: Any, output: Tensor) -> bool:
    expected = torch.func.functional_call(layer.get_base_layer(), {"weight": weight}, inputs)
    return _close(output.float(), expected.float(), 4 * torch.finfo(weight.dtype).eps)


def _close(found: Tensor, expected: Tensor, rounding: float = 0) -> bool:
    return bool((found - expected).norm() <= (TOLERANCE + rounding) * expected.norm())
