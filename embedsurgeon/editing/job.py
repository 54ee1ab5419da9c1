"""What all steps of one command share: its inputs, the model and the corpus."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from .. import defaults, tables
from ..attributes import catalogue
from ..attributes.attribute import Attribute
from ..attributes.pair_files import read_columns
from ..checkpoint.source import Source
from ..errors import EmbedsurgeonError
from ..files import StrPath, file_hash
from ..model import corpus as corpora
from ..model.corpus import Corpus
from ..model.model import Model


class Options(NamedTuple):
    """As the user gave them; None stands for the default."""

    corpus: StrPath | None = None
    tokens: int | None = None
    pairs: StrPath | None = None
    sentences: StrPath | None = None
    seed: int | None = None
    max_perplexity_increase: float | None = None
    attributes: Sequence[StrPath] = ()


class Sentences(NamedTuple):
    pairs: tuple[tuple[str, str], ...]
    sha256: str


@dataclass(frozen=True)
class Inputs:
    """The options, checked, with their defaults filled in and their files read."""

    attributes: tuple[Attribute, ...]
    pairs_sha256: str | None  # where the attribute is a user's word pairs
    sentences: Sentences | None
    tokens: int
    seed: int
    budget: float  # per cent of perplexity

    @staticmethod
    def of(options: Options) -> Inputs:
        _check_types(options)
        tokens = defaults.TOKENS if options.tokens is None else options.tokens
        budget = options.max_perplexity_increase
        budget = defaults.MAX_PERPLEXITY_INCREASE if budget is None else budget
        seed = options.seed or 0
        if not corpora.FEWEST_TOKENS <= tokens <= corpora.MOST_TOKENS:
            raise EmbedsurgeonError(f"--tokens is {tokens:,}; give {corpora.FEWEST_TOKENS} to {corpora.MOST_TOKENS:,}.")
        if not 0 < budget < math.inf:
            raise EmbedsurgeonError(f"--max-perplexity-increase is {budget}; give a positive percentage, such as 2.")
        if not 0 <= seed < 2**63:
            raise EmbedsurgeonError(f"--seed is {seed}; give a whole number from 0 to 2^63 - 1.")
        if options.pairs and options.attributes:
            raise EmbedsurgeonError("--pairs describes an attribute of its own; leave it or --attribute out.")
        attributes = (catalogue.from_pairs(options.pairs),) if options.pairs else catalogue.load_all(options.attributes)
        sentences = None
        if options.sentences:
            path = tables.existing(options.sentences, "sentences file")
            sentences = Sentences(read_columns(path, "sentence"), file_hash(path))
        return Inputs(attributes, attributes[0].sha256 if options.pairs else None, sentences, tokens, seed, budget)


def _check_types(options: Options) -> None:
    kinds: list[tuple[str, Any, str]] = [
        *((name, str | os.PathLike, "path") for name in ("corpus", "pairs", "sentences")),
        *((name, int, "whole number") for name in ("tokens", "seed")),
        ("max_perplexity_increase", int | float, "number"),
    ]
    for name, kind, description in kinds:
        if not isinstance(value := getattr(options, name), kind | None):
            raise EmbedsurgeonError(f"{name} is a {type(value).__name__}; give a {description}.")


@dataclass(frozen=True, eq=False)
class Job:
    inputs: Inputs
    model: Model
    corpus: Corpus

    @staticmethod
    def of(source: Source, options: Options, device: torch.device, needs: Collection[str]) -> Job:
        """Refuses bad options and files, without the weights. `needs` are those of the steps that will run."""
        inputs, model = Inputs.of(options), Model(source, device, "training" in needs)
        if inputs.sentences and "sentences" not in needs:
            raise EmbedsurgeonError("--sentences serves attention guidance only; leave it out or choose such a recipe.")
        if options.corpus not in (None, "self", "wikidpr"):
            path = Path(str(options.corpus)).expanduser()
            if not path.is_dir():
                tables.existing(path, "corpus")  # a typo is an error even where no step would read it
            elif source.folder.is_relative_to(path.resolve()):
                raise EmbedsurgeonError(f"The corpus {path} holds the model too; give a folder of text alone.")
        if "corpus" in needs:
            return Job(inputs, model, corpora.prepare(options.corpus, inputs.tokens, inputs.seed, model))
        return Job(inputs, model, Corpus(model, inputs.tokens, inputs.seed))

    @property
    def source(self) -> Source:
        return self.model.source

    @cached_property
    def general(self) -> Corpus:
        """Text that ships with the package, so that no result hangs on a narrow or foreign corpus."""
        return corpora.general(self.model, self.inputs.tokens, self.inputs.seed)


def once_per_job[T](work: Callable[[Job], T]) -> Callable[[Job], T]:
    """For what one step works out and another can use. It is kept as long as the job is."""
    found: WeakKeyDictionary[Job, T] = WeakKeyDictionary()

    @wraps(work)
    def remembered(job: Job) -> T:
        if job not in found:
            found[job] = work(job)
        return found[job]

    return remembered
