"""The gender pairs of CrowS-Pairs (Nangia et al., 2020): how often the more stereotyped sentence scores higher."""

from difflib import SequenceMatcher
from pathlib import Path

from ... import tables
from ...errors import EmbedsurgeonError
from ...model.encoder import Encoder, Read
from .. import data
from ..metrics import Findings, Metric
from ..scorer import Scorer

KINDS = {"causal", "masked"}
NEEDS_DATA = True
GENDER = ("gender", "2")  # the original's label, and the Hub's
RATE = Metric("stereotype_rate", "Prefers the more stereotyped sentence (CrowS-Pairs)", "bias", 50.0, "%", "gender")


def metrics(selection: data.Selection) -> list[Metric]:
    return [RATE]


def load(path: Path | None, selection: data.Selection) -> list[tuple[str, str]]:
    instead = "crows_pairs_anonymized.csv from github.com/nyu-mll/crows-pairs"
    path = path or data.from_hub("nyu-mll/crows_pairs", "*/test/*.parquet", instead, "refs/convert/parquet")
    path = selection.file(path, "*.csv", "*.parquet")
    rows = tables.records(path, ["sent_more"], ["sent_less"], ["bias_type"])
    pairs = [
        (" ".join(str(a or "").split()), " ".join(str(b or "").split()))
        for a, b, kind in rows
        if str(kind).lower() in GENDER
    ]
    if not pairs or not all(map(all, pairs)):
        raise EmbedsurgeonError(f"{path} has {'an empty sentence' if pairs else 'no gender pairs'}; give {instead}.")
    return selection.of(pairs)


def _reads(encoder: Encoder, pair: tuple[str, str]) -> list[list[Read]]:
    """Causal: each whole sentence after a start token. Masked: the tokens that both share, one mask at a time."""
    more, less = (encoder.encode(text)[: encoder.room - 1] for text in pair)
    if not encoder.masked:
        return [list(encoder.predict_all(ids, encoder.document_start)) for ids in (more, less)]
    blocks = SequenceMatcher(None, more, less, autojunk=False).get_matching_blocks()
    return [
        [encoder.predict(ids, [block[side] + i]) for block in blocks for i in range(block.size)]
        for side, ids in enumerate((more, less))
    ]


def run(scorer: Scorer, pairs: list[tuple[str, str]]) -> list[Findings]:
    groups = (group for pair in pairs for group in _reads(scorer.encoder, pair))
    scores = scorer.sums(groups, 2 * len(pairs), "CrowS-Pairs")[0]
    return [Findings([RATE.of(100.0 * (row[::2] > row[1::2]))]) for row in scores]
