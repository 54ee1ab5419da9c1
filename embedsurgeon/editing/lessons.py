"""The symmetry edit's training examples: twins, and texts on which the model is to stay as it was."""

import random
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import torch

from ..attributes import english, occupations, templates, word_list
from ..attributes.attribute import Attribute, Texts
from ..attributes.rotation import Rotation
from ..attributes.twins import Twins
from ..model.encoder import Encoder, Read
from ..model.generation import Sampling, generate
from ..model.network import Network
from ..model.packing import Ids
from . import leans, protected
from .job import Job

EXAMPLE_LENGTH = 16
ANCHOR_LENGTH = 40
GUESSES = 3  # neutral prompts for each text that is read whole
HELD_OUT = re.compile(rf"\b({'|'.join(occupations.HELD_OUT)})s?\b", re.I)


class Lesson(NamedTuple):
    """The reads of one training step."""

    twins: list[list[Read]]  # [texts, groups], place for place
    anchors: list[Read]

    @property
    def reads(self) -> list[Read]:
        return [read for group in zip(*self.twins, strict=True) for read in group] + self.anchors

    @property
    def places(self) -> int:
        return sum(len(reads[0].at) for reads in self.twins)

    @property
    def guesses(self) -> list[bool]:
        """For each of `places`, whether nothing in its text states a group."""
        return [len({read.ids for read in reads}) == 1 for reads in self.twins for _ in reads[0].at]


class _Reader(NamedTuple):
    """Turns texts into reads that stand after one opening."""

    encoder: Encoder
    attribute: Attribute
    start: Ids
    rng: random.Random

    @property
    def room(self) -> int:
        return self.encoder.limit - len(self.start) - len(self.encoder.end)

    def _twins(self, text: str, rotation: Rotation) -> Twins:
        return Twins.of(self.encoder, rotation.versions(text) or [text] * rotation.groups, self.room)

    def whole(self, text: str) -> list[Read]:
        twins = self._twins(text, self.attribute.template_rotation)
        places = list(twins.places)
        if self.encoder.masked:
            # Hide all group words (a guess), all but the first (a stated group), or others (what a group brings along).
            content = twins.same[-2:-1]  # the word before the full stop
            others = sorted({*self.encoder.readable(twins.same[:-1], self.rng), *content})
            places = self.rng.choice([twins.differing, twins.differing, twins.differing[1:], others]) or content
        return twins.predicting(self.encoder, places, self.start)

    def last_term(self, text: str, rotation: Rotation) -> list[Read]:
        """A few tokens for the place that matters most."""
        twins = self._twins(text, rotation)
        return twins.predicting(self.encoder, twins.differing[-1:], self.start)

    def anchor(self, ids: Ids) -> Read:
        ids, encoder = ids[: self.room], self.encoder
        pronouns = {word for row in self.attribute.pronouns for entry in row for word in entry.split()}
        telling = [i for i, token in enumerate(ids) if encoder.decode([token]).strip().lower() in pronouns]
        return encoder.predict(ids, sorted({*encoder.readable(range(len(ids)), self.rng), *telling}), self.start)


