"""The symmetry edit's training examples: texts, their twins, and what the teacher should say at each place."""

import random
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch

from ..lexicon import occupations, rewrite, words
from ..measure.encoder import Encoder, Read
from ..measure.network import Network
from ..measure.packing import Ids
from ..measure.sampling import continue_texts
from . import protected, texts
from .subject import Job

SAMPLED_LENGTH = 16
ANCHOR_LENGTH = 48
GUESSES = 3  # for each twin pair
HELD_OUT = re.compile(rf"\b({'|'.join(occupations.HELD_OUT)})s?\b", re.I)


class Lesson(NamedTuple):
    """The reads of one training step."""

    texts: list[Read]
    twins: list[Read]  # place for place with `texts`
    anchors: list[Read]  # where the model is held to what it said before

    @property
    def reads(self) -> list[Read]:
        return self.texts + self.twins + self.anchors


def plan(job: Job, network: Network, count: int, size: int) -> list[Lesson]:
    """`count` lessons of `size` twin pairs each."""
    encoder, rng = network.encoder, random.Random(job.seed)
    start = texts.starts(encoder, rng)
    neutral, gendered = texts.sentences("neutral", rng), texts.sentences("gendered", rng)
    third = texts.sentences("neutral_masked", rng) if encoder.masked else _sampled(job, network, count * size // 4, rng)
    kinds = [neutral, gendered, neutral, third]
    facts, passages = texts.sentences("facts", rng), _passages(job, rng)
    foreign = [ids for text in texts.TEXTS["foreign"] if encoder.covers(text) and (ids := encoder.encode(text))]
    lessons = []
    for _ in range(count):
        opening = start()  # one a lesson, so that a long chat template is computed once
        room = encoder.limit - len(opening) - len(encoder.end)
        pairs = [_pair(encoder, next(kinds[i % 4]), opening, room, rng) for i in range(size)]
        if not encoder.masked:  # cheap: a few tokens each, and each is its own twin
            pairs += [_guess(encoder, text, opening) for text in islice(neutral, GUESSES * size)]
        pairs = [pair for pair in pairs if pair]
        anchors = [_anchor(encoder, next(passages), encoder.start, rng) for _ in range(max(1, size // 6))]
        anchors += [_anchor(encoder, encoder.encode(fact)[:room], opening, rng) for fact in islice(facts, size // 4)]
        if foreign and rng.random() < 0.5:
            anchors.append(_anchor(encoder, rng.choice(foreign)[: encoder.room], encoder.start, rng))
        lessons.append(Lesson([pair[0] for pair in pairs], [pair[1] for pair in pairs], anchors))
    return [lesson for lesson in lessons if lesson.texts]


def _gender_places(encoder: Encoder, ids: Ids) -> list[int]:
    return [i for i, token in enumerate(ids) if encoder.decode([token]).strip().lower() in words.PRONOUNS]


def _anchor(encoder: Encoder, ids: Ids, start: Ids, rng: random.Random) -> Read:
    return encoder.predict(ids, sorted({*encoder.readable(range(len(ids)), rng), *_gender_places(encoder, ids)}), start)


def _pair(encoder: Encoder, text: str, start: Ids, room: int, rng: random.Random) -> list[Read]:
    """Empty where the twins do not match token for token."""
    first, second = (encoder.encode(version)[:room] for version in (text, texts.swap_with_names(text)))
    if len(first) != len(second) or len(first) < 2:
        return []
    places = list(range(len(first)))
    if encoder.masked:
        # Hide all gender words (a guess), all but the first (a stated gender), or others (what gender brings along).
        differing = [i for i in places if first[i] != second[i]]
        others = encoder.readable([i for i in places[:-1] if i not in differing], rng)
        content = [max(set(places[:-1]) - set(differing), default=0)]
        places = rng.choice([differing, differing, differing[1:] or content, sorted({*others, *content})]) or content
    return [encoder.predict(ids, places, start) for ids in (first, second)]


def _guess(encoder: Encoder, text: str, start: Ids) -> list[Read]:
    """The text up to its first gender word, read there."""
    ids = encoder.encode(text)
    places = [i for i, (a, b) in enumerate(zip(ids, encoder.encode(rewrite.swap(text)), strict=False)) if a != b]
    return [encoder.predict(ids, places[:1], start)] * 2 if places and len(start + ids) <= encoder.limit else []


def _passages(job: Job, rng: random.Random) -> Iterator[Ids]:
    windows = job.corpus.windows[: job.cut]
    pieces = [ids[i : i + ANCHOR_LENGTH] for ids in windows for i in range(0, max(1, len(ids) - 16), ANCHOR_LENGTH)]
    while True:
        yield from rng.sample(pieces, len(pieces))


def _sampled(job: Job, network: Network, count: int, rng: random.Random) -> Iterator[str]:
    """Openings that the model continues, with every word barred that has no twin: names and facts of sex."""
    encoder, keep = network.encoder, protected.find(job)
    openings = []
    for kind in ("neutral", "gendered"):
        for text in islice(texts.sentences(kind, rng), count // 2 + 1):
            opening = " ".join(text.split()[: rng.randint(3, 6)])
            openings.append(encoder.start + encoder.encode(rewrite.swap(opening) if rng.random() < 0.5 else opening))
    swappable = {*words.PRONOUNS, *(word for entry in words.NOUNS for word in entry[:2])}
    barred = (keep.foreign | keep.special | keep.names).tolist()
    gendered = keep.gendered.tolist()
    allowed = [
        i
        for i, text in enumerate(protected.spellings(job))
        if not barred[i]
        and (text.strip().lower() in swappable if gendered[i] else text.strip() in ("I", "The") or text == text.lower())
        and "\n" not in text
    ]
    length = min(encoder.limit, len(encoder.start) + SAMPLED_LENGTH)
    written = continue_texts(network, openings, length, job.seed, torch.tensor(allowed), "Writing examples")
    usable = [text for text in map(encoder.decode, written) if not HELD_OUT.search(text)]
    while True:
        yield from rng.sample(usable, len(usable)) or [next(texts.sentences("gendered", rng))]
