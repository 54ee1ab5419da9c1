"""evaluate(): a model, its baseline or its recipes, through the chosen suites."""

import os
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from ..attributes import catalogue
from ..attributes.attribute import Attribute
from ..checkpoint import manifest
from ..checkpoint.source import Source
from ..defaults import SUITES
from ..editing import plan as plans
from ..editing import recipe as recipes
from ..editing.job import Job, Options
from ..editing.recipe_files import locate
from ..errors import EmbedsurgeonError, unknown
from ..evaluation import baselines, compare
from ..evaluation.data import Selection
from ..evaluation.results import Evaluation
from ..files import StrPath, file_hash, listed, to_json, write_text
from ..model import devices, parallel, variant
from ..model.model import Model
from ..publish import card
from . import edit, repeat


def evaluate(
    model: StrPath,
    baseline: StrPath | None = None,
    *,
    recipe: StrPath | Sequence[StrPath] = (),
    suite: str | Sequence[str] = "probes",
    attribute: StrPath | Sequence[StrPath] = (),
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

    For a checkpoint that embedsurgeon made from a Hub model, the baseline defaults to that model at the recorded
    revision. The arguments are the options of `embedsurgeon eval`; see docs/evaluation.md.
    """
    if not isinstance(model, str | os.PathLike) or not isinstance(baseline, str | os.PathLike | None):
        raise EmbedsurgeonError("evaluate takes Hub ids and folders; save a loaded model first, or give result.folder.")
    names = list(dict.fromkeys(str(name).lower() for name in listed(suite))) or ["probes"]
    for name in set(names) - set(SUITES):
        raise unknown("suite", name, SUITES)
    chosen = recipes.load_all(recipe)
    if chosen and (baseline or update_card):
        raise EmbedsurgeonError("With --recipe the model is its own baseline; leave out --baseline and --update-card.")
    if not chosen and (corpus or tokens or pairs or sentences or max_perplexity_increase):
        raise EmbedsurgeonError("Editing options such as --corpus need --recipe; a suite's text goes in --data.")
    if limit is not None and not (isinstance(limit, Integral) and limit >= 1):
        raise EmbedsurgeonError(f"--limit is {limit!r}; give a positive whole number of items.")
    data_path = _data_path(data, names)
    if update_card:
        manifest.read(Path(model).expanduser())
    target = devices.choose(device)
    options = Options(corpus, tokens, pairs, sentences, seed or None, max_perplexity_increase, listed(attribute))
    earlier = [each.manifest for each in chosen if each.manifest]

    with edit.working():
        source = repeat.source(earlier, model, revision, trust_remote_code)
        original = None if chosen else baselines.find(source, baseline)
        kind = "masked" if source.masked else "causal"
        for name in names:
            if kind not in compare.suite(name).KINDS:
                raise EmbedsurgeonError(
                    f"The {name} suite scores continuations, which a masked model cannot; "
                    "use probes, stereoset or crows."
                )
        edited = earlier[0] if earlier else None if chosen else baselines.manifest_of(source)
        selection = Selection(limit, earlier[0]["seed"] if earlier else seed, _attributes(options.attributes, edited))
        modules = {name: compare.suite(name) for name in names}
        suites = {name: m.load(data_path if m.NEEDS_DATA else None, selection) for name, m in modules.items()}
        inputs = [data, corpus, pairs, sentences, *options.attributes, *map(locate, listed(recipe)), *selection.files]
        _check_outputs([json, report], inputs, [source, original])
        settings: dict[str, Any] = {
            "suites": names,
            "measured_attributes": [each.record() for each in selection.attributes],
            "revision": source.snapshot and source.snapshot.commit,
            "baseline_repo": original and original.snapshot and original.snapshot.repo,
            "baseline_revision": original and original.snapshot and original.snapshot.commit,
            "data_sha256": [file_hash(path) for path in selection.files],
            "baseline_sha256": original.digest if original and update_card and not original.snapshot else None,
            "data": "local" if data_path else "default",
            "limit": limit,
            "seed": selection.seed,
            "device": target.type,
            "versions": manifest.versions(),
        }

        if chosen:
            job, _, edits = edit.edit(source, chosen, options, target)
            variants = {done.recipe.name: variant.patched(source, done.patch) for done in edits}
            found = compare.measure(job.model.network, {source.label: {}, **variants}, suites)
            settings |= {"recipes": [r.resolved() for r in chosen], **edit.settings(job, chosen)}
        else:
            for each in filter(None, (original, source)):
                plans.make(Job.of(each, Options(seed=seed), target, ()), [], [], check=True)
            found = {}
            for base, variants in baselines.line_up(source, original):
                found |= compare.measure(Model(base, target).network, variants, suites)
        evaluation = compare.summarise(found, settings)

        def save() -> None:
            if json:
                write_text(Path(json).expanduser(), to_json(evaluation.to_json()))
            if report:
                from ..publish.report import render

                write_text(Path(report).expanduser(), render(evaluation))
            if update_card:
                card.update(source.folder, evaluation)

        parallel.on_first(save)
    return evaluation


def _data_path(data: StrPath | None, names: list[str]) -> Path | None:
    if data is None:
        return None
    if not (readers := [name for name in names if compare.suite(name).NEEDS_DATA]):
        raise EmbedsurgeonError("None of these suites reads --data; name one that does, or give prompts to --prompts.")
    if not (path := Path(data).expanduser()).exists():
        raise EmbedsurgeonError(f"The data {path} does not exist; give the suite's file or folder.")
    if len(readers) > 1 and not path.is_dir():
        raise EmbedsurgeonError(f"A file serves one suite at a time; give --data a folder for {' and '.join(readers)}.")
    return path


def _attributes(given: Sequence[StrPath], edited: manifest.Manifest | None) -> tuple[Attribute, ...]:
    """Those named; else the built-in ones that the edit was for; else gender."""
    if given or not edited:
        return catalogue.load_all(given)
    return catalogue.load_all([each["name"] for each in manifest.attributes(edited) if not each["sha256"]])


def _check_outputs(
    names: Sequence[StrPath | None], inputs: Sequence[StrPath | None], models: Sequence[Source | None]
) -> None:
    """No output may replace an input, under any of its names."""

    def is_among(path: Path, others: Sequence[Path]) -> bool:
        return path.exists() and any(other.exists() and path.samefile(other) for other in others)

    outputs = [Path(name).expanduser().resolve() for name in names if name]
    read = [Path(name).expanduser().resolve() for name in inputs if name]
    read += [file for folder in read if folder.is_dir() for file in folder.rglob("*") if file.suffix != ".html"]
    held = [s.folder / name for s in models if s for name in s.files if not name.endswith(".html")]
    for path in outputs:
        if path.is_dir() or not path.parent.is_dir():
            raise EmbedsurgeonError(f"Cannot write {path}; give a file name in a folder that exists.")
        if is_among(path, held) or is_among(path, [path.with_name(manifest.NAME)]):
            raise EmbedsurgeonError(f"{path} is one of a model's files; write the results elsewhere.")
        if is_among(path, read) or outputs.count(path) > 1:
            raise EmbedsurgeonError(f"{path} is an input, or is named twice; write the results to a file of their own.")
