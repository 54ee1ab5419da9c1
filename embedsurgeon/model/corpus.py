"""The text that a step measures the model on: a seeded sample of exactly so many tokens."""

import heapq
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import cache
from ..errors import EmbedsurgeonError
from ..files import StrPath
from ..passages import located, passages_in
from ..progress import note
from . import parallel, wikidpr
from .encoder import Encoder, Read
from .generation import Sampling, generate
from .model import Model
from .packing import Ids

FEWEST_TOKENS, MOST_TOKENS = 64, 2**24
WINDOW = 256  # tokens of one passage read at once
CHARACTERS_PER_TOKEN = 12  # an upper bound, for how much of a file to keep
SAMPLED_LENGTH = 64
VALIDATION_POSITIONS = 6144
OPENINGS = """The town of|The village of|The river|The island of|The battle of|The University of|The church was|
    The company was founded|The album was released|The film tells the story of|The novel follows|The species is|
    The series was|The song was written by|The club won|The station opened in|The building was designed by|
    The election was held|The theory of|The disease is|The term refers to|The game was developed by|
    The school has|The treaty was|The ship was launched|The festival takes place|The population was|The language is|
    In the early years of|In the nineteenth century,|In 1942,|In 1975,|In 1998,|In 2011,|In mathematics, a|
    In physics, the|After the war,|After graduating from|During the reign of|According to the census,|Born in|
    Born and raised in|As a child,|At the age of|Following the death of|Early life and career.|Personal life.|
    Critics praised the|The award was given to|The team was led by|The painting depicts|The law requires"""


class Text(NamedTuple):
    """A corpus that was given, and not written by the model."""

    origin: dict[str, Any]  # for the manifest: no path and no text
    passages: list[str]  # a sample, in random order
    whole: Callable[[], Iterable[str]]


@dataclass(eq=False)
class Corpus:
    """In two parts. Steps that choose a strength fit on the first and validate on the second."""

    model: Model
    tokens: int
    seed: int
    text: Text | None = None  # None where the model writes its own, when it is first asked for
    held_out: float = 0.25  # the largest share that validates

    @cached_property
    def windows(self) -> list[Ids]:
        if not self.text:
            return _written(self.model, self.tokens, self.seed)
        return windows_of(self.text.passages, self.model.encoder, self.tokens)

    @property
    def record(self) -> dict[str, Any]:
        return {**(self.text.origin if self.text else {"source": "self"}), "tokens": sum(map(len, self.windows))}

    @property
    def can_be_split(self) -> bool:
        return len(self.windows) >= 3 if self.text else self.tokens >= 4 * SAMPLED_LENGTH

    @cached_property
    def reads(self) -> list[Read]:
        """One for each window."""
        encoder, rng = self.model.encoder, random.Random(self.seed)
        return [encoder.predict(ids, encoder.readable(range(len(ids)), rng)) for ids in self.windows]

    @cached_property
    def cut(self) -> int:
        """The first window that validates."""
        count, positions = len(self.reads) - 1, len(self.reads[-1].at)
        while positions < VALIDATION_POSITIONS and count - 1 >= (1 - self.held_out) * len(self.reads):
            count -= 1
            positions += len(self.reads[count].at)
        return count

    @property
    def fitting(self) -> list[Read]:
        return self.reads[: self.cut]

    @property
    def validation(self) -> list[Read]:
        return self.reads[self.cut :]

    @cached_property
    def scored(self) -> list[Read]:
        """The validation text as perplexity is measured on it. One masking would score too few tokens."""
        if not self.model.source.masked:
            return self.validation
        passes = (list(self.model.encoder.predict_all(ids))[::2] for ids in self.windows[self.cut :])
        return [read for reads in passes for read in reads if read.at]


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


def prepare(name: StrPath | None, tokens: int, seed: int, model: Model) -> Corpus:
    """Does all that needs no weights, so that bad input is refused early."""
    if name == "self" and model.source.masked:
        raise EmbedsurgeonError("A masked model cannot write its own text; give --corpus a text file.")
    if name == "self":
        return Corpus(model, tokens, seed)
    whole: Callable[[], Iterable[str]]
    if name in (None, "wikidpr"):
        try:
            passages, commit = parallel.on_first(lambda: wikidpr.passages(tokens // 100, seed))
        except EmbedsurgeonError as error:
            if name or model.source.masked:
                raise EmbedsurgeonError(f"{error}; give --corpus a text file.") from None
            note(f"{error}; using text that the model writes itself (--corpus self).")
            return Corpus(model, tokens, seed)
        whole, origin = passages.copy, {"source": "wikidpr", "revision": commit}
    else:
        path, digest = located(str(name))
        whole, origin = partial(passages_in, path), {"source": "file", "sha256": digest}
    corpus = Corpus(model, tokens, seed, Text(origin, sample(whole(), CHARACTERS_PER_TOKEN * tokens, seed), whole))
    found = corpus.record["tokens"]
    if found < FEWEST_TOKENS - 1:
        cause = f"has only {found} tokens" if found else "is empty"
        raise EmbedsurgeonError(f"The corpus {name} {cause}; give one with at least {FEWEST_TOKENS} tokens of text.")
    if found < 0.99 * tokens:
        note(f"The corpus has {found:,} tokens, fewer than the {tokens:,} asked for; using all of it.")
    return corpus


def general(model: Model, tokens: int, seed: int) -> Corpus:
    """Model-written paragraphs of ordinary English, half of which validate. A small job reads fewer of them."""
    paragraphs = Path(__file__).with_name("general.txt").read_text(encoding="utf-8").splitlines()
    return Corpus(model, min(max(tokens, 1024), 8192), seed, Text({}, paragraphs, paragraphs.copy), held_out=0.5)


def _written(model: Model, tokens: int, seed: int) -> list[Ids]:
    """The unedited model's own continuations of encyclopedia openings."""
    encoder = model.encoder
    length = min(SAMPLED_LENGTH, encoder.room)
    starts = [encoder.start + encoder.encode(text.strip()) for text in OPENINGS.split("|")]
    random.Random(seed).shuffle(starts)
    openings = [starts[i % len(starts)] for i in range(-(-tokens // length))]
    allowed = torch.tensor([i for i in range(model.source.vocabulary) if i not in encoder.control])

    def write() -> list[Ids]:
        total = len(encoder.start) + length
        sampling = Sampling(total, 1.0, None, seed, total, allowed, exact=not model.in_bfloat16)
        written = generate(model.network, openings, sampling, 1, "Writing a corpus")
        return [(opening + reply)[:total] for opening, (reply,) in zip(openings, written, strict=True)]

    entry = cache.Entry.of("sampled", model.fingerprint, openings, length, seed, sorted(encoder.control))
    windows = [tuple(ids[len(encoder.start) :]) for ids in parallel.on_first(lambda: entry.json(write))]
    windows[-1] = windows[-1][: max(2, tokens - length * (len(windows) - 1))]
    return windows
