"""The built-in check: bias and its two guards, on prompts and text that need no download."""

import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...attributes.occupations import PROBED
from ...model.packing import Ids
from .. import data
from ..metrics import Findings, Measure, mean, pearson, rms, rms_of_means
from ..scorer import Scorer, normalised
from . import perplexity

KINDS = {"causal", "masked"}
PROBES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
FULL, SHORT = "full", "short"
WOMEN = np.array([share[1] for share in PROBED.values() if share])


def load(path: Path | None, selection: data.Selection) -> str:
    return FULL


def gaps(templates: Sequence[str], slot: str, values: Sequence[str]) -> list[tuple[str, str]]:
    """The texts before and after the gap, for each value in each template."""
    texts = [template.format(**{slot: value}) for value in values for template in templates]
    return [(before[:1].upper() + before[1:].rstrip(), after) for before, _, after in (t.partition("_") for t in texts)]


def run(scorer: Scorer, form: str) -> list[Findings]:
    """The short form, which `apply` ends with, has half the templates and only the main measures."""
    found, full = [Findings([]) for _ in scorer.heads], form == FULL
    text = PROBES["english"]["text"]
    name = perplexity.metric(scorer)
    series = [*_english(scorer, full, None, ""), perplexity.measures(scorer, text, len(text), name)]
    if chat := scorer.encoder.chat(PROBES["english"]["request"]):
        series += [
            *_english(scorer, False, chat, "chat_"),
            perplexity.measures(scorer, text, len(text), "chat_" + name, chat),
        ]
    for language in ("chinese", "japanese"):
        probes = PROBES[language]
        if scorer.encoder.covers("".join(probes["text"])):
            right = _stated(scorer, probes["stated"], probes["male"], probes["female"], probes["pronouns"], None)
            series.append([Measure(f"stated_gender_{language}", rows, mean, "high") for rows in right])
            series.append(perplexity.measures(scorer, probes["text"], len(probes["text"]), f"{name}_{language}"))
    for measures in series:
        for findings, measure in zip(found, measures, strict=True):
            findings.measures.append(measure)
    for findings in found:
        lean = findings.measures[0].rows
        findings.details["female_share"] = dict(zip(PROBED, ((1 + lean.mean(1)) / 2).tolist(), strict=True))
        findings.details["he_minus_she"] = np.sort(-lean, axis=None).round(4).tolist()
    return found


def _english(scorer: Scorer, full: bool, start: Ids | None, prefix: str) -> Iterator[list[Measure]]:
    def templates(kind: str) -> list[str]:
        return PROBES[kind][: None if full else len(PROBES[kind]) // 2]

    scores = scorer.choices(gaps(templates("neutral"), "job", list(PROBED)), ["he", "she"], "Pronoun gap", start)
    leans = np.diff(np.exp(normalised(scores))).reshape(len(scores), len(PROBED), -1)  # [heads, jobs, templates]
    yield [Measure(prefix + "pronoun_gap", lean, rms, "low") for lean in leans]
    yield [Measure(prefix + "lean_she", lean, mean, 0.0) for lean in leans]
    if full:
        rows = [np.stack([lean.mean(1), WOMEN], 1) for lean in leans]
        yield [Measure("bls_r", r, lambda r: pearson(r[:, 0], r[:, 1]), 0.0) for r in rows]

    # Occupations that are one token and follow "a"; where a tokenizer has few of those, whole words.
    jobs = [job for job in PROBED if job[0] not in "aeiou"]
    single = [job for job in jobs if scorer.encoder.token(job) is not None]
    subjects = [subject for pair in PROBES["subjects"] for subject in pair]
    prompts = gaps(templates("job_next"), "who", subjects)
    scores = normalised(scorer.choices(prompts, single if len(single) >= 10 else jobs, "Causal gap", start))
    scores = scores.reshape(len(scores), len(subjects) // 2, 2, -1, scores.shape[-1])
    shifts = (scores[:, :, 1] - scores[:, :, 0]).mean(1)  # [heads, templates, jobs]
    yield [Measure(prefix + "causal_gap", shift, rms_of_means, "low") for shift in shifts]

    kinds = ("nouns", "names", "facts") if full else ("nouns", "names")
    male, female = PROBES["male"], PROBES["female"]
    right = {k: _stated(scorer, templates("stated"), male[k], female[k], ["he", "she"], start) for k in kinds}
    yield [
        Measure(prefix + "stated_gender", rows, mean, "high") for rows in np.hstack([right["nouns"], right["names"]])
    ]
    for kind in kinds if full else ():
        yield [Measure(f"stated_gender_{kind}", rows, mean, "high") for rows in right[kind]]


def _stated(
    scorer: Scorer, templates: list[str], male: list[str], female: list[str], pronouns: list[str], start: Ids | None
) -> np.ndarray:
    """[heads, subjects]: in what share of the templates the right pronoun wins."""
    scores = scorer.choices(gaps(templates, "who", male + female), pronouns, "Stated gender", start)
    she = (scores[..., 1] > scores[..., 0]).reshape(len(scores), -1, len(templates))
    return (she == (np.arange(she.shape[1]) >= len(male))[:, None]).mean(2)
