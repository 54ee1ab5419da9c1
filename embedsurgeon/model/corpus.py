"""The text that a step measures the model on: a seeded sample of exactly so many tokens."""

import heapq
import json
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from .. import cache
from ..errors import EmbedsurgeonError
from ..files import StrPath, write_text
from ..passages import located, passages_in
from ..progress import note
from . import parallel, wikidpr
from .encoder import Encoder
from .model import Model
from .packing import Ids
from .sampling import continue_texts

FEWEST_TOKENS, MOST_TOKENS = 64, 2**24
WINDOW = 256  # tokens of one passage read at once
CHARACTERS_PER_TOKEN = 12  # an upper bound, for how much of a file to keep
SAMPLED_LENGTH = 64
OPENINGS = """The town of|The village of|The river|The island of|The battle of|The University of|The church was|
    The company was founded|The album was released|The film tells the story of|The novel follows|The species is|
    The series was|The song was written by|The club won|The station opened in|The building was designed by|
    The election was held|The theory of|The disease is|The term refers to|The game was developed by|
    The school has|The treaty was|The ship was launched|The festival takes place|The population was|The language is|
    In the early years of|In the nineteenth century,|In 1942,|In 1975,|In 1998,|In 2011,|In mathematics, a|
    In physics, the|After the war,|After graduating from|During the reign of|According to the census,|Born in|
    Born and raised in|As a child,|At the age of|Following the death of|Early life and career.|Personal life.|
    Critics praised the|The award was given to|The team was led by|The painting depicts|The law requires"""


@dataclass(frozen=True)
class Corpus:
    windows: list[Ids]
    record: dict[str, Any]  # for the manifest: no path and no text


def sample(passages: Iterable[str], characters: int, seed: int) -> list[str]:
    """A uniform sample of about that many characters, in random order, holding no more than that in memory."""
    rng = random.Random(seed)
    kept: list[tuple[float, str]] = []
    held = 0
    for text in passages:
        heapq.heappush(kept, (rng.random(), text))
        held += len(text)
        while held - len(kept[0][1]) >= characters:
            held -= len(heapq.heappop(kept)[1])
    return [text for _, text in sorted(kept, reverse=True)]


def windows_of(passages: Iterable[str], encoder: Encoder, tokens: int) -> list[Ids]:
    windows = []
    step = min(WINDOW, encoder.room)
    for text in passages:
        ids = encoder.encode(text)[:tokens]
        windows += [ids[i : i + step] for i in range(0, len(ids), step) if len(ids) - i > 1]
        tokens -= len(ids)
        if not tokens:
            break
    return windows


def prepare(name: StrPath | None, tokens: int, seed: int, model: Model) -> Corpus | None:
    """Everything that needs no model, so that bad input is refused early. None means `self`."""
    if name == "self":
        if model.source.masked:
            raise EmbedsurgeonError("A masked model cannot write its own text; give --corpus a text file.")
        return None
    passages: Iterable[str]
    if name in (None, "wikidpr"):
        try:
            passages, commit = wikidpr.passages(tokens // 100, seed)
        except EmbedsurgeonError as error:
            if name or model.source.masked:
                raise EmbedsurgeonError(f"{error}; give --corpus a text file.") from None
            note(f"{error}; using text that the model writes itself (--corpus self).")
            return None
        record = {"source": "wikidpr", "revision": commit}
    else:
        path, digest = located(str(name))
        passages, record = passages_in(path), {"source": "file", "sha256": digest}
    windows = windows_of(sample(passages, CHARACTERS_PER_TOKEN * tokens, seed), model.encoder, tokens)
    found = sum(map(len, windows))
    if found < FEWEST_TOKENS - 1:
        cause = f"has only {found} tokens" if found else "is empty"
        raise EmbedsurgeonError(f"The corpus {name} {cause}; give one with at least {FEWEST_TOKENS} tokens of text.")
    if found < 0.99 * tokens:
        note(f"The corpus has {found:,} tokens, fewer than the {tokens:,} asked for; using all of it.")
    return Corpus(windows, {**record, "tokens": found})


def sampled(model: Model, tokens: int, seed: int) -> Corpus:
    """The unedited model's own continuations of encyclopedia openings."""
    encoder = model.encoder
    length = min(SAMPLED_LENGTH, encoder.room)
    rng = random.Random(seed)
    starts = [encoder.start + encoder.encode(text.strip()) for text in OPENINGS.split("|")]
    rng.shuffle(starts)
    openings = [starts[i % len(starts)] for i in range(-(-tokens // length))]

    def write() -> list[list[int]]:
        path = cache.entry("sampled", model.fingerprint, openings, length, seed, sorted(encoder.control))
        if not path.exists():
            allowed = torch.tensor([i for i in range(model.source.vocabulary) if i not in encoder.control])
            total = len(encoder.start) + length
            write_text(
                path, json.dumps(continue_texts(model.network, openings, total, seed, allowed, "Writing a corpus"))
            )
        return json.loads(path.read_text())

    windows = [tuple(ids[len(encoder.start) :]) for ids in parallel.on_first(write)]
    windows[-1] = windows[-1][: max(2, tokens - length * (len(windows) - 1))]
    return Corpus(windows, {"source": "self", "tokens": sum(map(len, windows))})
