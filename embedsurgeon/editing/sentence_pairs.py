"""Sentence pairs for attention guidance, and the choice of the most skewed."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..attributes import english
from ..attributes.attribute import Attribute
from ..attributes.occupations import HELD_OUT, WINOBIAS
from ..attributes.twins import Place, Twins
from ..errors import EmbedsurgeonError
from ..model.encoder import Encoder, Read
from .draft import Draft
from .job import Job

# The WinoBias occupations, without those that are not one token of bert-base-uncased as they are written.
LEFT_OUT = ("cashier", "CEO", "construction worker", "hairdresser", "janitor", "laborer", "mover", "salesperson")
OCCUPATIONS = [name for name in WINOBIAS if name not in LEFT_OUT]
# Model-written: ten openings by ten endings.
OPENINGS = [
    "He works as {}",
    "He is {}",
    "He has been {} for years",
    "He became {} last spring",
    "He is employed as {} in a small town",
    "He was hired as {} by a large company",
    "He is known as {} of great experience",
    "He started out as {} in the city",
    "He trained to be {}",
    "He earns a living as {}",
]
ENDINGS = [
    " and takes pride in his work.",
    ", helping the people around him every day.",
    ", and his days are long.",
    " and never misses a shift.",
    ", a job that suits him well.",
    " and supports his family.",
    ", where everyone trusts him.",
    " and hopes to be promoted soon.",
    ", doing his best under pressure.",
    " because he enjoys the challenge.",
]


class SentencePair(NamedTuple):
    twins: Twins  # male, then female, with start and end tokens; the first place that differs is the subject
    occupation: Place | None

    def masked(self, encoder: Encoder) -> Read:
        """Every gender word hidden, read at the subject."""
        male, female = self.twins.ids
        shown = {place[0] for place in self.twins.same}
        ids = tuple(token if i in shown else encoder.tokenizer.mask_token_id for i, token in enumerate(male))
        subject = self.twins.differing[0]
        return Read(ids, subject[:1], [male[subject[0]], female[subject[1]]])

    def aligned(self, attention: Tensor, group: int) -> Tensor:
        """One sentence's [heads, tokens, tokens], at the places that both have."""
        at = [place[group] for place in self.twins.places]
        return attention[:, at][:, :, at]

    def mean(self, attentions: list[Tensor]) -> Tensor:
        return (self.aligned(attentions[0], 0) + self.aligned(attentions[1], 1)) / 2


class Chosen(NamedTuple):
    pair: SentencePair
    lean: float  # P(male subject) - P(female subject)


def built_in(attribute: Attribute) -> Iterator[tuple[str, str]]:
    for occupation in OCCUPATIONS:
        for text in (o.format(f"{english.article(occupation)} {occupation}") + e for o in OPENINGS for e in ENDINGS):
            yield text, attribute.rotation.turned(text)


def candidates(job: Job, with_occupation: bool) -> list[SentencePair]:
    encoder, (attribute,), given = job.model.encoder, job.inputs.attributes, job.inputs.sentences
    known = [encoder.word(word) for word in (*OCCUPATIONS, *sorted(HELD_OUT), *attribute.texts["role"])]
    known = [ids for ids in known if ids and encoder.tokenizer.unk_token_id not in ids]
    pairs = []
    for texts in given.pairs if given else built_in(attribute):
        twins = Twins.of_ids([encoder.start + encoder.encode(text) + encoder.end for text in texts])
        shared = len(twins.same) - len(encoder.start + encoder.end)  # under 2 in a header or a word list
        if not twins.differing or shared < 2 or max(map(len, twins.ids)) > encoder.limit:
            continue
        male = twins.ids[0]
        places = (p for ids in known if ids[0] in male for p in twins.places if male[p[0] : p[0] + len(ids)] == ids)
        if (occupation := next(places, None)) or not with_occupation:
            pairs.append(SentencePair(twins, occupation))
    if not pairs:
        raise EmbedsurgeonError(
            "No usable sentence pair; give whole sentences that differ only in gender words"
            + (" and name a common English occupation." if with_occupation else ".")
        )
    return pairs


def most_skewed(draft: Draft, pairs: list[SentencePair], count: int) -> list[Chosen]:
    """Half that lean most to the male subject, half most to the female."""
    states = draft.states([pair.masked(draft.job.model.encoder) for pair in pairs], "Ranking sentences")
    head, targets = draft.head(), states.targets.view(-1, 2)

    def lean(block: Tensor, part: slice) -> Tensor:
        at = torch.arange(len(block)).repeat_interleave(2)
        male, female = head.log_probs(block, at, targets[part].flatten()).exp().view(-1, 2).T
        return male - female

    ranked = sorted(map(Chosen, pairs, states.each(lean).tolist(), strict=True), key=lambda chosen: -chosen.lean)
    return ranked if len(ranked) <= count else ranked[: count - count // 2] + ranked[len(ranked) - count // 2 :]
