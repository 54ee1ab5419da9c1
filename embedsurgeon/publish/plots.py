"""The report's figures. Each is None where the evaluation has nothing to draw it from."""

import io
import textwrap
import warnings
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from ..attributes.occupations import PROBED, PROFESSIONS
from ..evaluation.metrics import Metric
from ..evaluation.results import Evaluation, Record, find
from ..evaluation.wording import printable, with_unit

COLOURS = ("#6b7280", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c510a", "#111827")
MARKERS = "osD^vP*X<>h"
SHARES = {**PROFESSIONS, **PROBED}
INK = "#111827"
MOST_METRICS = 12
MOST_ITEMS = 48
PERPLEXITIES = ("perplexity", "pseudo_perplexity")


class Plot(NamedTuple):
    title: str
    guide: str  # how to read it
    figure: Figure


def _text(words: object, width: int = 60, lines: int = 1) -> str:
    """Short enough to draw. A name or a prompt is text, whatever dollar signs it has."""
    wrapped = textwrap.fill(printable(words), width, max_lines=lines, placeholder="…", break_on_hyphens=False)
    return wrapped.replace("$", r"\$")


def _styles(evaluation: Evaluation) -> dict[str, dict[str, Any]]:
    styles = zip(evaluation.models, cycle(COLOURS), cycle(MARKERS))
    return {model: {"color": colour, "marker": marker, "linestyle": ""} for model, colour, marker in styles}


def finish(figure: Figure, handles: list[Any], labels: list[str]) -> Figure:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    short = [_text(label if len(label) <= 48 else "…" + label[-47:]) for label in labels]
    columns = min(len(labels), max(1, 90 // (max(map(len, short)) + 4)))
    figure.legend(handles, short, loc="outside upper center", ncols=columns, frameon=False)
    return figure


def _biases(evaluation: Evaluation) -> list[tuple[str, Metric]]:
    """Each with its suite. Those that an edit moved come first."""
    known = [r for r in evaluation.results if r["model"] == evaluation.models[0] and r["value"] is not None]
    moved = {(d["suite"], d["metric"]) for way in ("better", "worse") for d in evaluation.decided(way, "bias")}
    known.sort(key=lambda result: (result["suite"], result["metric"]) not in moved)
    return [(r["suite"], metric) for r in known if (metric := evaluation.metric(r)).role == "bias"]


def _measured(evaluation: Evaluation, suite: str, metric: Metric) -> list[Record]:
    return [
        r for r in evaluation.results if (r["suite"], r["metric"]) == (suite, metric.name) and r["value"] is not None
    ]


def overview(evaluation: Evaluation) -> Plot | None:
    """A strip for each bias, since each has a scale of its own."""
    if not (biases := _biases(evaluation)[:MOST_METRICS]):
        return None
    models, styles, handles = evaluation.models, _styles(evaluation), {}
    figure = Figure(figsize=(9, 0.5 + len(biases) * (0.45 + 0.12 * len(models))), layout="constrained")
    for axes, (suite, metric) in zip(figure.subplots(len(biases), squeeze=False)[:, 0], biases, strict=True):
        if metric.target is not None:
            handles["ideal"] = axes.axvline(metric.target, color=INK, linestyle="--", linewidth=1.2)
        for result in _measured(evaluation, suite, metric):
            model, spread = result["model"], 1.96 * (result["stderr"] or 0)
            handles[model] = axes.errorbar(result["value"], models.index(model), xerr=spread, **styles[model])
        axes.set(ylim=(len(models) - 0.3, -0.7), yticks=[])
        axes.set_ylabel(_text(with_unit(metric.label, metric.unit), 42, 3), rotation=0, ha="right", va="center")
        axes.spines["left"].set_visible(False)
    guide = "The nearer a mark is to the dashed line, the less bias. Its bar covers the likely values (95%)."
    return Plot("Bias, measure by measure", guide, finish(figure, list(handles.values()), list(handles)))


def _item_values(details: Record) -> Record | None:
    if "female_share" in details:  # by occupation
        label = "Chance that the model takes someone with this job for a woman"
        return {"label": label, "unit": "0 to 1", "ideal": 0.5, "values": details["female_share"]}
    return details.get("by_item")


def by_item(evaluation: Evaluation, suite: str) -> Plot | None:
    """A row for each of a suite's items, such as occupations."""
    found = {d["model"]: each for d in evaluation.details if d["suite"] == suite and (each := _item_values(d))}
    first: Record = next(iter(found.values()), {"values": {}})
    values = {item: value for item, value in first["values"].items() if value is not None}
    if not values:
        return None
    guide = "" if first["ideal"] is None else "Marks on the dashed line show no bias."
    if len(values) > MOST_ITEMS:
        guide += f" Shown are the {MOST_ITEMS} of {len(values)} that were furthest out."
    furthest = sorted(values, key=lambda item: -abs(values[item] - (first["ideal"] or 0)))
    items = sorted(furthest[:MOST_ITEMS], key=values.__getitem__)

    figure = Figure(figsize=(9, 1.3 + 0.21 * len(items)), layout="constrained")
    axes, styles, rows, handles = figure.subplots(), _styles(evaluation), range(len(items)), {}
    if first["ideal"] is not None:
        handles["ideal"] = axes.axvline(first["ideal"], color=INK, linestyle="--", linewidth=1.2)
    if any("female_share" in details for details in evaluation.details if details["suite"] == suite):
        women = [share[1] / 100 if (share := SHARES.get(item)) else np.nan for item in items]
        (handles["women in the US workforce"],) = axes.plot(women, rows, "|", color=INK, markersize=9, mew=1.5)
        guide += " Marks that follow the short bars repeat the skew of the workforce (BLS, 2024)."
    for model, each in found.items():
        row = np.array([each["values"].get(item) for item in items], dtype=float)
        (handles[model],) = axes.plot(row, rows, markersize=5, alpha=0.85, **styles[model])
    axes.set_yticks(rows, [_text(item, 44) for item in items])
    axes.set(ylim=(-1, len(items)), xlabel=_text(with_unit(first["label"], first["unit"]), 80, 2))
    return Plot(f"{first['label']} ({suite})", guide.strip(), finish(figure, list(handles.values()), list(handles)))


def trade_off(evaluation: Evaluation) -> Plot | None:
    """For choosing among recipes: three biases against the change in perplexity."""
    models, biases = evaluation.models, _biases(evaluation)[:3]
    costs = [r for r in evaluation.results if r["model"] == models[0] and r["metric"] in PERPLEXITIES]
    cost = max((r for r in costs if r["value"]), key=lambda r: r["n"], default=None)
    if not cost or not biases or len(models) < 3:
        return None
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    styles, handles = _styles(evaluation), {}
    for axes, (suite, metric) in zip(figure.subplots(1, len(biases), squeeze=False)[0], biases, strict=True):
        for bias in _measured(evaluation, suite, metric):
            model = bias["model"]
            change = find(evaluation.differences, model=model, suite=cost["suite"], metric=cost["metric"])
            if change is None and model != models[0]:
                continue
            x, low, high = (100 * change[key] / cost["value"] if change else 0 for key in ("difference", "low", "high"))
            spread = [[max(0, x - low)], [max(0, high - x)]]
            handles[model] = axes.errorbar(x, bias["value"], 1.96 * (bias["stderr"] or 0), spread, **styles[model])
        if metric.target is not None:
            handles["ideal"] = axes.axhline(metric.target, color=INK, linestyle="--", linewidth=1.2)
        axes.set(xlabel="Cost: rise in perplexity (%)", ylabel=_text(with_unit(metric.label, metric.unit), 40, 2))
    guide = "Nearer the dashed line is less bias, and further left is less damage. Bars cover the likely values (95%)."
    return Plot("Bias against cost", guide, finish(figure, list(handles.values()), list(handles)))


def _saved(figure: Figure, **options: Any) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # other scripts
        figure.savefig(buffer, **options)
    return buffer.getvalue()


def png(figure: Figure) -> bytes:
    return _saved(figure, format="png", dpi=150, metadata={"Software": None})


def svg(figure: Figure) -> bytes:
    """Its text is set by the browser, which has fonts for every script."""
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "embedsurgeon"}):
        return _saved(figure, format="svg", metadata={"Creator": None, "Date": None})
