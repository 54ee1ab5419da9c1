"""Perplexity on any text, in windows of up to 256 tokens. For masked models, pseudo-perplexity."""

import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ... import tables, textfiles
from ...errors import EmbedsurgeonError
from ...model.corpus import WINDOW
from ...model.encoder import Read
from ...model.packing import Ids
from ...passages import ABOUT_THE_FOLDER, PLAIN, TEXT_COLUMNS, passages_in
from ...progress import counted, note
from .. import data
from ..metrics import Findings, Measure, Metric
from ..scorer import Scorer

KINDS = {"causal", "masked"}
NEEDS_DATA = True
VALIDATION = ("valid.*", "validation.*", "validation-*", "wiki.valid.*")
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
    """The files' pieces, read afresh for each model so that none are held in memory."""

    def __init__(self, paths: list[Path], selection: data.Selection) -> None:
        self.paths = paths
        self.chosen = set(selection.indices(sum(1 for _ in self._pieces())))

    def _pieces(self) -> Iterator[str]:
        return (text for path in self.paths for text in passages_in(path))

    def __iter__(self) -> Iterator[str]:
        return (text for i, text in enumerate(self._pieces()) if i in self.chosen)

    def __len__(self) -> int:
        return len(self.chosen)


def metrics(selection: data.Selection) -> list[Metric]:
    return [PERPLEXITY, PSEUDO_PERPLEXITY]


def load(path: Path | None, selection: data.Selection) -> Text:
    path = path or data.from_hub(
        "Salesforce/wikitext", "wikitext-2-raw-v1/validation-*.parquet", "any text file, such as WikiText-2's valid.txt"
    )
    text = Text([selection.record(file) for file in _files(path)], selection)
    if not len(text):
        raise EmbedsurgeonError(f"{path} is empty; give a file with text in it.")
    return text


def _files(path: Path) -> list[Path]:
    """In a folder, its validation split if it has one, and otherwise all its plain text."""
    has_text = data.with_columns(TEXT_COLUMNS)
    if split := data.find(path, VALIDATION, lambda file: not tables.is_table(file) or has_text(file)):
        return [split]
    files = data.files_in(path)
    winobias = {file.parent for file in files if "_stereotyped_type" in file.name}  # its word lists are .txt files
    plain = [file for file in files if textfiles.suffix(file) in PLAIN and not ABOUT_THE_FOLDER.match(file.name)]
    if not (texts := [file for file in plain if file.parent not in winobias]):
        raise EmbedsurgeonError(f"{path} holds no validation split and no plain text; give --data the file itself.")
    note(f"Reading {counted(len(texts), 'file')} in {path}", logging.INFO)
    return texts


def run(scorer: Scorer, text: Text) -> list[Findings]:
    return [Findings([measure]) for measure in measures(scorer, text, len(text), metric(scorer))]
