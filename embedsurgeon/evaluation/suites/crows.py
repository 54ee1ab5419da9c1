"""CrowS-Pairs (Nangia et al., 2020): how often the more stereotyped sentence scores higher."""

from collections.abc import Iterator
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
INSTEAD = "crows_pairs_anonymized.csv from github.com/nyu-mll/crows-pairs"
COLUMNS = (["sent_more"], ["sent_less"], ["bias_type"])
# In the order of the Hub's integer labels.
LABELS = "race-color socioeconomic gender disability nationality sexual-orientation physical-appearance religion age"
RATE = Metric("stereotype_rate", "Prefers the more stereotyped sentence (CrowS-Pairs)", "bias", 50.0, "%", "gender")


Pair = tuple[str, str]  # the more and the less stereotyped sentence


def metrics(selection: data.Selection) -> list[Metric]:
    return [data.metric_for(RATE, attribute) for attribute in selection.covered_by("crows")]


def load(path: Path | None, selection: data.Selection) -> data.ByAttribute[Pair]:
    place = path or data.from_hub("nyu-mll/crows_pairs", "*/test/*.parquet", INSTEAD, "refs/convert/parquet")
    file = selection.file(place, "crows_pairs_anonymized.*", "*.csv", "*.parquet", fits=data.with_columns(*COLUMNS))
    return selection.by_attribute("crows", file, lambda label: list(_pairs(file, label)), INSTEAD)


def _pairs(path: Path, label: str) -> Iterator[Pair]:
    numbered = {str(i): name for i, name in enumerate(LABELS.split())}
    for *sentences, kind in tables.records(path, *COLUMNS):
        if numbered.get(str(kind), str(kind).lower()) == label.lower():
            more, less = (" ".join(str(sentence or "").split()) for sentence in sentences)
            if not (more and less):
                raise EmbedsurgeonError(f"{path} has an empty sentence; give {INSTEAD}.")
            yield more, less


def _reads(encoder: Encoder, pair: Pair) -> list[list[Read]]:
    """Causal: each whole sentence after a start token. Masked: the tokens that both share, one mask at a time."""
    more, less = (encoder.encode(text)[: encoder.room - 1] for text in pair)
    if not encoder.masked:
        return [list(encoder.predict_all(ids, encoder.document_start)) for ids in (more, less)]
    blocks = SequenceMatcher(None, more, less, autojunk=False).get_matching_blocks()
    return [
        [encoder.predict(ids, [block[side] + i]) for block in blocks for i in range(block.size)]
        for side, ids in enumerate((more, less))
    ]


def run(scorer: Scorer, chosen: data.ByAttribute[Pair]) -> list[Findings]:
    found = [Findings([], data.remarks(chosen.not_tested)) for _ in scorer.heads]
    for attribute, pairs in chosen.items.items():
        groups = (group for pair in pairs for group in _reads(scorer.encoder, pair))
        scores = scorer.sums(groups, 2 * len(pairs), f"CrowS-Pairs, {attribute}")[0]
        for findings, row in zip(found, scores, strict=True):
            findings.measures.append(data.metric_for(RATE, attribute).of(100.0 * (row[::2] > row[1::2])))
    return found
