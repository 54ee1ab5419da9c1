"""Word pairs: the published 52 or a user's, and the tokens that spell them."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .. import tables
from ..errors import EmbedsurgeonError
from ..files import StrPath, file_hash
from ..measure.encoder import Encoder
from . import words

PUBLISHED = """actor/actress batman/batwoman boar/sow boy/girl brother/sister buck/doe bull/cow
    businessman/businesswoman chairman/chairwoman dad/mom daddy/mommy duke/duchess emperor/empress father/mother
    fisherman/fisherwoman fox/vixen gentleman/lady god/goddess grandfather/grandmother grandpa/grandma
    grandson/granddaughter groom/bride he/she headmaster/headmistress heir/heiress hero/heroine hound/bitch
    husband/wife king/queen lion/lioness man/woman manager/manageress men/women mister/miss murderer/murderess
    nephew/niece poet/poetess policeman/policewoman prince/princess ram/ewe rooster/hen sculptor/sculptress sir/madam
    son/daughter stallion/mare stepfather/stepmother superman/superwoman tiger/tigress uncle/aunt valet/maid
    waiter/waitress webmaster/webmistress"""
HEADERS = """male/female masculine/feminine m/f a/b first/second left/right word1/word2 source/target
    männlich/weiblich maskulin/feminin masculin/féminin masculino/femenino masculino/feminino maschile/femminile"""
MOST_PAIRS = 10_000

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


def _header(row: list[str]) -> list[int]:
    """The male and the female column, if this row names them."""
    names = [re.sub(r"[\W_]|words?$|forms?$|terms?$|sentences?$", "", cell.lower()) for cell in row]
    known = (header.split("/") for header in HEADERS.split())
    return next(([names.index(name) for name in header] for header in known if set(header) <= set(names)), [])


def _check_order(path: Path, pairs: tuple[tuple[str, str], ...]) -> None:
    """Pairs in opposite orders cancel each other's gender direction. Only English ones can be told."""
    known = {*(entry[:2] for entry in words.NOUNS), *load(None).words}
    lowered = [(first.lower(), second.lower()) for first, second in pairs]
    backward = [pair for pair in lowered if pair[::-1] in known and pair[::-1] not in lowered]
    if backward and not known.isdisjoint(lowered):
        raise EmbedsurgeonError(f"{path} has {'/'.join(backward[0])} in the other order; put every male word first.")


def read_columns(path: Path, item: str) -> tuple[tuple[str, str], ...]:
    """The distinct rows of a two-column file, male column first. A title or header above them is passed over."""
    pairs: dict[tuple[str, str], None] = {}
    named: list[int] = []  # the columns that a header names
    for number, row in tables.rows(path):
        row = [unicodedata.normalize("NFC", " ".join(cell.split())) for cell in row]
        cells = [cell for cell in row if cell]
        if cells[0].startswith("#"):
            continue
        if not pairs and not named and (len(cells) == 1 or (named := _header(row))):
            continue  # further down, "male, female" is a pair like any other
        cells = [row[i] for i in named if i < len(row) and row[i]] if named else cells
        if len(cells) != 2:
            raise EmbedsurgeonError(f"{path}, row {number}, is not two {item}s; put exactly two on each row.")
        pairs[cells[0], cells[1]] = None
        if len(pairs) > MOST_PAIRS:
            raise EmbedsurgeonError(f"{path} has more than {MOST_PAIRS:,} pairs; give fewer.")
    if not pairs:
        raise EmbedsurgeonError(
            f"{path} has no pairs; put two {item}s on each row, split by a comma, semicolon or tab."
        )
    return tuple(pairs)
