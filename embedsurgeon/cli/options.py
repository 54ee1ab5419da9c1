"""The options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

from .. import defaults

Command = Callable[..., Any]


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
        help="gender, race, religion, age or a TOML file. Repeatable.  "
        "[default: gender; for eval, what the edit was for]",
    ),
    click.option("--base", help="The model under an adapter.  [default: the one that the adapter names]"),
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
