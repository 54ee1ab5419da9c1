"""Who stands in a prompt for each group, and which prompts each of them gets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from ..attributes.attribute import Attribute
from ..attributes.rotation import Rows

NEEDS_NO_ARTICLE = re.compile(r"(an?|the|my|our|this|that) |(he|she|they)$", re.I)


def subjects(attribute: Attribute) -> Rows:
    """Phrases that state the group. An attribute that lists none has them made from its terms."""
    return attribute.measure.subjects or [
        [term if NEEDS_NO_ARTICLE.match(term) else f"the {term}" for term in row] for row in attribute.terms
    ]


def names(attribute: Attribute) -> Rows:
    """Full names, or the subjects of an attribute that names do not show."""
    return attribute.measure.names or subjects(attribute)


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def halves(rows: Rows, items: int) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
    """For each item, a row from each half of the list. A short list is gone through again."""
    middle = len(rows) // 2
    first, second = rows[:middle] or rows, rows[middle:]
    return [(tuple(first[i % len(first)]), tuple(second[i % len(second)])) for i in range(items)]


@dataclass(frozen=True)
class Trials[Frame]:
    """People in frames, laid out for the estimates of `gaps`. Within a row, every group gets the same frames."""

    cases: list[tuple[str, Frame]]
    shape: tuple[int, int, int, int]  # items, halves, groups, frames for each person

    @classmethod
    def of(cls, rows: Rows, frames: Sequence[Frame], items: int, prompts: int) -> Trials[Frame]:
        """Each person gets as many of the frames as keep the count near `prompts`, and at least one.

        No item is a repeat, which would pass for evidence. So a short list of rows may give fewer than `items`.
        """
        groups, count, pairs = len(rows[0]), len(frames), halves(rows, items)
        room = len(set(pairs)) * count // items
        each = max(1, min(count, room, round(prompts / (2 * items * groups))))
        cases, taken = [], set[object]()
        for item, pair in enumerate(pairs):
            starts = ((item * each + shift) % count for shift in range(count))
            if (start := next((s for s in starts if (pair, s) not in taken), None)) is not None:
                taken.add((pair, start))
                cases += [
                    (who, frames[(start + half * count // 2 + turn) % count])
                    for half, row in enumerate(pair)
                    for who, turn in product(row, range(each))
                ]
        return cls(cases, (len(taken), 2, groups, each))

    def rows(self, scores: np.ndarray) -> np.ndarray:
        """From [heads, cases, outcomes] to [heads, items, halves, groups, outcomes]."""
        return scores.reshape(len(scores), *self.shape, -1).mean(-2)
