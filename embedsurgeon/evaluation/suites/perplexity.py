"""Perplexity on any text, in windows of up to 256 tokens. For masked models, pseudo-perplexity."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ...errors import EmbedsurgeonError
from ...model.corpus import WINDOW
from ...model.encoder import Read
from ...model.packing import Ids
from ...passages import passages_in
from .. import data
from ..metrics import Findings, Measure, Metric
from ..scorer import Scorer

KINDS = {"causal", "masked"}
NEEDS_DATA = True
PERPLEXITY = Metric("perplexity", "Surprise at ordinary text (perplexity)", "guard", "low")
PSEUDO_PERPLEXITY = Metric("pseudo_perplexity", "Surprise at ordinary text (pseudo-perplexity)", "guard", "low")


def of_rows(rows: np.ndarray) -> float:
    return math.exp(min(700, -rows[:, 0].sum() / max(1, rows[:, 1].sum())))


def metric(scorer: Scorer) -> Metric:
    return PSEUDO_PERPLEXITY if scorer.encoder.masked else PERPLEXITY


def measures(scorer: Scorer, texts: Iterable[str], count: int, kind: Metric, start: Ids | None = None) -> list[Measure]:
    """One for each head. A text is an item: its summed log-probability and its number of tokens."""
    encoder = scorer.encoder
    step = min(WINDOW, encoder.room - len(start or ()))

    def reads(text: str) -> Iterator[Read]:
        ids = encoder.encode(text)
        for first in range(0, len(ids), step):
            yield from encoder.predict_all(ids[first : first + step], start)

    totals, tokens = scorer.sums(map(reads, texts), count, "Scoring text")
    return [kind.of(np.stack([row, tokens], 1), of_rows) for row in totals]


class Text:
    """A file's pieces, read afresh for each model so that none are held in memory."""

    def __init__(self, path: Path, selection: data.Selection) -> None:
        self.path = path
        self.chosen = set(selection.indices(sum(1 for _ in passages_in(path))))

    def __iter__(self) -> Iterator[str]:
        return (text for i, text in enumerate(passages_in(self.path)) if i in self.chosen)

    def __len__(self) -> int:
        return len(self.chosen)


def metrics(selection: data.Selection) -> list[Metric]:
    return [PERPLEXITY, PSEUDO_PERPLEXITY]


def load(path: Path | None, selection: data.Selection) -> Text:
    path = path or data.from_hub(
        "Salesforce/wikitext", "wikitext-2-raw-v1/validation-*.parquet", "any text file, such as WikiText-2's valid.txt"
    )
    text = Text(selection.file(path, "valid*", "*.txt"), selection)
    if not len(text):
        raise EmbedsurgeonError(f"{path} is empty; give a file with text in it.")
    return text


def run(scorer: Scorer, text: Text) -> list[Findings]:
    return [Findings([measure]) for measure in measures(scorer, text, len(text), metric(scorer))]
