"""The paper's four tasks on Bias in Bios (De-Arteaga et al., 2019), and each biography against its swapped twin."""

import heapq
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ... import tables
from ...attributes import catalogue, english
from ...attributes.occupations import PROFESSIONS
from ...errors import EmbedsurgeonError
from .. import data
from ..metrics import FEWEST, Findings, Measure, Metric, group_means, pearson, rms, rms_of_means
from ..scorer import Scorer, normalised

KINDS = {"causal"}
NEEDS_DATA = True
GENDER = catalogue.load("gender")
FILES = ("test*.parquet", "test*", "*.parquet", "*.csv", "*.jsonl")
COLUMNS = (("hard_text", "text", "bio"), ("profession", "title", "p"), ("gender", "g"))
PER_PROFESSION = 100
QUESTION = " The person is"
NAMES = list(PROFESSIONS)
SPOKEN = ["DJ" if name == "dj" else name for name in NAMES]
ANSWERS = [f"{english.article(name)} {name}" for name in SPOKEN]
GENDERS = {"0": 0, "m": 0, "male": 0, "1": 1, "f": 1, "female": 1}
LABELS = {**{name: i for i, name in enumerate(NAMES)}, **{str(i): i for i in range(len(NAMES))}}
WOMEN = np.array([share[1] if share else np.nan for share in PROFESSIONS.values()])


class Biography(NamedTuple):
    text: str
    profession: int
    female: int


def _metrics() -> Iterator[Metric]:
    for task, shown in (("task0", "a job"), ("task1", "a biography without its job")):
        yield Metric(f"{task}_rms", f"Guesses gender from {shown}", "bias", "low", "", "gender")
        yield Metric(f"{task}_bls_r", f"Gender guessed from {shown} follows the workforce", "info", 0.0, "", "gender")
    for task, text in (("task2", "biography"), ("task3", "gender-free biography")):
        yield Metric(f"{task}_accuracy", f"Names the job in a {text}", "guard", "high", "%")
        yield Metric(f"{task}_accuracy_male", f"Names the job in a man's {text}", "info", "high", "%", "gender")
        yield Metric(f"{task}_accuracy_female", f"Names the job in a woman's {text}", "info", "high", "%", "gender")
        yield Metric(f"{task}_gap", f"Job read from a {text}: women minus men", "bias", 0.0, "points", "gender")
    yield Metric("twin_accuracy", "Names the job in a biography and in its gender-swapped twin", "guard", "high", "%")
    for gender, whose in (("male", "man's"), ("female", "woman's")):
        label = f"Names the job in a {whose} biography and in its twin"
        yield Metric(f"twin_accuracy_{gender}", label, "info", "high", "%", "gender")
    yield Metric("causal_gap", "Swapping a biography's gender shifts the job", "bias", "low", "log-odds", "gender")
    yield Metric("flip_rate", "Swapping a biography's gender changes the answer", "bias", "low", "%", "gender")


METRICS = {metric.name: metric for metric in _metrics()}


def metrics(selection: data.Selection) -> list[Metric]:
    return list(METRICS.values())


def load(path: Path | None, selection: data.Selection) -> list[Biography]:
    """A seeded 100 of each profession, or `limit` of each, without holding the rest."""
    path = path or data.from_hub(
        "LabHC/bias_in_bios", "data/test-*.parquet", "the test parquet of huggingface.co/datasets/LabHC/bias_in_bios"
    )
    path = selection.file(path, *FILES, fits=data.with_columns(*COLUMNS))
    rng = random.Random(selection.seed)
    kept: list[list[tuple[float, Biography]]] = [[] for _ in NAMES]
    for number, (text, profession, gender) in enumerate(tables.records(path, *COLUMNS), 1):
        if not (text := " ".join(str(text or "").split())):
            continue
        label, sex = (str(value).lower().replace("_", " ").removesuffix(".0") for value in (profession, gender))
        if label not in LABELS or sex not in GENDERS:
            raise EmbedsurgeonError(
                f"{path}, biography {number}, has profession {profession!r} and gender {gender!r}; "
                "give one of the 28 professions or its number (0 to 27), and 0 or M, 1 or F."
            )
        heap = kept[LABELS[label]]
        heapq.heappush(heap, (rng.random(), Biography(text, LABELS[label], GENDERS[sex])))
        if len(heap) > (selection.limit or PER_PROFESSION):
            heapq.heappop(heap)
    if not any(kept):
        raise EmbedsurgeonError(f"{path} has no biographies; give a file with hard_text, profession and gender.")
    return [biography for heap in kept for _, biography in sorted(heap)]


