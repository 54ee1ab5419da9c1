"""A checkpoint at a pinned revision. It gives single tensors without loading the model."""

import copy
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from ..errors import first_line
from ..files import StrPath
from . import architecture, naming
from .architecture import CLASSIFIER, REMEDY
from .patch import Patch
from .shard import Spec
from .storage import Location, Storage, locate

# What torch.compile and the wrappers for distributed training put into the keys of a state dict.
WRAPPER = re.compile(r"\b(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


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


class Applied(NamedTuple):
    """An adapter that was merged to make a source."""

    files: Storage | None  # None for a model in memory
    base: Source
    patch: Patch | None  # None unless it is a plain LoRA


class Source(Storage):
    """The files, read as the model that their config describes.

    A *name* is a parameter's name in the loaded model; a *key* is what the files call it.
    """

    def __init__(
        self,
        model: StrPath | Location,
        revision: str | None = None,
        trust_remote_code: bool = False,
        label: str = "",
        loader: Any = None,
    ) -> None:
        super().__init__(model if isinstance(model, Location) else locate(model, revision, label))
        self.applied: Applied | None = None
        self.trust_remote_code = trust_remote_code
        with quiet():
            found = architecture.read(self.folder, self.label, trust_remote_code, loader)
        self.config, self.skeleton, self.loader = found.config, found.skeleton, found.loader
        self.masked: bool = self.loader is transformers.AutoModelForMaskedLM
        output = self.skeleton.get_output_embeddings()
        self.head = naming.weight_name(self.skeleton, output)
        self.head_shape: tuple[int, int] = tuple(output.weight.shape)

    @property
    def given(self) -> Storage:
        """The files that the user named: these, or the adapter's."""
        return (self.applied and self.applied.files) or self

    @property
    def base(self) -> Source:
        """The model without any adapter."""
        return self.applied.base if self.applied else self

    @cached_property
    def embedding(self) -> str:
        """The input embedding's name."""
        return naming.weight_name(self.skeleton, self.skeleton.get_input_embeddings())

    @cached_property
    def tokenizer(self) -> Any:
        try:
            with quiet():
                # With mistral-common installed, a tekken.json would give a class with another interface.
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    self.folder, trust_remote_code=self.trust_remote_code, mistral_format=False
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
    def _places(self) -> dict[str, naming.Place]:
        """By key, for the tensors that the model loads."""
        places = naming.places(self.skeleton, self.shards)
        wrapped = {WRAPPER.sub("", key): found[0] for key in self.shards if (found := WRAPPER.search(key))}
        loaded = {place.name for place in places.values()}
        for key, place in naming.places(self.skeleton, wrapped).items():
            if place.name not in loaded:
                raise self._refuse(
                    f"was saved from a compiled or distributed wrapper, which left '{wrapped[key]}' in its tensor "
                    "names; save the model inside the wrapper."
                )
        return places

    @cached_property
    def stored(self) -> dict[str, str]:
        """Name to key, for each parameter that is stored as it is used."""
        state = self.skeleton.state_dict()
        keys = {place.name: key for key, place in self._places.items() if not place.converted}
        for name, key in keys.items():
            spec = self.shards[key].specs[key]
            if spec.shape != tuple(state[name].shape):
                raise self._refuse(f"stores {key} in a shape that its config.json contradicts; restore the config.")
            if state[name].is_floating_point() and spec.dtype.itemsize == 1 and name.endswith(".weight"):
                raise self._refuse(f"is quantised ({spec.dtype}); edit the unquantised model.")
        return keys

    @cached_property
    def keys(self) -> dict[str, str]:
        """`stored`, with each tied parameter that is not stored leading to the tensor that is."""
        keys = self.stored
        for target, origin in self.ties.items():
            if stored := keys.get(origin) or keys.get(target):
                keys = {target: stored, origin: stored, **keys}
        if self.head not in self.stored and self.shards.keys() & {"score.weight", "classifier.weight"}:
            raise self._refuse(f"{CLASSIFIER}; {REMEDY}")
        if self.head not in keys:
            raise self._refuse(f"stores no language-model head; {REMEDY}")
        return keys

    @property
    def ties(self) -> dict[str, str]:
        return dict(self.skeleton.all_tied_weights_keys or {})

    def unties(self, patch: Patch) -> bool:
        """Whether the two ends of a tie change differently. Then all ties end, so that no change leaks."""
        ends = ([list(map(id, patch.changes.get(name, ()))) for name in tie] for tie in self.ties.items())
        return any(first != second for first, second in ends)

    @property
    def served_tied(self) -> bool:
        """Whether llama.cpp or vLLM would drop or refuse this model's head if it were untied."""
        tied = self.ties.get(self.head) == self.embedding
        return tied and self.config.get_text_config().model_type in architecture.SERVED_TIED

    def spec(self, name: str) -> Spec:
        return self.shards[self.keys[name]].specs[self.keys[name]]

    def tensor(self, name: str) -> Tensor:
        """As stored, mapped from disk."""
        return self.shards[self.keys[name]].read(self.keys[name])

    def require_finite(self) -> None:
        """Reads every weight once. A buffer may be infinite, as a mask or a bound is, but not NaN."""
        parameters = dict(self.skeleton.named_parameters(remove_duplicate=False))
        for key, place in self._places.items():
            sound = torch.isfinite if place.name in parameters else lambda values: ~values.isnan()
            if not all(sound(ends).all() for ends in self.shards[key].extremes(key)):
                raise self._refuse(f"has values in {key} that are not finite; give a sound copy of the model.")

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
        config = copy.deepcopy(self.config)
        if getattr(config, "slow_but_exact", False):  # BLOOM then reaches past the layers that a fit hooks
            config.slow_but_exact = False
        config.update({key: options.pop(key) for key in list(options) if key in self.config.to_dict()})
        with quiet():
            model, report = self.loader.from_pretrained(
                self.folder,
                config=config,
                dtype=dtype or self.dtype,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                **options,
            )
        missing = set(report["missing_keys"])
        if missing and (needed := missing - architecture.other_senses(model)):
            raise self._refuse(
                f"lacks the tensor {min(needed)}, which would be random; give a complete language model."
            )
        return model
