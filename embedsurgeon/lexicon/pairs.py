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

    def tokens(self, encoder: Encoder, forms: Forms) -> tuple[list[TokenPair], dict[str, str]]:
        """The pairs whose words are one token each, and why each other pair is skipped."""
        used: list[TokenPair] = []
        skipped: dict[str, str] = {}
        taken: set[int] = set()
        for words in self.words:
            label = "/".join(words)
            male, female = (encoder.token(word, bare=forms == "bare") for word in words)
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
        return {"source": "file" if self.sha256 else "built-in", "sha256": self.sha256, "count": len(self.words)}


def load(name: StrPath | None) -> Pairs:
    if name is None:
        return Pairs(tuple((male, female) for male, female in (pair.split("/") for pair in PUBLISHED.split())))
    path = tables.existing(name, "pairs file")
    return Pairs(read_columns(path, "word"), file_hash(path))


def _is_header(first: str, second: str) -> tuple[bool, bool]:
    """Whether a row names the columns, and whether it puts the female one first."""
    names = [re.sub(r"[\W_]|words?$|forms?$|terms?$|sentences?$", "", cell.lower()) for cell in (first, second)]
    return "/".join(names) in HEADERS.split(), "/".join(names[::-1]) in HEADERS.split()


def read_columns(path: Path, item: str) -> tuple[tuple[str, str], ...]:
    """The distinct rows of a two-column file, male column first. A title or header above them is passed over."""
    pairs: dict[tuple[str, str], None] = {}
    step, opened = 1, False
    for number, row in tables.rows(path):
        cells = [unicodedata.normalize("NFC", " ".join(cell.split())) for cell in row if cell]
        if (len(cells) == 1 and not opened) or cells[0].startswith("#"):
            continue
        if len(cells) != 2:
            raise EmbedsurgeonError(
                f"{path}, row {number}, has {len(cells)} filled cells; put two {item}s on each row."
            )
        forward, backward = _is_header(*cells)
        # Further down, "male, female" is a pair like any other.
        if opened or not (forward or backward):
            first, second = cells[::step]
            pairs[first, second] = None
        elif backward:
            step = -1
        opened = True
        if len(pairs) > MOST_PAIRS:
            raise EmbedsurgeonError(f"{path} has more than {MOST_PAIRS:,} pairs; give fewer.")
    if not pairs:
        raise EmbedsurgeonError(
            f"{path} has no pairs; put two {item}s on each row, split by a comma, semicolon or tab."
        )
    return tuple(pairs)
