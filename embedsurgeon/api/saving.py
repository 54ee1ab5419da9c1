"""Writes, verifies and checks every result before any gets its name."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ..checkpoint import contents, gating, writer
from ..checkpoint import manifest as manifests
from ..checkpoint.manifest import Manifest, Origin
from ..checkpoint.output import staged
from ..checkpoint.source import Source
from ..checkpoint.verify import verify
from ..editing.job import Job
from ..editing.recipe import Edit
from ..evaluation import check as checks
from ..files import to_json
from ..model import variant
from ..publish import card
from .edit import settings


def origin(source: Source) -> Origin:
    snapshot = source.snapshot
    return {
        "repo": snapshot.repo if snapshot else None,
        "revision": snapshot.commit if snapshot else None,
        "sha256": None if snapshot else source.digest,
        "model_type": source.config.model_type,
        "kind": "masked" if source.masked else "causal",
        "remote_code": source.trust_remote_code,
        "gated": gating.of_source(source.folder, snapshot),
    }


def _notes(job: Job, edit: Edit) -> list[str]:
    source, notes = job.source, []
    if contents.MANIFEST in source.files:
        notes.append("The source had already been edited by embedsurgeon. The check compares with that edited source.")
    if source.unties(edit.patch.changes) and source.config.model_type.startswith("gemma"):
        notes.append("llama.cpp and vLLM drop or refuse a Gemma model's untied head; run this one with transformers.")
    if job.inputs.pairs_sha256:
        notes.append(
            "The edit used its author's own word pairs, which may be of another language or attribute. "
            "The check's prompts are in English, and may miss what the pairs are about."
        )
    if source.masked and set(edit.patch.changes) == {source.head}:
        notes.append("Only the masked-word head changed, so the edit will not carry into a fine-tuned classifier.")
    return notes


def _manifest(job: Job, edit: Edit) -> Manifest:
    return {
        "version": manifests.VERSION,
        "source": origin(job.source),
        "recipe": edit.recipe.resolved(),
        **settings(job, [edit.recipe]),
        "device": job.model.device.type,
        "versions": manifests.versions(),
        "steps": edit.reports,
        "changed": list(edit.patch.changes),
        "notes": _notes(job, edit),
        "check": None,
        "files": {},
        "unrecognised": [],
    }


def save(
    job: Job, edits: Sequence[Edit], folders: Sequence[Path], overwrite: bool, check: bool, private: Sequence[Path]
) -> list[Manifest]:
    """Without `folders`, the edits are only checked. `private` files are never copied."""
    source, records = job.source, [_manifest(job, edit) for edit in edits]
    variants = [variant.patched(source, edit.patch) for edit in edits]
    if source.stacked and job.model.device.type == "cpu":
        job.model.unload()  # verification loads a copy of its own
    with ExitStack() as stack:
        staging = [stack.enter_context(staged(folder, source.folder, overwrite)) for folder in folders]
        for i, folder in enumerate(staging):
            records[i]["files"] = writer.write(source, edits[i].patch, folder, private)
            variants[i] = variant.saved(verify(source, edits[i].patch, folder), records[i]["changed"])
        if check:
            for record, found in zip(records, checks.run(job.model, variants, job.inputs.attributes), strict=True):
                record["check"] = found.to_json()
        for record, folder in zip(records, staging, strict=False):
            if not source.snapshot:
                record["unrecognised"] = [name for name in record["files"] if not contents.is_recognised(name)]
            card.write(folder, record)
            record["files"][manifests.CARD] = writer.settled_hash(folder / manifests.CARD)
            (folder / manifests.NAME).write_text(to_json(record), encoding="utf-8")
            writer.settled_hash(folder / manifests.NAME)
    return records
