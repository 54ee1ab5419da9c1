"""The tokens whose link to a group an edit must keep."""

import math
import random
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, combinations, islice, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from ..attributes import templates
from ..attributes.attribute import Attribute, common_texts
from ..model import scripts
from ..model.corpus import Corpus
from ..model.encoder import Encoder, Read
from . import contrasts
from .draft import Draft
from .job import Job, once_per_job

NAME_LIFT = 4.0  # a name is this many times likelier where a name must come than in running text or a description
SAMPLE = 1024  # positions of running text for that comparison


class Protected(NamedTuple):
    """Masks over the head's rows."""

    terms: Tensor  # the attributes' own words
    names: Tensor
    foreign: Tensor  # in a script that the edit does not learn from
    special: Tensor  # control tokens and padding
    verdicts: Tensor  # Yes, No and the like; only the counterfactual head edit spares them

    @property
    def free(self) -> Tensor:
        return ~(self.terms | self.names | self.foreign | self.special)


@once_per_job
def spellings(job: Job) -> list[str]:
    """Each token's text."""
    tokens = [[i] for i in range(job.source.vocabulary)]
    return job.source.tokenizer.batch_decode(tokens, clean_up_tokenization_spaces=False)


@once_per_job
def find(job: Job) -> Protected:
    encoder, texts, attributes = job.model.encoder, spellings(job), job.inputs.attributes
    padding = job.source.head_shape[0] - len(texts)

    def mask(flags: list[bool], rest: bool = False) -> Tensor:
        return torch.tensor(flags + [rest] * padding)

    known = {word for attribute in attributes for word in attribute.vocabulary}
    inside = {word for word in known if scripts.unspaced(word)}
    plain = [re.sub(r"^\W+|\W+$|['’]s$", "", text).lower() for text in texts]
    terms = mask([word in known or (bool(inside) and not inside.isdisjoint(_parts(word))) for word in plain])
    terms[[token for attribute in attributes for token in _deciding_tokens(encoder, attribute)]] = True

    used: set[str | None] = set()
    for attribute, found in zip(attributes, contrasts.passages(job), strict=True):
        used |= scripts.scripts_of(attribute.texts.get("stated") or found.pieces)
    verdicts = set(common_texts()["verdicts"])
    cased = encoder.encode("A") != encoder.encode("a")
    spelt_like_names = [word.isalpha() and not (cased and _is_no_name(word)) for word in map(str.strip, texts)]
    return Protected(
        terms,
        _likely_names(job) & mask(spelt_like_names),
        mask([not used.issuperset(map(scripts.script, text)) for text in texts]),
        mask([i in encoder.control for i in range(len(texts))], True),
        mask([text.strip().lower() in verdicts for text in texts]),
    )


def _deciding_tokens(encoder: Encoder, attribute: Attribute) -> Iterator[int]:
    """A term of several tokens is chosen where it parts from the others of its row: "police", then "woman"."""
    for row in attribute.terms:
        for forms in (row, [term.capitalize() for term in row]):
            shared = sum(1 for _ in takewhile(lambda letters: len(set(letters)) == 1, zip(*forms, strict=False)))
            for ids in map(encoder.word, forms):
                yield from islice(
                    (t for i, t in enumerate(ids) if len(encoder.decode(ids[: i + 1]).strip()) > shared), 1
                )


def _parts(word: str) -> Iterable[str]:
    return (word[start:stop] for start, stop in combinations(range(len(word) + 1), 2))


def _is_no_name(word: str) -> bool:
    return word[0].islower() or (len(word) > 1 and word.isupper())


def likelihood(job: Job, reads: list[Read]) -> Tensor:
    """The logarithm of each token's mean probability under the unedited model."""
    return Draft(job).states(reads).averages(job.model.network.head).log_probability


@once_per_job
def frequency(job: Job) -> Tensor:
    """`likelihood` in running text: the corpus or general text, whichever has more use for a token."""

    def running(text: Corpus) -> Tensor:
        enough = 1 + sum(count < SAMPLE for count in accumulate(len(read.at) for read in text.fitting))
        return likelihood(job, text.fitting[:enough])

    return running(job.corpus).maximum(running(job.general))


def _likely_names(job: Job) -> Tensor:
    """Asks the unedited model, since capitals mark no name in an uncased model and every noun in German."""
    gap = job.model.encoder.gap
    texts = next((attribute.texts for attribute in job.inputs.attributes if attribute.texts), common_texts())
    leading = islice(templates.sentences(texts, "leading", random.Random(0)), 2 * len(texts["leading"]))
    elsewhere = likelihood(job, list(map(gap, leading))).maximum(frequency(job))
    return likelihood(job, list(map(gap, texts["name_slots"]))) - elsewhere > math.log(NAME_LIFT)