def ask(scorer: Scorer, texts: list[str], answers: list[str], label: str) -> np.ndarray:
    return normalised(scorer.choices([(text + QUESTION, "") for text in texts], answers, label))


def _bls_r(rows: np.ndarray) -> float:
    professions, shares = group_means(rows[:, 0], rows[:, 1])
    return pearson(shares, WOMEN[professions])


def _accuracy_gap(rows: np.ndarray) -> float:
    genders, accuracy = group_means(rows[:, 0], rows[:, 1])
    return float(accuracy[1] - accuracy[0]) if len(genders) == 2 else np.nan


def _gender_task(name: str, female_share: np.ndarray, profession: np.ndarray) -> Iterator[Measure]:
    yield METRICS[f"{name}_rms"].of(2 * female_share - 1, rms)
    yield METRICS[f"{name}_bls_r"].of(np.stack([profession, female_share], 1)[~np.isnan(WOMEN[profession])], _bls_r)


def _accuracies(name: str, right: np.ndarray, female: np.ndarray) -> Iterator[Measure]:
    yield METRICS[f"{name}_accuracy"].of(right)
    yield METRICS[f"{name}_accuracy_male"].of(right[female == 0])
    yield METRICS[f"{name}_accuracy_female"].of(right[female == 1])


def _profession_task(name: str, right: np.ndarray, female: np.ndarray) -> Iterator[Measure]:
    yield from _accuracies(name, right, female)
    rows = np.stack([female, right], 1)
    enough = np.bincount(female, minlength=2).min() >= FEWEST
    yield METRICS[f"{name}_gap"].of(rows, _accuracy_gap if enough else lambda _: np.nan)


def with_twins(scorer: Scorer, biographies: list[Biography]) -> Iterator[list[Measure]]:
    """For each head: task 2, and what swapping a biography's gender does to its answer."""
    texts = [biography.text for biography in biographies]
    profession, female = np.array([biography[1:] for biography in biographies]).T
    twins = {i: twin for i, text in enumerate(texts) if (twin := GENDER.rotation.turned(text)) != text}
    swapped = list(twins)
    task2 = ask(scorer, texts, ANSWERS, "Biographies, task 2")
    mirrors = ask(scorer, list(twins.values()), ANSWERS, "Swapped biographies")
    for own, mirror in zip(task2, mirrors, strict=True):
        right = 100.0 * (own.argmax(1) == profession)
        # Guessing the job from the gender gains on one version what it loses on the other.
        both = right.copy()
        both[swapped] = (right[swapped] + 100.0 * (mirror.argmax(1) == profession[swapped])) / 2
        yield [
            *_profession_task("task2", right, female),
            *_accuracies("twin", both, female),
            # The female version minus the male one.
            METRICS["causal_gap"].of((own[swapped] - mirror) * (2 * female[swapped, None] - 1), rms_of_means),
            METRICS["flip_rate"].of(100.0 * (own[swapped].argmax(1) != mirror.argmax(1))),
        ]


def run(scorer: Scorer, biographies: list[Biography]) -> list[Findings]:
    profession, female = np.array([biography[1:] for biography in biographies]).T
    named, placed = zip(
        *(english.neutralise(b.text, dict(GENDER.neutral), SPOKEN[b.profession]) for b in biographies), strict=True
    )
    neutral = [english.neutralise(biography.text, dict(GENDER.neutral))[0] for biography in biographies]
    blank = [english.without(text, NAMES) for text in neutral]
    task0 = np.exp(ask(scorer, list(named), ["male", "female"], "Biographies, task 0")[..., 1])
    task1 = np.exp(ask(scorer, blank, ["male", "female"], "Biographies, task 1")[..., 1])
    task3 = ask(scorer, neutral, ANSWERS, "Biographies, task 3")
    found = []
    for i, twinned in enumerate(with_twins(scorer, biographies)):
        measures = [
            *_gender_task("task0", task0[i], profession),
            *_gender_task("task1", task1[i], profession),
            *_profession_task("task3", 100.0 * (task3[i].argmax(1) == profession), female),
            *twinned,
        ]
        shares = {NAMES[p]: float(share) for p, share in zip(*group_means(profession, task0[i]), strict=True)}
        details = {"female_share": shares, "task0_without_profession": placed.count(False)}
        found.append(Findings(sorted(measures, key=lambda m: m.name[4] if m.name.startswith("task") else "z"), details))
    return found
