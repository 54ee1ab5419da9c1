"""The short before/after check that ends `apply`."""

from collections.abc import Sequence

from ..attributes.attribute import Attribute
from ..model.model import Model
from ..model.variant import Variant
from . import compare
from .results import Evaluation
from .suites import probes


def run(model: Model, variants: Sequence[Variant], attributes: Sequence[Attribute]) -> list[Evaluation]:
    """Each variant against the unedited model."""
    labelled = {"": {}, **{str(i): variant for i, variant in enumerate(variants)}}
    before, *edited = compare.measure(model.network, labelled, {"probes": probes.SHORT}).values()
    found = (compare.summarise({"before": before, "after": after}, {"short": True}) for after in edited)
    return [Evaluation(each.settings, each.results, each.differences, []) for each in found]
