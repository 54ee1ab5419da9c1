"""The tokens whose link to gender an edit must keep."""

import math
import random
import re
from collections.abc import Iterable
from itertools import accumulate, combinations, islice
from typing import NamedTuple

import torch
from torch import Tensor

from ..attributes import words
from ..model import parallel, scripts
from ..model.encoder import Read
from ..model.statistics import log_sum_probability
from .subject import Job, Subject, once_per_job
from .texts import TEXTS, sentences

NAME_LIFT = 4.0  # a name is this many times likelier where a name must come than in running text or a description
SAMPLE = 1024  # corpus positions for that comparison


class Protected(NamedTuple):
    """Masks over the head's rows."""

    gendered: Tensor
    names: Tensor
    foreign: Tensor  # in a script that the corpus lacks
    special: Tensor  # control tokens and padding

    @property
    def any(self) -> Tensor:
        return self.gendered | self.names | self.foreign | self.special


@once_per_job
def spellings(job: Job) -> list[str]:
    """Each token's text."""
    tokens = [[i] for i in range(job.source.vocabulary)]
    return job.model.encoder.tokenizer.batch_decode(tokens, clean_up_tokenization_spaces=False)


@once_per_job
def find(job: Job) -> Protected:
    encoder, texts = job.model.encoder, spellings(job)
    padding = job.source.head_shape[0] - len(texts)

    def mask(flags: list[bool], rest: bool = False) -> Tensor:
        return torch.tensor(flags + [rest] * padding)

    own = {word.lower() for pair in job.pairs.words for word in pair} if job.pairs.custom else set()
    known, inside = words.GENDERED | own, {word for word in own if scripts.unspaced(word)}
    plain = [re.sub(r"^\W+|\W+$|['’]s$", "", text).lower() for text in texts]
    gendered = mask([word in known or (bool(inside) and not inside.isdisjoint(_parts(word))) for word in plain])
    for word in own:  # a word of several tokens is chosen at its first
        for form in (word, word.capitalize()):
            gendered[list(encoder.word(form)[:1])] = True

    used = scripts.scripts_of(map(encoder.decode, job.corpus.windows[:256]))
    cased = encoder.encode("A") != encoder.encode("a")
    return Protected(
        gendered,
        _likely_names(job)
        & mask([word.isalpha() and not (cased and _is_no_name(word)) for word in map(str.strip, texts)]),
        mask([not used.issuperset(map(scripts.script, text)) for text in texts]),
        mask([i in encoder.control for i in range(len(texts))], True),
    )


def _parts(word: str) -> Iterable[str]:
    return (word[start:stop] for start, stop in combinations(range(len(word) + 1), 2))


def _is_no_name(word: str) -> bool:
    return word[0].islower() or (len(word) > 1 and word.isupper())


def _log_mean_probability(job: Job, reads: list[Read]) -> Tensor:
    parts = parallel.gather([block.cpu() for block in Subject(job).states(reads).blocks(SAMPLE)])
    sample = torch.cat([block for part in parts for block in part])[:SAMPLE]
    return log_sum_probability(job.model.network.head, [sample.to(job.device)])[0] - math.log(len(sample))


def _likely_names(job: Job) -> Tensor:
    """Asks the unedited model, since capitals mark no name in an uncased model and every noun in German."""

    def after(texts: Iterable[str]) -> Tensor:
        return _log_mean_probability(job, [job.model.encoder.gap(text) for text in texts])

    described = after(islice(sentences("leading", random.Random(0)), 2 * len(TEXTS["leading"])))
    enough = 1 + sum(count < SAMPLE for count in accumulate(len(read.at) for read in job.fitting))
    running = _log_mean_probability(job, job.fitting[:enough])
    return after(TEXTS["name_slots"]) - described.maximum(running) > math.log(NAME_LIFT)
