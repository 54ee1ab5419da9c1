"""Editing a model that is already loaded.

It is saved to a scratch folder and goes the same way as any other, so the caller's object is only touched at the end.
"""

import copy
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from transformers import PreTrainedModel

from ..checkpoint import architecture, merging, naming, writer
from ..checkpoint.patch import Patch
from ..checkpoint.source import Applied, Source
from ..errors import EmbedsurgeonError
lazy from ..checkpoint import peft_models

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
    if is_peft(model):
        with _merged(model, tokenizer, trust_remote_code) as source:
            yield source
    elif getattr(model, "_hf_peft_config_loaded", False):  # it would save its adapter alone
        raise EmbedsurgeonError(f"This {label} has an adapter loaded; give the adapter's id or folder, or a PeftModel.")
    else:
        with _saved(model, tokenizer, trust_remote_code, label) as source:
            yield source


def is_peft(model: Any) -> bool:
    peft = sys.modules.get("peft")  # whoever has such a model has imported it
    return peft is not None and isinstance(_unwrapped(model), peft.PeftModel)


def _unwrapped(model: Any) -> Any:
    """The model inside a compiled or distributed one."""
    return extract_model_from_parallel(model, keep_torch_compile=False)


@contextmanager
def _saved(model: Any, tokenizer: Any, trust_remote_code: bool, label: str) -> Iterator[Source]:
    with merging.scratch() as folder:
        writer.save_loaded(model, folder)
        tokenizer.save_pretrained(folder)
        yield Source(folder, trust_remote_code=trust_remote_code, label=label)


@contextmanager
def _merged(model: Any, tokenizer: Any, trust_remote_code: bool) -> Iterator[Source]:
    """A plain LoRA is merged on disk. Any other adapter takes a second copy of the model in memory."""
    label = type(model).__name__
    if patch := peft_models.patch_of(model):
        with _saved(peft_models.beneath(model), tokenizer, trust_remote_code, label) as base:
            if patch.changes.keys() <= base.keys.keys():
                with merging.scratch() as folder:
                    merging.write_merged(base, patch, folder)
                    yield merging.source_in(folder, label, Applied(None, base, patch))
                return
    with _saved(peft_models.merged(copy.deepcopy(model), label), tokenizer, trust_remote_code, label) as source:
        source.applied = Applied(None, source, None)
        yield source


def is_loaded(model: object) -> bool:
    return not isinstance(model, str | os.PathLike | None)


def can_edit(source: Source) -> bool:
    """An edit goes into the weights under an adapter, which is the same only if the adapter merely adds to them."""
    return not source.applied or source.applied.patch is not None


def edit(model: Any, source: Source, patch: Patch) -> None:
    """All or nothing: every new tensor is made, on its device, before the first takes its place."""
    model = holder = _unwrapped(model)
    if is_peft(holder):
        model, holder, source = peft_models.beneath(holder), holder.get_base_model(), source.base
    values = {_own_name(model, source, name): patch.merged(name, source.tensor(name)) for name in patch.changes}
    settings: list[tuple[Any, str, Any]] = []
    if untie := source.unties(patch):
        # As in a written checkpoint, all that was tied gets storage of its own.
        for name in model.all_tied_weights_keys.keys() - values.keys():
            values[name] = model.get_parameter(name).detach().clone()
        settings += [(m, "all_tied_weights_keys", {}) for m in holder.modules() if isinstance(m, PreTrainedModel)]
        settings += [(c, "tie_word_embeddings", False) for c in (holder.config, holder.config.get_text_config())]
    made: dict[object, torch.nn.Parameter] = {}  # by the old parameter, where a tie is kept
    for name, value in values.items():
        old = model.get_parameter(name)
        new = made.setdefault(name if untie else old, torch.nn.Parameter(value.to(old), old.requires_grad))
        owner, _, leaf = name.rpartition(".")
        module = holder.get_submodule(owner)
        module = getattr(module, "base_layer", module)  # inside a LoRA's layer
        settings.append((module, leaf, new))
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
