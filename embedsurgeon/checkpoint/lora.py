"""Writes a patch as a standard PEFT LoRA, with a rank of its own for each module."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..errors import EmbedsurgeonError
from ..files import to_json
from . import contents, shard, writer
from .patch import Change, Patch
from .source import Source

FULL_PRECISION = 8_000_000  # bytes; factors that would take more in float32 are stored in float16
LAYERS = (nn.Linear, nn.Embedding, Conv1D)
FEW_ROWS = 0.25  # of an embedding

Guard = Literal["refuse", "copy"]


def whole(source: Source, patch: Patch) -> Patch:
    """What an adapter on `source.base` must hold: the source's own adapter, if it has one, and the edit."""
    if not source.applied:
        return patch
    if source.applied.patch is None:
        raise EmbedsurgeonError(
            f"{source.label} is more than a plain LoRA (such as DoRA, or whole trained modules), "
            "so no LoRA can hold it together with an edit; use --format checkpoint."
        )
    return source.applied.patch + patch


def _layer(base: Source, name: str) -> Any:
    return base.skeleton.get_submodule(name.rpartition(".")[0])


def tie_guard(base: Source, patch: Patch) -> Guard | None:
    """PEFT merges in place, so on a tied model a change to the head would reach the input embedding, and the reverse.

    It can be made to "refuse": it raises an error for `lora_bias` on a layer without a bias. It takes no `lora_bias`
    beside an embedding's LoRA, so the embedding's changed rows are stored as trainable tokens. Where that will not do,
    the adapter holds a whole "copy" of the head, which ends the tie.
    """
    if not base.unties(patch):
        return None
    layers = [_layer(base, name) for name in patch.without(base.embedding).changes]
    few = len(_moved_rows(base, patch)) <= FEW_ROWS * base.head_shape[0]
    plain = not any(isinstance(layer, nn.Embedding) for layer in layers)
    return "refuse" if few and plain and any(layer.bias is None for layer in layers) else "copy"


def _moved_rows(base: Source, patch: Patch) -> Tensor:
    moved = [change.left.any(1) for change in patch.changes.get(base.embedding, ())]
    return torch.stack(moved).any(0).nonzero()[:, 0] if moved else torch.arange(0)


def held(base: Source, guard: Guard) -> str:
    """The tensor whose values a guarded adapter holds, in place of their change."""
    return base.head if guard == "copy" else base.embedding


def _values(base: Source, patch: Patch, guard: Guard) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and settings for what is `held`, rounded as a checkpoint's would be."""
    name = held(base, guard)
    module, stored, rows = name.removesuffix(".weight"), base.tensor(name), _moved_rows(base, patch)
    if guard == "copy":
        own = (f"{module}.{key}" for key, _ in _layer(base, name).named_parameters())
        return {key: patch.merged(key, base.tensor(key)) for key in own}, {"modules_to_save": [module]}
    if not len(rows):
        return {}, {}
    # PEFT would put these rows into the head too, unless it finds two lists for the tied pair that differ. The second
    # names the same module, and is otherwise ignored.
    lists = {module: rows.tolist(), module.partition(".")[2]: []}
    values = patch.exact(name, stored, rows).to(stored.dtype)
    return {f"{module}.token_adapter.trainable_tokens_delta": values}, {"trainable_token_indices": lists}


def _factors(name: str, layer: Any, changes: Sequence[Change]) -> tuple[Tensor, Tensor]:
    """LoRA's A [rank, inputs] and B [outputs, rank], for the sum of the changes."""
    rights = [change.right for change in changes if change.right is not None]
    if len(rights) < len(changes) or not isinstance(layer, LAYERS):
        raise EmbedsurgeonError(f"No LoRA can hold the change to {name}; use --format checkpoint.")
    left, right = torch.cat([change.left for change in changes], 1), torch.cat(rights)
    # Each column and its row get the same size, far from both ends of float16's range. Powers of two lose nothing.
    scale = (right.abs().amax(1) / left.abs().amax(0)).log2().div(2).round().nan_to_num(0, 0, 0).exp2()
    left, right = left * scale, right / scale[:, None]
    return (right, left) if isinstance(layer, nn.Linear) else (left.T, right.T)  # the others store [inputs, outputs]


def _config(base: Source, ranks: dict[str, int], conv1d: bool, bias: bool) -> dict[str, Any]:
    """Alpha equals the rank everywhere, so a reader that ignores the patterns finds the same scale: 1."""
    most = max(ranks.values())
    others = {module: rank for module, rank in ranks.items() if rank != most}
    return {
        "peft_type": "LORA",
        "task_type": None if base.masked else "CAUSAL_LM",
        "base_model_name_or_path": base.snapshot.repo if base.snapshot else None,  # never a local path
        "revision": base.snapshot.commit if base.snapshot else None,
        "inference_mode": True,
        "target_modules": list(ranks),
        "r": most,
        "lora_alpha": most,
        "rank_pattern": others,
        "alpha_pattern": others,
        "fan_in_fan_out": conv1d,
        "bias": "none",
        "lora_bias": bias,
    }


def write(source: Source, patch: Patch, folder: Path, private: Collection[Path] = ()) -> dict[str, str]:
    """As `writer.write`, for an adapter."""
    base, patch = source.base, whole(source, patch)
    guard = tie_guard(base, patch)
    values, settings = _values(base, patch, guard) if guard else ({}, {})
    patch = patch.without(held(base, guard)) if guard else patch
    if not patch.changes:  # PEFT takes no LoRA without a target
        rows, width = base.spec(base.embedding).shape
        patch = Patch.of({base.embedding: Change(torch.zeros(rows, 1), torch.zeros(1, width))})
    layers = {name: _layer(base, name) for name in sorted(patch.changes)}
    bias = guard == "refuse"
    tensors: dict[str, Tensor] = {}
    ranks = {}
    for name, layer in layers.items():
        module = name.removesuffix(".weight")
        a, b = _factors(name, layer, patch.changes[name])
        if not len(a):
            continue
        parts = {"lora_A.weight": a, "lora_B.weight": b, **({"lora_B.bias": torch.zeros(len(b))} if bias else {})}
        if isinstance(layer, nn.Embedding):
            parts = {"lora_embedding_A": a, "lora_embedding_B": b}
        tensors |= {f"{module}.{key}": value for key, value in parts.items()}
        ranks[module] = len(a)

    dtype = torch.float32 if sum(4 * t.numel() for t in tensors.values()) <= FULL_PRECISION else torch.float16
    tensors = {key: value.to(dtype) for key, value in tensors.items()} | values
    tensors = {f"base_model.model.{key}": value for key, value in tensors.items()}
    specs = {key: shard.Spec(value.dtype, tuple(value.shape)) for key, value in tensors.items()}
    weights, config = contents.ADAPTER_WEIGHTS[0], contents.ADAPTER_CONFIG
    hashes = {weights: shard.write(folder / weights, specs, lambda key: [tensors[key]], {"format": "pt"})}
    conv1d = any(isinstance(layer, Conv1D) for layer in layers.values())
    (folder / config).write_text(to_json(_config(base, ranks, conv1d, bias) | settings), encoding="utf-8")
    hashes[config] = writer.settled_hash(folder / config)

    # The tokenizer is the base's, unless the source was an adapter that brought its own.
    own_tokenizer = source.applied is not None and any(map(contents.is_tokenizer, source.given.files))
    kept = [n for n in source.files if contents.is_terms(n) or (own_tokenizer and contents.is_tokenizer(n))]
    return dict(sorted((hashes | writer.copy(source, kept, folder, private)).items()))
