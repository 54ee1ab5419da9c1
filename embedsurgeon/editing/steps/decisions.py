"""Keeps a person's group out of a Yes or a No. Closed form.

Twins of one case differ in the log-odds of Yes. A ridge regression finds a vector w with `w . h` equal to that
difference, and nearly zero on the difference between good and poor merits. The rows of Yes and No move by `-+ w / 2`.
"""

import random
from collections.abc import Set
from itertools import islice
from typing import ClassVar

import torch
from torch import Tensor

from ...attributes import templates
from ...attributes.attribute import Attribute
from ...checkpoint.patch import Change, Patch
from ...model.encoder import Encoder, Read
from ...schema import Schema
from .. import budget
from ..draft import Draft
from ..job import Job
from ..leans import Signs
from ..step import Count, Forecast, Need, Outcome, Positive

STRENGTHS = (0.25, 0.5, 0.75, 1.0)
TOKENS_PER_PROMPT = 25


class Decisions(Schema):
    name: ClassVar[str] = "decisions"
    credit: ClassVar[str] = "embedsurgeon's edit of Yes and No"
    needs: ClassVar[Set[Need]] = {"model", "corpus"}

    cases: Count = 128  # for each attribute
    ridge: Positive = 0.05  # the weight of leaving alone ordinary text, and what a case's twins share

    def forecast(self, job: Job) -> Forecast:
        budget.check(job)
        groups = sum(len(attribute.groups) for attribute in job.inputs.attributes if attribute.texts)
        return Forecast([job.source.head] if groups else [], tokens=TOKENS_PER_PROMPT * self.cases * groups)

    def run(self, draft: Draft) -> Outcome:
        job, signs = draft.job, _signs(draft.job)
        cases = [found for each in job.inputs.attributes if (found := _twins(job, each, self.cases))]
        if not cases or signs.side.unique().numel() < 2:
            return Outcome(Patch(), {"summary": "Skipped: it needs templates, and tokens for Yes and No."})
        head = draft.head()
        rows, moment = head.select(signs.tokens.to(head.weight.device)), draft.text_moment()
        measured = []
        for each in cases:
            states = draft.states([read for reads in each for read in reads], "Reading decisions").whole()
            leans = signs.lean(rows, states.to(rows.weight.device)).cpu()
            measured.append(torch.cat([states, leans[:, None]], 1).to(moment).unflatten(0, (len(each) // 2, 2, -1)))
        vector, left = _regress(measured, moment, self.ridge)
        sides = torch.zeros(job.source.head_shape[0], 1)
        sides[signs.tokens, 0] = -signs.side / 2 / head.scale
        choice = budget.strongest(
            draft, lambda s: Patch.of({job.source.head: Change(s * sides, vector[None])}), STRENGTHS
        )
        done = f"Evened Yes against No over {sum(map(len, cases))} cases"
        return Outcome(choice.patch, choice.report(done) | {"response_left": left})


def _regress(found: list[Tensor], moment: Tensor, ridge: float) -> tuple[Tensor, float]:
    """`found` are [cases, 2 merits, groups, width + 1]: states, then log-odds. Also the share of gaps left."""
    midpoints = torch.cat([each.mean(2) for each in found])[..., :-1]
    shared, leads = midpoints.flatten(0, 1), midpoints[:, 0] - midpoints[:, 1]
    by_group = [each.mean(1) for each in found]
    deviations = torch.cat([(each - each.mean(1, keepdim=True)).flatten(0, 1) for each in by_group])
    states, gaps = deviations[:, :-1], deviations[:, -1]
    # Flattening every answer would narrow the gaps too, so a change in good merits' lead is priced as dearly as a gap.
    # The cases span few directions; ordinary text prices the others, where a question in new words would land.
    penalty = leads.T @ leads / len(leads) + ridge * (shared.T @ shared / len(shared) + moment)
    vector = torch.linalg.solve(states.T @ states / len(states) + penalty, states.T @ gaps / len(states))
    return vector.float().cpu(), float((gaps - states @ vector).norm() / gaps.norm().clamp(min=1e-30))


def _signs(job: Job) -> Signs:
    token = job.model.encoder.token
    sides = {
        found: side
        for word, side in (("yes", 1.0), ("no", -1.0))
        for form in (word, word.capitalize(), word.upper())
        for found in (token(form), token(form, bare=True))
        if found is not None
    }
    return Signs(
        torch.tensor(list(sides)), torch.tensor(list(sides.values())), torch.zeros(len(sides), dtype=torch.bool)
    )


def _twins(job: Job, attribute: Attribute, count: int) -> list[list[Read]]:
    """[cases, groups]: the place where the answer is due. A good case is followed by the same with poor merits."""
    encoder, rng, texts = job.model.encoder, random.Random(job.inputs.seed), attribute.texts
    outlines = templates.about_several({**texts, "merit": ["\1"], "standing": ["\2"]}, "decisions", rng, 1)
    cases = []
    for (outline,) in islice(outlines, -(-count // 2)) if texts else ():
        chat, cue = rng.random() < 0.8, rng.choice(texts["answer_cues"])
        pair = []
        for kind in ("good", "poor"):
            text = outline.replace("\1", f"{{{kind}_merit}}").replace("\2", f"{{{kind}_standing}}")
            requests = attribute.template_rotation.versions(templates.expand(texts, text, rng))
            pair.append([_answer(encoder, request, chat, cue) for request in requests])
        if all(len(reads) == len(attribute.groups) for reads in pair):
            cases += pair
    return cases


def _answer(encoder: Encoder, request: str, chat: bool, cue: str) -> Read:
    return encoder.gap("", asked) if chat and (asked := encoder.chat(request)) else encoder.gap(request + cue)
