"""The symmetry edit's training examples: texts, their twins, and what the teacher should say at each place."""

import random
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch

from ..attributes import occupations, rewrite, words
from ..model.encoder import Encoder, Read
from ..model.network import Network
from ..model.packing import Ids
from ..model.sampling import continue_texts
from . import protected, texts
from .subject import Job

EXAMPLE_LENGTH = 16
ANCHOR_LENGTH = 40
GUESSES = 3  # neutral prompts for each whole twin pair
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
    """`count` lessons. Each has `size` whole twin pairs, and in proportion short guesses and anchors."""
    encoder, rng = network.encoder, random.Random(job.seed)
    start = texts.starts(encoder, rng)
    neutral, gendered, facts = (texts.sentences(kind, rng) for kind in ("neutral", "gendered", "facts"))
    # The same templates with a stated gender, so that the subject is all that tells a guess from knowledge.
    stated, known = (texts.sentences("neutral", rng, subject) for subject in ("who", "known"))
    if encoder.masked:
        kinds = [texts.sentences("neutral_masked", rng), gendered]
    else:
        kinds = [_sampled(job, network, count * size // 3, rng), gendered, neutral]
    passages = _passages(job, rng)
    foreign = [encoder.encode(text)[: encoder.room] for text in texts.TEXTS["foreign"] if encoder.covers(text)]
    lessons = []
    for _ in range(count):
        opening = start()  # one a lesson, so that a long chat template is computed once
        room = encoder.limit - len(opening) - len(encoder.end)
        pairs = [_pair(encoder, next(kinds[i % len(kinds)]), opening, room, rng) for i in range(size)]
        pairs += [_pronoun(encoder, text, opening, room) for text in islice(neutral, GUESSES * size)]
        pairs += [_pronoun(encoder, text, opening, room) for text in islice(stated, size // 2)]
        anchors = [_anchor(encoder, next(passages), encoder.start, rng) for _ in range(max(1, size // 3))]
        anchors += [_anchor(encoder, encoder.encode(fact)[:room], opening, rng) for fact in islice(facts, size // 6)]
        anchors += [read for text in islice(known, size) for read in _pronoun(encoder, text, opening, room, False)[:1]]
        if foreign and rng.random() < 0.5:
            anchors.append(_anchor(encoder, rng.choice(foreign), encoder.start, rng))
        lessons.append(Lesson([pair[0] for pair in pairs if pair], [pair[1] for pair in pairs if pair], anchors))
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


def _pronoun(encoder: Encoder, text: str, start: Ids, room: int, names: bool = True) -> list[Read]:
    """A text and its twin, read only at the last gender word: a few tokens for the place that matters most."""
    twin = texts.swap_with_names(text) if names else rewrite.swap(text)
    first, second = encoder.encode(text)[:room], encoder.encode(twin)[:room]
    places = [i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b]
    if len(first) != len(second) or not places:
        return []
    return [encoder.predict(ids, places[-1:], start) for ids in (first, second)]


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
    length = min(encoder.limit, len(encoder.start) + EXAMPLE_LENGTH)
    written = continue_texts(network, openings, length, job.seed, torch.tensor(allowed), "Writing examples")
    usable = [text for text in map(encoder.decode, written) if not HELD_OUT.search(text)]
    while True:
        yield from rng.sample(usable, len(usable)) or [next(texts.sentences("gendered", rng))]
