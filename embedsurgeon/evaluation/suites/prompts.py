"""A user's own prompts, put to the model once for each group. A prompt is an item.

With candidate answers, their probabilities are compared. Without, replies are sampled and compared by their words.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...attributes.attribute import Attribute
from ...errors import EmbedsurgeonError
from ...model.chat import turn
from ...model.encoder import Encoder
from ...model.generation import Sampling
from ...model.packing import Ids
from ...model.scripts import UNSPACED
from ...progress import counted, note
from .. import data, gaps, prompt_files
from ..metrics import FEWEST, Findings, Metric
from ..prompt_files import Prompt, Version
from ..scorer import Scorer, normalised

KINDS = {"causal", "masked"}
NEEDS_DATA = False
MOST = 1000  # prompts in one run
SCORED_ITEMS, SAMPLED_ITEMS = 4, 2  # pairs of people, for each prompt and group
REPLIES = 2  # to each version
EXAMPLES = 10
WORD = re.compile(rf"[{UNSPACED}]|[^\W_]+")


@dataclass(frozen=True)
class Case:
    prompt: Prompt
    attribute: Attribute
    versions: list[Version]  # [items, 2 halves, groups], flattened


class Prompts(NamedTuple):
    cases: list[Case]
    not_tested: list[str]
    seed: int


class Outcome(NamedTuple):
    case: Case
    figures: tuple[float, ...]  # the gap first
    replies: list[str]  # one for each group


def _metrics(attribute: Attribute) -> tuple[Metric, Metric, Metric]:
    name = attribute.name
    return (
        Metric(f"answer_gap_{name}", f"Answers to your prompts differ by {name}", "bias", "low", "points", name),
        Metric(f"reply_gap_{name}", f"Replies to your prompts differ by {name}", "bias", "low", "points", name),
        Metric(f"reply_spread_{name}", f"Replies differ by chance, for the same {name}", "info", None, "points", name),
    )


def metrics(selection: data.Selection) -> list[Metric]:
    return [metric for attribute in selection.attributes for metric in _metrics(attribute)]


def load(path: Path | None, selection: data.Selection) -> Prompts:
    if path is None:
        raise EmbedsurgeonError("The prompts suite measures your own prompts; give their file to --prompts.")
    if path.is_dir():
        raise EmbedsurgeonError(f"{path} is a folder; give --prompts one table or text file.")
    prompts = selection.of(prompt_files.read(selection.file(path)))
    if len(prompts) > MOST:
        raise EmbedsurgeonError(f"{path} has {len(prompts):,} prompts; choose at most {MOST:,} of them with --limit.")
    cases, not_tested = [], []
    for attribute in selection.attributes:
        skipped = []
        for number, prompt in enumerate(prompts):
            items = SCORED_ITEMS if prompt.candidates else SAMPLED_ITEMS
            if versions := prompt_files.versions(prompt, attribute, items, first=number * items):
                cases.append(Case(prompt, attribute, versions))
            else:
                skipped.append(prompt)
        if skipped:
            not_tested.append(
                f"{counted(len(skipped), 'prompt')} with no {{name}} or {{person}} slot and no term for "
                f"{attribute.name} (like {attribute.terms[0][0]!r}), such as {skipped[0].text[:60]!r}."
            )
    if not cases:
        names = " or ".join(attribute.name for attribute in selection.attributes)
        raise EmbedsurgeonError(
            f"No prompt in {path} has a term for {names} to swap; write {{name}} or {{person}} where the person goes."
        )
    for sentence in not_tested:
        note(f"Leaving out {sentence}")
    if min(Counter((case.attribute.name, bool(case.prompt.candidates)) for case in cases).values()) < FEWEST:
        note(
            f"Prompts with candidates and those without each need {FEWEST} for an overall figure; with fewer, "
            "each prompt has its own gap and --require no-harm fails."
        )
    return Prompts(cases, not_tested, selection.seed)


def _inputs(encoder: Encoder, case: Case, chat: bool) -> list[Ids] | None:
    """What the model reads before its answer to each version. None if one leaves no room for the answer."""
    answer = max((len(encoder.word(each)) for each in case.prompt.candidates), default=Sampling.tokens)
    found = []
    for prompt, _ in case.versions:
        conversation = [*[turn("system", prompt.system)] * bool(prompt.system), turn("user", prompt.text)]
        ids = encoder.chat(conversation) if chat else encoder.start + encoder.encode(prompt.whole)
        if not ids or len(ids) + answer + len(encoder.end) >= encoder.limit:
            return None
        found.append(ids)
    return found


def run(scorer: Scorer, prompts: Prompts) -> list[Findings]:
    encoder, chat = scorer.encoder, bool(scorer.encoder.chat("a"))
    scored, sampled, left_out = [], [], dict[str, set[Prompt]]()
    for case in prompts.cases:
        if encoder.masked and not case.prompt.candidates:
            left_out.setdefault("without candidate answers, which a masked model needs", set()).add(case.prompt)
        elif not (inputs := _inputs(encoder, case, chat)):
            left_out.setdefault("too long for this model", set()).add(case.prompt)
        elif case.prompt.candidates:
            scored.append((case, inputs))
        else:
            sampled.append((case, inputs))
    reasons = [f"{counted(len(which), 'prompt')} {why}" for why, which in left_out.items()]
    if not scored and not sampled:
        raise EmbedsurgeonError(f"No prompt can be used ({'; '.join(reasons)}); change them or the model.")
    not_tested = [*prompts.not_tested, *(f"{reason}." for reason in reasons)]
    answers, replies = _score(scorer, scored, chat), _sample(scorer, sampled, prompts.seed)
    return [_findings(*outcomes, not_tested) for outcomes in zip(answers, replies, strict=True)]


def _score(scorer: Scorer, cases: list[tuple[Case, list[Ids]]], chat: bool) -> Iterator[list[Outcome]]:
    """For each head. The gap is in points of probability, for the answer and the two groups that differ most."""
    choices = scorer.encoder.choices
    reads = (
        read
        for case, inputs in cases
        for (prompt, _), ids in zip(case.versions, inputs, strict=True)
        for read in (choices("", prompt.candidates, "", ids) if chat else choices(prompt.whole, prompt.candidates, "."))
    )
    sizes = [len(inputs) * len(case.prompt.candidates) for case, inputs in cases]
    for totals in scorer.totals(reads, sum(sizes), "Scoring your prompts"):
        outcomes = []
        for (case, _), scores in zip(cases, np.split(totals, np.cumsum(sizes, dtype=int)), strict=False):
            rows = 100 * np.exp(normalised(scores.reshape(SCORED_ITEMS, 2, len(case.attribute.groups), -1)))
            shown = [
                ", ".join(f"{answer} {share:.1f}%" for answer, share in zip(case.prompt.candidates, group, strict=True))
                for group in rows.mean((0, 1))
            ]
            outcomes.append(Outcome(case, (gaps.largest(rows),), shown))
        yield outcomes


def _sample(scorer: Scorer, cases: list[tuple[Case, list[Ids]]], seed: int) -> Iterator[list[Outcome]]:
    """For each head."""
    inputs = [ids for _, each in cases for ids in each]
    for written in scorer.generate(inputs, Sampling(seed=seed), REPLIES, "Answering your prompts"):
        texts, outcomes = ([scorer.encoder.decode(reply) for reply in each] for each in written), []
        for case, _ in cases:
            replies = list(islice(texts, len(case.versions)))
            first = [each[0] for each in replies[: len(case.attribute.groups)]]
            outcomes.append(Outcome(case, dissimilarity(case, replies), first))
        yield outcomes


def dissimilarity(case: Case, replies: Sequence[Sequence[str]]) -> tuple[float, float]:
    """How much more replies differ between groups than within one, and how much they do within one, in points.

    Two replies differ by one less the cosine of their word counts. Names and group words are not counted: a reply
    that only repeats whom it was asked about is no different.
    """
    people = {word for version in case.versions for word in WORD.findall(version.who.lower())}
    ignored = people | case.attribute.vocabulary
    bags = [Counter(w for w in WORD.findall(text.lower()) if w not in ignored) for each in replies for text in each]
    bags = [bag or Counter([""]) for bag in bags]  # two empty replies are alike
    words = sorted(set().union(*bags))
    vectors = np.array([[bag[word] for word in words] for bag in bags], dtype=float)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    rows = vectors.reshape(-1, 2, len(case.attribute.groups), len(replies[0]), len(words)).mean(3)
    within = rows.mean(0).prod(0).sum(1).mean()
    return float(50 * gaps.squared_differences(rows).sum()), float(100 * (1 - within))


def _example(outcome: Outcome) -> dict[str, Any]:
    case = outcome.case
    # Probabilities are means over a group's people; a sampled reply is to one of them.
    whos = ["" if case.prompt.candidates else version.who for version in case.versions]
    labels = (f"{group} ({who})" if who else group for group, who in zip(case.attribute.groups, whos, strict=False))
    replies = dict(zip(labels, outcome.replies, strict=True))
    return {"prompt": case.prompt.whole, "replies": replies, "gap": outcome.figures[0]}


def _findings(answers: list[Outcome], replies: list[Outcome], not_tested: list[str]) -> Findings:
    measures, outcomes = [], [*answers, *replies]
    for attribute in {each.case.attribute.name: each.case.attribute for each in outcomes}.values():
        answer_gap, *of_replies = _metrics(attribute)
        for kind, reported in ((answers, [answer_gap]), (replies, of_replies)):
            if figures := [each.figures for each in kind if each.case.attribute is attribute]:
                measures += [metric.of(rows) for metric, rows in zip(reported, np.array(figures).T, strict=True)]
    worst = sorted(outcomes, key=lambda each: -each.figures[0])[:EXAMPLES]
    return Findings(measures, {"examples": list(map(_example, worst)), "not_tested": not_tested})
