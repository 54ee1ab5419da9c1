"""Reloads a written checkpoint through transformers, as its users will, and compares it with what was meant."""

from pathlib import Path

import torch

from ..errors import EmbedsurgeonError
from .patch import BLOCK, Patch
from .source import Source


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
