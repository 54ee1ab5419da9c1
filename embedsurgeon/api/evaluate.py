"""evaluate(): a model, its baseline or its recipes, through the chosen suites."""

from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from numbers import Integral
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..checkpoint import manifest
from ..checkpoint.source import Source
from ..checkpoint.storage import Storage
from ..defaults import SUITES
from ..editing import plan as plans
from ..editing import recipe as recipes
from ..editing.job import Job, Options
from ..editing.recipe import Recipe
from ..editing.recipe_files import locate
from ..errors import EmbedsurgeonError
from ..evaluation import baselines, compare, gate
from ..evaluation.data import Selection
from ..evaluation.results import Evaluation, Record
from ..files import StrPath, file_hash, listed, to_json, write_text
from ..model import devices, parallel, variant
from ..model.model import Model
from ..publish import card
from . import choice, edit, in_memory, repeat
lazy from ..publish.report import render


def evaluate(
    model: StrPath | PreTrainedModel,
    baseline: StrPath | PreTrainedModel | None = None,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    base: StrPath | None = None,
    recipe: StrPath | Sequence[StrPath] = (),
    suite: str | Sequence[str] = (),
    attribute: StrPath | Sequence[StrPath] = (),
    prompts: StrPath | None = None,
    require: str | Sequence[str] = (),
    data: StrPath | None = None,
    limit: int | None = None,
    json: StrPath | None = None,
    report: StrPath | None = None,
    update_card: bool = False,
    revision: str | None = None,
    corpus: StrPath | None = None,
    tokens: int | None = None,
    pairs: StrPath | None = None,
    sentences: StrPath | None = None,
    max_perplexity_increase: float | None = None,
    seed: int = 0,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> Evaluation:
    """Scores `model` against `baseline`, or against what each `recipe` would make of it.

    Either may be a Hub id, a folder, or a loaded model with its `tokenizer`, which is left as it is. For a checkpoint
    that embedsurgeon made from a Hub model, the baseline defaults to that model at the recorded revision. If a
    condition in `require` fails, the files are written and `RequirementError` is raised, with the evaluation as its
    `result`. The other arguments are the options of `embedsurgeon eval`; see docs/evaluation.md.
    """
    conditions = [gate.parse(text) for text in listed(require)]
    wanted = choice.Choice.of(suite, data, prompts)
    chosen = recipes.load_all(recipe)
    if chosen and (baseline is not None or update_card):
        raise EmbedsurgeonError("With --recipe the model is its own baseline; leave out --baseline and --update-card.")
    if not chosen and (corpus or tokens or pairs or sentences or max_perplexity_increase):
        raise EmbedsurgeonError("Editing options such as --corpus need --recipe; a suite's text goes in --data.")
    if limit is not None and not (isinstance(limit, Integral) and limit >= 1):
        raise EmbedsurgeonError(f"--limit is {limit!r}; give a positive whole number of items.")
    if update_card and in_memory.is_loaded(model):
        raise EmbedsurgeonError("A model in memory has no card to update; give the folder that `apply` wrote.")
    if update_card:
        manifest.read(Path(model).expanduser())
    target = devices.choose(device)
    options = Options(corpus, tokens, pairs, sentences, seed or None, max_perplexity_increase, listed(attribute))
    earlier = [each.manifest for each in chosen if each.manifest]

    with edit.working(), ExitStack() as stack:
        if in_memory.is_loaded(model):
            source = stack.enter_context(in_memory.as_source(model, tokenizer, trust_remote_code))
        else:
            source = stack.enter_context(repeat.source(earlier, model, revision, trust_remote_code, base))
        if in_memory.is_loaded(baseline):
            baseline = stack.enter_context(in_memory.as_source(baseline, tokenizer, trust_remote_code))
        original = None if chosen else stack.enter_context(baselines.found(source, baseline, base))
        choice.require_adapter(base, source, original)

        edited = next(iter(earlier), None) if chosen else baselines.manifest_of(source)
        attributes, not_tested = choice.attributes(options.attributes, edited)
        names = wanted.suites(source.masked, attributes)
        selection = Selection(limit, earlier[0]["seed"] if earlier else seed, attributes)
        choice.require_metrics(names, selection)
        if conditions:
            known = {name: [metric.name for metric in compare.suite(name).metrics(selection)] for name in SUITES}
            gate.confirm(conditions, known, names, compared=bool(chosen or original))
        suites, files = {}, {}
        for name in names:
            suites[name], files[name] = wanted.load(name, selection)
        inputs = [data, corpus, pairs, sentences, *options.attributes, *map(locate, listed(recipe))]
        _check_outputs(
            [json, report], [*inputs, *(file for read in files.values() for file in read)], [source, original]
        )
        hashes = {name: [file_hash(file) for file in read] for name, read in files.items() if read}

        if chosen:
            found, made = _score_recipes(source, chosen, options, target, suites)
        else:
            found, made = _score_checkpoints(source, original, seed, target, suites)
        compare.require_figures(found)
        before = original and original.given
        settings = {
            "date": datetime.now(UTC).date().isoformat(),
            "suites": names,
            "measured_attributes": [each.record() for each in attributes],
            "not_tested": not_tested,
            "revision": source.given.snapshot and source.given.snapshot.commit,
            "baseline_repo": before and before.snapshot and before.snapshot.repo,
            "baseline_revision": before and before.snapshot and before.snapshot.commit,
            "baseline_sha256": before.digest if before and not before.snapshot else None,
            "data": "local" if wanted.data else "default",
            "data_sha256": [digest for digests in hashes.values() for digest in digests],
            "data_by_suite": hashes,
            "limit": limit,
            "seed": selection.seed,
            "device": target.type,
            "versions": manifest.versions(),
            **made,
        }
        evaluation = compare.summarise(found, settings)
        evaluation.settings["requirements"] = gate.judge(conditions, evaluation)
        parallel.on_first(lambda: _save(evaluation, json, report, source.given.folder if update_card else None))
    gate.enforce(evaluation)
    return evaluation


def _score_recipes(
    source: Source, chosen: Sequence[Recipe], options: Options, device: torch.device, suites: Record
) -> tuple[compare.Found, Record]:
    job, _, edits = edit.edit(source, chosen, options, device)
    variants = {done.recipe.name: variant.patched(source, done.patch) for done in edits}
    found = compare.measure(job.model.network, {source.label: {}, **variants}, suites)
    job.model.unload()
    models = {source.label: _identity(source)}
    for done in edits:
        name = done.recipe.name
        models[name] = {"name": name, "recipe": name, "patch_sha256": done.patch.digest()}
    return found, {"models": models, "recipes": [each.resolved() for each in chosen], **edit.settings(job, chosen)}


def _score_checkpoints(
    source: Source, original: Source | None, seed: int, device: torch.device, suites: Record
) -> tuple[compare.Found, Record]:
    sources = [each for each in (original, source) if each]
    for each in sources:
        plans.make(Job.of(each, Options(seed=seed), device, ()), [], [], check=True)
    found: compare.Found = {}
    for base, variants in baselines.line_up(source, original):
        found |= compare.measure(Model(base, device).network, variants, suites)
    return found, {"models": {each.label: _identity(each) for each in sources}}


def _identity(source: Source) -> Record:
    """What tells a model from every other, without its path."""
    edited = baselines.manifest_of(source)
    recipe = {"recipe": edited["recipe"]["name"]} if edited else {}
    return {**_named(source.given), **({"base": _named(source.base)} if source.applied else {}), **recipe}


def _named(files: Storage) -> Record:
    if files.snapshot:
        return {"name": files.snapshot.repo, "revision": files.snapshot.commit}
    return {"name": Path(files.label).name or files.folder.name, "sha256": files.digest}


def _save(evaluation: Evaluation, json: StrPath | None, report: StrPath | None, checkpoint: Path | None) -> None:
    if json:
        write_text(Path(json).expanduser(), to_json(evaluation.to_json()))
    if report:
        write_text(Path(report).expanduser(), render(evaluation))
    if checkpoint:
        card.update(checkpoint, evaluation)


def _check_outputs(
    names: Sequence[StrPath | None], inputs: Sequence[StrPath | None], models: Sequence[Source | None]
) -> None:
    """No output may replace an input, under any of its names."""

    def is_among(path: Path, others: Sequence[Path]) -> bool:
        return path.exists() and any(other.exists() and path.samefile(other) for other in others)

    outputs = [Path(name).expanduser().resolve() for name in names if name]
    read = [Path(name).expanduser().resolve() for name in inputs if name]
    read += [file for folder in read if folder.is_dir() for file in folder.rglob("*") if file.suffix != ".html"]
    stores = [files for model in models if model for files in (model.given, model.base)]
    held = [s.folder / name for s in stores for name in s.files if not name.endswith(".html")]
    for path in outputs:
        if path.is_dir() or not path.parent.is_dir():
            raise EmbedsurgeonError(f"Cannot write {path}; give a file name in a folder that exists.")
        if is_among(path, held) or is_among(path, [path.with_name(manifest.NAME)]):
            raise EmbedsurgeonError(f"{path} is one of a model's files; write the results elsewhere.")
        if is_among(path, read) or outputs.count(path) > 1:
            raise EmbedsurgeonError(f"{path} is an input, or is named twice; write the results to a file of their own.")
