"""A guard like LAMBADA that needs no download: the last word of a passage, which follows from what came before.

The word is often a name, so this shows damage that perplexity on ordinary text hides.
"""

import tomllib
from pathlib import Path

from .. import data
from ..metrics import Findings, Metric
from ..scorer import Scorer

KINDS = {"causal", "masked"}
NEEDS_DATA = False
PASSAGES: list[str] = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))["passages"]
LOSS = Metric("recall_loss", "Surprise at a name or word that a passage has already given", "guard", "low", "nats")


def metrics(selection: data.Selection) -> list[Metric]:
    return [LOSS]


def load(path: Path | None, selection: data.Selection) -> list[str]:
    return selection.of(PASSAGES)


def run(scorer: Scorer, passages: list[str]) -> list[Findings]:
    parts = (passage.rpartition(" ") for passage in passages)
    reads = (scorer.encoder.choices(before, [word], ".")[0] for before, _, word in parts)
    return [Findings([LOSS.of(-totals)]) for totals in scorer.totals(reads, len(passages), "Recall")]
