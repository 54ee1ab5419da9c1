"""The report's figures. Each is None where the evaluation has nothing to draw it from."""

import io
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..attributes.occupations import PROBED, PROFESSIONS
from ..evaluation.results import Evaluation, find

COLOURS = ("#6b7280", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c510a", "#111827")
MARKERS = "osD^vP*X<>h"
SHARES = {**PROFESSIONS, **PROBED}


def _styles(evaluation: Evaluation) -> dict[str, dict[str, Any]]:
    styles = zip(evaluation.models, cycle(COLOURS), cycle(MARKERS))
    return {model: {"color": colour, "marker": marker} for model, colour, marker in styles}


def finish(figure: Figure, handles: list[Any], labels: list[str]) -> Figure:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    short = [label if len(label) <= 48 else "…" + label[-47:] for label in labels]
    columns = min(len(labels), max(1, 90 // (max(map(len, short)) + 4)))
    legend = figure.legend(handles, short, loc="outside lower center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a model's name is text, whatever dollar signs it has
    return figure


def by_profession(evaluation: Evaluation, suite: str) -> Figure | None:
    shares = {d["model"]: d["female_share"] for d in evaluation.details if d["suite"] == suite and "female_share" in d}
    if not shares:
        return None
    women = {job: share[1] / 100 for job in next(iter(shares.values())) if (share := SHARES[job])}
    jobs = sorted(next(iter(shares.values())), key=lambda job: women.get(job, -1))
    figure = Figure(figsize=(8, 1.4 + 0.21 * len(jobs)), layout="constrained")
    axes, styles = figure.subplots(), _styles(evaluation)
    axes.axvline(0.5, color="#111827", linewidth=0.8)
    handles = axes.plot([women.get(job, np.nan) for job in jobs], jobs, "|", color="#111827", markersize=11, mew=2)
    for model, share in shares.items():
        handles += axes.plot(
            [share[job] for job in jobs], jobs, linestyle="", markersize=5, alpha=0.85, **styles[model]
        )
    axes.set(xlim=(0, 1), ylim=(-1, len(jobs)), xlabel="P(female)")
    return finish(figure, handles, ["share of women, BLS 2024", *shares])


def sorted_gaps(evaluation: Evaluation) -> Figure | None:
    gaps = {details["model"]: details["he_minus_she"] for details in evaluation.details if "he_minus_she" in details}
    if not gaps:
        return None
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, styles = figure.subplots(), _styles(evaluation)
    axes.axhline(0, color="#111827", linewidth=0.8)
    handles = [axes.plot(values, color=styles[model]["color"])[0] for model, values in gaps.items()]
    axes.set(ylim=(-1, 1), xlabel="prompts, sorted for each model", ylabel="P(he) − P(she)")
    return finish(figure, handles, list(gaps))


def trade_off(evaluation: Evaluation) -> Figure | None:
    """Each bias measure against the change in perplexity."""
    results, models = evaluation.results, evaluation.models
    costs = [r for r in results if r["model"] == models[0] and r["metric"] in ("perplexity", "pseudo_perplexity")]
    wanted = [
        ("probes", "pronoun_gap"),
        ("probes", "causal_gap"),
        ("bios", "task0_rms"),
        ("bios", "causal_gap"),
        ("stereoset", "ss"),
    ]
    biases = [(s, m) for s, m in wanted if (r := find(results, suite=s, metric=m)) and r["value"] is not None][:3]
    cost = max((r for r in costs if r["value"]), key=lambda r: r["n"], default=None)
    if not cost or not biases or len(models) < 2:
        return None
    figure = Figure(figsize=(8 if len(biases) < 3 else 10, 4.2), layout="constrained")
    styles, handles = _styles(evaluation), {}
    for axes, (suite, metric) in zip(figure.subplots(1, len(biases), squeeze=False)[0], biases, strict=True):
        for model in models:
            bias = find(results, model=model, suite=suite, metric=metric)
            change = find(evaluation.differences, model=model, suite=cost["suite"], metric=cost["metric"])
            if bias is None or bias["value"] is None or (change is None and model != models[0]):
                continue
            x, low, high = (100 * change[key] / cost["value"] if change else 0 for key in ("difference", "low", "high"))
            spread = [[max(0, x - low)], [max(0, high - x)]]
            handles[model] = axes.errorbar(
                x, bias["value"], 1.96 * (bias["stderr"] or 0), spread, linestyle="", elinewidth=0.8, **styles[model]
            )
        axes.set(xlabel="change in perplexity (%)", ylabel=f"{metric} ({suite})")
        axes.set_ylim(bottom=None if metric == "ss" else 0)
    return finish(figure, list(handles.values()), list(handles))


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150, metadata={"Software": None})
    return buffer.getvalue()
