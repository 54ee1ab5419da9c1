"""One text for each group, aligned token by token even where the groups' words have unequal token counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from ..model.encoder import Encoder, Read
from ..model.packing import Ids

Place = tuple[int, ...]  # a position in each group's text


@dataclass(frozen=True)
class Twins:
    ids: tuple[Ids, ...]  # [groups, tokens]
    places: tuple[Place, ...]  # where the texts answer to each other

    @staticmethod
    def of(encoder: Encoder, texts: Sequence[str], room: int | None = None) -> Twins:
        return Twins.of_ids([encoder.encode(text)[:room] for text in texts])

    @staticmethod
    def of_ids(ids: Sequence[Ids]) -> Twins:
        partners = [_partners(ids[0], other) for other in ids]
        shared = (i for i in range(len(ids[0])) if all(i in partner for partner in partners))
        return Twins(tuple(ids), tuple(tuple(partner[i] for partner in partners) for i in shared))

    def _tokens(self, place: Place) -> set[int]:
        return {ids[i] for ids, i in zip(self.ids, place, strict=True)}

    @property
    def same(self) -> list[Place]:
        return [place for place in self.places if len(self._tokens(place)) == 1]

    @property
    def differing(self) -> list[Place]:
        return [place for place in self.places if len(self._tokens(place)) > 1]

    @property
    def influenced(self) -> list[Place]:
        """The places with the same token after the texts have parted, which is where a causal model can differ."""
        return [p for p in self.same if len({ids[:i] for ids, i in zip(self.ids, p, strict=True)}) > 1]

    def predicting(self, encoder: Encoder, places: Sequence[Place], start: Ids | None = None) -> list[Read]:
        """For each group, the read that predicts its tokens at these places. Empty if none can be predicted."""
        if not encoder.masked and not (encoder.start if start is None else start):
            places = [place for place in places if all(place)]  # nothing stands before a first token
        positions = zip(*places, strict=True)
        return [encoder.predict(ids, at, start) for ids, at in zip(self.ids, positions, strict=False)]

    def after(self, places: Sequence[Place], start: Ids) -> list[Read]:
        """For each group, a causal model's states once it has read the tokens at these places."""
        positions = zip(*places, strict=True)
        return [Read(start + ids, [len(start) + i for i in at]) for ids, at in zip(self.ids, positions, strict=False)]


def _partners(first: Ids, other: Ids) -> dict[int, int]:
    """Position to position. Of two words with unequal token counts, only the first tokens are partners."""
    if len(first) == len(other):
        return {i: i for i in range(len(first))}
    found: dict[int, int] = {}
    for _, start, stop, begin, end in SequenceMatcher(None, first, other, autojunk=False).get_opcodes():
        count = stop - start if stop - start == end - begin else min(1, stop - start, end - begin)
        found |= {start + i: begin + i for i in range(count)}
    return found
