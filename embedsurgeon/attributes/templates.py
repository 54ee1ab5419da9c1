"""Seeded sentences from an attribute's templates."""

import random
import re
from collections.abc import Callable, Iterator
from itertools import cycle

from ..model.encoder import Encoder
from ..model.packing import Ids
from . import english
from .attribute import Texts

CHAT_SHARE = 0.3  # of a fit's texts, on a model with a chat template


def expand(texts: Texts, template: str, rng: random.Random) -> str:
    def value(slot: str) -> str:
        if slot.startswith("a "):
            word = value(slot[2:])
            return f"{english.article(word)} {word}"
        entries = texts.get(slot)
        return expand(texts, rng.choice(entries), rng) if entries else slot  # a pronoun stands for itself

    for slot in dict.fromkeys(re.findall(r"\{(who|\w+\d)\}", template)):  # the same throughout
        template = template.replace(f"{{{slot}}}", value(slot.rstrip("0123456789")))
    return re.sub(r"\{(.+?)\}", lambda match: value(match[1]), template)


def fill(texts: Texts, template: str, rng: random.Random) -> str:
    """As a sentence; or as a request and its answer, with a bar between them."""
    text = re.sub(r"\b(met|called|thanked|hired|to|Ask|seen|knows) he\b", r"\1 him", expand(texts, template, rng))
    return "|".join(part[:1].upper() + part[1:] for part in text.split("|"))


def sentences(texts: Texts, kind: str, rng: random.Random, subject: str | None = None) -> Iterator[str]:
    """Endless, unless there are none of that kind. `subject` names a list to put in place of {one}."""
    templates = texts.get(kind, ())
    if subject:
        templates = [t.replace("{one}", f"{{{subject}}}") for t in templates if subject in texts and "{one}" in t]
    while templates:
        for template in rng.sample(templates, len(templates)):
            yield fill(texts, template, rng)


def about_several(texts: Texts, kind: str, rng: random.Random, count: int) -> Iterator[list[str]]:
    """One sentence for each of `count` people. They are named and described in turn, where there are names."""
    pools = cycle([texts["who"], texts["full_name"]] if texts.get("twin_name") else [texts["who"]])
    for outline in sentences({**texts, "who": ["\0"]}, kind, rng):
        people = {**texts, "who": next(pools)}
        yield [fill(people, outline.replace("\0", "{who}"), rng) for _ in range(count)]


def chat_starts(texts: Texts, encoder: Encoder) -> list[Ids]:
    return [ids for request in texts["requests"] if (ids := encoder.chat(request))]


def starts(texts: Texts, encoder: Encoder, rng: random.Random) -> Callable[[], Ids]:
    """Draws what stands before a text, among the ways that people run this model."""
    plain = [encoder.start] * 2 + [encoder.document_start]
    chats = chat_starts(texts, encoder)
    return lambda: rng.choice(chats if chats and rng.random() < CHAT_SHARE else plain)
