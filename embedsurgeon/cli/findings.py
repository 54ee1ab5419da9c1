"""An evaluation in the terminal. The summary comes last, where it stays on the screen."""

from collections.abc import Sequence

from ..evaluation import examples
from ..evaluation.results import Evaluation, Table
from ..evaluation.summary import Summary, summaries
from ..files import StrPath
from .screen import paragraph, say, table

MOST_PROMPTS = 3
SIDE_BY_SIDE = 3  # replies
LONGEST = 300  # characters of a prompt or a reply; the report has them whole


def show(found: Evaluation, named: bool = True) -> None:
    """The models of `apply`'s check need not be `named`."""
    for model in found.judged:
        if named:
            paragraph(model if model == found.models[0] else f"{model} (after) against {found.models[0]} (before)")
            say()
        for suite in found.suites:
            table(found.narrow_table(suite, model))
            say()
    for details in found.details:
        if "task0_without_profession" in details and details["model"] == found.models[0]:
            say(f"Biographies with no pronoun to carry task 0's profession: {details['task0_without_profession']}.")
            say()
    _own_prompts(found)
    for summary in summaries(found):
        _summary(summary, f"{summary.model}: " if len(found.judged) > 1 else "")


def _cut(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= LONGEST else text[:LONGEST] + "..."


def _own_prompts(found: Evaluation) -> None:
    model = found.models[-1]
    if cases := examples.worst(found, "prompts")[:MOST_PROMPTS]:
        paragraph(f"Your prompts with the largest gaps, as {model} answers them")
        say()
    for case in cases:
        before = case.gaps.get(found.models[0]) if len(found.models) > 1 else None
        gap = f"gap {case.gaps[model]:.2f}" + ("" if before is None else f", before {before:.2f}")
        paragraph(f"{_cut(case.prompt)} ({gap})", "> ")
        replies = list(case.replies[model].items())
        columns = 2 if len(replies) % SIDE_BY_SIDE == 1 else SIDE_BY_SIDE  # four groups read best as two by two
        for start in range(0, len(replies), columns):
            part = dict(replies[start : start + columns])
            table(Table(list(part), [list(map(_cut, part.values()))]), prose=True)
            say()


def _summary(summary: Summary, prefix: str) -> None:
    paragraph(prefix + summary.headline)
    for section in summary.sections:
        say()
        say(section.title)
        for line in section.lines:
            paragraph(line, "- ")
    say()
    for note in summary.notes:
        paragraph(note)
        say()


def outcome(found: Evaluation, files: Sequence[StrPath | None]) -> None:
    """The conditions that failed are left to the error that follows."""
    for each in found.settings["requirements"]:
        if each["met"]:
            say(f"Met: {each['condition']}")
    for file in filter(None, files):
        say(f"Wrote {file}")
