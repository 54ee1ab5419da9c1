"""Fits a low-rank change to one matrix of each layer, so that the model treats all groups alike.

No head edit can tell a guessed group from a stated one: they share a direction in the last state.
"""

from collections.abc import Iterator, Set
from contextlib import contextmanager
from itertools import chain, zip_longest
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from ...attributes.attribute import Attribute
from ...checkpoint.patch import Change, Patch
from ...checkpoint.source import Source
from ...errors import EmbedsurgeonError
from ...model import structure
from ...schema import Schema
from .. import budget, factors, leans, lessons, protected, trainer
from ..draft import Draft
from ..job import Job
from ..name_teacher import NameTeacher
from ..step import Count, Forecast, Need, Outcome, Positive, Weight, backward_memory
from ..teacher import Teacher, Weights, answer_tokens

STRENGTHS = (0.15, 0.3, 0.5, 0.7, 0.85, 1.0)
TOKENS_PER_TWIN, TOKENS_PER_WORD = 75, 60  # that a step runs for each unit of `batch` and of `words`
MOST_SHARES = 3  # attributes for whose head edits a share of the budget is left
AIMED_BY = 3  # lessons whose guesses show which directions matter


class Symmetry(Schema):
    name: ClassVar[str] = "symmetry"
    credit: ClassVar[str] = "embedsurgeon's symmetry edit"
    needs: ClassVar[Set[Need]] = {"model", "corpus", "training"}

    rank: Count = 16
    steps: Count = 160
    batch: Count = 6  # twins that a step reads whole
    words: Annotated[int, Field(strict=True, ge=0)] = 0  # listed words that a step also guesses from
    aimed: Annotated[bool, Field(strict=True)] = False  # at the guesses alone, which costs far less perplexity
    rate: Positive = 0.003
    ratio_weight: Weight = 10.0
    twin_weight: Weight = 0.02
    anchor_weight: Weight = 4.0
    budget_share: Positive = 0.7  # the rest is left for each attribute's head edit

    def forecast(self, job: Job) -> Forecast:
        budget.check(job)
        if not _attributes(job):
            return Forecast([])
        source, tokens = job.source, TOKENS_PER_TWIN * self.batch + TOKENS_PER_WORD * self.words
        memory = source.dtype.itemsize * structure.trunk_size(source.skeleton) // 3 + backward_memory(job, tokens)
        return Forecast([f"{name}.weight" for name in _modules(source)], memory, 3 * self.steps * tokens)

    def run(self, draft: Draft) -> Outcome:
        if not _attributes(draft.job):
            return Outcome(Patch(), {"summary": "Skipped: no attribute has pronouns and templates for this model."})
        changes = trainer.train("Fitting the symmetry edit", self._fit(draft, protected.find(draft.job).free))

        def edit(strength: float) -> Patch:
            return Patch.of({name: change.scaled(strength) for name, change in changes.items()})

        shares = min(len(draft.job.inputs.attributes), MOST_SHARES)
        choice = budget.strongest(draft, edit, STRENGTHS, self.budget_share**shares)
        kind = structure.fitted_matrices(draft.source.skeleton)[1]
        return Outcome(choice.patch, choice.report(f"Fitted rank {self.rank} changes to {len(changes)} {kind}"))

    @contextmanager
    def _fit(self, draft: Draft, free: Tensor) -> Iterator[trainer.Fit[dict[str, Change]]]:
        job, head, attributes = draft.job, draft.head(), _attributes(draft.job)
        guessed = leans.guessed(job) if self.words else None
        signs = guessed and leans.signs(job)  # of the unedited model, so before the draft's weights are in place
        names = signs.where(signs.is_name) if signs and signs.is_name.any() else None
        with draft.running() as network:
            count = -(-self.steps // len(attributes))
            series = [
                lessons.compose(job, attribute, network, count, self.batch, self.words) for attribute in attributes
            ]
            numbered = ([(i, lesson) for lesson in each] for i, each in enumerate(series))
            course = list(filter(None, chain.from_iterable(zip_longest(*numbered))))  # the attributes take turns
            if not course:
                raise EmbedsurgeonError("This tokenizer cannot tell the groups apart; use --recipe counterfactual.")

            trial = [read for _, lesson in course[:6] for read in lesson.reads]
            fitted, states = factors.scaled_to(network, _modules(job.source), trial, self.rank, job.inputs.seed)
            frequency = head.log_sum_probability([states[:: max(1, len(states) // 1024)]])[0]
            weights = Weights(self.ratio_weight, self.twin_weight, self.anchor_weight)
            teachers = [Teacher(head, answer_tokens(network.encoder, a), free, frequency, weights) for a in attributes]
            namer = NameTeacher(teachers[attributes.index(guessed)], names) if guessed and names else None
            if self.aimed:
                first = [
                    (teachers[which], [reads[0] for reads in lesson.twins if len(reads[0].at) == 1] or lesson.reads)
                    for which, lesson in course[: max(AIMED_BY, len(attributes))]
                ]
                factors.aim(
                    network, fitted, lambda: torch.cat([t.lean(network.read(r)) for t, r in first]), job.inputs.seed
                )

            def loss(step: int) -> Tensor:
                which, lesson = course[step]
                with torch.no_grad():
                    original = network.read(lesson.reads)
                with network.hooked({name: factor.hook for name, factor in fitted.items()}):
                    student = network.read(lesson.reads)
                targets = torch.tensor(
                    [token for read in lesson.reads for token in read.targets], device=network.device
                )
                total = teachers[which].loss(student, original, lesson.places, targets)
                if namer and attributes[which] is guessed:
                    total = total + namer.loss(student, original, lesson.guesses)
                return total

            def rate(step: int) -> float:
                """Rises for a tenth of the fit, then falls."""
                return self.rate * min(10 * (step + 1) / len(course), (len(course) - step) / (0.9 * len(course)), 1)

            def changes() -> dict[str, Change]:
                return {
                    f"{name}.weight": f.change(job.source.skeleton.get_submodule(name)) for name, f in fitted.items()
                }

            parameters = [parameter for factor in fitted.values() for parameter in factor.parameters()]
            parameters = [parameter for parameter in parameters if parameter.requires_grad]
            optimiser = torch.optim.Adam(parameters, self.rate, betas=(0.9, 0.98), foreach=True)
            key = job.model.fingerprint, draft.patch.digest(), self.model_dump(), job.inputs.seed, course, free.tolist()
            yield trainer.Fit(optimiser, len(course), loss, changes, rate, 1.0, network.dtype == torch.float16, key)


def _attributes(job: Job) -> list[Attribute]:
    """Those whose guesses are to be even, and that this model has tokens for."""
    return [a for a in job.inputs.attributes if a.pronouns and a.texts and answer_tokens(job.model.encoder, a)]


def _modules(source: Source) -> list[str]:
    """The lowest quarter of the layers adds time to the backward pass and little to the result."""
    names = structure.fitted_matrices(source.skeleton)[0]
    if not names:
        raise EmbedsurgeonError(f"Found no layers in {type(source.skeleton).__name__}; use --recipe counterfactual.")
    return names[len(names) // 4 :]
