"""Writes, verifies and checks every result before any gets its name."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ..checkpoint import contents, gating, lora, writer
from ..checkpoint import manifest as manifests
from ..checkpoint.manifest import Manifest, Origin
from ..checkpoint.output import staged
from ..checkpoint.patch import Patch
from ..checkpoint.source import Source
from ..checkpoint.storage import Storage
from ..checkpoint.verify import verify, verify_adapter
from ..defaults import ADAPTER
from ..editing.job import Job
from ..editing.recipe import Edit
from ..evaluation import check as checks
from ..files import to_json
from ..model import variant
from ..publish import card
from .edit import settings

Written = tuple[dict[str, str], variant.Variant]  # each file's hash, and the edited tensors as they reload


def origin(source: Source) -> Origin:
    base = _origin(source, source.base)
    return {**_origin(source, source.given), "base": base} if source.applied else base


def _origin(source: Source, files: Storage) -> Origin:
    snapshot = files.snapshot
    return {
        "repo": snapshot.repo if snapshot else None,
        "revision": snapshot.commit if snapshot else None,
        "sha256": None if snapshot else files.digest,
        "model_type": source.config.model_type,
        "kind": "masked" if source.masked else "causal",
        "remote_code": source.trust_remote_code,
        "gated": gating.of_source(files.folder, snapshot),
    }


def _notes(job: Job, edit: Edit, adapter: bool, refuses_merging: bool) -> list[str]:
    source, notes = job.source, []
    if contents.MANIFEST in source.files:
        notes.append("The source had already been edited by embedsurgeon, and this edit is on top of that one.")
    if refuses_merging:
        notes.append(
            "The base model ties its head to its input embedding, so PEFT's merge_and_unload stops with an error "
            "unless they are untied first, as the card shows. Unmerged, the adapter needs no such step."
        )
    if not adapter and source.served_tied and source.unties(edit.patch):
        notes.append(
            "This recipe unties the head, which llama.cpp or vLLM drops or refuses in this family. "
            "Run this model with transformers; the recipes balanced and quick keep the tie."
        )
    if job.inputs.pairs_sha256:
        notes.append(
            "The edit used its author's own word pairs, which may be of another language or attribute. "
            "The check's prompts are in English, and may miss what the pairs are about."
        )
    if source.masked and set(edit.patch.changes) == {source.head}:
        notes.append("Only the masked-word head changed, so the edit will not carry into a fine-tuned classifier.")
    return notes


def _manifest(job: Job, edit: Edit, form: str) -> Manifest:
    adapter = form == ADAPTER
    refuses_merging = adapter and lora.tie_guard(job.source.base, lora.whole(job.source, edit.patch)) == "refuse"
    return {
        "version": manifests.VERSION,
        "format": form,
        "source": origin(job.source),
        "recipe": edit.recipe.resolved(),
        **settings(job, [edit.recipe]),
        "device": job.model.device.type,
        "versions": manifests.versions(),
        "steps": edit.reports,
        "changed": list(edit.patch.changes),
        "refuses_merging": refuses_merging,
        "notes": _notes(job, edit, adapter, refuses_merging),
        "check": None,
        "files": {},
        "unrecognised": [],
    }


def _write_checkpoint(source: Source, patch: Patch, folder: Path, private: Sequence[Path]) -> Written:
    files = writer.write(source, patch, folder, private)
    return files, variant.saved(verify(source, patch, folder), patch.changes)


def _write_adapter(source: Source, patch: Patch, folder: Path, private: Sequence[Path]) -> Written:
    files = lora.write(source, patch, folder, private)
    saved = variant.patched(source.base, verify_adapter(source, patch, folder))
    return files, {name: make for name, make in saved.items() if name in patch.changes}


def save(
    job: Job,
    edits: Sequence[Edit],
    folders: Sequence[Path],
    overwrite: bool,
    check: bool,
    private: Sequence[Path],
    form: str,
) -> list[Manifest]:
    """Without `folders`, the edits are only checked. `private` files are never copied."""
    source, records = job.source, [_manifest(job, edit, form) for edit in edits]
    variants = [variant.patched(source, edit.patch) for edit in edits]
    if source.stacked and job.model.device.type == "cpu":
        job.model.unload()  # verification loads a copy of its own
    with ExitStack() as stack:
        staging = [stack.enter_context(staged(folder, source.folder, overwrite)) for folder in folders]
        for i, folder in enumerate(staging):
            write = _write_adapter if form == ADAPTER else _write_checkpoint
            records[i]["files"], variants[i] = write(source, edits[i].patch, folder, private)
        if check:
            for record, found in zip(records, checks.run(job.model, variants, job.inputs.attributes), strict=True):
                record["check"] = found.to_json()
        for record, folder in zip(records, staging, strict=False):
            if not source.base.snapshot:
                record["unrecognised"] = [name for name in record["files"] if not contents.is_recognised(name)]
            card.write(folder, record)
            record["files"][manifests.CARD] = writer.settled_hash(folder / manifests.CARD)
            (folder / manifests.NAME).write_text(to_json(record), encoding="utf-8")
            writer.settled_hash(folder / manifests.NAME)
    return records
