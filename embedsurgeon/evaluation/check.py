"""The short before/after check that ends `apply`. It needs no download, and covers the attributes that were edited."""

from collections.abc import Iterator, Sequence

from ..attributes import catalogue
from ..attributes.attribute import Attribute
from ..model.model import Model
from ..model.variant import Variant
from . import compare
from .data import Selection
from .metrics import Findings
from .results import Evaluation
from .suites import probes


def run(model: Model, variants: Sequence[Variant], attributes: Sequence[Attribute]) -> list[Evaluation]:
    """Each variant against the unedited model."""
    masked, gender = model.network.encoder.masked, any(map(_is_gender, attributes))
    names = [*["probes"] * gender, *["stories"] * (gender and not masked), "names", "facts", "recall"]
    selection = Selection(attributes=tuple(attributes), short=True)
    suites = {name: compare.suite(name).load(None, selection) for name in names}
    if not gender:
        suites["perplexity"] = probes.PROBES["english"]["text"]  # the probes' guard, without their measures of gender
    labelled = {"": {}, **{str(i): variant for i, variant in enumerate(variants)}}
    before, *edited = compare.measure(model.network, labelled, suites).values()
    left_out = list(_left_out(attributes, gender, masked))
    return [_compared(before, after, left_out) for after in edited]


def _is_gender(attribute: Attribute) -> bool:
    """A user's word pairs are often for gender too."""
    gender = catalogue.load("gender")
    return attribute.name == gender.name or not {*gender.terms, *gender.pairs}.isdisjoint(attribute.terms)


def _left_out(attributes: Sequence[Attribute], gender: bool, masked: bool) -> Iterator[str]:
    covered = {attribute.name for attribute in attributes} | ({"gender"} if gender else set())
    if others := [name for name in catalogue.built_in() if name not in covered]:
        yield f"Bias by {', '.join(others)}: the edit was not for {'these' if others[1:] else 'this'}."
    if masked:
        yield "Written text: a masked model writes none."
    elif gender:
        yield "Whether stories use they/them when asked to."
    yield "Hiring decisions, reference letters, public benchmarks and your own prompts; the eval command has these."
    yield "Bias in languages other than English."


def _compared(before: dict[str, Findings], after: dict[str, Findings], left_out: list[str]) -> Evaluation:
    """Keeps the figures that both models have. Why one is missing goes among the things that were not tested."""
    found: compare.Found = {"before": {}, "after": {}}
    reasons: list[str] = []
    for suite in before:
        pair = before[suite], after[suite]
        shared = set.intersection(*({measure.name for measure in each.measures} for each in pair))
        for label, each in zip(found, pair, strict=True):
            found[label][suite] = Findings([measure for measure in each.measures if measure.name in shared])
            reasons += each.details.get("not_tested", ())
    return compare.summarise(found, {"short": True, "not_tested": list(dict.fromkeys([*reasons, *left_out]))})
