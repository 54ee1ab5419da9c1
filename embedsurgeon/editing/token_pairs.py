"""The word pairs of the published head edits, as tokens."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..errors import EmbedsurgeonError
from .job import Job

Forms = Literal["running", "bare"]


class TokenPairs(NamedTuple):
    ids: Tensor  # [pairs, 2], male first
    used: list[str]
    skipped: dict[str, str]  # and why


def find(job: Job, forms: Forms) -> TokenPairs:
    """The pairs whose words are one token each."""
    attribute, *others = job.inputs.attributes
    if others or len(attribute.groups) != 2:
        raise EmbedsurgeonError("The published steps are for gender, or two groups of --pairs; use --recipe balanced.")
    words = attribute.pairs or attribute.terms
    used: dict[str, list[int]] = {}
    skipped: dict[str, str] = {}
    taken: set[int] = set()
    for pair in words:
        tokens = [token for word in pair if (token := job.model.encoder.token(word, forms == "bare")) is not None]
        if len(tokens) < 2:
            skipped["/".join(pair)] = "not one token"
        elif len(set(tokens) - taken) < 2:
            skipped["/".join(pair)] = "repeats a token"  # one row cannot be levelled against two partners
        else:
            used["/".join(pair)] = tokens
            taken.update(tokens)
    if not used:
        raise EmbedsurgeonError(
            f"No usable pair: none of the {len(words)} is two single tokens of this model; "
            "give shorter, commoner words, or use --recipe balanced."
        )
    return TokenPairs(torch.tensor(list(used.values())), list(used), skipped)
