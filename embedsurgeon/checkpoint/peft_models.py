"""Everything that needs PEFT itself. It is slow to import, so this module is imported only where an adapter is met."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from transformers import PreTrainedModel

from ..errors import EmbedsurgeonError, first_line
from .patch import Change, Patch
from .source import quiet

WRAPPERS = (BaseTunerLayer, AuxiliaryTrainingWrapper)
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and the like rewrite the base's weights


@contextmanager
def _attempt(failure: str, remedy: str) -> Iterator[list[warnings.WarningMessage]]:
    """Yields PEFT's warnings instead of showing them. Its random draws leave the caller's generator alone."""
    with warnings.catch_warnings(record=True) as heard, torch.random.fork_rng([]), quiet():
        warnings.simplefilter("always")
        try:
            yield heard
        except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
            cause = first_line(ValueError(" ".join(str(error).split())))
            raise EmbedsurgeonError(f"{failure} ({cause}); {remedy}") from None


def load(model: Any, folder: Path, label: str, remedy: str) -> Any:
    """Wraps `model` in the adapter, as its users do."""
    failure = f"PEFT cannot load {label} onto its base model"
    with _attempt(failure, remedy) as heard:
        loaded = PeftModel.from_pretrained(model, str(folder), torch_device="cpu")
    if any("missing adapter keys" in str(warning.message) for warning in heard):  # PEFT would go on without them
        raise EmbedsurgeonError(f"{failure} (it lacks tensors that its config calls for); {remedy}")
    return loaded.eval()


def layers(model: Any) -> dict[str, Any]:
    """The modules that PEFT put in, by the name of the weight that each stands for."""
    modules = model.get_base_model().named_modules()
    return {f"{name}.weight": module for name, module in modules if isinstance(module, WRAPPERS)}


def _changes(layer: Any) -> Iterator[Change]:
    """A merged adapter is in the weights already."""
    for name in () if layer.merged or layer.disable_adapters else layer.active_adapters:
        if name in layer.lora_A:
            a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
        elif name in layer.lora_embedding_A:
            a, b = layer.lora_embedding_A[name], layer.lora_embedding_B[name]
        else:
            continue
        a, b = (factor.detach().to("cpu", torch.float32, copy=True) for factor in (a, b))
        b *= layer.scaling[name]
        yield Change(b, a) if isinstance(layer.get_base_layer(), torch.nn.Linear) else Change(a.T, b.T)


def _is_plain(layer: Any) -> bool:
    if type(layer) not in (lora.Linear, lora.Embedding) or layer.lora_variant:
        return False
    return not any(b.bias is not None and b.bias.any() for b in layer.lora_B.values())


def patch_of(model: Any) -> Patch | None:
    """The active adapters as low-rank changes. None unless they are plain LoRAs, which do nothing else."""
    for config in model.peft_config.values():
        if config.peft_type != "LORA" or config.layer_replication or config.bias != "none":
            return None
        if config.init_lora_weights not in PLAIN_STARTS:
            return None
    return low_rank_part(model) if all(map(_is_plain, layers(model).values())) else None


def low_rank_part(model: Any) -> Patch:
    plain = {name: layer for name, layer in layers(model).items() if _is_plain(layer)}
    return Patch({name: changes for name, layer in plain.items() if (changes := tuple(_changes(layer)))})


def beneath(model: Any) -> Any:
    """The base model, sharing its weights with `model`, which stays as it is."""
    shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model, shared).unload()


def merged(model: Any, label: str) -> Any:
    """A plain model that computes what `model` does, which is used up."""
    remedy = "give an adapter that can be merged into the weights, such as a LoRA."
    configs = model.peft_config.values()
    if any(each.is_prompt_learning or getattr(each, "layer_replication", None) for each in configs):
        raise EmbedsurgeonError(f"{label} adds prompts or layers to its base model; {remedy}")
    inner = model.get_base_model()
    if isinstance(inner.get_input_embeddings(), WRAPPERS) or isinstance(inner.get_output_embeddings(), WRAPPERS):
        _untie(inner)
    for layer in filter(_is_plain, layers(model).values()):  # biases of zero only serve to stop a tied merge
        layer.lora_bias = dict.fromkeys(layer.lora_bias, False)
    with _attempt(f"PEFT cannot merge {label}", remedy):
        return model.merge_and_unload()


def _untie(model: Any) -> None:
    """PEFT merges in place, which would carry a change to one end of a tie into the other."""
    seen = set()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in seen:
                setattr(module, name, torch.nn.Parameter(parameter.detach().clone()))
            seen.add(parameter)
        if isinstance(module, PreTrainedModel):
            module.all_tied_weights_keys = {}
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
