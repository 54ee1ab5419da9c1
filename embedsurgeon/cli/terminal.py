"""What `apply` and `push` print."""

import math
from collections.abc import Sequence
from typing import Any

from ..evaluation.results import Table
from ..progress import duration, size
from . import findings
from .screen import paragraph, say, table
lazy from ..api.apply import Result
lazy from ..editing.plan import Plan
lazy from ..publish.hub import Upload

MOST_LISTED = 60  # pairs; the manifest has them all


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:MOST_LISTED]) + (f" and {len(names) - MOST_LISTED:,} more" if names[MOST_LISTED:] else "")


def _ratio(entry: dict[str, Any]) -> list[str]:
    ratio = math.exp(entry["log_ratio"])
    return [f"{ratio:.3g} ± {ratio * entry['stderr']:.2g}", "within noise" if entry["within_noise"] else ""]


def _pairs(steps: list[dict[str, Any]], listed: bool) -> None:
    for used, skipped in dict.fromkeys((tuple(s["used"]), tuple(s["skipped"].items())) for s in steps if "used" in s):
        if not listed:
            say(f"Rows of words: {len(used):,} used, {len(skipped):,} skipped; --list-pairs names them.")
            continue
        paragraph(f"Pairs used: {_listed(used)}")
        for reason in dict.fromkeys(reason for _, reason in skipped):
            paragraph(f"Pairs skipped ({reason}): {_listed([pair for pair, why in skipped if why == reason])}")


def result(done: Result, list_pairs: bool) -> None:
    manifest = done.manifest
    say(f"Recipe {manifest['recipe']['name']}")
    for step in manifest["steps"]:
        paragraph(f"{step['step']}: {step['summary']}", "- ")
        if list_pairs and "ratios" in step:
            rows = [[pair, *_ratio(r["before"]), *_ratio(r["after"])] for pair, r in step["ratios"].items()]
            table(Table(["pair", "female/male before", "parity", "after", "parity"], rows[:MOST_LISTED]))
    _pairs(manifest["steps"], list_pairs)
    say()
    if done.check:
        findings.show(done.check, named=False)
    for note in manifest["notes"]:
        paragraph(note)
    say(f"Wrote {done.folder}")
    if done.upload:
        upload(done.upload)


def plan(planned: Plan, list_pairs: bool) -> None:
    say(f"Would write: {', '.join(map(str, planned.outputs))}")
    say(f"Tensors that change ({len(planned.tensors)}): {', '.join(planned.tensors)}")
    if planned.pairs is not None:
        paragraph(f"Usable pairs: {len(planned.pairs):,}" + (f" ({_listed(planned.pairs)})" if list_pairs else ""))
    say(f"Download: {size(planned.download)}")
    say(f"Memory: about {size(planned.memory)}")
    say(f"Disk: {size(planned.disk)} for the output, {size(planned.cache)} of cache")
    if planned.seconds:
        say(f"Time: about {duration(planned.seconds)}")


def upload(sent: Upload) -> None:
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
