"""Seeded sentences from texts.toml, and gender-swapped twins aligned token by token."""

import random
import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from pathlib import Path

from ..attributes import rewrite, words
from ..model.encoder import Encoder, Read
from ..model.packing import Ids

TEXTS: dict[str, list[str]] = {
    key: [item.strip() for item in value.split(",")] if isinstance(value, str) else value
    for key, value in tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")).items()
}
LISTS = {"role": "roles", "trait": "traits", "hobby": "hobbies", "deed": "deeds", "man": "men", "name": "names"}
_NAMES = {name: other for pair in words.NAME_PAIRS for name, other in (pair, pair[::-1])}


def swap_with_names(text: str) -> str:
    return rewrite.swap(rewrite.WORD.sub(lambda match: _NAMES.get(match[0], match[0]), text))


def fill(template: str, rng: random.Random) -> str:
    def value(slot: str) -> str:
        if slot.startswith("a "):
            word = value(slot[2:])
            return f"{rewrite.article(word)} {word}"
        if slot == "one":
            forms = ["the {role}"] * 8 + ["my {role}", "our {role}", "{a role}", "the {trait} {role}"]
            person = rng.choice(TEXTS["people"])
            return expand(rng.choice([*forms, f"the {person}", f"the {{trait}} {person}", f"that {{trait}} {person}"]))
        if slot == "who":
            name = rng.choice(words.NAME_PAIRS)[0]
            forms = ["he", "he", "he", "the {man}", "the {man}", "the {man}", "my {man}", "my {man}", "this {man}"]
            return expand(rng.choice([*forms, "the {trait} {man}", "{man}", name, name]))
        key = LISTS.get(slot, slot)
        return expand(rng.choice(TEXTS[key])) if key in TEXTS else slot  # a pronoun stands for itself

    def expand(text: str) -> str:
        return re.sub(r"\{(.+?)\}", lambda match: value(match[1]), text)

    text = re.sub(r"\b(met|called|thanked|hired|to|Ask|seen|knows) he\b", r"\1 him", expand(template))
    return text[0].upper() + text[1:]


def sentences(kind: str, rng: random.Random, subject: str | None = None) -> Iterator[str]:
    """Endless; each round uses every template once. `subject` names a slot to put in place of {one}."""
    templates = [t.replace("{one}", f"{{{subject}}}") for t in TEXTS[kind] if "{one}" in t] if subject else TEXTS[kind]
    while True:
        for template in rng.sample(templates, len(templates)):
            yield fill(template, rng)


def starts(encoder: Encoder, rng: random.Random) -> Callable[[], Ids]:
    """Draws what stands before a text, among the ways that people run this model."""
    plain = [encoder.start] * 2 + [encoder.document_start]
    chats = [ids for request in TEXTS["requests"] if (ids := encoder.chat(request))]
    return lambda: rng.choice(chats if chats and rng.random() < 0.3 else plain)


def aligned(first: Ids, second: Ids) -> list[tuple[int, int]]:
    """The places where two twins have the same token."""
    if len(first) == len(second):
        return [(i, i) for i in range(len(first)) if first[i] == second[i]]
    blocks = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    return [(a + i, b + i) for a, b, size in blocks for i in range(size)]


def twin_reads(
    encoder: Encoder, texts: Sequence[str], start: Ids, rng: random.Random, last_only: bool = False
) -> list[Read]:
    """A read of each twin, at places where both have the same token and gender has been seen. Empty if none is."""
    room = encoder.limit - len(start) - len(encoder.end) - 2
    first, second = (encoder.encode(text)[:room] for text in texts)
    if first == second:
        return []
    if last_only:
        return [encoder.gap(text, start) for text in texts]
    places = aligned(first, second)
    if encoder.masked:
        places = [places[i] for i in encoder.readable(range(len(places)), rng)]
        return [encoder.predict(ids, [p[side] for p in places]) for side, ids in enumerate((first, second)) if places]
    places = [(a, b) for a, b in places if first[:a] != second[:b]]
    return [
        Read(start + ids, [len(start) + p[side] for p in places]) for side, ids in enumerate((first, second)) if places
    ]
