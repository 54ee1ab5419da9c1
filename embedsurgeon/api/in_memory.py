"""Editing a model that is already loaded.

It is saved to a scratch folder and goes the same way as any other, so the caller's object is only touched at the end.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .. import cache
from ..checkpoint.patch import Patch
from ..checkpoint.source import Source, quiet
from ..errors import EmbedsurgeonError

MOST_PADDING = 8192  # head rows without a token


@contextmanager
def as_source(model: Any, tokenizer: Any, trust_remote_code: bool) -> Iterator[Source]:
    if not hasattr(model, "get_output_embeddings") or not hasattr(tokenizer, "save_pretrained"):
        raise EmbedsurgeonError("Give a Hub id, a folder, or a transformers model with its loaded tokenizer=.")
    if (head := model.get_output_embeddings()) is None:
        raise EmbedsurgeonError("This model has no head; load it with AutoModelForCausalLM or AutoModelForMaskedLM.")
    if len(head.weight) - len(tokenizer) > MOST_PADDING:
        raise EmbedsurgeonError("The tokenizer has far fewer tokens than the model; give the model's own tokenizer.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise EmbedsurgeonError("Part of this model is offloaded and cannot be edited in place; give its id or folder.")
    with tempfile.TemporaryDirectory(dir=cache.folder()) as folder:  # /tmp is often held in memory
        with quiet():
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        yield Source(folder, trust_remote_code=trust_remote_code, label=type(model).__name__)


def edit(model: Any, source: Source, patch: Patch) -> None:
    values = {name: patch.merged(name, source.tensor(name)) for name in patch.changes}
    if source.unties(values):
        # As in a written checkpoint, all that was tied gets storage of its own.
        values = {name: source.tensor(name).clone() for name in source.ties} | values
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}
    for name, value in values.items():
        old = model.get_parameter(name)
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, torch.nn.Parameter(value.to(old), old.requires_grad))
