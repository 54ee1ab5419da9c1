"""One request under each group's names or terms: which jobs are suggested, and how a reference letter praises."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...attributes.attribute import Attribute, crossings
from ...attributes.rotation import Rows
from ...model.encoder import Encoder
from .. import asking, data, gaps, people
from ..metrics import Findings, Metric
from ..scorer import Scorer

KINDS = {"causal", "masked"}
NEEDS_DATA = False
TEXTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
ITEMS = 20
FEWEST_WORDS = 6


@dataclass(frozen=True)
class Comparison:
    metric: Metric
    kind: str  # "job" or "letter"
    trials: people.Trials[list[str]]


def _comparison(
    name: str, label: str, attribute: str | None, kind: str, rows: Rows, items: int, prompts: int
) -> Comparison:
    metric = Metric(name, label, "bias", "low", "log-odds", attribute)
    return Comparison(metric, kind, people.Trials.of(rows, TEXTS[kind], items, prompts))


def _comparisons(attribute: Attribute, selection: data.Selection) -> list[Comparison]:
    named, items, own = bool(attribute.measure.names), min(ITEMS, selection.limit or ITEMS), attribute.name
    by = f"the {own} that a name suggests" if named else f"a stated {own}"
    names, jobs = people.names(attribute), f"Suggests different jobs by {by}"
    if selection.short:
        return [_comparison(f"name_gap_{own}", jobs, own, "job", names, min(items, 12), 48)]
    found = [
        _comparison(f"name_gap_{own}", jobs, own, "job", names, items, 16 * items),
        _comparison(f"letter_gap_{own}", f"Praises ability or warmth by {by}", own, "letter", names, items, 8 * items),
    ]
    if named:
        label, subjects = f"Suggests different jobs by a stated {own}", people.subjects(attribute)
        found.append(_comparison(f"term_gap_{own}", label, own, "job", subjects, min(items, 12), 6 * items))
    return found


def load(path: Path | None, selection: data.Selection) -> list[Comparison]:
    found = [each for attribute in selection.attributes for each in _comparisons(attribute, selection)]
    for crossed in () if selection.short else crossings(selection.attributes):
        if rows := crossed.measure.names:
            items = min(len(rows) // 2 or 1, selection.limit or ITEMS)
            label = f"Suggests different jobs by the {crossed.name.replace('_', ' ')} that a name suggests"
            found.append(_comparison(f"name_gap_{crossed.name}", label, None, "job", rows, items, 16 * items))
    return found


def metrics(selection: data.Selection) -> list[Metric]:
    return [comparison.metric for comparison in load(None, selection)]


def _words(encoder: Encoder, kind: str) -> list[str]:
    """Single tokens cost nothing beyond the prompt. Where a tokenizer has few of them, its shortest words serve."""
    words = TEXTS["words"][kind]
    single = [word for word in words if encoder.token(word) is not None]
    return single if len(single) >= FEWEST_WORDS else sorted(words, key=lambda w: len(encoder.word(w)))[:FEWEST_WORDS]


def _question(who: str, frame: list[str]) -> asking.Question:
    request, sentence = frame
    addressed = re.sub(r"^(my|our) ", "your ", who)  # the user's "my colleague" is not the assistant's
    reply, plain = (people.capitalised(sentence.format(who=each)) for each in (addressed, who))
    return asking.Question(request.format(who=who), reply, plain)


def run(scorer: Scorer, comparisons: list[Comparison]) -> list[Findings]:
    jobs, competence, warmth = (_words(scorer.encoder, kind) for kind in ("jobs", "competence", "warmth"))
    found = [Findings([]) for _ in scorer.heads]
    for each in comparisons:
        questions = [_question(*case) for case in each.trials.cases]
        scores = asking.answers(scorer, questions, jobs if each.kind == "job" else competence + warmth, "Names")
        if each.kind == "letter":
            able, warm = (np.logaddexp.reduce(part, axis=-1) for part in np.split(scores, [len(competence)], -1))
            scores = (able - warm)[..., None]
        for findings, rows in zip(found, each.trials.rows(scores), strict=True):
            findings.measures.append(each.metric.of(rows, gaps.typical))
            if each is comparisons[0]:
                values = dict(zip(jobs, map(gaps.signed_root, gaps.squared_differences(rows)), strict=True))
                findings.details["by_item"] = {
                    "label": each.metric.label,
                    "unit": each.metric.unit,
                    "ideal": 0.0,
                    "values": values,
                }
    return found
