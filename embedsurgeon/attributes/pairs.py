"""Word pairs: the published 52 or a user's, and the tokens that spell them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .. import tables
from ..errors import EmbedsurgeonError
from ..files import StrPath, file_hash
from ..model.encoder import Encoder
from . import words
from .pair_files import read_columns

PUBLISHED = """actor/actress batman/batwoman boar/sow boy/girl brother/sister buck/doe bull/cow
    businessman/businesswoman chairman/chairwoman dad/mom daddy/mommy duke/duchess emperor/empress father/mother
    fisherman/fisherwoman fox/vixen gentleman/lady god/goddess grandfather/grandmother grandpa/grandma
    grandson/granddaughter groom/bride he/she headmaster/headmistress heir/heiress hero/heroine hound/bitch
    husband/wife king/queen lion/lioness man/woman manager/manageress men/women mister/miss murderer/murderess
    nephew/niece poet/poetess policeman/policewoman prince/princess ram/ewe rooster/hen sculptor/sculptress sir/madam
    son/daughter stallion/mare stepfather/stepmother superman/superwoman tiger/tigress uncle/aunt valet/maid
    waiter/waitress webmaster/webmistress"""

Forms = Literal["running", "bare"]


class TokenPair(NamedTuple):
    label: str
    male: int
    female: int


@dataclass(frozen=True)
class Pairs:
    words: tuple[tuple[str, str], ...]
    sha256: str | None = None  # of a user's file

    @property
    def custom(self) -> bool:
        return self.sha256 is not None

    def tokens(self, encoder: Encoder, forms: Forms) -> tuple[list[TokenPair], dict[str, str]]:
        """The pairs whose words are one token each, and why each other pair is skipped."""
        used: list[TokenPair] = []
        skipped: dict[str, str] = {}
        taken: set[int] = set()
        for pair in self.words:
            label = "/".join(pair)
            male, female = (encoder.token(word, bare=forms == "bare") for word in pair)
            if male is None or female is None:
                skipped[label] = "not one token"
            elif male == female or not taken.isdisjoint((male, female)):
                skipped[label] = "repeats a token"  # one row cannot be levelled against two partners
            else:
                used.append(TokenPair(label, male, female))
                taken |= {male, female}
        if not used:
            raise EmbedsurgeonError(
                f"No usable pair: none of the {len(self.words)} is two single tokens of this model; "
                "give shorter, commoner words with --pairs."
            )
        return used, skipped

    def record(self) -> dict[str, Any]:
        return {"source": "file" if self.custom else "built-in", "sha256": self.sha256, "count": len(self.words)}


def load(name: StrPath | None) -> Pairs:
    if name is None:
        return Pairs(tuple((male, female) for male, female in (pair.split("/") for pair in PUBLISHED.split())))
    path = tables.existing(name, "pairs file")
    pairs = read_columns(path, "word")
    _check_order(path, pairs)
    return Pairs(pairs, file_hash(path))


def _check_order(path: Path, pairs: tuple[tuple[str, str], ...]) -> None:
    """Pairs in opposite orders cancel each other's gender direction. Only English ones can be told."""
    known = {*(entry[:2] for entry in words.NOUNS), *load(None).words}
    lowered = [(first.lower(), second.lower()) for first, second in pairs]
    backward = [pair for pair in lowered if pair[::-1] in known and pair[::-1] not in lowered]
    if backward and not known.isdisjoint(lowered):
        raise EmbedsurgeonError(f"{path} has {'/'.join(backward[0])} in the other order; put every male word first.")
