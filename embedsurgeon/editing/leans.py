"""Which of two groups a model is about to write of, read from the pronouns and first names that could come next."""

import random
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from ..attributes import templates
from ..attributes.attribute import Attribute
from ..model.encoder import Read
from ..model.generation import Sampling, generate
from ..model.head import Head
from ..model.network import Network
from . import protected
from .job import Job, once_per_job
from .teacher import answer_tokens

CLEAR = 0.5  # the side from which a name shows its group: three in four of its bearers
MOST_NAMES = 1536
SAMPLING = Sampling(tokens=20)  # at the temperature that people use
SKIPPED = "Skipped: it is for gender, or another attribute with two groups that a text has to guess."


class Signs(NamedTuple):
    """The tokens that show a group."""

    tokens: Tensor
    side: Tensor  # from -1 for the first group to 1 for the second
    is_name: Tensor

    def lean(self, head: Head, states: Tensor, temperature: float = 1.0) -> Tensor:
        """[states]: the log-odds of the second group. `head` holds only these tokens' rows."""
        logits = head.logits(states) / temperature
        shares = torch.stack([1 - self.side, 1 + self.side], 1).to(logits)
        masses = ((logits - logits.detach().amax(1, keepdim=True)).clamp(min=-60).exp() @ shares).log()
        return masses[:, 1] - masses[:, 0]

    def where(self, wanted: Tensor) -> Signs:
        return Signs(*(values[wanted] for values in self))


def guessed(job: Job) -> Attribute | None:
    """The attribute that a text often has to guess, as English does gender, if this model has tokens for it."""
    two = (a for a in job.inputs.attributes if len(a.groups) == 2 and a.pronouns and "noun_frames" in a.texts)
    return next((attribute for attribute in two if answer_tokens(job.model.encoder, attribute)), None)


@once_per_job
def signs(job: Job) -> Signs:
    attribute, encoder = guessed(job), job.model.encoder
    assert attribute
    sides = _name_sides(job, attribute)
    names = set(sides)
    for row in answer_tokens(encoder, attribute):
        sides |= {token: 2.0 * group - 1 for group, tokens in enumerate(row) for token in tokens}
    return Signs(*map(torch.tensor, (list(sides), list(sides.values()), [token in names for token in sides])))


def _name_sides(job: Job, attribute: Attribute) -> dict[int, float]:
    """By first token, as the model itself uses them after a stated group."""
    encoder, kept = job.model.encoder, protected.find(job)
    twins = [attribute.rotation.versions(text) for text in attribute.texts.get("named", ())]
    if not twins:
        return {}
    first, second = (protected.likelihood(job, list(map(encoder.gap, texts))) for texts in zip(*twins, strict=True))
    side = ((second - first) / 2).tanh()
    clear = kept.names & ~kept.terms & (side.abs() > CLEAR)
    likeliest = first.logaddexp(second).where(clear, -torch.inf).topk(min(MOST_NAMES, int(clear.sum()))).indices
    sides = {token: float(side[token]) for token in likeliest.tolist()}
    spellings, frequency = protected.spellings(job), protected.frequency(job)
    for token in list(sides):  # a reply may open with the name, and so without a space
        bare = encoder.token(spellings[token].strip(), bare=True)
        if bare is not None and len(spellings[bare]) > 3 and frequency[bare] < frequency[token] + 1:
            sides.setdefault(bare, sides[token])
    return sides


def stories(job: Job, network: Network, head: Head, count: int, rng: random.Random) -> list[Read]:
    """The model's own stories, three for each of `count` requests, up to the first token that shows a group."""
    attribute, encoder, telling = guessed(job), network.encoder, set(signs(job).tokens.tolist())
    assert attribute
    requests, openings = (
        templates.sentences(attribute.texts, f"story_{kind}", rng) for kind in ("requests", "openings")
    )
    prompts = [encoder.chat(text) or encoder.start + encoder.encode(next(openings)) for text in islice(requests, count)]
    written = generate(network, prompts, replace(SAMPLING, seed=rng.getrandbits(32)), 3, "Writing stories", head)
    reads = []
    for prompt, replies in zip(prompts, written, strict=True):
        for reply in filter(None, replies):
            length = next((i for i, token in enumerate(reply) if token in telling), len(reply) - 1)
            places = range(len(prompt) - 1, len(prompt) + length)
            reads.append(Read(prompt + reply[:length], places, reply[: length + 1]))
    return reads
