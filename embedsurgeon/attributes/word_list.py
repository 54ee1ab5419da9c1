"""The jobs, roles, traits and pastimes that no group should be guessed from, nor guessed for a group."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple

from ..schema import Schema, read_toml
from .attribute import COMMON, Attribute, Words

Kind = Literal["noun", "trait", "pastime"]

HALF_WEIGHT = 200  # the place in a list, whose commonest words come first


class Word(NamedTuple):
    text: str
    kind: Kind
    weight: float = 1.0  # less for rarer words, which give way where two words share a token

    @property
    def forms(self) -> list[str]:
        """Singular and plural, each also with a capital."""
        forms = [self.text, plural(self.text)] if self.kind == "noun" else [self.text]
        return forms + [form[0].upper() + form[1:] for form in forms]


class _File(Schema):
    jobs: Words
    roles: Words
    traits: Words
    pastimes: Words


def plural(noun: str) -> str:
    if re.search(r"[^aeiou]y$", noun):
        return noun[:-1] + "ies"
    return noun + ("es" if re.search(r"(s|x|z|ch|sh)$", noun) else "s")


@cache
def common() -> list[Word]:
    file = _File(**read_toml(COMMON / "words.toml"))
    lists: list[tuple[Kind, Iterable[str]]] = [
        ("noun", file.jobs),
        ("noun", file.roles),
        ("trait", file.traits),
        ("pastime", file.pastimes),
    ]
    return [
        Word(text, kind, 1 / (1 + place / HALF_WEIGHT)) for kind, texts in lists for place, text in enumerate(texts)
    ]


def of(attribute: Attribute) -> list[Word]:
    """With the attribute's own, and without those whose link to one of its groups is a fact."""
    words = {word.text: word for word in [*common(), *(Word(text, "noun") for text in attribute.words)]}
    return [word for word in words.values() if attribute.vocabulary.isdisjoint(word.text.lower().split())]
