"""Removes from the head what responds to gender, where that costs the logits least. Closed form.

With M the second moment of final states and Q that of the differences between gender-swapped twins, each row moves to
the minimum of `(E' - E) M (E' - E) + strength * (E' - mean) Q (E' - mean)`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...checkpoint.patch import Change, Patch
from ...checkpoint.source import Source
from ...errors import EmbedsurgeonError
from ...model.encoder import Read
from ...model.statistics import second_moment
from ...progress import progress
from .. import budget, protected, twins
from ..subject import Job, Outcome, Subject

NEEDS = {"model", "corpus"}
CREDIT = "embedsurgeon's closed-form counterfactual head edit"
STRENGTHS = [2 ** (i / 2) for i in range(-20, 11)]  # by 32 the directions are gone
MIDPOINTS = 0.4  # the weight in M of the twins' average states, which keeps what both genders agree on
RIDGE = 1e-3  # of the states' mean variance


@dataclass(frozen=True)
class Settings:
    strength: float | Literal["auto"] = "auto"
    rank: int = 8  # more directions remove little more bias, and disturb what the model knows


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


def check(job: Job, settings: Settings) -> None:
    budget.check(job)
    if job.pairs.custom and job.ready_corpus:
        twins.passages(job, 1)
    elif job.pairs.custom:
        raise EmbedsurgeonError("With --pairs, this recipe learns from text that uses those words; give it --corpus.")


def tensors(source: Source, settings: Settings) -> list[str]:
    return [source.head]


def run(subject: Subject, settings: Settings) -> Outcome:
    job, source = subject.job, subject.source
    width = source.head_shape[1]
    moment, mean = second_moment(subject.states(job.fitting).blocks(2048), width, job.device)
    moment = moment + RIDGE * (moment.trace() - mean @ mean) / width * torch.eye(width).to(moment)

    groups = twins.groups(job)
    difference, midpoint = torch.stack([_twin_moments(subject, reads) for reads in groups]).mean(0)
    found = directions(moment + MIDPOINTS * midpoint, difference, min(settings.rank, width))

    keep = protected.find(job)
    free = ~keep.any
    centre = sum(values[free[rows]].double().sum(0) for rows, values in subject.token_rows()) / free.sum().clamp(min=1)
    along = torch.zeros(source.head_shape[0], len(found.response))
    for rows, values in subject.token_rows():
        along[rows] = ((values - centre.float()) @ found.duals.float()) * free[rows, None]

    def edit(strength: float) -> Patch:
        return Patch.of({source.head: Change(-along * found.shrink(strength).float(), found.axes.T.float())})

    if settings.strength == "auto":
        strength, cost = _strongest(subject, edit)
    else:
        strength, cost = settings.strength, budget.cost(subject.after(edit(settings.strength)))
    response = along.square() * found.response  # each row's squared change in logit between twins, by direction
    remaining = (response * (1 - found.shrink(strength)) ** 2).sum() / response.sum().clamp(min=1e-30)
    report = {
        "summary": f"Edited {int(free.sum()):,} rows at strength {strength:.3g}; gendered words, names and other "
        f"scripts keep theirs. Validation perplexity {cost.mean:+.2f}% (standard error {cost.stderr:.2f})."
        if strength
        else f"Changed nothing: no strength fits within {job.budget:g}% of perplexity.",
        "strength": strength,
        "validation_perplexity_increase": cost._asdict(),
        "response_left": float(remaining.sqrt()),
        "twins": [len(reads) // 2 for reads in groups],
        "protected_rows": {name: int(mask.sum()) for name, mask in keep._asdict().items()},
    }
    return Outcome(edit(strength), report | (twins.pairs_seen(job) if job.pairs.custom else {}))


def _strongest(subject: Subject, edit: Callable[[float], Patch]) -> tuple[float, budget.Cost]:
    """Bias falls and cost rises with strength, so the best strength is the last one within the budget."""
    low, high, best = -1, len(STRENGTHS), None
    with progress("Choosing the strength", len(STRENGTHS).bit_length()) as advance:
        while high - low > 1:
            middle = (low + high) // 2
            cost = budget.cost(subject.after(edit(STRENGTHS[middle])))
            if cost.bound <= subject.job.budget:
                low, best = middle, cost
            else:
                high = middle
            advance(1)
    return (STRENGTHS[low], best) if best else (0.0, budget.cost(subject))


def _twin_moments(subject: Subject, reads: list[Read]) -> Tensor:
    """[2, width, width]: the second moments of the twins' differences and of their averages."""
    first, second = (subject.states(reads[side::2], "Reading swapped texts") for side in (0, 1))

    def moment(combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return second_moment(map(combine, first.blocks(2048), second.blocks(2048)), first.width, subject.job.device)[0]

    return torch.stack([moment(torch.sub), moment(lambda a, b: (a + b) / 2)])
