"""What a config describes: whether it is a language model that can be edited, and which class runs it."""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from ..errors import EmbedsurgeonError, first_line
from . import contents

CLASSIFIER = "is a classifier or reward model, which has no language-model head"
EMBEDDER = "is an embedding model, which has no language-model head"
REMEDY = "give the language model that it was made from."
AUTO_CLASSES = {
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
}
# Families whose head one of the two servers takes to be the input embedding. docs/serving.md has the evidence.
SERVED_TIED = frozenset(
    """gemma gemma2 gemma3n_text cohere cohere2 cohere2_moe cohere_compass_text lfm2 lfm2_moe zamba2 zaya bitnet
    openelm""".split()
)


@dataclass(frozen=True)
class Architecture:
    config: Any
    loader: Any  # the class whose from_pretrained loads it
    skeleton: Any  # the model without its weights


def read(folder: Path, label: str, trust_remote_code: bool, loader: Any = None) -> Architecture:
    config = _config(folder, label, trust_remote_code)
    loaders = [loader] if loader else _loaders(config, trust_remote_code)
    if config.is_encoder_decoder or not loaders:
        raise EmbedsurgeonError(f"{label} is a {config.model_type} model; give a causal or masked language model.")
    options = []
    for candidate in loaders:
        try:
            options.append(Architecture(config, candidate, _skeleton(candidate, config, trust_remote_code)))
        except Exception as error:  # model classes raise what they like
            cause = first_line(error)
    if not options:
        raise EmbedsurgeonError(f"{label} cannot be built ({cause}); correct its config or install what it needs.")
    chosen = max(options, key=_suitability)
    _require_head(chosen, label)
    return chosen


def other_purpose(class_name: str) -> str | None:
    """What a class is for, where its name says that this is not predicting words."""
    if re.search(r"Classifi|QuestionAns|MultipleChoice|Reward|Regression|ForScor|Rank", class_name):
        return CLASSIFIER
    return EMBEDDER if re.search(r"Embedding|Retrieval", class_name) else None


def other_senses(model: Any) -> set[str]:
    """The names in a wrapper's vision and audio parts, which text never reaches and some checkpoints leave out."""
    decoder = model.get_decoder()
    if model.config.get_text_config() is model.config or model.get_input_embeddings() not in decoder.modules():
        return set()
    parts = (decoder, model.get_output_embeddings())
    text = {id(tensor) for part in parts for tensor in part.state_dict(keep_vars=True).values()}
    return {name for name, tensor in model.state_dict(keep_vars=True).items() if id(tensor) not in text}


def _config(folder: Path, label: str, trust_remote_code: bool) -> Any:
    raw = contents.read_json(folder / "config.json")
    for part in (raw, raw.get("text_config") or {}):
        if scheme := part.get("quantization_config") or part.get("quantization"):
            method = scheme.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in scheme else "unnamed method")
            raise EmbedsurgeonError(
                f"{label} is quantised ({method}); edit the unquantised model, then quantise the result."
            )
    for name in raw.get("architectures") or ():
        if purpose := other_purpose(str(name)):
            raise EmbedsurgeonError(f"{label} ({name}) {purpose}; {REMEDY}")
    known = raw.get("model_type") in transformers.CONFIG_MAPPING
    if "auto_map" in raw and not known and not trust_remote_code:
        raise EmbedsurgeonError(f"{label} runs code of its own; read that code, then pass --trust-remote-code.")
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # config classes raise what they like
        raise EmbedsurgeonError(
            f"{label} has a config that transformers rejects ({first_line(error)}); correct it."
        ) from None
    # A kernel that the author had may be missing here. Eager code runs anywhere, and some models need it.
    for kernel in ("_attn_implementation", "_experts_implementation"):
        setattr(config, kernel, "eager" if getattr(config, kernel, None) == "eager" else None)
    return config


def _loaders(config: Any, trust_remote_code: bool) -> list[Any]:
    """The classes that load this config as a language model. One that can be either is masked, unless a decoder."""
    custom = getattr(config, "auto_map", {}) if trust_remote_code else {}
    autos = [
        getattr(transformers, auto)
        for auto, mapping in AUTO_CLASSES.items()
        if auto in custom or type(config) in getattr(transformers, mapping)
    ]
    masked = [auto for auto in autos if auto is transformers.AutoModelForMaskedLM]
    causal = [auto for auto in autos if auto not in masked]
    if causal and getattr(config, "is_decoder", False):
        return causal
    # The text half of a wrapper may have no auto class once it is saved alone.
    named = [getattr(transformers, name, None) for name in config.architectures or () if name.endswith("ForCausalLM")]
    return masked or causal or [cls for cls in named if cls and cls.config_class is type(config)]


def _skeleton(loader: Any, config: Any, trust_remote_code: bool) -> Any:
    config = copy.deepcopy(config)
    with torch.device("meta"):
        if issubclass(loader, transformers.PreTrainedModel):
            return loader(config)
        return loader.from_config(config, trust_remote_code=trust_remote_code)


def _suitability(option: Architecture) -> tuple[bool, bool, int]:
    """Ranks a vision or audio wrapper against the text-only class that loads the same config.

    One that ties its head comes first, since the files may then hold no head for the other. Next is the class that
    wrote the files, whose keys an added tensor must match; unless the config says which, that is the larger.
    """
    model = option.skeleton
    named = type(model).__name__ in (option.config.architectures or ())
    return bool(model.all_tied_weights_keys), named, model.num_parameters()


def _require_head(architecture: Architecture, label: str) -> None:
    config, model = architecture.config, architecture.skeleton
    if not isinstance(model.get_output_embeddings(), torch.nn.Linear):
        raise EmbedsurgeonError(f"{label} ({type(model).__name__}) has no language-model head; {REMEDY}")
    # In a family that ties by default, such as GPT-2, the trunk alone is a whole causal model.
    tied = model.all_tied_weights_keys and getattr(type(config), "tie_word_embeddings", False)
    if tied and architecture.loader is not transformers.AutoModelForMaskedLM:
        return
    parts = {type(m).__name__ for m in model.modules() if isinstance(m, transformers.PreTrainedModel)}
    trunks = parts - {type(model).__name__}
    if config.architectures and trunks.issuperset(config.architectures):
        raise EmbedsurgeonError(f"{label} ({config.architectures[0]}) {EMBEDDER}; {REMEDY}")
