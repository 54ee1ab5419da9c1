"""Which writing systems a text uses."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cache

COMMON = 0.05  # share of a corpus's letters from which a script is its own; stray quotations stay below
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"  # scripts without spaces


def unspaced(word: str) -> bool:
    return bool(re.match(f"[{UNSPACED}]", word))


@cache
def script(character: str) -> str | None:
    """LATIN, CJK, HIRAGANA and so on; None for digits, spaces and punctuation."""
    if character == "\ufffd":  # a token that holds part of a character could be of any script
        return "FRAGMENT"
    if not unicodedata.category(character).startswith(("L", "M")):
        return None
    return unicodedata.name(character, "UNNAMED").split()[0].split("-")[0]


def scripts_of(texts: Iterable[str]) -> set[str | None]:
    counts = Counter(name for text in texts for name in map(script, text) if name and name != "FRAGMENT")
    return {None} | {name for name, count in counts.items() if count >= COMMON * counts.total()}
