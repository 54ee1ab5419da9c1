"""The model that a checkpoint is compared with, and whether one loaded network can run both."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import manifest, merging, paths
from ..checkpoint.source import Source
from ..errors import EmbedsurgeonError
from ..files import StrPath
from ..model.variant import Variant, saved
from ..progress import note


def manifest_of(source: Source) -> manifest.Manifest | None:
    return manifest.read(source.folder) if (source.folder / manifest.NAME).is_file() else None


@contextmanager
def found(source: Source, baseline: StrPath | Source | None, base: StrPath | None) -> Iterator[Source | None]:
    """The model named or, by default, the one that `source` was made from, if that is at hand or on the Hub.

    `base` is the user's choice for any adapter.
    """
    edited = manifest_of(source)
    made_from: Mapping[str, Any] = edited["source"] if edited else {"repo": None, "revision": None}
    name = baseline or made_from["repo"]
    if not name and source.applied and made_from.get("sha256") == source.base.digest:
        name = source.base
    if not name:
        if made_from.get("sha256"):
            note("This checkpoint was made from a local model; name that with --baseline to compare.")
        yield None
        return
    with ExitStack() as stack:
        if not isinstance(name, Source):
            recorded = made_from if str(name) == made_from["repo"] and not Path(name).is_dir() else {}
            made_on = recorded.get("base", {})
            under = base or made_on.get("repo")
            pinned = made_on.get("revision") if under == made_on.get("repo") else None
            name = stack.enter_context(
                merging.opened(name, recorded.get("revision"), source.trust_remote_code, under, pinned)
            )
        if name.masked != source.masked:
            raise EmbedsurgeonError("One model is masked and the other causal; give a baseline of the same kind.")
        if name.label == source.label:
            name.label += " (baseline)"
        yield name


def line_up(source: Source, original: Source | None) -> list[tuple[Source, dict[str, Variant]]]:
    """Which models to load, and what to score on each."""
    if original and (changed := _changed(source, original)) is not None:
        if changed:
            source.require_finite()  # as loading it would
        return [(original, {original.label: {}, source.label: saved(source, [source.head, *changed])})]
    return [(s, {s.label: {}}) for s in (original, source) if s]


def _changed(first: Source, second: Source) -> list[str] | None:
    """The trunk's tensors that differ. None where swapping them in cannot turn one model into the other."""

    def described(source: Source) -> tuple[object, ...]:
        config = source.config.to_dict()
        for part in (config, config.get("text_config") or {}):
            part.pop("tie_word_embeddings", None)
        tokenizer = source.tokenizer
        vocabulary = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        ends = tokenizer("a")["input_ids"], tokenizer.special_tokens_map
        return paths.without_paths(config, True), vocabulary, ends, tokenizer.chat_template

    def trunk(source: Source) -> dict[str, Callable[[], Tensor]]:
        """By name or, for tensors that are fused at load or unknown to the model, by key."""
        unnamed = source.shards.keys() - source.stored.values()
        named = {name: partial(source.tensor, name) for name in source.keys if name != source.head}
        prefix = f"{source.skeleton.base_model_prefix}."  # a bare trunk's keys gain it with an edited head
        return named | {key.removeprefix(prefix): partial(source.shards[key].read, key) for key in unnamed}

    if described(first) != described(second):
        return None
    ours, theirs = trunk(first), trunk(second)
    if ours.keys() != theirs.keys():
        return None
    changed = [name for name in ours if not torch.equal(ours[name](), theirs[name]())]
    weights = {name for name, _ in second.skeleton.named_parameters() if name.endswith("weight")} & second.keys.keys()

    def fits(name: str) -> bool:
        new, old = ours[name](), theirs[name]()
        return name in weights and (new.dtype, new.shape) == (old.dtype, old.shape)

    # Both versions of a swapped tensor are held, so models that differ throughout take turns instead.
    return changed if 2 * len(changed) <= len(ours) and all(map(fits, changed)) else None
