"""Writes a copy of a source with a patch merged in. It knows files, and nothing about bias."""

import json
import math
import os
import shutil
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from copy import copy as shallow_copy
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import EmbedsurgeonError, first_line
from ..files import file_hash, to_json
from ..progress import progress
from . import contents, naming, shard
from .patch import Patch
from .paths import without_paths
from .source import Source, quiet

INDEX = "model.safetensors.index.json"


def write(source: Source, patch: Patch, folder: Path, private: Collection[Path] = ()) -> dict[str, str]:
    """Returns each file's SHA-256. `private` files, such as a corpus that lies in the source, stay behind."""
    untie = source.unties(patch)
    hashes = write_weights(source, patch, folder, untie)
    hashes |= copy(source, contents.companions(source.files), folder, private, untie)
    return dict(sorted(hashes.items()))


def copy(
    source: Source, names: Iterable[str], folder: Path, private: Collection[Path], untie: bool = False
) -> dict[str, str]:
    hashes = {}
    for name in names:
        origins = ((each.folder / name).resolve() for each in (source, source.base))
        if any(origin.is_relative_to(place) for origin in origins for place in private):
            continue
        # Our card takes the name README.md. A source that we wrote has a README.source.md already.
        path = folder / (name[:-3] + ".source.md" if contents.is_card(name) else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.folder / name, path)
        if contents.is_config(name):
            revise(path, source, untie and name == "config.json")
        hashes[path.relative_to(folder).as_posix()] = settled_hash(path)
    return hashes


def save_loaded(model: Any, folder: Path) -> None:
    """Saving writes to a model's configs, so a twin is saved that shares the weights and has configs of its own."""
    twin = shallow_copy(model)
    for name in vars(model).keys() & {"config", "generation_config"}:
        setattr(twin, name, deepcopy(getattr(model, name)))
    try:
        with quiet():
            twin.save_pretrained(folder)
    except ValueError as error:
        raise EmbedsurgeonError(f"Transformers cannot save this model ({first_line(error)}); correct that.") from None


def _settle(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def settled_hash(path: Path) -> str:
    """The hash of a file that is safely on disk."""
    _settle(path)
    return file_hash(path)


def revise(path: Path, source: Source, untie: bool) -> None:
    """Rewrites a copied config, if it holds a local path or a tie that has ended."""
    try:
        config = json.loads(path.read_bytes())
    except ValueError:  # not JSON, so nothing reads it as a config
        return
    revised = without_paths(config, local=not (source.given.snapshot and source.base.snapshot))
    if untie:
        revised = _untied(revised, source.config)
    if revised != config:
        path.write_text(to_json(revised, allow_nan=True), encoding="utf-8")


def _untied(raw: dict[str, Any], config: Any) -> dict[str, Any]:
    """Each class reads its own flag, so it is cleared at every level down to the language model's config."""
    nested = {}
    for key in config.sub_configs:
        part: Any = getattr(config, key, None)
        if isinstance(raw.get(key), dict) and part.get_text_config() is config.get_text_config():
            nested[key] = _untied(raw[key], part)
    return {**raw, **nested, "tie_word_embeddings": False}


def _prefixed(source: Source) -> dict[str, str]:
    """New keys for a checkpoint that was saved as a bare trunk, as GPT-2 was, and is about to get a head.

    Transformers 4 refuses a head beside keys that lack the trunk's prefix.
    """
    prefix = source.skeleton.base_model_prefix
    if any(name != f"{prefix}.{key}" for name, key in source.stored.items()):
        return {}
    parts = {key.partition(".")[0] for key in source.stored.values()}  # old attention masks lie in these too
    return {key: f"{prefix}.{key}" for key in source.shards if key.partition(".")[0] in parts}


def write_weights(source: Source, patch: Patch, folder: Path, untie: bool) -> dict[str, str]:
    # Once the flag is false nothing is tied, so each parameter that leant on another needs a tensor of its own.
    added = {naming.own_key(source.skeleton, name): name for name in source.keys if untie and name not in source.stored}
    renamed = _prefixed(source) if added else {}
    origins = {new: old for old, new in renamed.items()}
    names = {renamed.get(key, key): name for name, key in source.stored.items()} | added
    files = {
        part: {renamed.get(key, key): spec for key, spec in part.specs.items()}
        for part in dict.fromkeys(source.shards.values())
    }
    for key, name in added.items():
        files[source.shards[source.keys[name]]][key] = source.spec(name)

    def read(key: str) -> Iterable[Tensor]:
        origin = source.keys[names[key]] if key in names else origins.get(key, key)
        tensor = source.shards[origin].read(origin)
        return patch.blocks(names[key], tensor) if names.get(key) in patch.changes else [tensor]

    def target(part: shard.Shard) -> str:
        name = part.path.name
        return name.removeprefix("pytorch_").removesuffix(".bin") + ".safetensors" if name.endswith(".bin") else name

    def write_one(part: shard.Shard) -> str:
        path, specs = folder / target(part), files[part]
        edited = any(names.get(key) in patch.changes for key in specs)
        if path.name == part.path.name and specs == part.specs and not edited:
            shutil.copyfile(part.path, path)
            _settle(path)
            return source.file_hash(path.name)
        return shard.write(path, specs, read, part.metadata)

    sizes = {part: sum(spec.nbytes for spec in specs.values()) for part, specs in files.items()}
    hashes = {}
    pool = ThreadPoolExecutor(2)
    try:
        with progress("Writing the checkpoint", sum(sizes.values())) as advance:
            for part, digest in zip(files, pool.map(write_one, files), strict=True):
                hashes[target(part)] = digest
                advance(sizes[part])
    finally:
        pool.shutdown(cancel_futures=True)

    if source.entry_point == INDEX and not added:
        shutil.copyfile(source.folder / INDEX, folder / INDEX)
    elif source.entry_point.endswith(".json"):
        index = contents.read_json(source.folder / source.entry_point)
        metadata = {**(index.get("metadata") or {}), "total_size": sum(sizes.values())}
        if "total_parameters" in metadata:
            metadata["total_parameters"] += sum(math.prod(source.spec(name).shape) for name in added.values())
        places = dict(sorted((key, target(part)) for part, specs in files.items() for key in specs))
        (folder / INDEX).write_text(to_json({**index, "metadata": metadata, "weight_map": places}), encoding="utf-8")
    if (folder / INDEX).exists():
        hashes[INDEX] = settled_hash(folder / INDEX)
    return hashes