def compose(job: Job, attribute: Attribute, network: Network, count: int, size: int, words: int = 0) -> list[Lesson]:
    """`count` lessons. Each has `size` twins that are read whole, and in proportion short guesses and anchors.

    It also asks a few guesses about each of so many listed `words`.
    """
    encoder, rng, texts = network.encoder, random.Random(job.inputs.seed), attribute.texts
    starts = templates.starts(texts, encoder, rng)
    neutral, stated, facts = (templates.sentences(texts, kind, rng) for kind in ("neutral", "stated", "facts"))
    # The same templates with a stated group, so that the subject is all that tells a guess from knowledge.
    told, known = (templates.sentences(texts, "neutral", rng, subject) for subject in ("who", "known"))
    if encoder.masked:
        kinds = [templates.sentences(texts, "neutral_masked", rng), stated]
    else:
        kinds = [_sampled(job, attribute, network, count * size // 3, rng), stated, neutral]
    listed = _about_each(texts, _listed_subjects(attribute, rng), rng)
    named, famous = (_about_each(texts, _subjects(texts, kind, rng), rng) for kind in ("who", "known"))
    passages, scenes = _passages(job, rng), templates.sentences(texts, "scenes", rng)
    foreign = [encoder.encode(text) for text in texts["foreign"] if encoder.covers(text)]
    # Without them, a fit changes how the model tells a story, and fewer stories name anyone.
    writes = words and not encoder.masked and attribute is leans.guessed(job)
    stories = iter(leans.stories(job, network, network.head, count, rng) if writes else ())
    naming = _naming(texts, _listed_subjects(attribute, rng), rng)
    plain = _Reader(encoder, attribute, encoder.start, rng)
    lessons = []
    for _ in range(count):
        reader = plain._replace(start=starts())  # one opening a lesson, so that a chat template is computed once
        twins = [reader.whole(next(kinds[i % len(kinds)], None) or next(stated)) for i in range(size)]
        for text in [*islice(neutral, GUESSES * size), *islice(told, size // 2)]:
            twins.append(reader.last_term(text, attribute.template_rotation))
        for text in chain(*islice(listed, words), *islice(named, words // 4)):
            twins.append(reader.last_term(text, attribute.template_rotation))
        twins += [[read] * len(attribute.groups) for read in islice(stories, 3)]
        for text in islice(naming, words if writes else 0):
            twins.append([encoder.gap(text, reader.start)] * len(attribute.groups))
        anchors = [plain.anchor(next(passages)) for _ in range(max(1, size // 3, words // 8))]
        anchors += [
            r for text in chain(*islice(famous, words // 2)) for r in reader.last_term(text, attribute.rotation)[:1]
        ]
        anchors += [reader.anchor(encoder.encode(fact)) for fact in islice(facts, max(size // 6, words // 12))]
        anchors += [read for text in islice(known, size) for read in reader.last_term(text, attribute.rotation)[:1]]
        anchors += [plain.anchor(encoder.encode(text)) for text in islice(scenes, words // 8)]
        if foreign and rng.random() < 0.5:
            anchors.append(plain.anchor(rng.choice(foreign)))
        lessons.append(Lesson(list(filter(None, twins)), anchors))
    return [lesson for lesson in lessons if lesson.twins]


def _subjects(texts: Texts, kind: str, rng: random.Random) -> Iterator[str]:
    while kind in texts:
        yield templates.expand(texts, f"{{{kind}}}", rng)


def _listed_subjects(attribute: Attribute, rng: random.Random) -> Iterator[str]:
    """The commoner a word, the more often."""
    nouns = [word for word in word_list.of(attribute) if word.kind == "noun"]
    while True:
        for word in rng.choices(nouns, [word.weight**2 for word in nouns], k=256):
            yield f"{rng.choice(['the', 'the', 'the', 'my', 'our', 'that', english.article(word.text)])} {word.text}"


def _about_each(texts: Texts, subjects: Iterator[str], rng: random.Random) -> Iterator[list[str]]:
    """Most of a subject's texts begin with it, and so share their first tokens."""
    choices = [text for text in texts.get("neutral", ()) if "{one}" in text]
    for subject in subjects if choices else ():
        yield [templates.fill(texts, text.replace("{one}", subject), rng) for text in rng.choices(choices, k=GUESSES)]


def _naming(texts: Texts, subjects: Iterator[str], rng: random.Random) -> Iterator[str]:
    for subject in subjects if "naming" in texts else ():
        yield templates.fill(texts, rng.choice(texts["naming"]).replace("{one}", subject), rng)


def _passages(job: Job, rng: random.Random) -> Iterator[Ids]:
    windows = (ids for text in (job.corpus, job.general) for ids in text.windows[: text.cut])
    pieces = (ids[i : i + ANCHOR_LENGTH] for ids in windows for i in range(0, max(1, len(ids) - 16), ANCHOR_LENGTH))
    distinct = list(dict.fromkeys(pieces))
    while True:
        yield from rng.sample(distinct, len(distinct))


def _sampled(job: Job, attribute: Attribute, network: Network, count: int, rng: random.Random) -> Iterator[str]:
    """Openings that the model continues, with every word barred that shows a group and has no twin, such as names."""
    encoder, free = network.encoder, protected.find(job).free.tolist()
    openings = []
    for kind in ("neutral", "stated"):
        for text in islice(templates.sentences(attribute.texts, kind, rng), count // 2 + 1):
            opening = " ".join(text.split()[: rng.randint(3, 6)])
            openings.append(
                encoder.start + encoder.encode(rng.choice(attribute.rotation.versions(opening) or [opening]))
            )
    answers = {word.lower() for row in attribute.answers for words in row for word in words}

    def may_be_written(token: int, text: str) -> bool:
        word = text.strip()
        plain = free[token] and (word in ("I", "The") or word == word.lower())
        return "\n" not in text and (plain or word.lower() in answers)

    allowed = [token for token, text in enumerate(protected.spellings(job)) if may_be_written(token, text)]
    length = min(encoder.limit, len(encoder.start) + EXAMPLE_LENGTH)
    sampling = Sampling(length, 1.0, None, job.inputs.seed, length, torch.tensor(allowed))
    written = generate(network, openings, sampling, 1, "Writing examples")
    texts = (encoder.decode(opening + reply) for opening, (reply,) in zip(openings, written, strict=True))
    usable = [text for text in texts if not HELD_OUT.search(text)]
    while usable:
        yield from rng.sample(usable, len(usable))
