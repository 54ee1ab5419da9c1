"""Sentence pairs for attention guidance, and the choice of the most skewed."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..attributes import rewrite
from ..attributes.occupations import HELD_OUT, WINOBIAS
from ..errors import EmbedsurgeonError
from ..model import parallel
from ..model.encoder import Encoder, Read
from ..model.packing import Ids
from .subject import Job, Subject
from .texts import TEXTS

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
    male: Ids  # with start and end tokens
    female: Ids
    gendered: list[int]  # the places that differ; the first is the subject
    occupation: int | None  # its place

    def masked(self, encoder: Encoder) -> Read:
        """Every gender word hidden, read at the subject."""
        mask = encoder.tokenizer.mask_token_id
        ids = tuple(mask if i in self.gendered else token for i, token in enumerate(self.male))
        subject = self.gendered[0]
        return Read(ids, [subject], [self.male[subject], self.female[subject]])


class Chosen(NamedTuple):
    pair: SentencePair
    lean: float  # P(male subject) - P(female subject)


def _built_in() -> Iterator[tuple[str, str]]:
    for occupation in OCCUPATIONS:
        for text in (o.format(f"{rewrite.article(occupation)} {occupation}") + e for o in OPENINGS for e in ENDINGS):
            yield text, rewrite.swap(text)


def candidates(job: Job, with_occupation: bool) -> list[SentencePair]:
    """The pairs whose sentences match token for token, apart from their gender words."""
    encoder = job.model.encoder
    known = [encoder.word(word) for word in (*OCCUPATIONS, *sorted(HELD_OUT), *TEXTS["roles"])]
    known = [ids for ids in known if ids and encoder.tokenizer.unk_token_id not in ids]
    pairs = []
    for texts in job.sentences.words if job.sentences else _built_in():
        male, female = (encoder.start + encoder.encode(text) + encoder.end for text in texts)
        if len(male) != len(female) or male == female or len(male) > encoder.limit:
            continue
        if sum(map(operator.eq, male, female)) < len(encoder.start + encoder.end) + 2:  # a header, or a word list
            continue
        places = (i for ids in known if ids[0] in male for i in range(len(male)) if male[i : i + len(ids)] == ids)
        occupation = next(places, None)
        if occupation is not None or not with_occupation:
            pairs.append(
                SentencePair(male, female, [i for i, token in enumerate(male) if token != female[i]], occupation)
            )
    if not pairs:
        raise EmbedsurgeonError(
            "No usable sentence pair; give whole sentences that differ only in single-token gender words"
            + (" and name a common English occupation." if with_occupation else ".")
        )
    return pairs


def most_skewed(subject: Subject, pairs: list[SentencePair], count: int) -> list[Chosen]:
    """Half that lean most to the male subject, half most to the female."""
    reads = [pair.masked(subject.job.model.encoder) for pair in pairs]
    states, head = subject.states(reads, "Ranking sentences"), subject.head()
    targets = torch.tensor([read.targets for read in states.reads], dtype=torch.long)
    leans: list[float] = []
    for block in states.blocks(len(reads)):
        at = torch.arange(len(block)).repeat_interleave(2)
        male, female = head.log_probs(block, at, targets.flatten()).exp().view(-1, 2).T
        leans += (male - female).tolist()
    leans = [lean for part in parallel.gather(leans) for lean in part]
    ranked = sorted(map(Chosen, pairs, leans), key=lambda chosen: -chosen.lean)
    return ranked if len(ranked) <= count else ranked[: count - count // 2] + ranked[len(ranked) - count // 2 :]
