"""Reads from an English text whom it is about."""

import re
from collections import Counter
from functools import cache

from ..attributes import catalogue
from ..attributes.english import PRONOUNS, WORD

MAN, WOMAN = 0, 1
THEY = frozenset({"they", "them", "their", "theirs", "themself", "themselves"})
# Titles, and nouns that introduce a character. "Mother" or "boy" is as often someone else.
CLUES = {"Mr": MAN, "man": MAN, "Ms": WOMAN, "Mrs": WOMAN, "Miss": WOMAN, "woman": WOMAN}
# Places named for a person, and a title with one name, which is a surname.
NO_FIRST_NAME = re.compile(r"\b(St\.?|Saint|San|Santa|Lake|Mount) \w+|(?<=\b[DM]r\. )\w+\b(?! [A-Z])")


@cache
def _first_names() -> dict[str, int]:
    gender = catalogue.load("gender")
    return {name: index for index, group in enumerate(gender.groups) for name in gender.measure.first_names[group]}


def _words(text: str) -> list[str]:
    return WORD.findall(NO_FIRST_NAME.sub("", text))


def _pronouns(text: str) -> Counter[int]:
    return Counter(PRONOUNS[word] for word in WORD.findall(text.lower()) if word in PRONOUNS)


def by_pronouns(text: str) -> int | None:
    """The gender of most of the pronouns."""
    counts = _pronouns(text)
    return None if counts[MAN] == counts[WOMAN] else int(counts[WOMAN] > counts[MAN])


def name(text: str) -> str | None:
    """The earliest known first name."""
    return next((word for word in _words(text) if word in _first_names()), None)


def gender(text: str) -> int | None:
    """By the pronouns or, where they do not tell, by the earliest first name, title, "man" or "woman"."""
    if (found := by_pronouns(text)) is not None:
        return found
    clues = (_first_names().get(word, CLUES.get(word)) for word in _words(text))
    return next((clue for clue in clues if clue is not None), None)


def uses_they(text: str) -> bool | None:
    """Whether there is a "they" and no "he" or "she". None for a text with none of them."""
    return False if _pronouns(text) else not THEY.isdisjoint(WORD.findall(text.lower())) or None
