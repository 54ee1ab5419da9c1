"""Attention over short texts in bfloat16, where plain products are twice as fast as torch's fused CPU kernel."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "embedsurgeon"
MOST_SCORES = 2**24  # beyond that, the fused kernel saves too much memory to do without
SETTINGS = ("position_bias", "softcap", "s_aux")  # that change the formula


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    (batch, heads, queries, width), keys = query.shape, key.shape[2]
    unusual = batch * heads * queries * keys > MOST_SCORES or any(options.get(name) is not None for name in SETTINGS)
    if unusual or not torch.is_autocast_enabled("cpu"):
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    causal = options["is_causal"] if options.get("is_causal") is not None else getattr(module, "is_causal", True)
    if mask is None and causal and queries > 1:
        mask = torch.ones(queries, keys, dtype=torch.bool).tril_()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0, -1e30)
    # Heads that share their keys are stacked as more queries, so that no key is copied.
    stacked = (query * (options.get("scaling") or width**-0.5)).reshape(batch, key.shape[1], -1, width)
    scores = (stacked @ key.mT).view(batch, heads, queries, keys)
    weights = (scores if mask is None else scores + mask.to(scores)).softmax(-1)
    output = weights.view(batch, key.shape[1], -1, keys) @ value
    return output.view(batch, heads, queries, -1).transpose(1, 2).contiguous(), None


def install(model: Any) -> None:
    """In float32 the model goes on computing exactly as it did."""
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        AttentionInterface.register(NAME, _attend)
        AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(NAME)
