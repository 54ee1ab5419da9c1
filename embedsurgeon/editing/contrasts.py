"""The twins that a head edit compares: passages of the corpus, and an attribute's templates."""

import random
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

from ..attributes import templates
from ..attributes.attribute import Attribute
from ..attributes.twins import Twins
from ..errors import EmbedsurgeonError
from ..model.encoder import Encoder, Read
from ..model.packing import Ids
from ..progress import counted
from .job import Job, once_per_job

LENGTH = 56  # tokens of a piece of a passage
FEWEST = 20  # pieces, where the corpus is all that an edit learns from

PEOPLE = 4  # in one sentence


class Contrast(NamedTuple):
    """A kind of text."""

    twins: list[list[Read]]  # [texts, groups], place for place
    people: int  # so many texts in a row differ only in the person, and are averaged: one name's quirks are no bias
    weight: float


class Found(NamedTuple):
    pieces: list[str]  # each holds a term
    report: dict[str, Any]


def _count(job: Job) -> int:
    return max(8, min(96, job.inputs.tokens // 340))


@once_per_job
def passages(job: Job) -> list[Found]:
    """For each attribute. Templates need only a sample beside them; without any, the whole corpus is searched."""
    return [_sampled(job, each) if each.texts else _searched(job, each) for each in job.inputs.attributes]


def _pieces(encoder: Encoder, windows: Iterable[Ids]) -> Iterator[str]:
    return (encoder.decode(ids[i : i + LENGTH]) for ids in windows for i in range(0, len(ids), LENGTH))


def _sampled(job: Job, attribute: Attribute) -> Found:
    pieces = _pieces(job.model.encoder, (ids for text in (job.corpus, job.general) for ids in text.windows[: text.cut]))
    return Found([text for text in dict.fromkeys(pieces) if any(attribute.rotation.found(text))][: _count(job)], {})


def _searched(job: Job, attribute: Attribute) -> Found:
    if not job.corpus.text:
        raise EmbedsurgeonError("Terms without templates are learnt from text that uses them; give --corpus such text.")
    encoder, count, rotation = job.model.encoder, 3 * _count(job), attribute.rotation
    by_row: dict[str, dict[str, None]] = {"/".join(row): {} for row in attribute.terms}
    for passage in job.corpus.text.whole():
        rows = (by_row.get("/".join(term.row)) for term in rotation.found(passage))
        if any(kept is not None and len(kept) < count for kept in rows):
            for piece in _pieces(encoder, [encoder.encode(passage)]):
                for term in rotation.found(piece):
                    if len(kept := by_row.setdefault("/".join(term.row), {})) < count:
                        kept[piece] = None
    in_turn = filter(None, chain.from_iterable(zip_longest(*by_row.values())))  # so that rare terms are among them
    pieces = list(dict.fromkeys(in_turn))[:count]
    if len(pieces) < FEWEST:
        cause = f"only {counted(len(pieces), 'passage')} of the corpus" if pieces else "no passage of the corpus"
        raise EmbedsurgeonError(f"The terms occur in {cause}; give a --corpus that uses them in {FEWEST} or more.")
    skipped = {label: "not in the corpus" for label, kept in by_row.items() if not kept}
    return Found(pieces, {"used": [label for label, kept in by_row.items() if kept], "skipped": skipped})


def contrasts(job: Job, attribute: Attribute, pieces: list[str]) -> list[Contrast]:
    encoder, rng, texts = job.model.encoder, random.Random(job.inputs.seed), attribute.texts
    # More groups give more differences for each text. Few texts would be learnt by heart, however short the corpus.
    count = 2 * max(48, _count(job)) // len(attribute.groups)

    def throughout(versions: list[str], start: Ids) -> list[Read]:
        twins = Twins.of(encoder, versions, encoder.limit - len(start) - len(encoder.end) - 2)
        if not encoder.masked:
            return twins.after(twins.influenced, start)
        return twins.predicting(encoder, encoder.readable(twins.same, rng)) if twins.differing else []

    def at_the_end(text: str, start: Ids, chat: bool) -> Read:
        request, bar, reply = text.partition("|")
        if bar and chat and (asked := encoder.chat(request)):
            return encoder.gap(reply, asked)
        return encoder.gap(f"{request} {reply}", encoder.start) if bar else encoder.gap(text, start)

    def averaged(kind: str, blocks: int, weight: float) -> Contrast:
        twins: list[list[Read]] = []
        for block in islice(templates.about_several(texts, kind, rng, PEOPLE), blocks):
            start, chat, versions = starts(), rng.random() < 0.7, list(map(named, block))
            if all(versions):
                twins += [[at_the_end(text, start, chat) for text in each] for each in versions]
        return Contrast(twins, PEOPLE, weight)

    plain, named = attribute.rotation.versions, attribute.template_rotation.versions
    pieces = pieces[: count // 2] if texts else pieces
    found = [
        Contrast([reads for text in pieces if (reads := throughout(plain(text) or [text], encoder.start))], 1, 0.5)
    ]
    if texts:
        starts, stated = templates.starts(texts, encoder, rng), templates.sentences(texts, "stated", rng)
        whole = [text[: text.rindex(". ") + 1] for text in pieces if ". " in text]
        stories = whole + [f"{next(stated)} {next(stated)}" for _ in range(count // 2)]
        asked = filter(None, (named(text + rng.choice(texts["endings"])) for text in stories))
        found += [
            Contrast([list(map(encoder.gap, versions)) for versions in asked], 1, 1),
            Contrast(
                [reads for text in islice(stated, count) if (reads := throughout(named(text) or [text], starts()))],
                1,
                0.5,
            ),
            averaged("leading", 2 * count, 4),
            averaged("exchanges", count, 4),
        ]
    found = [kind._replace(twins=[t for t in kind.twins if len(t) == len(attribute.groups)]) for kind in found]
    if not any(kind.twins for kind in found):
        raise EmbedsurgeonError("The model's tokenizer cannot tell the groups' terms apart; give other terms.")
    return [kind for kind in found if kind.twins]
