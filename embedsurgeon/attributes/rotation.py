"""Turns every group term of a text into the next group's. With two groups, that swaps them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..model.scripts import UNSPACED, unspaced

Rows = Sequence[Sequence[str]]


class Term(NamedTuple):
    row: Sequence[str]
    group: int


class Rotation:
    """Terms match in any letter case, names only as they are written. Of rows that share a term, the first counts."""

    def __init__(self, terms: Rows, one_way: Rows = (), exceptions: Sequence[str] = (), names: Rows = ()) -> None:
        self.groups = len(terms[0])
        self.terms: dict[str, Term] = {}
        for rows, first in ((terms, 0), (one_way, 1)):
            for row in rows:
                for group in range(first, self.groups):
                    self.terms.setdefault(row[group].lower(), Term(row, group))
        self.names = {name: Term(row, group) for row in names for group, name in enumerate(row)}
        self.pattern = finder({*self.terms, *map(str.lower, [*self.names, *exceptions])})

    def term(self, match: re.Match[str]) -> Term | None:
        """None for an exception."""
        return self.names.get(match[0]) or self.terms.get(match[0].lower())

    def found(self, text: str) -> Iterator[Term]:
        return filter(None, map(self.term, self.pattern.finditer(text)))

    def turned(self, text: str, steps: int = 1) -> str:
        def replace(match: re.Match[str]) -> str:
            if not (term := self.term(match)):
                return match[0]
            written, other = term.row[term.group], term.row[(term.group + steps) % self.groups]
            opens_sentence = re.search(
                r"(^|[.!?|\n])[\s\"“]*$", match.string[max(0, match.start() - 4) : match.start()]
            )
            if match[0] == written and not (opens_sentence and written[0].isupper()):
                return other
            return other.lower() if match[0].islower() else cased(other, match[0])

        return self.pattern.sub(replace, text)

    def versions(self, text: str) -> list[str]:
        """The text for each group in turn, going by its first term. Empty if it has none."""
        if not (first := next(self.found(text), None)):
            return []
        steps = ((group - first.group) % self.groups for group in range(self.groups))
        return [self.turned(text, step) if step else text for step in steps]


def cased(word: str, like: str) -> str:
    if like.isupper() and len(like) > 1:
        return word.upper()
    return word[:1].upper() + word[1:] if like[:1].isupper() else word


def finder(wanted: Iterable[str]) -> re.Pattern[str]:
    """Matches these words in any letter case, longest first. In scripts without spaces a word may stand anywhere."""
    endings: dict[str, list[str]] = {}  # by first letter, so that a long list is not tried word by word
    for word in sorted(wanted, key=len, reverse=True):
        endings.setdefault(word[0], []).append(re.escape(word[1:]))
    spaced, anywhere = (
        "|".join(f"{re.escape(c)}(?:{'|'.join(rest)})" for c, rest in endings.items() if unspaced(c) == side) or "(?!)"
        for side in (False, True)
    )
    letter = rf"[^\W{UNSPACED}]"
    return re.compile(rf"(?<!{letter})(?:{spaced})(?!{letter})|{anywhere}", re.I)
