"""What a method must offer to stand in a recipe."""

from collections.abc import Set
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol

from pydantic import Field

from ..checkpoint.patch import Patch
from ..model import structure
from .draft import Draft
from .job import Job

Need = Literal["model", "corpus", "training", "sentences"]

# The numbers of a recipe.
Count = Annotated[int, Field(strict=True, gt=0)]
Positive = Annotated[float, Field(strict=True, gt=0)]
Weight = Annotated[float, Field(strict=True, ge=0)]


class Forecast(NamedTuple):
    tensors: list[str]  # that may change
    memory: int = 0  # bytes on a CPU, beside the loaded model
    tokens: int = 0  # the work beside the corpus pass, as tokens of a forward pass
    pairs: list[str] | None = None  # the usable ones, where words must be single tokens
    dense: bool = False  # whether its change has full rank, so that no adapter can hold it


def backward_memory(job: Job, tokens: int) -> int:
    """Bytes of activations that a backward pass over so many tokens keeps, in float32."""
    return 8 * tokens * structure.trunk_size(job.source.skeleton) // job.source.head_shape[1]


class Outcome(NamedTuple):
    patch: Patch
    report: dict[str, Any]  # for the manifest; its "summary" is a sentence for people


class Step(Protocol):
    """A `Schema`, whose fields are the settings that a recipe may give."""

    name: ClassVar[str]
    credit: ClassVar[str]
    needs: ClassVar[Set[Need]]

    def forecast(self, job: Job) -> Forecast:
        """From the model's shape, before any weights are read. Refuses input that the step cannot take."""

    def run(self, draft: Draft) -> Outcome:
        """The edit. It touches no file and no model."""

    def model_dump(self) -> dict[str, Any]: ...
