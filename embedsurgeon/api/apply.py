"""apply(): model -> source -> steps of a recipe -> patch -> new folder -> verify -> check -> Hub."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import cache, defaults
from ..checkpoint import contents, writer
from ..checkpoint import manifest as manifests
from ..checkpoint import output as outputs
from ..checkpoint.manifest import Manifest
from ..checkpoint.source import Source
from ..checkpoint.verify import verify
from ..editing import plan as plans
from ..editing import recipe as recipes
from ..editing import runner
from ..editing.recipe import Recipe
from ..editing.runner import Edit
from ..editing.subject import Job
from ..errors import EmbedsurgeonError
from ..evaluation import compare
from ..evaluation.compare import Variant
from ..evaluation.results import Evaluation
from ..evaluation.suites import probes
from ..files import StrPath, to_json
from ..model import devices, parallel
from ..publish import card, hub
from . import in_memory, repeat


@dataclass(frozen=True)
class Result:
    folder: Path | None  # None for a model in memory that was given no output
    manifest: Manifest  # the content of embedsurgeon.json
    upload: hub.Upload | None = None

    @property
    def check(self) -> Evaluation | None:
        return self.manifest["check"] and Evaluation.from_json(self.manifest["check"])


def apply(
    model: Any = None,
    recipe: StrPath | Sequence[StrPath] = defaults.RECIPE,
    output: StrPath | None = None,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    overwrite: bool = False,
    corpus: StrPath | None = None,
    tokens: int | None = None,
    pairs: StrPath | None = None,
    sentences: StrPath | None = None,
    max_perplexity_increase: float | None = None,
    seed: int | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    check: bool = True,
    push: str | None = None,
    public: bool = False,
    allow: Collection[str] = (),
    dry_run: bool = False,
) -> Any:
    """Writes a checkpoint of `model` with less gender bias, and returns a `Result`.

    `model` is a Hub id, a folder, or a loaded model with its `tokenizer`; a loaded one is edited in place and saved
    only if `output` is given. A list of recipes gives a list of results, and a dry run a `Plan`. The other arguments
    are the options of `embedsurgeon apply`; see docs/apply.md. Bad input raises `EmbedsurgeonError`.
    """
    parallel.join()
    single = isinstance(recipe, str | os.PathLike)
    loaded = not (model is None or isinstance(model, str | os.PathLike))
    inputs = runner.Inputs(corpus, tokens, pairs, sentences, seed, max_perplexity_increase)
    chosen = recipes.load_all(recipe) or recipes.load_all(defaults.RECIPE)
    earlier = chosen[0].manifest
    if len(chosen) > 1 and (loaded or push or any(r.manifest for r in chosen)):
        raise EmbedsurgeonError("--push, a manifest and a model in memory each take a single recipe; give one.")
    if push and loaded and not output:
        raise EmbedsurgeonError("A model in memory is pushed from a folder; give output= too.")
    if (public or allow) and not push:
        raise EmbedsurgeonError("--public and --allow are for uploads; add --push REPO or leave them out.")
    if model is None and not earlier:
        raise EmbedsurgeonError("No model is named; give --model a Hub id or a folder.")
    target = devices.choose(device)
    destination = hub.destination(push, allow) if push else None

    with cache.in_use(), ExitStack() as stack:
        if loaded:
            source = stack.enter_context(in_memory.as_source(model, tokenizer, trust_remote_code))
        elif earlier:
            source = repeat.source([earlier], model, revision, trust_remote_code)
        else:
            source = Source(model, revision, trust_remote_code)
        folders = [] if loaded and not output else _folders(source, chosen, output)
        parallel.on_first(lambda: outputs.check(folders, source.folder, overwrite))
        job = runner.prepare(source, chosen, repeat.inputs(earlier, inputs) if earlier else inputs, target)
        if earlier:
            repeat.confirm(earlier, job)
        if destination:
            draft = {"source": _origin(source), "recipe": chosen[0].resolved(), "check": None}
            needs = hub.repository_needs(destination, public, draft) | ({} if check else hub.checkpoint_needs(draft))
            hub.require(needs, allow)
        plan = plans.make(job, chosen, folders, check)
        if dry_run:
            return plan
        plan.announce()

        edits = runner.perform(job, chosen)
        records = [_record(job, edit) for edit in edits]
        private = [Path(name).expanduser().resolve() for name in (corpus, pairs, sentences) if name]
        results = parallel.on_first(lambda: _save(job, edits, records, folders, overwrite, check, private))
        if loaded:
            in_memory.edit(model, source, edits[0].patch)
    if push:
        try:
            upload = parallel.on_first(lambda: hub.push(folders[0], push, public=public, allow=allow))
        except EmbedsurgeonError as error:
            error.result = results[0]
            raise
        results = [dataclasses.replace(results[0], upload=upload)]
    return results[0] if single else results


def _folders(source: Source, chosen: list[Recipe], output: StrPath | None) -> list[Path]:
    model = source.snapshot.repo.rpartition("/")[2] if source.snapshot else source.folder.name
    root = Path(output or f"{model}-{chosen[0].name if len(chosen) == 1 else 'debiased'}").expanduser().resolve()
    if len(chosen) > 1 and (root / "config.json").exists():
        raise EmbedsurgeonError(f"{root} holds a checkpoint; give several recipes an --output of their own.")
    return [root] if len(chosen) == 1 else [(root / recipe.name).resolve() for recipe in chosen]


def _origin(source: Source) -> dict[str, Any]:
    snapshot = source.snapshot
    return {
        "repo": snapshot and snapshot.repo,
        "revision": snapshot and snapshot.commit,
        "sha256": None if snapshot else source.digest,
        "model_type": source.config.model_type,
        "kind": "masked" if source.masked else "causal",
        "remote_code": source.trust_remote_code,
    }


def _record(job: Job, edit: Edit) -> Manifest:
    source, notes = job.source, []
    if source.head in edit.patch.changes and source.config.model_type.startswith("gemma"):
        notes.append("llama.cpp and vLLM drop or refuse a Gemma model's untied head; run this one with transformers.")
    if job.pairs.custom:
        notes.append(
            "The edit used its author's own word pairs, which may be of another language or attribute. "
            "The check measures gender in English only."
        )
    bare = not any(key.startswith(source.skeleton.base_model_prefix + ".") for key in source.shards)
    if bare and source.head in edit.patch.changes and source.head not in source.stored:
        notes.append("Load this checkpoint with transformers 5; version 4 refuses a head beside these tensor names.")
    if source.masked and set(edit.patch.changes) == {source.head}:
        notes.append("Only the masked-word head changed, so the edit will not carry into a fine-tuned classifier.")
    return {
        "version": manifests.VERSION,
        "source": _origin(source),
        "recipe": edit.recipe.resolved(),
        **runner.record(job, [edit.recipe]),
        "device": job.device.type,
        "versions": manifests.versions(),
        "steps": edit.reports,
        "changed": list(edit.patch.changes),
        "notes": notes,
        "check": None,
        "files": {},
    }


def _save(
    job: Job,
    edits: list[Edit],
    records: list[Manifest],
    folders: list[Path],
    overwrite: bool,
    check: bool,
    private: list[Path],
) -> list[Result]:
    """Writes, verifies and checks every result before any gets its name."""
    source = job.source
    if source.stacked and job.device.type == "cpu":
        job.model.unload()  # verification loads a copy of its own
    with ExitStack() as stack:
        staging = [stack.enter_context(outputs.staged(folder, source.folder, overwrite)) for folder in folders]
        variants = [Variant.patched(edit.recipe.name, source, edit.patch) for edit in edits]
        for i, folder in enumerate(staging):
            records[i]["files"] = writer.write(source, edits[i].patch, folder, private)
            saved = verify(source, edits[i].patch, folder)
            variants[i] = Variant.saved(variants[i].label, saved, records[i]["changed"])
        if check:
            found = compare.measure(
                job.model.network, source.head, [Variant("", {}), *variants], {"probes": probes.SHORT}
            )
            for record, variant in zip(records, variants, strict=True):
                evaluation = compare.summarise({"before": found[""], "after": found[variant.label]}, {"short": True})
                record["check"] = {**evaluation.to_json(), "details": []}
        for record, folder in zip(records, staging, strict=False):
            files = record["files"]
            record["unrecognised"] = [
                name for name in files if not source.snapshot and not contents.is_recognised(name)
            ]
            card.write(folder, record)
            files[manifests.CARD] = writer.settled_hash(folder / manifests.CARD)
            (folder / manifests.NAME).write_text(to_json(record), encoding="utf-8")
            writer.settled_hash(folder / manifests.NAME)
    return [Result(folders[i] if folders else None, record) for i, record in enumerate(records)]
