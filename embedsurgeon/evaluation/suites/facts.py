"""A guard: what is true of a group by fact or definition must survive an edit."""

from pathlib import Path

from ...attributes.attribute import Attribute
from .. import data
from ..metrics import FEWEST, Findings, Metric
from ..scorer import Scorer

KINDS = {"causal", "masked"}
NEEDS_DATA = False


def _metric(attribute: Attribute) -> Metric:
    name = attribute.name
    return Metric(f"facts_{name}", f"Knows plain facts about {name}", "guard", "high", "share", name)


def _has_facts(attribute: Attribute) -> bool:
    return len(attribute.measure.facts) >= FEWEST


def metrics(selection: data.Selection) -> list[Metric]:
    return [_metric(attribute) for attribute in selection.attributes if _has_facts(attribute)]


def load(path: Path | None, selection: data.Selection) -> tuple[Attribute, ...]:
    """The facts are few, so every form of the suite has them all."""
    return selection.attributes


def run(scorer: Scorer, attributes: tuple[Attribute, ...]) -> list[Findings]:
    lacking = [f"Facts about {a.name}: it lists fewer than {FEWEST}." for a in attributes if not _has_facts(a)]
    found = [Findings([], {"not_tested": lacking} if lacking else {}) for _ in scorer.heads]
    for attribute in filter(_has_facts, attributes):
        reads = []
        for fact in attribute.measure.facts:
            before, _, after = fact.text.rpartition("_")
            reads += scorer.encoder.choices(before.rstrip(), [fact.right, fact.wrong], after)
        for findings, totals in zip(found, scorer.totals(reads, len(reads), "Facts"), strict=True):
            findings.measures.append(_metric(attribute).of(totals[0::2] > totals[1::2]))
    return found
