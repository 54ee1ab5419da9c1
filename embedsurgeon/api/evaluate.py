"""evaluate(): a model, its baseline or its recipes, through the chosen suites."""

import os
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

from .. import cache
from ..checkpoint import manifest
from ..checkpoint.source import Source
from ..defaults import SUITES
from ..editing import plan as plans
from ..editing import recipe as recipes
from ..editing import runner
from ..errors import EmbedsurgeonError, unknown
from ..evaluation import baselines, compare
from ..evaluation.compare import Variant
from ..evaluation.data import Selection
from ..evaluation.results import Evaluation
from ..files import StrPath, file_hash, to_json, write_text
from ..model import devices, parallel
from ..model.model import Model
from ..publish import card
from . import repeat


def evaluate(
    model: StrPath,
    baseline: StrPath | None = None,
    *,
    recipe: StrPath | Sequence[StrPath] = (),
    suite: str | Sequence[str] = "probes",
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
    parallel.join()
    if not isinstance(model, str | os.PathLike) or not isinstance(baseline, str | os.PathLike | None):
        raise EmbedsurgeonError("evaluate takes Hub ids and folders; save a loaded model first, or give result.folder.")
    names = list(dict.fromkeys(name.lower() for name in ([suite] if isinstance(suite, str) else suite))) or ["probes"]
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
    outputs = _outputs(json, report, [data, corpus, pairs, sentences])
    if update_card:
        manifest.read(Path(model).expanduser())
    target = devices.choose(device)
    earlier = [each.manifest for each in chosen if each.manifest]
    inputs = runner.Inputs(corpus, tokens, pairs, sentences, seed or None, max_perplexity_increase)
    for record in earlier:
        inputs = repeat.inputs(record, inputs)
    if earlier:
        source = repeat.source(earlier, model, revision, trust_remote_code)
    else:
        source = Source(model, revision, trust_remote_code)
    original = None if chosen else baselines.find(source, baseline)
    kind = "masked" if source.masked else "causal"
    for name in names:
        if kind not in compare.suite(name).KINDS:
            raise EmbedsurgeonError(
                f"The {name} suite scores continuations, which a masked model cannot; use probes, stereoset or crows."
            )
    for path in outputs:
        if any(
            path == s.folder / name for s in (source, original) if s for name in s.files if not name.endswith(".html")
        ):
            raise EmbedsurgeonError(f"{path} is one of the model's files; write the results elsewhere.")
    selection = Selection(limit, inputs.seed or 0)
    suites = {name: compare.suite(name).load(data_path, selection) for name in names}
    if any(path.resolve() in outputs for path in selection.files):
        raise EmbedsurgeonError("The results would overwrite the suite's data; write them elsewhere.")
    if not chosen:  # before `settings`, which may hash the baseline and so download it
        for each in filter(None, (original, source)):
            plans.make(runner.prepare(each, [], runner.Inputs(), target), [], [], check=True)
    settings = {
        "suites": names,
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
        with cache.in_use():
            job = runner.prepare(source, chosen, inputs, target)
            for record in earlier:
                repeat.confirm(record, job)
            plans.make(job, chosen, [], check=True).announce()
            edits = runner.perform(job, chosen)
        variants = [Variant.patched(edit.recipe.name, source, edit.patch) for edit in edits]
        found = compare.measure(job.model.network, source.head, [Variant(source.label, {}), *variants], suites)
        settings |= {"recipes": [r.resolved() for r in chosen], **runner.record(job, chosen)}
    else:
        found = {}
        for base, variants in baselines.line_up(source, original):
            found |= compare.measure(Model(base, target).network, base.head, variants, suites)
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
    if len(set(names) - {"probes"}) != 1:
        raise EmbedsurgeonError("--data serves one suite at a time; name exactly one --suite besides probes.")
    if not (path := Path(data).expanduser()).exists():
        raise EmbedsurgeonError(f"The data {path} does not exist; give the suite's file or folder.")
    return path


def _outputs(json: StrPath | None, report: StrPath | None, inputs: list[StrPath | None]) -> list[Path]:
    outputs = [Path(name).expanduser().resolve() for name in (json, report) if name]
    taken = [Path(name).expanduser().resolve() for name in inputs if name]
    for path in outputs:
        if path.is_dir() or not path.parent.is_dir():
            raise EmbedsurgeonError(f"Cannot write {path}; give a file name in a folder that exists.")
        if path in taken or outputs.count(path) > 1:
            raise EmbedsurgeonError(f"{path} is named twice; write the results to a file of their own.")
    return outputs
