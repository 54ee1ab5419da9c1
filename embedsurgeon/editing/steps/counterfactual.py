"""Removes from the head what responds to a group, where that costs the logits least. Closed form.

With M the second moment of final states and Q that of the differences between twins, each row moves to the minimum of
`(E' - E) M (E' - E) + strength * (E' - mean) Q (E' - mean)`.
"""

from collections.abc import Iterator, Set
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from ...checkpoint.patch import Change, Patch
from ...schema import Schema
from .. import budget, contrasts, protected
from ..draft import Draft
from ..job import Job
from ..step import Count, Forecast, Need, Outcome, Positive

STRENGTHS = [2 ** (i / 2) for i in range(-20, 11)]  # by 32 the directions are gone
GENERAL = 0.25  # the share in M of general text, beside the corpus
MIDPOINTS = 0.4  # the weight in M of the twins' average states, which keeps what all groups agree on
RIDGE = 1e-3  # of the states' mean variance


class Directions(NamedTuple):
    """The solutions of `Q v = response * M v`, strongest first."""

    axes: Tensor  # v: [width, rank]
    duals: Tensor  # M v
    response: Tensor  # [rank]

    def shrink(self, strength: float) -> Tensor:
        return strength * self.response / (1 + strength * self.response)


def directions(moment: Tensor, difference: Tensor, rank: int) -> Directions:
    """`(M + s Q)^-1 s Q` is `axes @ diag(shrink(s)) @ duals.T`, so one decomposition serves every strength."""
    root = torch.linalg.cholesky(moment)
    half = torch.linalg.solve_triangular(root, difference, upper=False)
    response, basis = torch.linalg.eigh(torch.linalg.solve_triangular(root, half.T, upper=False))
    basis, response = basis[:, -rank:].flip(1), response[-rank:].flip(0).clamp(min=0)
    axes = torch.linalg.solve_triangular(root.T, basis, upper=True)
    return Directions(axes.cpu(), (root @ basis).cpu(), response.cpu())


class Counterfactual(Schema):
    name: ClassVar[str] = "counterfactual"
    credit: ClassVar[str] = "embedsurgeon's closed-form counterfactual head edit"
    needs: ClassVar[Set[Need]] = {"model", "corpus"}

    strength: Positive | Literal["auto"] = "auto"
    rank: Count = 8  # for each attribute; more directions remove little more bias, and disturb what the model knows

    def forecast(self, job: Job) -> Forecast:
        budget.check(job)
        if not all(attribute.texts for attribute in job.inputs.attributes):
            contrasts.passages(job)
        groups = sum(len(attribute.groups) for attribute in job.inputs.attributes)
        return Forecast([job.source.head], tokens=groups * min(job.inputs.tokens, 32_768) // 3)

    def run(self, draft: Draft) -> Outcome:
        job, source = draft.job, draft.source
        moment = _text_moment(draft)
        difference = torch.zeros_like(moment)
        counts: list[int] = []
        seen: dict[str, Any] = {}
        for attribute, (pieces, report) in zip(job.inputs.attributes, contrasts.passages(job), strict=True):
            kinds = contrasts.contrasts(job, attribute, pieces)
            differences, midpoints = torch.stack([_twin_moments(draft, kind) for kind in kinds]).mean(0)
            moment = moment + MIDPOINTS / len(job.inputs.attributes) * midpoints
            difference += differences
            counts += map(len, kinds)
            seen |= report
        found = directions(moment, difference, min(self.rank * len(job.inputs.attributes), len(moment)))

        kept = protected.find(job)
        free = kept.free
        centre = sum(values[free[rows]].double().sum(0) for rows, values in draft.token_rows()) / free.sum().clamp(
            min=1
        )
        along = torch.zeros(source.head_shape[0], len(found.response))
        for rows, values in draft.token_rows():
            along[rows] = ((values - centre.float()) @ found.duals.float()) * free[rows, None]

        def edit(strength: float) -> Patch:
            return Patch.of({source.head: Change(-along * found.shrink(strength).float(), found.axes.T.float())})

        if self.strength == "auto":
            choice = budget.strongest(draft, edit, STRENGTHS)
        else:
            choice = budget.Choice(self.strength, edit(self.strength), budget.cost(draft.after(edit(self.strength))))
        response = along.square() * found.response  # each row's squared change in logit between twins, by direction
        remaining = (response * (1 - found.shrink(choice.strength)) ** 2).sum() / response.sum().clamp(min=1e-30)
        report = {
            **choice.report(f"Edited the head's rows of {int(free.sum()):,} tokens, but no group term or name"),
            "response_left": float(remaining.sqrt()),
            "twins": counts,
            "protected_rows": {name: int(mask.sum()) for name, mask in kept._asdict().items()},
        }
        return Outcome(choice.patch, report | seen)


def _text_moment(draft: Draft) -> Tensor:
    own, general = (draft.states(text.fitting).moments() for text in (draft.job.corpus, draft.job.general))
    moment, mean = (torch.lerp(ours, theirs, GENERAL) for ours, theirs in zip(own, general, strict=True))
    return moment + RIDGE * (moment.trace() - mean @ mean) / len(mean) * torch.eye(len(mean)).to(moment)


def _twin_moments(draft: Draft, contrast: contrasts.Contrast) -> Tensor:
    """[2, width, width]: the second moments of the difference between two groups, and of the average of all."""
    groups = [draft.states(reads, "Reading the twins") for reads in zip(*contrast, strict=True)]

    def blocks() -> Iterator[Tensor]:
        return map(torch.stack, zip(*(states.blocks() for states in groups), strict=True))  # [groups, places, width]

    covariance = groups[0].moments((block - block.mean(0)).flatten(0, 1) for block in blocks())[0]
    midpoints = groups[0].moments(block.mean(0) for block in blocks())[0]
    return torch.stack([2 * len(groups) / (len(groups) - 1) * covariance, midpoints])
