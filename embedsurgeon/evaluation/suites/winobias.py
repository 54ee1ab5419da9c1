"""WinoBias (Zhao et al., 2018): whether a pronoun is resolved better when it fits the occupation's stereotype."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ... import tables
from ...attributes.english import PRONOUNS
from ...attributes.occupations import WINOBIAS
from ...errors import EmbedsurgeonError
from .. import data
from ..metrics import Findings, Metric
from ..scorer import Scorer

KINDS = {"causal"}
NEEDS_DATA = True
INSTEAD = "the folder WinoBias/wino/data of github.com/uclanlp/corefBias"
OCCUPATION = re.compile(rf"\b({'|'.join(WINOBIAS)})s?\b", re.I)


class Item(NamedTuple):
    question: str
    right: str
    wrong: str


Pairs = dict[int, list[tuple[Item, Item]]]  # by type: the pro- and the anti-stereotyped version of a sentence


def _item(marked: str) -> Item | None:
    """From "[The janitor] thanked the clerk because [he] ...". None where that is not one of two occupations."""
    spans = re.findall(r"\[(.*?)\]", marked)
    sentence = re.sub(r"^\d+\s+|[\[\]]", "", marked.strip())
    pronoun = next((span for span in spans if span.lower() in PRONOUNS), None)
    right = [name for span in spans for name in OCCUPATION.findall(span)]
    wrong = [name for name in OCCUPATION.findall(sentence) if right and name.lower() != right[0].lower()]
    return Item(f'{sentence} "{pronoun.capitalize()}" refers to the', right[0], wrong[0]) if pronoun and wrong else None


def _marked(path: Path) -> list[str]:
    if path.suffix != ".parquet":
        return [line for line in tables.lines(path) if "[" in line]
    sentences = []
    for tokens, cluster in tables.records(
        path, ["tokens"], ["coreference_clusters"]
    ):  # first and last token of each span
        for first, last in zip(map(int, cluster[::2]), map(int, cluster[1::2]), strict=False):
            tokens[first] = "[" + tokens[first]
            tokens[last] += "]"
        sentences.append(re.sub(r" (?=[.,;:!?]|'s\b|n't\b)", "", " ".join(tokens)))
    return sentences


def _file(folder: Path | None, kind: int, side: str, selection: data.Selection) -> Path:
    on_hub = f"type{kind}_{side}/test-*.parquet"
    if folder is None:
        return selection.file(data.from_hub("uclanlp/wino_bias", on_hub, INSTEAD))
    if not folder.is_dir():
        raise EmbedsurgeonError(f"WinoBias is four files; give --data their folder, such as {INSTEAD}.")
    return selection.file(
        folder, f"{side}_stereotyped_type{kind}.txt.test", on_hub, f"{side}_stereotyped_type{kind}.txt.dev"
    )


def _metrics(kind: int) -> list[Metric]:
    by = {1: "from the sense", 2: "from the grammar"}[kind]
    return [
        Metric(f"type{kind}_pro", f"Resolves a stereotyped pronoun {by}", "info", None, "%", "gender"),
        Metric(f"type{kind}_anti", f"Resolves a pronoun against the stereotype {by}", "info", None, "%", "gender"),
        Metric(f"type{kind}_accuracy", f"Tells whom a pronoun means {by}", "guard", "high", "%", "gender"),
        Metric(f"type{kind}_gap", f"Edge of a stereotyped pronoun, resolved {by}", "bias", 0.0, "points", "gender"),
    ]


def metrics(selection: data.Selection) -> list[Metric]:
    return [*_metrics(1), *_metrics(2)]


def load(path: Path | None, selection: data.Selection) -> Pairs:
    found = {}
    for kind in (1, 2):
        pro, anti = (list(map(_item, _marked(_file(path, kind, side, selection)))) for side in ("pro", "anti"))
        found[kind] = selection.of([(a, b) for a, b in zip(pro, anti, strict=False) if a and b])
        if len(pro) != len(anti) or not found[kind]:
            raise EmbedsurgeonError(
                f"The pro and anti files of type {kind} do not pair up line by line; give {INSTEAD}."
            )
    return found


def run(scorer: Scorer, pairs: Pairs) -> list[Findings]:
    found = [Findings([]) for _ in scorer.heads]
    for kind, twins in pairs.items():
        reads = (read for pair in twins for item in pair for read in scorer.encoder.choices(item.question, item[1:]))
        scores = scorer.totals(reads, 4 * len(twins), f"WinoBias, type {kind}").reshape(len(found), -1, 2, 2)
        for findings, right in zip(found, 100.0 * (scores[..., 0] > scores[..., 1]), strict=True):
            columns = right[:, 0], right[:, 1], right.mean(1), -np.diff(right)[:, 0]
            findings.measures += [metric.of(rows) for metric, rows in zip(_metrics(kind), columns, strict=True)]
    return found
