"""Texts beside their gender-swapped twins, for the counterfactual edit to compare."""

import random
from collections.abc import Callable
from itertools import islice
from typing import Any

from ..attributes import rewrite
from ..errors import EmbedsurgeonError
from ..model.encoder import Read
from ..model.packing import Ids
from . import texts
from .subject import Job

LENGTH = 56  # tokens of a passage


def passages(job: Job, count: int) -> list[tuple[str, str]]:
    """Pieces of the fitting text that hold a swapped word, each beside its twin."""
    swap = rewrite.swapper(job.pairs.words) if job.pairs.custom else rewrite.swap
    windows, decode = job.corpus.windows[: job.cut], job.model.encoder.decode
    pieces = (decode(ids[i : i + LENGTH]) for ids in windows for i in range(0, len(ids), LENGTH))
    twins = list(islice(((text, twin) for text in pieces if (twin := swap(text)) != text), count))
    if job.pairs.custom and not twins:
        raise EmbedsurgeonError(
            "No usable pair: none of the pairs' words occurs in the corpus; give text that uses them."
        )
    return twins


def groups(job: Job) -> list[list[Read]]:
    """Groups of equal weight. In each, a read is followed by its twin's."""
    encoder, own = job.model.encoder, job.pairs.custom
    count, rng = max(8, min(96, job.tokens // 340)), random.Random(job.seed)

    def reads(
        pairs: list[tuple[str, str]], last_only: bool, start: Callable[[], Ids] = lambda: encoder.start
    ) -> list[Read]:
        return [read for pair in pairs for read in texts.twin_reads(encoder, pair, start(), rng, last_only)]

    pieces = passages(job, 3 * count if own else count)
    found = [reads(pieces, False)]
    if not own:
        told = texts.sentences("gendered", rng)
        stories = [f"{next(told)} {next(told)}" for _ in range(count)]
        whole = [text[: text.rindex(". ") + 1] for text, _ in pieces if ". " in text]
        asked = [text + rng.choice(texts.TEXTS["endings"]) for text in whole + stories]
        found.append(reads([(text, rewrite.swap(text)) for text in asked], True))
        for kind, last_only in (("leading", True), ("gendered", False)):
            pairs = [(text, texts.swap_with_names(text)) for text in islice(texts.sentences(kind, rng), 2 * count)]
            found.append(reads(pairs, last_only, texts.starts(encoder, rng)))
    if not any(found):
        raise EmbedsurgeonError(
            "No usable pair: the model's tokenizer cannot tell the pairs' words apart; give others."
        )
    return [group for group in found if group]


def pairs_seen(job: Job) -> dict[str, Any]:
    """Which of a user's pairs the corpus uses, for the report."""
    text = " ".join(map(job.model.encoder.decode, job.corpus.windows[: min(job.cut, 1024)]))
    pattern = rewrite.finder({word.lower() for pair in job.pairs.words for word in pair})
    occurring = {word.lower() for word in pattern.findall(text)}
    seen = {"/".join(pair): any(word.lower() in occurring for word in pair) for pair in job.pairs.words}
    skipped = {label: "not in the corpus sample" for label, found in seen.items() if not found}
    return {"used": [label for label, found in seen.items() if found], "skipped": skipped}
