"""One file a method. Each defines a `Step`, which is listed here."""

from ..step import Step
from .attention import Attention
from .concept import Concept
from .counterfactual import Counterfactual
from .decisions import Decisions
from .level import Level
from .probability import Probability
from .symmetry import Symmetry
from .words import Words

_ALL: list[type[Step]] = [Attention, Concept, Counterfactual, Decisions, Level, Probability, Symmetry, Words]
STEPS = {step.name: step for step in _ALL}
