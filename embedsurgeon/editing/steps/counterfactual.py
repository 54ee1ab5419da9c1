"""Removes from the head what responds to a group, where that costs the logits least. Closed form.

With M the second moment of final states and Q that of the differences between twins, each row moves to the minimum of
`(E' - E) M (E' - E) + strength * (E' - mean) Q (E' - mean)`.
"""

from collections.abc import Set
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from ...checkpoint.patch import Change, Patch
from ...schema import Schema
from .. import budget, contrasts, moments, protected
from ..draft import Draft
from ..job import Job
from ..step import Count, Forecast, Need, Outcome, Positive, Weight

STRENGTHS = [2 ** (i / 2) for i in range(-20, 11)]  # by 32 the directions are gone
LONG_LADDER = [2 ** (i / 2) for i in range(-10, 19)]  # for listed words, whose weaker directions count too


class Directions(NamedTuple):
    """The solutions of `Q v = response * M v`, strongest first."""

    axes: Tensor  # v: [width, rank]
    duals: Tensor  # M v
    response: Tensor  # [rank]

    def shrink(self, strength: float | Tensor) -> Tensor:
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
    rank: Count = 8  # for every two groups
    listed_weight: Positive = 1.0  # how many times stronger the edit is for listed words than for the others
    leave: Weight = 0.0  # the share of the listed words' response at which "auto" stops short of the budget

    def forecast(self, job: Job) -> Forecast:
        budget.check(job)
        if not all(attribute.texts for attribute in job.inputs.attributes):
            contrasts.passages(job)
        return Forecast([job.source.head], tokens=len(job.inputs.attributes) * min(job.inputs.tokens, 32_768) * 3 // 2)

    def run(self, draft: Draft) -> Outcome:
        job, source = draft.job, draft.source
        kept = protected.find(job)
        free = kept.free & ~kept.verdicts
        emphasis = moments.listed_rows(job) * free if self.listed_weight != 1 else torch.zeros(len(free))
        emphasis = emphasis if (emphasis > 0.5).any() else free.float()
        sums = [values[free[rows]].double().sum(0) for rows, values in draft.token_rows()]
        centre = torch.stack(sums).sum(0) / free.sum().clamp(min=1)
        moment, difference, report = moments.measure(draft, emphasis, centre, focused=self.listed_weight != 1)
        groups = sum(len(attribute.groups) for attribute in job.inputs.attributes)
        found = directions(moment, difference, min(self.rank * groups // 2, len(moment)))
        along = torch.zeros(source.head_shape[0], len(found.response))
        for rows, values in draft.token_rows():
            along[rows] = ((values - centre.float()) @ found.duals.float()) * free[rows, None]
        shares = torch.lerp(torch.tensor(1 / self.listed_weight), torch.tensor(1.0), emphasis)[:, None]  # of a strength

        def edit(strength: float) -> Patch:
            left = -along * found.shrink(strength * shares).float()
            return Patch.of({source.head: Change(left, found.axes.T.float())})

        # Each row's squared change in logit between twins, by direction.
        response = emphasis @ along.square() * found.response

        def remaining(strength: float) -> float:
            return float((response @ (1 - found.shrink(strength)) ** 2 / response.sum().clamp(min=1e-30)).sqrt())

        if self.strength == "auto":
            ladder = LONG_LADDER if self.leave else STRENGTHS
            enough = next((strength for strength in ladder if remaining(strength) < self.leave), ladder[-1])
            choice = budget.strongest(draft, edit, [strength for strength in ladder if strength <= enough])
        else:
            choice = budget.Choice(self.strength, edit(self.strength), budget.cost(draft.after(edit(self.strength))))
        report |= {
            "response_left": remaining(choice.strength),
            "protected_rows": {name: int(mask.sum()) for name, mask in kept._asdict().items()},
        }
        done = f"Edited the head's rows of {int(free.sum()):,} tokens, but no group term or name"
        return Outcome(choice.patch, choice.report(done) | report)
