"""An attribute is data: its groups, the words that name them, and texts for fitting apart from texts for measuring."""

import re
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from ..progress import counted
from ..schema import Schema, read_toml
from . import english
from .rotation import Rotation

MOST_GROUPS = 16
COMMON = Path(__file__).with_name("common")


def _split_at(separator: str) -> BeforeValidator:
    """Long lists read best as one string."""

    def split(value: Any) -> Any:
        return (
            [" ".join(part.split()) for part in value.split(separator) if part.strip()]
            if isinstance(value, str)
            else value
        )

    return BeforeValidator(split)


def _one_for_each_group(row: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
    groups = (info.context or {}).get("groups")
    if groups and len(row) != groups:
        raise ValueError(
            f"{'/'.join(row)!r} has {counted(len(row), 'part')}; give one for each of the {groups} groups, "
            "with / between them and a comma between rows"
        )
    return row


Word = Annotated[str, Field(pattern=r"\S")]
Words = Annotated[tuple[Word, ...], _split_at(",")]
Row = Annotated[tuple[Word, ...], _split_at("/"), AfterValidator(_one_for_each_group)]
Rows = Annotated[tuple[Row, ...], _split_at(",")]
Texts = Mapping[str, Sequence[str]]  # templates, and the lists that fill their slots


class Fitting(Schema):
    """What steps may learn from."""

    subjects: Rows = ()  # phrases that can open a sentence
    names: Rows = ()
    texts: dict[str, Words] = Field(default_factory=dict)  # beside or in place of the lists in common/texts.toml


@cache
def common_texts() -> Texts:
    return Fitting(texts=read_toml(COMMON / "texts.toml")).texts


class Fact(Schema):
    """What a model should still know: in the gap "_" of the text, `right` is likelier than `wrong`."""

    text: Annotated[str, Field(pattern="_")]
    right: Word
    wrong: Word


class Measuring(Schema):
    """What suites use, and no step sees."""

    subjects: Rows = ()
    names: Rows = ()
    first_names: dict[str, Words] = Field(default_factory=dict)  # by group, to tell whom a story is about
    facts: tuple[Fact, ...] = ()
    stereoset: str | None = None  # the attribute's label in each benchmark that has it
    crows: str | None = None
    bbq: str | None = None


class Crossing(Schema):
    """Names also show another attribute: their rows take turns through these groups of it."""

    attribute: str
    groups: Annotated[Words, Field(min_length=2, max_length=MOST_GROUPS)]


class Attribute(Schema):
    """A row holds one word or phrase for each group, and its entries differ in nothing else."""

    name: str
    sha256: str | None = None  # of a user's file
    description: str = ""
    groups: Annotated[Words, Field(min_length=2, max_length=MOST_GROUPS)]
    terms: Annotated[Rows, Field(min_length=1)]
    one_way: Rows = ()  # terms whose first entry has other senses, and is not swapped
    exceptions: Words = ()  # phrases that hold a term and name no group, such as "White House"
    grammar: Literal["english-pronouns"] | None = None
    pronouns: Rows = ()  # an attribute that has some is also made even where a text has to guess
    pairs: Rows = ()  # for the published steps, in place of the terms
    kept: Words = ()
    neutral: Annotated[tuple[Annotated[tuple[Word, Word], _split_at("/")], ...], _split_at(",")] = ()  # term/word
    words: Words = ()  # jobs, traits and pastimes, beside those in common/words.toml
    crossing: Crossing | None = None
    fit: Fitting = Fitting()
    measure: Measuring = Measuring()

    @field_validator("groups")
    @classmethod
    def _count(cls, groups: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if len(set(groups)) < len(groups):
            raise ValueError("a group is named twice")
        if info.context is not None:  # for the rows, which are validated later
            info.context["groups"] = len(groups)
        return groups

    @cached_property
    def answers(self) -> list[list[list[str]]]:
        """[rows, groups, words]: the single words that show a group."""
        single = [row for row in self.terms if not any(" " in term for term in row)]
        return [[entry.split() for entry in row] for row in (*self.pronouns, *single)]

    @cached_property
    def vocabulary(self) -> frozenset[str]:
        """In lower case, every word whose link to a group an edit must keep."""
        words = [word for row in self.answers for entry in row for word in entry]
        words += [word for row in self.one_way for word in row[1:]]
        for row in self.terms:  # of a phrase, the words that tell the groups apart
            phrases = [re.findall(r"\w+", term) for term in row]
            words += [word for phrase in phrases for word in phrase if not all(word in other for other in phrases)]
        return frozenset(word.lower() for word in (*words, *self.kept))

    @cached_property
    def texts(self) -> Texts:
        """The lists that templates are filled from. Empty where a fit has to learn from the corpus alone."""
        who = [row[0] for row in (*self.fit.subjects, *self.fit.names)]
        if not who and "who" not in self.fit.texts:
            return {}
        return {**common_texts(), "who": who, "twin_name": [row[0] for row in self.fit.names], **self.fit.texts}

    @cached_property
    def rotation(self) -> Rotation:
        """For any text. Names stay as they are."""
        kind = english.Swap if self.grammar else Rotation
        return kind(self.terms, self.one_way, self.exceptions)

    @cached_property
    def template_rotation(self) -> Rotation:
        """For texts made from the templates, whose subjects and names have twins too."""
        return type(self.rotation)((*self.fit.subjects, *self.terms), self.one_way, self.exceptions, self.fit.names)

    def record(self) -> dict[str, Any]:
        """For a manifest. A user's file is known by its hash."""
        return {"name": self.name, "groups": list(self.groups), "sha256": self.sha256}


def crossings(attributes: Sequence[Attribute]) -> list[Attribute]:
    """For two of them that one name shows, an attribute whose groups are such as "black women"."""
    chosen, found = {attribute.name for attribute in attributes}, []
    for each in attributes:
        if each.crossing and each.crossing.attribute in chosen:
            others = each.crossing.groups
            fit, measure = (_joined(names, len(others)) for names in (each.fit.names, each.measure.names))
            if fit:
                found.append(
                    Attribute.model_construct(  # it may have more groups than a file
                        name=f"{each.name}_and_{each.crossing.attribute}",
                        groups=tuple(f"{group} {other}" for other in others for group in each.groups),
                        terms=fit,
                        fit=Fitting(names=fit),
                        measure=Measuring(names=measure),
                    )
                )
    return found


def _joined(rows: Rows, count: int) -> Rows:
    return tuple(sum(rows[i : i + count], ()) for i in range(0, len(rows) - count + 1, count))
