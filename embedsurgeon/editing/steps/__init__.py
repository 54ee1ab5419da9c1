"""One file a method. Each defines a `Step`, which is listed here."""

from ..step import Step
from .attention import Attention
from .concept import Concept
from .counterfactual import Counterfactual
from .probability import Probability
from .symmetry import Symmetry

_ALL: list[type[Step]] = [Attention, Concept, Counterfactual, Probability, Symmetry]
STEPS = {step.name: step for step in _ALL}
