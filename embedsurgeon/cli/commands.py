"""The command line. Each command parses, calls one public function and prints; torch is imported on first use."""

import atexit
import gc
import logging
import os
import signal
import sys
import tomllib
from functools import partial
from pathlib import Path
from typing import Any

import click

from .. import __version__, defaults
from ..checkpoint.contents import MANIFEST
from ..editing import recipe_files
from ..errors import EmbedsurgeonError
from ..progress import counted, log, speaks
from .failures import Commands, NotMet
from .options import editing, publishing
lazy from ..api.apply import apply
lazy from ..api.evaluate import evaluate
lazy from ..attributes import catalogue
lazy from ..evaluation import gate
lazy from ..publish import hub
lazy from . import findings, terminal


def _skip_last_collection() -> None:
    """At exit Python looks for garbage among all that was imported, which takes a second or more."""
    if "triton" not in sys.modules:  # torch's CUDA builds load it, and it lists what was not collected as leaks
        gc.freeze()


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
@click.pass_context
def main(context: click.Context) -> None:
    """Write a Hugging Face checkpoint with less bias, with evidence of what the edit did and cost."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then takes huge pages, and faults far less often
    gc.set_threshold(200_000)  # the imports make a million objects, and collecting among them takes a second
    atexit.register(_skip_last_collection)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwind, so that partial files are removed
    handler = logging.StreamHandler()
    context.call_on_close(partial(log.removeHandler, handler))
    context.call_on_close(partial(log.setLevel, log.level))
    log.addHandler(handler)
    log.setLevel(logging.INFO)


@main.command("apply")
@click.option("--model", help="Hub id or folder, of a model or a PEFT adapter.")
@click.option(
    "--recipe",
    multiple=True,
    help=f"A name, a TOML file, or an {MANIFEST} to repeat. Repeatable.  [default: {defaults.RECIPE}]",
)
@click.option("--output", metavar="FOLDER", help="[default: named after model and recipe]")
@click.option(
    "--format",
    type=click.Choice(defaults.FORMATS, case_sensitive=False),
    help=f"A whole model, or a PEFT LoRA of some megabytes.  [default: {defaults.CHECKPOINT}]",
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier result that nobody has changed.")
@editing
@click.option("--check/--no-check", default=True, help="Finish by measuring the edit.  [default: check]")
@click.option("--dry-run", is_flag=True, help="Print the plan and stop.")
@click.option("--list-pairs", is_flag=True, help="Name the word pairs that are used and skipped.")
@click.option("--push", metavar="REPO", help="Upload the result to this Hub repository.")
@publishing
def apply_command(recipe: tuple[str, ...], list_pairs: bool, **settings: Any) -> None:
    """Edit a model and write a verified checkpoint or adapter."""
    for name in recipe:
        recipe_files.locate(name)  # a typo is answered before the slow imports
    try:
        done: Any = apply(recipe=recipe, **settings)
    except EmbedsurgeonError as error:
        if error.result and speaks():
            terminal.result(error.result, list_pairs)
        raise
    if not speaks():
        return
    if settings["dry_run"]:
        terminal.plan(done, list_pairs)
    else:
        for result in done:
            terminal.result(result, list_pairs)


@main.command("eval")
@click.option("--model", required=True, help="Hub id or folder, of a model or a PEFT adapter.")
@click.option("--baseline", help="The model to compare with.  [default: the Hub model that it was made from]")
@click.option("--recipe", multiple=True, help="Score this recipe's edit without writing it. Repeatable.")
@click.option(
    "--suite",
    multiple=True,
    type=click.Choice(defaults.SUITES, case_sensitive=False),
    help=f"Repeatable.  [default: {', '.join(defaults.DEFAULT_SUITES)}]",
)
@click.option("--prompts", metavar="FILE", help="Also compare the groups on your own prompts: a table or a text file.")
@click.option(
    "--require",
    multiple=True,
    metavar="CONDITION",
    help=f'Such as "story_gap<0.15", or no-harm. Exit with code {NotMet.exit_code} unless it holds. Repeatable.',
)
@click.option("--data", metavar="PATH", help="A suite's file, or a folder for several, in place of the Hub's copies.")
@click.option("--limit", type=int, help="Score a seeded sample of so many items (bios: of each profession).")
@click.option("--json", metavar="FILE", help="Write the figures and settings.")
@click.option("--report", metavar="FILE", help="Write one self-contained HTML page.")
@click.option("--update-card", is_flag=True, help="Add the results to the model's README.md.")
@editing
def eval_command(seed: int | None, **settings: Any) -> None:
    """Measure bias, and what an edit cost."""
    for name in settings["recipe"]:
        recipe_files.locate(name)
    for condition in settings["require"]:
        gate.parse(condition)
    failure = None
    try:
        found = evaluate(seed=seed or 0, **settings)
    except gate.RequirementError as error:
        found, failure = error.result, error
    if speaks():
        findings.show(found)
        card = Path(settings["model"], "README.md") if settings["update_card"] else None
        findings.outcome(found, [settings["json"], settings["report"], card])
    if failure:
        raise NotMet(str(failure))


@main.command()
@click.argument("folder")
@click.option("--repo", required=True, help="Such as name/model-debiased.")
@publishing
@click.option("--dry-run", is_flag=True, help="List what would go, and send nothing.")
def push(**settings: Any) -> None:
    """Upload a checkpoint or adapter that `apply` wrote to the Hub."""
    terminal.upload(hub.push(**settings))


@main.command()
def recipes() -> None:
    """List the built-in recipes."""
    _list(recipe_files.built_in(), defaults.RECIPE)


@main.command()
@click.argument("name", required=False)
def attributes(name: str | None) -> None:
    """List the built-in attributes, print one to start your own from, or check your own file."""
    found = catalogue.built_in()
    if name is None:
        _list(found, defaults.ATTRIBUTE)
    elif name.lower() in found:
        click.echo(found[name.lower()].read_bytes(), nl=False)  # UTF-8, whatever the console's encoding
    else:
        own = catalogue.load(name)
        click.echo(f"{own.name} is valid: {counted(len(own.terms), 'row')} of terms for {', '.join(own.groups)}.")


def _list(files: dict[str, Path], default: str) -> None:
    width = max(map(len, files)) + 2
    for name, path in files.items():
        values = tomllib.loads(path.read_text(encoding="utf-8"))
        groups = f" Groups: {', '.join(values['groups'])}." if "groups" in values else ""
        text = values["description"] + groups + " (default)" * (name == default)
        click.echo(click.wrap_text(text, 80, name.ljust(width), " " * width))
