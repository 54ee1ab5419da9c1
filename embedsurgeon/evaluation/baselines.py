"""The model that a checkpoint is compared with, and whether the two can share a trunk pass."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import manifest, paths
from ..checkpoint.source import Source
from ..errors import EmbedsurgeonError
from ..files import StrPath
from ..model.variant import Variant, saved
from ..progress import note


def manifest_of(source: Source) -> manifest.Manifest | None:
    return manifest.read(source.folder) if (source.folder / manifest.NAME).is_file() else None


def find(source: Source, baseline: StrPath | None) -> Source | None:
    """The model named or, by default, the Hub model that `source` was made from."""
    edited = manifest_of(source)
    made_from: Mapping[str, Any] = edited["source"] if edited else {"repo": None, "revision": None}
    if not (name := baseline or made_from["repo"]):
        if made_from.get("sha256"):
            note("This checkpoint was made from a local model; name that with --baseline to compare.")
        return None
    recorded = str(name) == made_from["repo"] and not Path(name).is_dir()
    original = Source(name, made_from["revision"] if recorded else None, source.trust_remote_code)
    if original.masked != source.masked:
        raise EmbedsurgeonError("One model is masked and the other causal; give a baseline of the same kind.")
    if original.label == source.label:
        original.label += " (baseline)"
    return original


def line_up(source: Source, original: Source | None) -> list[tuple[Source, dict[str, Variant]]]:
    """Which models to load, and what to score on each."""
    if original and _same_but_for_head(source, original):
        return [(original, {original.label: {}, source.label: saved(source, [source.head])})]
    return [(s, {s.label: {}}) for s in (original, source) if s]


def _same_but_for_head(first: Source, second: Source) -> bool:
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
        return False
    ours, theirs = trunk(first), trunk(second)
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name](), theirs[name]()) for name in ours)
