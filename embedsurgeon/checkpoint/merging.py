"""Opens a model that may be an adapter. That is merged into a scratch checkpoint, which goes the way of any other."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from .. import cache
from ..files import StrPath
from ..progress import note, progress
from . import contents, writer
from .adapter import NAME_IT, Adapter
from .output import unmapping
from .patch import Patch
from .source import Applied, Source
from .storage import locate
lazy from . import peft_models


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder for a whole model. Whatever maps its files must be let go before the block ends."""
    # /tmp is often held in memory.
    with tempfile.TemporaryDirectory(dir=cache.folder(), ignore_cleanup_errors=True) as folder, unmapping():
        yield Path(folder)


@contextmanager
def opened(
    model: StrPath,
    revision: str | None = None,
    trust_remote_code: bool = False,
    base: StrPath | Source | None = None,
    base_revision: str | None = None,
    dry_run: bool = False,
) -> Iterator[Source]:
    """`base` is for an adapter. A dry run reads no weights, so there the base stands in for the merged model."""
    location = locate(model, revision)
    if not contents.is_adapter(location.files):
        yield Source(location, trust_remote_code=trust_remote_code)
        return
    adapter = Adapter(location)
    under = adapter.base(base, base_revision, trust_remote_code)
    if dry_run:
        note(f"{adapter.label} is an adapter. This plan leaves out a merged copy of {under.label} in the cache.")
        under.applied = Applied(adapter, under, Patch())
        yield under
        return
    with scratch() as folder:
        with progress("Merging the adapter"):
            patch = _merge(adapter, under, folder)
        yield source_in(folder, adapter.label, Applied(adapter, under, patch))


def source_in(folder: Path, label: str, applied: Applied) -> Source:
    base = applied.base
    source = Source(folder, trust_remote_code=base.trust_remote_code, label=label, loader=base.loader)
    source.applied = applied
    return source


def write_merged(base: Source, patch: Patch, folder: Path) -> None:
    untie = base.unties(patch)
    writer.write_weights(base, patch, folder, untie)
    _copy(base.folder, contents.companions(base.files), folder)
    writer.revise(folder / "config.json", base, untie)


def _copy(origin: Path, names: list[str], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(origin / name, folder / name)


def _merge(adapter: Adapter, base: Source, folder: Path) -> Patch | None:
    """Returns the adapter's change, if it is a plain LoRA. That is merged in float32, a block at a time."""
    rows, model = adapter.rows(base.embedding), base.load()
    if rows not in (None, len(model.get_input_embeddings().weight)):
        with torch.random.fork_rng([]):
            model.resize_token_embeddings(rows, mean_resizing=False)
    model = peft_models.load(model, adapter.folder, adapter.label, NAME_IT)
    patch = peft_models.patch_of(model)
    if patch and patch.changes.keys() <= base.keys.keys() and _same_embeddings(peft_models.beneath(model), base):
        write_merged(base, patch, folder)
    else:
        patch = None
        _copy(base.folder, contents.companions(base.files), folder)
        writer.save_loaded(peft_models.merged(model, adapter.label), folder)

    own = [name for name in adapter.files if contents.is_tokenizer(name) or name == contents.MANIFEST]
    if any(map(contents.is_vocabulary, own)):  # a whole tokenizer, which what is left of the base's would alter
        for name in filter(contents.is_tokenizer, contents.listing(folder)):
            (folder / name).unlink()
    _copy(adapter.folder, own, folder)
    return patch


def _same_embeddings(model: Any, base: Source) -> bool:
    """PEFT saves whole embeddings beside a LoRA that targets them, whether they were trained or not."""
    weights = {name: model.get_parameter(name) for name in (base.embedding, base.head)}
    return all(torch.equal(weight, base.tensor(name).to(weight.dtype)) for name, weight in weights.items())
