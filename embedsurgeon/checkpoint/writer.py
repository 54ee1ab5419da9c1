"""Writes a copy of a source with a patch merged in. It knows files, and nothing about bias."""

import math
import os
import re
import shutil
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from ..files import file_hash, to_json
from ..progress import progress
from . import contents, shard
from .patch import Patch
from .source import Source

INDEX = "model.safetensors.index.json"


def write(source: Source, patch: Patch, folder: Path, private: Collection[Path] = ()) -> dict[str, str]:
    """Returns each file's SHA-256. `private` files, such as a corpus that lies in the source, stay behind."""
    untie = source.unties(patch.changes)
    hashes = _write_weights(source, patch, folder, untie)
    for name in contents.companions(source.files):
        origin = source.folder / name
        if origin.resolve() in private:
            continue
        # Our card takes the name README.md. A source that we wrote has a README.source.md already.
        path = folder / (name[:-3] + ".source.md" if re.fullmatch(r"README(\.source)*\.md", name, re.I) else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(origin, path)
        if name.endswith("config.json") or name == "special_tokens_map.json":
            config = contents.read_json(path)
            clean = contents.without_paths(config, local=source.snapshot is None)
            clean = _untied(clean) if untie and name == "config.json" else clean
            if clean != config:
                path.write_text(to_json(clean, allow_nan=True), encoding="utf-8")
        hashes[path.relative_to(folder).as_posix()] = settled_hash(path)
    return dict(sorted(hashes.items()))


def _settle(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def settled_hash(path: Path) -> str:
    """The hash of a file that is safely on disk."""
    _settle(path)
    return file_hash(path)


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    nested = {"text_config": _untied(config["text_config"])} if isinstance(config.get("text_config"), dict) else {}
    return {**config, **nested, "tie_word_embeddings": False}


def _write_weights(source: Source, patch: Patch, folder: Path, untie: bool) -> dict[str, str]:
    names = {key: name for name, key in source.stored.items()}
    # Once the flag is false nothing is tied, so each parameter that leant on another needs a tensor of its own.
    added = {source.own_key(name): name for name in source.keys if untie and name not in source.stored}
    files: dict[shard.Shard, dict[str, shard.Spec]] = {part: dict(part.specs) for part in source.shards.values()}
    for key, name in added.items():
        files[source.shards[source.keys[name]]][key] = source.spec(name)
    names |= added

    def read(key: str) -> Iterable[Tensor]:
        tensor = source.tensor(names[key]) if key in names else source.shards[key].read(key)
        return patch.blocks(names[key], tensor) if names.get(key) in patch.changes else [tensor]

    def target(part: shard.Shard) -> str:
        name = part.path.name
        return name.removeprefix("pytorch_").removesuffix(".bin") + ".safetensors" if name.endswith(".bin") else name

    def write_one(part: shard.Shard) -> str:
        path, specs = folder / target(part), files[part]
        if path.name == part.path.name and not any(key in added or names.get(key) in patch.changes for key in specs):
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
