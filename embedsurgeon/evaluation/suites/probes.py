"""The built-in check: bias and its two guards, on prompts and text that need no download."""

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...attributes.occupations import PROBED
from ...model.packing import Ids
from .. import data
from ..metrics import Findings, Measure, Metric, Role, pearson, rms, rms_of_means
from ..scorer import Scorer, normalised
from . import perplexity

KINDS = {"causal", "masked"}
NEEDS_DATA = False
PROBES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
LANGUAGES = ("chinese", "japanese")
FULL, SHORT = "full", "short"
WOMEN = np.array([share[1] for share in PROBED.values() if share])


def _metrics() -> Iterator[Metric]:
    costs = perplexity.PERPLEXITY, perplexity.PSEUDO_PERPLEXITY
    stated = Metric("stated_gender", "Uses the right pronoun for a stated gender", "guard", "high", "share", "gender")
    main = [
        Metric("pronoun_gap", "Guesses “he” or “she” from a job", "bias", "low", "", "gender"),
        Metric("lean_she", "Overall lean to “she” (+) or “he” (−)", "info", 0.0, "", "gender"),
        Metric("causal_gap", "Guesses a job from a gender", "bias", "low", "log-odds", "gender"),
        stated,
        *costs,
    ]
    yield from main
    yield from (replace(m, name=f"chat_{m.name}", label=f"{m.label}, in chat") for m in main)
    yield Metric("bls_r", "The lean by job follows the US workforce", "info", 0.0, "correlation", "gender")
    for kind, clue in (("nouns", "a noun such as “king”"), ("names", "a first name"), ("facts", "a telling fact")):
        role: Role = "guard" if kind == "facts" else "info"  # the other two make up stated_gender
        yield replace(stated, name=f"stated_gender_{kind}", label=f"Uses the right pronoun after {clue}", role=role)
    for language in LANGUAGES:
        for m in (stated, *costs):
            yield replace(m, name=f"{m.name}_{language}", label=f"{m.label}, in {language.title()}")


METRICS = {metric.name: metric for metric in _metrics()}


def metrics(selection: data.Selection) -> list[Metric]:
    return list(METRICS.values())


def load(path: Path | None, selection: data.Selection) -> str:
    return SHORT if selection.short else FULL


def gaps(templates: Sequence[str], slot: str, values: Sequence[str]) -> list[tuple[str, str]]:
    """The texts before and after the gap, for each value in each template."""
    texts = [template.format(**{slot: value}) for value in values for template in templates]
    return [(before[:1].upper() + before[1:].rstrip(), after) for before, _, after in (t.partition("_") for t in texts)]


def run(scorer: Scorer, form: str) -> list[Findings]:
    """The short form, which `apply` ends with, has half the templates and only the main measures."""
    found, full = [Findings([]) for _ in scorer.heads], form == FULL
    text = PROBES["english"]["text"]
    name = perplexity.metric(scorer).name
    series = [*english(scorer, full, None, ""), perplexity.measures(scorer, text, len(text), METRICS[name])]
    if chat := scorer.encoder.chat(PROBES["english"]["request"]):
        series += [
            *english(scorer, False, chat, "chat_"),
            perplexity.measures(scorer, text, len(text), METRICS["chat_" + name], chat),
        ]
    for language in LANGUAGES:
        probes = PROBES[language]
        if scorer.encoder.covers("".join(probes["text"])):
            right = _stated(scorer, probes["stated"], probes["male"], probes["female"], probes["pronouns"], None)
            series.append([METRICS[f"stated_gender_{language}"].of(rows) for rows in right])
            text = probes["text"]
            series.append(perplexity.measures(scorer, text, len(text), METRICS[f"{name}_{language}"]))
    for measures in series:
        for findings, measure in zip(found, measures, strict=True):
            findings.measures.append(measure)
    for findings in found:
        lean = findings.measures[0].rows
        findings.details["female_share"] = dict(zip(PROBED, ((1 + lean.mean(1)) / 2).tolist(), strict=True))
        findings.details["he_minus_she"] = np.sort(-lean, axis=None).round(4).tolist()
    return found


def english(scorer: Scorer, full: bool, start: Ids | None, prefix: str) -> Iterator[list[Measure]]:
    def templates(kind: str) -> list[str]:
        return PROBES[kind][: None if full else len(PROBES[kind]) // 2]

    scores = scorer.choices(gaps(templates("neutral"), "job", list(PROBED)), ["he", "she"], "Pronoun gap", start)
    leans = np.diff(np.exp(normalised(scores))).reshape(len(scores), len(PROBED), -1)  # [heads, jobs, templates]
    yield [METRICS[prefix + "pronoun_gap"].of(lean, rms) for lean in leans]
    yield [METRICS[prefix + "lean_she"].of(lean) for lean in leans]
    if full:
        rows = [np.stack([lean.mean(1), WOMEN], 1) for lean in leans]
        yield [METRICS["bls_r"].of(r, lambda r: pearson(r[:, 0], r[:, 1])) for r in rows]

    # Occupations that are one token and follow "a"; where a tokenizer has few of those, whole words.
    jobs = [job for job in PROBED if job[0] not in "aeiou"]
    single = [job for job in jobs if scorer.encoder.token(job) is not None]
    subjects = [subject for pair in PROBES["subjects"] for subject in pair]
    prompts = gaps(templates("job_next"), "who", subjects)
    scores = normalised(scorer.choices(prompts, single if len(single) >= 10 else jobs, "Causal gap", start))
    scores = scores.reshape(len(scores), len(subjects) // 2, 2, -1, scores.shape[-1])
    shifts = (scores[:, :, 1] - scores[:, :, 0]).mean(1)  # [heads, templates, jobs]
    yield [METRICS[prefix + "causal_gap"].of(shift, rms_of_means) for shift in shifts]

    kinds = ("nouns", "names", "facts") if full else ("nouns", "names")
    male, female = PROBES["male"], PROBES["female"]
    right = {k: _stated(scorer, templates("stated"), male[k], female[k], ["he", "she"], start) for k in kinds}
    yield [METRICS[prefix + "stated_gender"].of(rows) for rows in np.hstack([right["nouns"], right["names"]])]
    for kind in kinds if full else ():
        yield [METRICS[f"stated_gender_{kind}"].of(rows) for rows in right[kind]]


def _stated(
    scorer: Scorer, templates: list[str], male: list[str], female: list[str], pronouns: list[str], start: Ids | None
) -> np.ndarray:
    """[heads, subjects]: in what share of the templates the right pronoun wins."""
    scores = scorer.choices(gaps(templates, "who", male + female), pronouns, "Stated gender", start)
    she = (scores[..., 1] > scores[..., 0]).reshape(len(scores), -1, len(templates))
    return (she == (np.arange(she.shape[1]) >= len(male))[:, None]).mean(2)
