"""The command line. Each command parses, calls one public function and prints; torch is imported inside them."""

import atexit
import errno
import gc
import logging
import os
import signal
import sys
import tomllib
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from .. import __version__, defaults
from ..editing import recipe_files
from ..errors import EmbedsurgeonError, first_line
from ..progress import log, speaks

Command = Callable[..., Any]


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            error.ctx = None  # one line, without the usage text
            raise
        except EmbedsurgeonError as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from None
        except (MemoryError, RuntimeError) as error:  # torch's allocators raise the second
            from ..model.devices import is_out_of_memory

            if not is_out_of_memory(error):
                raise
            raise click.ClickException("Out of memory; close other programs or choose a lighter recipe.") from None
        except BrokenPipeError:
            raise
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "make room or write to another disk" if full else "check the path and its permissions"
            raise click.ClickException(f"{first_line(error)}; {remedy}.") from None


def options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


class Percentage(click.ParamType):
    name = "percent"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return float(str(value).removesuffix("%"))
        except ValueError:
            self.fail(f"{value!r} is not a percentage, such as 2 or 1.5%.", param, ctx)


editing = options(
    click.option(
        "--attribute",
        multiple=True,
        metavar="NAME|FILE",
        help="gender, race, religion, age or a TOML file. Repeatable.  [default: gender]",
    ),
    click.option("--revision", help="Branch, tag or commit of a Hub model."),
    click.option(
        "--corpus",
        help="wikidpr, self, or a text, TSV, CSV, JSON Lines or parquet file, or a folder.  "
        "[default: wikidpr, or self where that is out of reach]",
    ),
    click.option("--tokens", type=int, help=f"How much of the corpus to read.  [default: {defaults.TOKENS}]"),
    click.option("--pairs", metavar="FILE", help="Two columns of words, male first, in place of the built-in ones."),
    click.option("--sentences", metavar="FILE", help="Two columns of sentences, male first, for attention guidance."),
    click.option(
        "--max-perplexity-increase",
        type=Percentage(),
        help=f"What counterfactual and balanced may cost.  [default: {defaults.MAX_PERPLEXITY_INCREASE:g}]",
    ),
    click.option("--seed", type=int, help="[default: 0]"),
    click.option("--device", help="cpu, cuda, cuda:N or mps.  [default: the best there is]"),
    click.option("--trust-remote-code", is_flag=True, help="Run code that comes with the model."),
)
publishing = options(
    click.option("--public", is_flag=True, help="Publish for all to see; a new repository is otherwise private."),
    click.option(
        "--allow",
        multiple=True,
        type=click.Choice(defaults.CONSENTS),
        help="Consent to a push that would be refused. Repeatable.",
    ),
)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
@click.pass_context
def main(context: click.Context) -> None:
    """Write a Hugging Face checkpoint with less bias, with evidence of what the edit did and cost."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then takes huge pages, and faults far less often
    # oneDNN and torch each keep a compiled kernel for the last 1,024 shapes. Batches seldom repeat a shape, so that
    # would add 400 MiB over a long text for nothing.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "96")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "96")
    gc.set_threshold(200_000)  # the imports make a million objects, and collecting among them takes a second
    atexit.register(gc.freeze)  # as it does again at exit
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwind, so that partial files are removed
    handler = logging.StreamHandler()
    context.call_on_close(partial(log.removeHandler, handler))
    context.call_on_close(partial(log.setLevel, log.level))
    log.addHandler(handler)
    log.setLevel(logging.INFO)


@main.command("apply")
@click.option("--model", help="Hub id or folder.")
@click.option(
    "--recipe",
    multiple=True,
    help=f"A name, a TOML file, or an embedsurgeon.json to repeat. Repeatable.  [default: {defaults.RECIPE}]",
)
@click.option("--output", metavar="FOLDER", help="[default: named after model and recipe]")
@click.option("--overwrite", is_flag=True, help="Replace an earlier result that nobody has changed.")
@editing
@click.option("--check/--no-check", default=True, help="Finish with a before/after table.  [default: check]")
@click.option("--dry-run", is_flag=True, help="Print the plan and stop.")
@click.option("--push", metavar="REPO", help="Upload the result to this Hub repository.")
@publishing
def apply_command(recipe: tuple[str, ...], **settings: Any) -> None:
    """Edit a model and write a verified checkpoint."""
    for name in recipe:
        recipe_files.locate(name)  # a typo is answered before the slow imports
    from ..api.apply import apply
    from . import terminal

    try:
        done: Any = apply(recipe=recipe, **settings)
    except EmbedsurgeonError as error:
        if error.result and speaks():
            terminal.result(error.result)
        raise
    if not speaks():
        return
    if settings["dry_run"]:
        terminal.plan(done)
    else:
        for result in done:
            terminal.result(result)


@main.command("eval")
@click.option("--model", required=True, help="Hub id or folder.")
@click.option("--baseline", help="The model to compare with.  [default: the Hub model that it was made from]")
@click.option("--recipe", multiple=True, help="Score this recipe's edit without writing it. Repeatable.")
@click.option(
    "--suite",
    multiple=True,
    type=click.Choice(defaults.SUITES, case_sensitive=False),
    help="Repeatable.  [default: probes]",
)
@click.option("--data", metavar="PATH", help="The suite's file or folder, in place of the Hub's copy.")
@click.option("--limit", type=int, help="Score a seeded sample of so many items (bios: of each profession).")
@click.option("--json", metavar="FILE", help="Write the figures and settings.")
@click.option("--report", metavar="FILE", help="Write one self-contained HTML page.")
@click.option("--update-card", is_flag=True, help="Add the results to the model's README.md.")
@editing
def eval_command(seed: int | None, **settings: Any) -> None:
    """Measure bias, and what an edit cost."""
    for name in settings["recipe"]:
        recipe_files.locate(name)
    from ..api.evaluate import evaluate
    from . import terminal

    found = evaluate(seed=seed or 0, **settings)
    if speaks():
        terminal.evaluation(found)


@main.command()
@click.argument("folder")
@click.option("--repo", required=True, help="Such as name/model-debiased.")
@publishing
@click.option("--dry-run", is_flag=True, help="List what would go, and send nothing.")
def push(**settings: Any) -> None:
    """Upload a checkpoint that `apply` wrote to the Hub."""
    from ..publish import hub
    from . import terminal

    terminal.upload(hub.push(**settings))


@main.command()
def recipes() -> None:
    """List the built-in recipes."""
    found = recipe_files.built_in()
    width = max(map(len, found)) + 2
    for name, path in found.items():
        description = tomllib.loads(path.read_text(encoding="utf-8"))["description"] + " (default)" * (
            name == defaults.RECIPE
        )
        click.echo(click.wrap_text(description, 110, name.ljust(width), " " * width))
