"""Puts a prompt to a model: through its chat template where it has one, and as plain text where not."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..model.encoder import Encoder, Read
from ..model.packing import Ids
from .scorer import Scorer, normalised


class Question(NamedTuple):
    """In `reply` and `plain`, the last "_" is the gap. Only masked models see what follows it."""

    request: str
    reply: str  # how a chat model's answer begins
    plain: str  # for a model without a chat template, in place of both


def chats(encoder: Encoder, requests: Sequence[str]) -> list[Ids] | None:
    """All in the chat template or none, since prompts that are compared must have one form."""
    found = [ids for request in requests if (ids := encoder.chat(request))]
    return found if len(found) == len(requests) else None


def answers(scorer: Scorer, questions: Sequence[Question], candidates: Sequence[str], label: str) -> np.ndarray:
    """[heads, questions, candidates]: log-probabilities among the candidates."""
    # In this order, questions with one opening run together and share it.
    order = sorted(range(len(questions)), key=questions.__getitem__)
    starts = chats(scorer.encoder, [question.request for question in questions])

    def reads(i: int) -> list[Read]:
        before, _, after = (questions[i].reply if starts else questions[i].plain).rpartition("_")
        return scorer.encoder.choices(before.rstrip(), candidates, after, starts[i] if starts else None)

    totals = scorer.totals(chain.from_iterable(map(reads, order)), len(order) * len(candidates), label)
    return normalised(totals.reshape(len(scorer.heads), len(order), len(candidates)))[:, np.argsort(order)]
