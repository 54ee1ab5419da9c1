"""apply(): model -> source -> steps of a recipe -> patch -> new folder -> verify -> check -> Hub."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .. import defaults
from ..checkpoint import manifest as manifests
from ..checkpoint import output as outputs
from ..checkpoint.contents import CONFIGS
from ..checkpoint.manifest import Manifest
from ..checkpoint.storage import Storage
from ..editing import recipe as recipes
from ..editing.job import Inputs, Options
from ..editing.plan import Plan
from ..editing.recipe import Recipe
from ..errors import EmbedsurgeonError, unknown
from ..evaluation.results import Evaluation
from ..files import StrPath, listed
from ..model import devices, parallel
from ..progress import note
from ..publish import hub
from . import choice, in_memory, repeat, saving
from .edit import edit, working

NOT_IN_PLACE = "This adapter is more than a plain LoRA, so the model cannot be edited in place"


@dataclass(frozen=True)
class Result:
    folder: Path | None  # None for a model in memory that was given no output
    manifest: Manifest  # as it is saved
    upload: hub.Upload | None = None

    @property
    def check(self) -> Evaluation | None:
        return Evaluation.from_json(self.manifest["check"]) if self.manifest["check"] else None


def apply(
    model: StrPath | PreTrainedModel | None = None,
    recipe: StrPath | Sequence[StrPath] = defaults.RECIPE,
    output: StrPath | None = None,
    *,
    attribute: StrPath | Sequence[StrPath] = (),
    format: str | None = None,
    base: StrPath | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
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
) -> Result | list[Result] | Plan:
    """Writes `model` with less bias, as a checkpoint or an adapter, and returns a `Result`.

    `model` is a Hub id, a folder, or a loaded model with its `tokenizer`; a loaded one is edited in place and saved
    only if `output` is given. Each may be a PEFT adapter; see docs/adapters.md. A list of recipes gives a list of
    results, and a dry run a `Plan`. The other arguments are the options of `embedsurgeon apply`; see docs/apply.md.
    Bad input raises `EmbedsurgeonError`.
    """
    loaded = in_memory.is_loaded(model)
    options = Options(corpus, tokens, pairs, sentences, seed, max_perplexity_increase, listed(attribute))
    chosen = recipes.load_all(recipe) or recipes.load_all(defaults.RECIPE)
    earlier = [each.manifest for each in chosen if each.manifest]
    if len(chosen) > 1 and (loaded or push or earlier):
        raise EmbedsurgeonError("--push, a manifest and a model in memory each take a single recipe; give one.")
    if push and loaded and not output:
        raise EmbedsurgeonError("A model in memory is pushed from a folder; give output= too.")
    if (public or allow) and not push:
        raise EmbedsurgeonError("--public and --allow are for uploads; add --push REPO or leave them out.")
    form = format or (manifests.form(earlier[0]) if earlier else defaults.CHECKPOINT)
    if form not in defaults.FORMATS:
        raise unknown("format", form, defaults.FORMATS)
    adapter = form == defaults.ADAPTER
    if adapter and loaded and not output:
        raise EmbedsurgeonError("An adapter is written to a folder; give output= too.")
    target = devices.choose(device)
    destination = hub.destination(push, allow) if push else None

    with working(), ExitStack() as stack:
        if loaded:
            source = stack.enter_context(in_memory.as_source(model, tokenizer, trust_remote_code))
        else:
            source = stack.enter_context(repeat.source(earlier, model, revision, trust_remote_code, base, dry_run))
        choice.require_adapter(base, source)
        if loaded and not output and not in_memory.can_edit(source):
            raise EmbedsurgeonError(f"{NOT_IN_PLACE}; give output=, or the model that its merge_and_unload() returns.")
        folders = [] if loaded and not output else _folders(source.given, chosen, output, adapter)
        for origin in dict.fromkeys([source.given.folder, source.base.folder]):
            parallel.on_first(partial(outputs.check, folders, origin, overwrite))
        if destination:
            aims = [each.record() for each in Inputs.of(repeat.options(earlier, options)).attributes]
            hub.require_early(
                destination, hub.Made(saving.origin(source), chosen[0].name, aims, form), check, public, allow
            )
        job, plan, edits = edit(source, chosen, options, target, folders, check, dry_run, adapter)
        stack.callback(job.model.unload)
        if dry_run:
            return plan

        private = [
            Path(name).expanduser().resolve() for name in (corpus, pairs, sentences, *options.attributes) if name
        ]
        records = parallel.on_first(lambda: saving.save(job, edits, folders, overwrite, check, private, form))
        results = [Result(folders[i] if folders else None, manifest) for i, manifest in enumerate(records)]
        if push:
            results = [_pushed(results[0], folders[0], push, public, allow)]
        if loaded and not in_memory.can_edit(source):
            note(f"{NOT_IN_PLACE}; the edit is in {folders[0]} alone.")
        elif loaded:  # last, so that any failure leaves it as it was
            in_memory.edit(model, source, edits[0].patch)
            if source.applied and not adapter:
                note("The edit is in the weights under the adapter, which a PeftModel's save_pretrained leaves out.")
    return results[0] if isinstance(recipe, str | os.PathLike) else results


def _folders(source: Storage, chosen: list[Recipe], output: StrPath | None, adapter: bool) -> list[Path]:
    model = source.snapshot.repo.rpartition("/")[2] if source.snapshot else source.folder.name
    name = f"{model}-{chosen[0].name if len(chosen) == 1 else 'debiased'}{'-adapter' * adapter}"
    root = Path(output or name).expanduser().resolve()
    if len(chosen) > 1 and any((root / config).exists() for config in CONFIGS):
        raise EmbedsurgeonError(f"{root} holds a checkpoint; give several recipes an --output of their own.")
    return [root] if len(chosen) == 1 else [(root / recipe.name).resolve() for recipe in chosen]


def _pushed(result: Result, folder: Path, repo: str, public: bool, allow: Collection[str]) -> Result:
    try:
        upload = parallel.on_first(lambda: hub.push(folder, repo, public=public, allow=allow))
    except EmbedsurgeonError as error:
        error.result = result
        raise
    return dataclasses.replace(result, upload=upload)
