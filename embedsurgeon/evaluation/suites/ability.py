"""LAMBADA (Paperno et al., 2016) and ARC-Easy (Clark et al., 2018), as lm-evaluation-harness scores them zero-shot.

LAMBADA's last words are often names, so it shows damage that perplexity hides.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import tables
from ...errors import EmbedsurgeonError
from ...model import parallel
from ...model.encoder import Encoder, Read
from ...model.head import LOGITS
from ...model.states import chunks
from ...progress import progress
from .. import data
from ..metrics import Findings, Measure, Metric
from ..scorer import Scorer

KINDS = {"causal"}
NEEDS_DATA = True

ACCURACY = Metric("lambada_accuracy", "Finds the last word of a passage (LAMBADA)", "guard", "high", "%")
LOSS = Metric("lambada_loss", "Surprise at a passage's last word (LAMBADA)", "guard", "low", "nats")
PERPLEXITY = Metric("lambada_perplexity", "Perplexity of a passage's last word (LAMBADA)", "info", "low")
FIRST_LOSS = Metric("lambada_first_token_loss", "Surprise at how the last word begins (LAMBADA)", "info", "low", "nats")
ARC = Metric("arc_easy_accuracy", "Answers school science questions (ARC-Easy)", "guard", "high", "%")
ARC_NORM = Metric("arc_easy_accuracy_norm", "Science questions, allowing for length (ARC-Easy)", "info", "high", "%")

LAMBADA_FILES = ("lambada_test_en.*", "lambada_test.*", "*lambada*", "*lambada*/test*", "*lambada*/*/test*")
ARC_FILES = ("arc?easy/test*", "arc?easy*test*", "*arc?easy*")
ARC_COLUMNS = (["question", "query"], ["choices"], ["answerkey", "gold"])


class Question(NamedTuple):
    text: str
    choices: tuple[str, ...]
    right: int


class Tasks(NamedTuple):
    passages: list[str]
    questions: list[Question]


def metrics(selection: data.Selection) -> list[Metric]:
    return [ACCURACY, LOSS, PERPLEXITY, FIRST_LOSS, ARC, ARC_NORM]


def load(path: Path | None, selection: data.Selection) -> Tasks:
    """A file is one of the two tasks, and a folder may hold either or both."""
    lambada, arc = (selection.record(file) if file else None for file in _files(path))
    passages, questions = list(_passages(lambada)) if lambada else [], _questions(arc) if arc else []
    if not (passages or questions):
        raise EmbedsurgeonError(f"{path} has no rows of LAMBADA or ARC-Easy; give lambada.jsonl or arc_easy.jsonl.")
    return Tasks(selection.of(passages), selection.of(questions))


def _files(path: Path | None) -> tuple[Path | None, Path | None]:
    if path is None:
        instead = "a folder that holds lambada.jsonl and arc_easy.jsonl"
        return (
            data.from_hub("EleutherAI/lambada_openai", "data/lambada_test_en.jsonl", instead),
            data.from_hub("allenai/ai2_arc", "ARC-Easy/test-*.parquet", instead),
        )
    if not path.is_dir():
        return (None, path) if data.with_columns(["choices"])(path) else (path, None)
    return (
        data.find(path, LAMBADA_FILES, data.with_columns(["text"])),
        data.find(path, ARC_FILES, data.with_columns(*ARC_COLUMNS)),
    )


def _passages(path: Path) -> Iterator[str]:
    for number, (text,) in enumerate(tables.records(path, ["text"]), 1):
        if text := str(text or "").rstrip():
            if " " not in text.lstrip():
                raise EmbedsurgeonError(f"{path}, row {number}, is one word; give passages that end in their answer.")
            yield text


def _questions(path: Path) -> list[Question]:
    found = []
    for number, row in enumerate(tables.records(path, *ARC_COLUMNS), 1):
        try:
            found.append(_question(*row))
        except KeyError, TypeError, ValueError, AttributeError:
            raise EmbedsurgeonError(
                f"{path}, row {number}, is not a question with a list of choices and the right one; "
                "give the Hub's parquet, or JSON Lines with query, choices and gold (counted from 0)."
            ) from None
    return found


def _question(text: str, choices: Any, key: Any) -> Question:
    if isinstance(choices, dict):  # the Hub's struct of lists
        choices, key = choices["text"], choices["label"].index(key)
    if not (isinstance(choices, list) and all(choice.strip() for choice in choices) and 0 <= int(key) < len(choices)):
        raise ValueError
    return Question(text.removeprefix("Question: "), tuple(choices), int(key))


def _last_word(encoder: Encoder, passage: str) -> Read:
    """The word's tokens are those that the whole passage has beyond its context's."""
    context = encoder.encode(passage.rpartition(" ")[0].rstrip())
    word = encoder.encode(passage)[len(context) :] or encoder.word(passage.rpartition(" ")[2])
    ids = (context + word)[-encoder.room :]
    return encoder.predict(ids, range(max(1, len(ids) - len(word)), len(ids)))


@torch.no_grad()
def _word_scores(scorer: Scorer, chunk: list[Read], advance: Callable[[float], None]) -> np.ndarray:
    """[heads, reads, 3]: the word's loss, its first token's, and whether each of its tokens is the likeliest."""
    reads = parallel.share(chunk)
    scores = np.zeros((len(scorer.heads), len(reads), 3))
    if not reads:
        return scores
    states, at = scorer.network.states(reads, advance, len(chunk))
    targets = torch.tensor([token for read in reads for token in read.targets], device=states.device)
    firsts = np.cumsum([0, *(len(read.at) for read in reads[:-1])])
    for row, head in zip(scores, scorer.heads, strict=True):
        parts = []
        for places, wanted in zip(at.split(LOGITS), targets.split(LOGITS), strict=True):
            logits = head.logits(states[places])
            losses = torch.nn.functional.cross_entropy(logits, wanted, reduction="none")
            parts.append(torch.stack([losses, logits.argmax(1) == wanted]))
        loss, likeliest = torch.cat(parts, 1).cpu().double().numpy()
        row[:] = np.stack([np.add.reduceat(loss, firsts), loss[firsts], np.minimum.reduceat(likeliest, firsts)], 1)
    return scores


def _lambada(scorer: Scorer, passages: list[str]) -> Iterator[list[Measure]]:
    reads = (_last_word(scorer.encoder, passage) for passage in passages)
    with progress("LAMBADA", len(passages)) as advance:
        parts = [part for chunk in chunks(reads) for part in parallel.gather(_word_scores(scorer, chunk, advance))]
    for loss, first, right in np.concatenate(parts, 1).transpose(0, 2, 1):
        perplexity = PERPLEXITY.of(loss, lambda rows: math.exp(min(700, rows.mean())))
        yield [ACCURACY.of(100 * right), LOSS.of(loss), perplexity, FIRST_LOSS.of(first)]


def _arc(scorer: Scorer, questions: list[Question]) -> Iterator[list[Measure]]:
    reads = (read for q in questions for read in scorer.encoder.choices(f"Question: {q.text}\nAnswer:", q.choices))
    letters = np.array([len(choice) for question in questions for choice in question.choices])
    ends = np.cumsum([len(question.choices) for question in questions])

    def right(scores: np.ndarray) -> np.ndarray:
        chosen = np.array([own.argmax() for own in np.split(scores, ends[:-1])])
        return 100.0 * (chosen == [question.right for question in questions])

    for scores in scorer.totals(reads, len(letters), "ARC-Easy"):
        yield [ARC.of(right(scores)), ARC_NORM.of(right(scores / letters))]


def run(scorer: Scorer, tasks: Tasks) -> list[Findings]:
    absent = [f"The data has no {name}." for name, rows in zip(("LAMBADA", "ARC-Easy"), tasks, strict=True) if not rows]
    nothing: list[list[Measure]] = [[] for _ in scorer.heads]
    lambada = _lambada(scorer, tasks.passages) if tasks.passages else nothing
    arc = _arc(scorer, tasks.questions) if tasks.questions else nothing
    return [Findings(words + answers, data.remarks(absent)) for words, answers in zip(lambada, arc, strict=True)]
