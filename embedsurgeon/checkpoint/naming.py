"""What a model calls a tensor (its name) and what the files call it (its key).

Transformers' mapping between the two is private, and is used here only. Without it, a key is the name, give or take
the base model's prefix, as it is for most models.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch


class Place(NamedTuple):
    name: str
    converted: bool = False  # stacked, split or transposed on the way, so that the stored tensor is not the one used


def places(model: Any, keys: Collection[str]) -> dict[str, Place]:
    """Where `model` loads each of the keys that it knows."""
    state, prefix = model.state_dict(), model.base_model_prefix
    mapped = _mapped(model, state, keys)
    found = {}
    for key in keys:
        plain = [Place(name) for name in (key, key.removeprefix(f"{prefix}."), f"{prefix}.{key}")]
        if known := [place for place in (mapped.get(key), *plain) if place and place.name in state]:
            found[key] = known[0]
    return found


def _mapped(model: Any, state: dict[str, Any], keys: Collection[str]) -> dict[str, Place]:
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
    except ImportError:
        return {}
    transforms = get_model_conversion_mapping(model)
    renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, WeightConverter)]
    renamed = {key: rename_source_key(key, renamings, converters, model.base_model_prefix, state) for key in keys}
    return {key: Place(name, bool(converter)) for key, (name, converter) in renamed.items()}


def own_key(model: Any, name: str) -> str:
    """The key under which `save_pretrained` would store a parameter that is not tied."""
    try:
        from transformers.core_model_loading import revert_weight_conversion

        return next(iter(revert_weight_conversion(model, {name: torch.empty(0)})))
    except ImportError:
        return name


def weight_name(model: Any, module: torch.nn.Module) -> str:
    return next(f"{name}.weight" for name, other in model.named_modules() if other is module)
