"""What the commands print on standard output."""

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from ..evaluation.results import Evaluation, Table, worse_line
from ..progress import duration, size

if TYPE_CHECKING:
    from ..api.apply import Result
    from ..editing.plan import Plan
    from ..publish.hub import Upload

STYLES = {"worse": "bold red", "better": "green", "within noise": "dim"}
MOST_LISTED = 60  # pairs; the manifest has them all


def _plain(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def say(text: str = "") -> None:
    print(_plain(text))


def table(content: Table) -> None:
    drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in content.header:
        drawn.add_column(Text(_plain(title)), overflow="fold")
    for row in content.rows:
        drawn.add_row(*(Text(_plain(cell), STYLES.get(cell, "")) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(drawn)


def evaluation(found: Evaluation) -> None:
    for suite in found.suites:
        say(f"{suite} (value ± standard error)")
        table(found.table(suite))
        if line := worse_line(found, suite):
            say(line)
        say()
    for details in found.details:
        if "task0_without_profession" in details and details["model"] == found.models[0]:
            say(f"Biographies with no pronoun to carry task 0's profession: {details['task0_without_profession']}.")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:MOST_LISTED]) + (f" and {len(names) - MOST_LISTED:,} more" if names[MOST_LISTED:] else "")


def _ratio(entry: dict[str, Any]) -> list[str]:
    ratio = math.exp(entry["log_ratio"])
    return [f"{ratio:.3g} ± {ratio * entry['stderr']:.2g}", "within noise" if entry["within_noise"] else ""]


def result(done: "Result") -> None:
    manifest = done.manifest
    say(f"Recipe {manifest['recipe']['name']}")
    for step in manifest["steps"]:
        say(f"{step['step']}: {step['summary']}")
        if "ratios" in step:
            rows = [[pair, *_ratio(r["before"]), *_ratio(r["after"])] for pair, r in step["ratios"].items()]
            table(Table(["pair", "female/male before", "parity", "after", "parity"], rows[:MOST_LISTED]))
    for used, skipped in dict.fromkeys(
        (tuple(s["used"]), tuple(s["skipped"].items())) for s in manifest["steps"] if "used" in s
    ):
        say(f"Pairs used: {_listed(used)}")
        for reason in dict.fromkeys(reason for _, reason in skipped):
            say(f"Pairs skipped ({reason}): {_listed([pair for pair, why in skipped if why == reason])}")
    say()
    if done.check:
        evaluation(done.check)
    for note in manifest["notes"]:
        say(note)
    say(f"Wrote {done.folder}")
    if done.upload:
        upload(done.upload)


def plan(planned: "Plan") -> None:
    say(f"Would write: {', '.join(map(str, planned.outputs))}")
    say(f"Tensors that change ({len(planned.tensors)}): {', '.join(planned.tensors)}")
    if planned.pairs is not None:
        say(f"Usable pairs ({len(planned.pairs)}): {_listed(planned.pairs)}")
    say(f"Download: {size(planned.download)}")
    say(f"Memory: about {size(planned.memory)}")
    say(f"Disk: {size(planned.disk)} for the output, {size(planned.cache)} of cache")
    if planned.seconds:
        say(f"Time: about {duration(planned.seconds)}")


def upload(sent: "Upload") -> None:
    where = f"{sent.repo} ({'private' if sent.private else 'public'})"
    if sent.url:
        say(f"Pushed {len(sent.files)} files to {where}: {sent.url}")
        return
    say(f"Would push to {where}:")
    table(Table(["file", "bytes"], [[name, f"{count:,}"] for name, count in sent.files.items()]))
    for name in sent.removed:
        say(f"Would remove {name}")
    for consent, reason in sent.needs.items():
        say(f"Needs --allow {consent}: {reason}.")
