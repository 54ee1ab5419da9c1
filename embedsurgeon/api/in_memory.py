"""Editing a model that is already loaded.

It is saved to a scratch folder and goes the same way as any other, so the caller's object is only touched at the end.
"""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from transformers import PreTrainedModel

from .. import cache
from ..checkpoint import architecture, naming
from ..checkpoint.output import unmapping
from ..checkpoint.patch import Patch
from ..checkpoint.source import Source, quiet
from ..errors import EmbedsurgeonError, first_line

MOST_PADDING = 8192  # head rows without a token


@contextmanager
def as_source(model: Any, tokenizer: Any, trust_remote_code: bool) -> Iterator[Source]:
    """Whatever is loaded from the source maps its files, and must be let go before the block ends."""
    model = _unwrapped(model)
    label = type(model).__name__
    if label == "SentenceTransformer":
        raise EmbedsurgeonError(f"{label} {architecture.EMBEDDER}; {architecture.REMEDY}")
    if not hasattr(model, "get_output_embeddings") or not hasattr(tokenizer, "save_pretrained"):
        raise EmbedsurgeonError("Give a Hub id, a folder, or a transformers model with its loaded tokenizer=.")
    if (head := model.get_output_embeddings()) is None:
        raise EmbedsurgeonError(
            f"{label} {architecture.other_purpose(label) or architecture.EMBEDDER}; "
            "load a language model with AutoModelForCausalLM or AutoModelForMaskedLM."
        )
    if len(head.weight) - len(tokenizer) > MOST_PADDING:
        raise EmbedsurgeonError("The tokenizer has far fewer tokens than the model; give the model's own tokenizer.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise EmbedsurgeonError("Part of this model is offloaded and cannot be edited in place; give its id or folder.")
    # /tmp is often held in memory.
    with tempfile.TemporaryDirectory(dir=cache.folder(), ignore_cleanup_errors=True) as folder, unmapping():
        _save(model, tokenizer, folder)
        yield Source(folder, trust_remote_code=trust_remote_code, label=label)


def _unwrapped(model: Any) -> Any:
    """The model inside a compiled or distributed one."""
    return extract_model_from_parallel(model, keep_torch_compile=False)


def _save(model: Any, tokenizer: Any, folder: str) -> None:
    """Saving writes to a model's configs, so a twin is saved that shares the weights and has configs of its own."""
    twin = copy.copy(model)
    for name in vars(model).keys() & {"config", "generation_config"}:
        setattr(twin, name, copy.deepcopy(getattr(model, name)))
    try:
        with quiet():
            twin.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
    except ValueError as error:
        raise EmbedsurgeonError(f"Transformers cannot save this model ({first_line(error)}); correct that.") from None


def edit(model: Any, source: Source, patch: Patch) -> None:
    """All or nothing: every new tensor is made, on its device, before the first takes its place."""
    model = _unwrapped(model)
    values = {_own_name(model, source, name): patch.merged(name, source.tensor(name)) for name in patch.changes}
    settings: list[tuple[Any, str, Any]] = []
    if source.unties(patch.changes):
        # As in a written checkpoint, all that was tied gets storage of its own.
        for name in model.all_tied_weights_keys.keys() - values.keys():
            values[name] = model.get_parameter(name).detach().clone()
        settings += [(m, "all_tied_weights_keys", {}) for m in model.modules() if isinstance(m, PreTrainedModel)]
        settings += [(c, "tie_word_embeddings", False) for c in (model.config, model.config.get_text_config())]
    for name, value in values.items():
        old = model.get_parameter(name)
        owner, _, leaf = name.rpartition(".")
        settings.append((model.get_submodule(owner), leaf, torch.nn.Parameter(value.to(old), old.requires_grad)))
    _set_all(settings)


def _own_name(model: Any, source: Source, name: str) -> str:
    """The source may be run by another class than the caller's: a wrapper, or the text model inside it."""
    if name == source.head:
        return naming.weight_name(model, model.get_output_embeddings())
    if type(model).__name__ == type(source.skeleton).__name__:
        return name
    if name == source.embedding:
        return naming.weight_name(model, model.get_input_embeddings())
    key = source.keys[name]
    if place := naming.places(model, [key]).get(key):
        return place.name
    raise EmbedsurgeonError(f"Found no {name} in this {type(model).__name__}; give its id or folder.")


def _set_all(settings: list[tuple[Any, str, Any]]) -> None:
    """Sets attributes, and puts the old ones back if it is interrupted."""
    with ExitStack() as undo:
        for owner, name, value in settings:
            if hasattr(owner, name):
                undo.callback(setattr, owner, name, getattr(owner, name))
            else:
                undo.callback(vars(owner).pop, name, None)
            setattr(owner, name, value)
        undo.pop_all()
