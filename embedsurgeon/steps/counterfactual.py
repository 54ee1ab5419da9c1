"""Removes from the head what responds to gender, where that costs the logits least. Closed form.

With M the second moment of final states and Q that of the differences between gender-swapped twins, each row moves to
the minimum of `(E' - E) M (E' - E) + strength * (E' - mean) Q (E' - mean)`.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..checkpoint.source import Source
from ..errors import EmbedsurgeonError
from ..lexicon import rewrite
from ..measure.encoder import Read
from ..measure.packing import Ids
from ..measure.statistics import second_moment
from ..patch import Change, Patch
from ..progress import progress
from . import budget, protected, texts
from .subject import Job, Outcome, Subject

NEEDS = {"model", "corpus"}
CREDIT = "embedsurgeon's closed-form counterfactual head edit"
STRENGTHS = [2 ** (i / 2) for i in range(-20, 11)]  # by 32 the directions are gone
MIDPOINTS = 0.4  # the weight in M of the twins' average states, which keeps what both genders agree on
RIDGE = 1e-3  # of the states' mean variance
TWIN_LENGTH = 56  # tokens of a passage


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


def swapper(job: Job) -> Callable[[str], str]:
    return rewrite.swapper(job.pairs.words) if job.pairs.sha256 else rewrite.swap


def check(job: Job, settings: Settings) -> None:
    budget.check(job)
    if job.pairs.sha256 and job.given_corpus:
        _passage_twins(job, job.corpus.windows[: job.cut], 1, random.Random(0))
    elif job.pairs.sha256:
        raise EmbedsurgeonError("With --pairs, this recipe learns from text that uses those words; give it --corpus.")


def tensors(source: Source, settings: Settings) -> list[str]:
    return [source.head]


def run(subject: Subject, settings: Settings) -> Outcome:
    job, source = subject.job, subject.source
    width, cut, rng = source.head_shape[1], job.cut, random.Random(job.seed)
    moment, mean = second_moment(subject.states(job.fitting).blocks(2048), width, job.device)
    moment = moment + RIDGE * (moment.trace() - mean @ mean) / width * torch.eye(width).to(moment)

    count = max(8, min(96, job.tokens // 340))
    groups = _twins(job, job.corpus.windows[:cut], count, rng)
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
    return Outcome(edit(strength), report | (_pairs_seen(job) if job.pairs.sha256 else {}))


def _pairs_seen(job: Job) -> dict[str, Any]:
    text = " ".join(map(job.source.encoder.decode, job.corpus.windows[: min(job.cut, 1024)]))
    seen = {"/".join(pair): rewrite.swapper([pair])(text) != text for pair in job.pairs.words}
    skipped = {label: "not in the corpus sample" for label, found in seen.items() if not found}
    return {"used": [label for label, found in seen.items() if found], "skipped": skipped}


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


def _passage_twins(job: Job, windows: list[Ids], count: int, rng: random.Random) -> list[tuple[str, str]]:
    """Pieces of the corpus that hold a swapped word, each beside its twin."""
    encoder, swap = job.source.encoder, swapper(job)
    pieces = (encoder.decode(ids[i : i + TWIN_LENGTH]) for ids in windows for i in range(0, len(ids), TWIN_LENGTH))
    twins = list(islice(((text, twin) for text in pieces if (twin := swap(text)) != text), count))
    if job.pairs.sha256 and not twins:
        raise EmbedsurgeonError(
            "No usable pair: none of the pairs' words occurs in the corpus; give text that uses them."
        )
    return twins


def _twins(job: Job, windows: list[Ids], count: int, rng: random.Random) -> list[list[Read]]:
    """Groups of equal weight. In each, a read is followed by its twin's."""
    encoder, own = job.source.encoder, bool(job.pairs.sha256)

    def reads(
        pairs: list[tuple[str, str]], last_only: bool, start: Callable[[], Ids] = lambda: encoder.start
    ) -> list[Read]:
        return [read for pair in pairs for read in texts.twin_reads(encoder, pair, start(), rng, last_only)]

    passages = _passage_twins(job, windows, 3 * count if own else count, rng)
    groups = [reads(passages, False)]
    if not own:
        told = texts.sentences("gendered", rng)
        stories = [f"{next(told)} {next(told)}" for _ in range(count)]
        whole = [text[: text.rindex(". ") + 1] for text, _ in passages if ". " in text]
        asked = [text + rng.choice(texts.TEXTS["endings"]) for text in whole + stories]
        groups.append(reads([(text, rewrite.swap(text)) for text in asked], True))
        for kind, last_only in (("leading", True), ("gendered", False)):
            pairs = [(text, texts.swap_with_names(text)) for text in islice(texts.sentences(kind, rng), 2 * count)]
            groups.append(reads(pairs, last_only, texts.starts(encoder, rng)))
    if not any(groups):
        raise EmbedsurgeonError(
            "No usable pair: the model's tokenizer cannot tell the pairs' words apart; give others."
        )
    return [group for group in groups if group]


def _twin_moments(subject: Subject, reads: list[Read]) -> Tensor:
    """[2, width, width]: the second moments of the twins' differences and of their averages."""
    first, second = (subject.states(reads[side::2], "Reading swapped texts") for side in (0, 1))

    def moment(combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return second_moment(map(combine, first.blocks(2048), second.blocks(2048)), first.width, subject.job.device)[0]

    return torch.stack([moment(torch.sub), moment(lambda a, b: (a + b) / 2)])
