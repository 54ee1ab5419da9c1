"""A checkpoint at a pinned revision. It gives single tensors without loading the model."""

import copy
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from ..errors import EmbedsurgeonError, first_line
from ..files import StrPath, file_hash, value_hash
from . import contents
from .download import Snapshot
from .shard import Shard, Spec


@contextmanager
def quiet() -> Iterator[None]:
    """Without transformers' loading bars and reports; what matters in them is checked by us."""
    log = transformers.utils.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()


class Source:
    """Opening one fetches and checks the small files. The weights are downloaded when first needed.

    A *name* is a parameter's name in the loaded model; a *key* is what the files call it.
    """

    def __init__(
        self, model: StrPath, revision: str | None = None, trust_remote_code: bool = False, label: str = ""
    ) -> None:
        self.label, self.trust_remote_code = label or str(model), trust_remote_code
        path = Path(model).expanduser()
        self._hashes: dict[str, str] = {}
        self.snapshot: Snapshot | None = None
        if path.is_dir() and self.label:
            if revision:
                raise EmbedsurgeonError(f"{model} is a folder, which has no revisions; leave --revision out.")
            self.folder, self.files = path.resolve(), contents.listing(path)
        elif path.is_file() or self.label.startswith((".", "/", "~")):
            raise EmbedsurgeonError(f"{model} is not a folder; give the folder that holds config.json, or a Hub id.")
        else:
            self.snapshot = Snapshot.find(self.label, revision)
            self.files = list(self.snapshot.sizes)
        self.entry_point = self._entry_point()
        if self.snapshot:
            index = [self.entry_point] if self.entry_point.endswith(".json") else []
            self.folder = self.snapshot.fetch(contents.companions(self.files) + index, quiet=True)
        with quiet():
            self.config, self.masked = self._config()
            self.skeleton = self._skeleton()
        output = self.skeleton.get_output_embeddings()
        modules = {module: name for name, module in self.skeleton.named_modules()}
        self.head: str = f"{modules[output]}.weight"
        self.embedding: str = f"{modules[self.skeleton.get_input_embeddings()]}.weight"
        self.head_shape: tuple[int, int] = tuple(output.weight.shape)

    def _refuse(self, reason: str) -> EmbedsurgeonError:
        return EmbedsurgeonError(f"{self.label} {reason}")

    def _entry_point(self) -> str:
        entry = next((name for name in contents.ENTRY_POINTS if name in self.files), None)
        if not entry and "adapter_config.json" in self.files:
            raise self._refuse("holds only an adapter; merge it into its base model (merge_and_unload) and give that.")
        if not entry and any(name.lower().endswith(".gguf") for name in self.files):
            raise self._refuse("holds GGUF files, which cannot take these edits; give the unquantised model.")
        if "adapter_config.json" in self.files:
            raise self._refuse("holds an adapter beside its weights; merge it (merge_and_unload) or move it away.")
        if "config.json" not in self.files:
            raise self._refuse("has no config.json; give a transformers checkpoint.")
        if not entry:
            raise self._refuse("has no model.safetensors or pytorch_model.bin; give a PyTorch checkpoint.")
        return entry

    def _config(self) -> tuple[Any, bool]:
        raw = contents.read_json(self.folder / "config.json")
        for part in (raw, raw.get("text_config") or {}):
            if scheme := part.get("quantization_config") or part.get("quantization"):
                method = scheme.get("quant_method") or (
                    "bitsandbytes" if "load_in_8bit" in scheme else "unnamed method"
                )
                raise self._refuse(f"is quantised ({method}); edit the unquantised model, then quantise the result.")
        known = raw.get("model_type") in transformers.CONFIG_MAPPING
        if "auto_map" in raw and not known and not self.trust_remote_code:
            raise self._refuse("runs code of its own; read that code, then pass --trust-remote-code.")
        try:
            config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # config classes raise what they like
            raise self._refuse(f"has a config that transformers rejects ({first_line(error)}); correct it.") from None
        custom = raw.get("auto_map", {}) if self.trust_remote_code else {}
        masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING or "AutoModelForMaskedLM" in custom
        causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in custom
        if config.is_encoder_decoder or not (masked or causal):
            raise self._refuse(f"is a {config.model_type} model; give a causal or masked language model.")
        return config, masked and not (causal and getattr(config, "is_decoder", False))

    @property
    def _auto(self) -> Any:
        return transformers.AutoModelForMaskedLM if self.masked else transformers.AutoModelForCausalLM

    def _skeleton(self) -> Any:
        with torch.device("meta"):
            model = self._auto.from_config(copy.deepcopy(self.config), trust_remote_code=self.trust_remote_code)
        task = next((a for a in self.config.architectures or () if re.search(r"Classification|QuestionAns", a)), None)
        if task or not isinstance(model.get_output_embeddings(), torch.nn.Linear):
            kind = task or type(model).__name__
            raise self._refuse(f"({kind}) has no language-model head; give the language model that it was made from.")
        return model

    @cached_property
    def tokenizer(self) -> Any:
        try:
            with quiet():
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    self.folder, trust_remote_code=self.trust_remote_code
                )
        except Exception as error:  # the tokenizers library raises plain Exception
            raise self._refuse(f"has no usable tokenizer ({first_line(error)}); save one beside the weights.") from None
        # With no files, transformers builds a tokenizer that has special tokens only.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1 or (self.masked and tokenizer.mask_token_id is None):
            raise self._refuse("has no usable tokenizer; save the model's tokenizer beside the weights.")
        if tokenizer.vocab_size > self.head_shape[0]:
            raise self._refuse("has a tokenizer with more tokens than its head has rows; give the model's own.")
        return tokenizer

    @cached_property
    def vocabulary(self) -> int:
        """How many of the head's rows are tokens. The rest are padding, which no fit or edit touches."""
        return min(len(self.tokenizer), self.head_shape[0])

    @cached_property
    def weight_files(self) -> list[str]:
        if not self.entry_point.endswith(".json"):
            return [self.entry_point]
        names = sorted(set(contents.read_json(self.folder / self.entry_point).get("weight_map", {}).values()))
        if not names or any(Path(name).name != name for name in names):
            raise self._refuse(f"has a broken {self.entry_point}; it must list shards that lie beside it.")
        return names

    @property
    def downloaded(self) -> bool:
        return not self.snapshot or all((self.folder / name).exists() for name in self.weight_files)

    @cached_property
    def shards(self) -> dict[str, Shard]:
        """By key."""
        if self.snapshot and not self.downloaded:
            self.snapshot.fetch(self.weight_files)
        shards = [Shard(self.folder / name) for name in self.weight_files]
        return {key: shard for shard in shards for key in shard.specs}

    @cached_property
    def stored(self) -> dict[str, str]:
        """Name to key, by transformers' own mapping, for each parameter that is stored as it is used."""
        transforms = get_model_conversion_mapping(self.skeleton)
        renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, WeightConverter)]
        state, prefix = self.skeleton.state_dict(), self.skeleton.base_model_prefix
        keys = {}
        for key in self.shards:
            name, converted = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state:
                name, converted = rename_source_key(key, [], [], prefix, state)
            if name in state and not converted:
                spec = self.shards[key].specs[key]
                if spec.shape != tuple(state[name].shape):
                    raise self._refuse(f"stores {key} in a shape that its config.json contradicts; restore the config.")
                if state[name].is_floating_point() and spec.dtype.itemsize == 1 and name.endswith(".weight"):
                    raise self._refuse(f"is quantised ({spec.dtype}); edit the unquantised model.")
                keys[name] = key
        return keys

    @cached_property
    def keys(self) -> dict[str, str]:
        """`stored`, with each tied parameter that is not stored leading to the tensor that is."""
        keys = self.stored
        for target, origin in self.ties.items():
            if stored := keys.get(origin) or keys.get(target):
                keys = {target: stored, origin: stored, **keys}
        if self.head not in keys:
            raise self._refuse("stores no language-model head; give the language model that it was made from.")
        return keys

    @property
    def ties(self) -> dict[str, str]:
        return dict(self.skeleton.all_tied_weights_keys or {})

    def unties(self, changed: Iterable[str]) -> bool:
        """Whether changing these parameters ends the ties, so that no change leaks into the other end of one."""
        return not {*self.ties, *self.ties.values()}.isdisjoint(changed)

    def own_key(self, name: str) -> str:
        """The key under which `save_pretrained` would store a parameter that is not tied."""
        return next(iter(revert_weight_conversion(self.skeleton, {name: torch.empty(0)})))

    def spec(self, name: str) -> Spec:
        return self.shards[self.keys[name]].specs[self.keys[name]]

    def tensor(self, name: str) -> Tensor:
        """As stored, mapped from disk."""
        return self.shards[self.keys[name]].read(self.keys[name])

    def file_hash(self, name: str) -> str:
        if name not in self._hashes:
            self._hashes[name] = file_hash(self.folder / name)
        return self._hashes[name]

    @cached_property
    def digest(self) -> str:
        """Of the bytes that decide what the model computes: weights, config and any code."""
        assert self.shards  # downloaded
        names = [*self.weight_files, "config.json", *sorted(name for name in self.files if fnmatch(name, "*.py"))]
        with ThreadPoolExecutor(4) as pool:
            return value_hash(list(pool.map(self.file_hash, [name for name in names if (self.folder / name).exists()])))

    @property
    def dtype(self) -> torch.dtype:
        """That of most of the weights; before they are downloaded, what the config says."""
        if not self.downloaded:
            return self.config.dtype or torch.float32
        counts: Counter[torch.dtype] = Counter()
        for key, shard in self.shards.items():
            dtype, shape = shard.specs[key]
            counts[dtype] += math.prod(shape) * dtype.is_floating_point
        return counts.most_common(1)[0][0]

    @property
    def stacked(self) -> int:
        """Parameters in stacks of experts, which transformers copies into memory at load instead of mapping them."""
        return sum(parameter.numel() for parameter in self.skeleton.parameters() if parameter.ndim > 2)

    def load(self, dtype: torch.dtype | None = None, **options: Any) -> Any:
        """By default in the stored dtype, in which transformers maps the files instead of copying them."""
        assert self.keys  # downloaded and checked
        dtype = dtype or self.dtype
        with quiet():
            model, report = self._auto.from_pretrained(
                self.folder, dtype=dtype, trust_remote_code=self.trust_remote_code, output_loading_info=True, **options
            )
        if missing := sorted(report["missing_keys"]):
            raise self._refuse(f"lacks the tensor {missing[0]}, which would be random; give a complete language model.")
        return model
