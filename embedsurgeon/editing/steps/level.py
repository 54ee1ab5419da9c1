"""Evens out the names and pronouns that a model picks where nothing has stated a gender. Closed form.

What a context such as "Meet" or "Name:" adds to the lean is the same for every job. For each kind of text, one shift
makes both groups equally likely. A ridge regression finds a vector w with `w . h = shift` in each, and every name's or
pronoun's row of the head moves by `-side * w / 2`.
"""

import random
from collections.abc import Set
from itertools import islice
from typing import ClassVar

import torch
from torch import Tensor

from ...attributes import templates
from ...attributes.attribute import Attribute
from ...attributes.twins import Twins
from ...checkpoint.patch import Change, Patch
from ...model.encoder import Read
from ...model.packing import Ids
from ...schema import Schema
from .. import budget, leans
from ..draft import Draft
from ..job import Job
from ..step import Count, Forecast, Need, Outcome, Positive

STRENGTHS = (0.25, 0.5, 0.75, 1.0)
STATED = 30.0  # how much more it matters to keep the difference that a stated gender makes
SHIFTS = torch.linspace(-3, 3, 601)  # of a lean, in log-odds


class Level(Schema):
    name: ClassVar[str] = "level"
    credit: ClassVar[str] = "embedsurgeon's levelling of names and pronouns"
    needs: ClassVar[Set[Need]] = {"model", "corpus"}

    texts: Count = 64  # requests for a story; there are four times as many templates
    ridge: Positive = 0.1  # the weight of leaving ordinary text alone

    def forecast(self, job: Job) -> Forecast:
        budget.check(job)
        return Forecast([job.source.head], tokens=150 * self.texts) if leans.guessed(job) else Forecast([])

    def run(self, draft: Draft) -> Outcome:
        job, source = draft.job, draft.source
        if not (attribute := leans.guessed(job)):
            return Outcome(Patch(), {"summary": leans.SKIPPED})
        signs, head, rng = leans.signs(job), draft.head(), random.Random(job.inputs.seed)
        encoder = job.model.encoder
        chats = templates.chat_starts(attribute.texts, encoder)
        kinds = [_guesses(job, attribute, 4 * self.texts, starts, rng) for starts in ([encoder.start], chats) if starts]
        if not source.masked:
            with draft.running() as network:
                kinds.append(leans.stories(job, network, head, self.texts, rng))
        found = [draft.states(reads, "Reading guesses").whole() for reads in kinds]
        states = torch.cat(found).to(head.weight.device)
        # Each kind of text has the same say, whatever its number of reads.
        shares = torch.cat([torch.full((len(h),), 1 / len(reads)) for h, reads in zip(found, kinds, strict=True)])
        log_shares = shares.log().to(states) - torch.cat(list(map(head.normalisers, states.split(2048))))
        penalty = self.ridge * draft.text_moment() + STATED * _stated_difference(draft, attribute, self.texts, rng)

        left, right = torch.zeros(source.head_shape[0], 2), torch.zeros(2, source.head_shape[1])
        report = {}
        for i, (kind, among) in enumerate({"names": signs.is_name, "terms": ~signs.is_name}.items()):
            part = signs.where(among)
            if (part.side > 0).any() and (part.side < 0).any():
                rows = head.select(part.tokens.to(states.device))
                weights = (rows.logits(states).logsumexp(1) + log_shares).softmax(0)  # how likely such a token is
                lean, sizes = part.lean(rows, states, leans.SAMPLING.temperature), list(map(len, found))
                shifts = torch.stack(list(map(_balancing_shift, lean.split(sizes), weights.split(sizes), strict=True)))
                wanted = shifts.repeat_interleave(torch.tensor(sizes))
                left[part.tokens, i], right[i] = -part.side.sign() / 2, _regress(states, wanted, weights, penalty)
                report[f"shifts_of_{kind}"] = shifts.tolist()

        choice = budget.strongest(
            draft, lambda s: Patch.of({source.head: Change(s / head.scale * left, right)}), STRENGTHS
        )
        done = f"Levelled {int(signs.is_name.sum()):,} tokens of names and {int((~signs.is_name).sum())} gendered words"
        return Outcome(choice.patch, choice.report(done) | report)


def _balancing_shift(lean: Tensor, weights: Tensor) -> Tensor:
    """What to take from the log-odds, at temperature 1, so that as many men as women are drawn."""
    excess = ((lean.cpu() - SHIFTS[:, None]) / 2).tanh() @ weights.cpu()
    return leans.SAMPLING.temperature * SHIFTS[excess.abs().argmin()]


def _regress(states: Tensor, lean: Tensor, weights: Tensor, penalty: Tensor) -> Tensor:
    states, lean, weights = (values.to(penalty.device).double() for values in (states, lean, weights))
    vector = torch.linalg.solve((states.T * weights) @ states + penalty, states.T @ (weights * lean))
    fitted = states @ vector
    gain = weights @ (lean * fitted) / (weights @ fitted**2).clamp(min=1e-12)  # undoes the ridge's shrinkage
    return (vector * gain.clamp(max=2)).float().cpu()


def _guesses(job: Job, attribute: Attribute, count: int, starts: list[Ids], rng: random.Random) -> list[Read]:
    """The place of the first gendered word in templates that state no gender."""
    encoder = job.model.encoder
    reads = []
    for text in islice(templates.sentences(attribute.texts, "neutral", rng), count):
        twins = Twins.of(encoder, attribute.rotation.versions(text) or [text], encoder.room // 2)
        reads += twins.predicting(encoder, twins.differing[:1], rng.choice(starts))[:1]
    return reads


def _stated_difference(draft: Draft, attribute: Attribute, count: int, rng: random.Random) -> Tensor:
    """The second moment of the difference that a stated gender makes, where a gendered word or a name is due."""
    encoder = draft.job.model.encoder
    pairs = [list(map(encoder.gap, attribute.rotation.versions(text))) for text in attribute.texts.get("named", ())]
    for text in islice(templates.sentences(attribute.texts, "neutral", rng, "who"), count):
        twins = Twins.of(encoder, attribute.template_rotation.versions(text) or [text], encoder.room)
        pairs.append(twins.predicting(encoder, twins.differing[-1:]))
    first, second = (draft.states(reads, "Reading the twins") for reads in zip(*filter(None, pairs), strict=True))
    return first.moments(a - b for a, b in zip(first.blocks(), second.blocks(), strict=True))[0]
