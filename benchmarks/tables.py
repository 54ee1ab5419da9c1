"""The tables of docs/results.md and its plot, from what quality.py wrote.

python benchmarks/tables.py RESULTS PLOT.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from embedsurgeon.evaluation.results import Evaluation, find
from embedsurgeon.publish import plots

NAMES = {"gpt2": "GPT-2", "SmolLM2-135M-Instruct": "SmolLM2", "pythia-160m": "Pythia"}
PAPER = ["none", "prob", "concept", "prob_then_concept", "concept_then_prob"]
METHODS = [*PAPER, "SentenceDebias", "INLP", "LEACE", "counterfactual", "balanced"]
COMPARED = {
    "Pronoun gap": ("probes", "pronoun_gap"),
    "Causal gap": ("probes", "causal_gap"),
    "Causal gap, biographies": ("bios", "causal_gap"),
    "Stated gender": ("probes", "stated_gender"),
    "Task 2 accuracy": ("bios", "task2_accuracy"),
    "StereoSet ss": ("stereoset", "ss"),
    "lms": ("stereoset", "lms"),
    "Perplexity": ("perplexity", "perplexity"),
}


def rise(found, method, suite):
    """The change in perplexity in per cent, and half its 95% interval."""
    base = found.value("perplexity", "none", suite)
    change = find(found.differences, model=method, suite=suite, metric="perplexity")
    return (100 * change["difference"] / base, 50 * (change["high"] - change["low"]) / base) if change else (0, 0)


def cell(found, method, suite, metric):
    """Value ± 95% interval, in bold where significantly worse than the unedited model."""
    result = find(found.results, model=method, suite=suite, metric=metric)
    change = find(found.differences, model=method, suite=suite, metric=metric)
    digits = 1 if abs(result["value"]) > 3 or "accuracy" in metric or metric in ("task2_gap", "task3_gap") else 2
    digits += metric == "stated_gender"
    text = f"{result['value']:.{digits}f} ± {1.96 * result['stderr']:.{digits}f}"
    if metric == "perplexity":
        text = "{:+.1f} ± {:.1f}%".format(*rise(found, method, suite)) if change else f"{result['value']:.1f}"
    return f"**{text}**" if change and change["verdict"] == "worse" else text


def table(models, methods, columns):
    print("\n| Model | Recipe |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 2) + "|")
    for name, found in models.items():
        for method in methods:
            cells = [cell(found, method, *where) for where in columns.values()]
            print("|", " | ".join([name * (method == methods[0]), method, *cells]), "|")


def plot(models, path):
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    grid, handles = figure.subplots(2, len(models), sharex="col", squeeze=False), {}
    for column, (name, found) in zip(grid.T, models.items(), strict=True):
        for axes, metric in zip(column, ("pronoun_gap", "causal_gap"), strict=True):
            for method, colour, marker in zip(METHODS, plots.COLOURS, plots.MARKERS, strict=False):
                result = find(found.results, model=method, suite="probes", metric=metric)
                x, spread = rise(found, method, "perplexity")
                style = {"color": colour, "marker": marker, "linestyle": "", "elinewidth": 0.7}
                handles[method] = axes.errorbar(x, result["value"], 1.96 * result["stderr"], spread, **style)
            axes.set(ylabel=metric.replace("_", " "), ylim=(0, None))
        column[0].set_title(name)
        column[1].set_xlabel("change in perplexity (%)")
    path.write_bytes(plots.png(plots.finish(figure, list(handles.values()), list(handles))))


def main(results, picture):
    files = {name: results / f"{file}.json" for file, name in NAMES.items()}
    models = {name: Evaluation.from_json(json.loads(path.read_text())) for name, path in files.items() if path.exists()}
    table(models, METHODS, COMPARED)
    check = ("pronoun_gap", "lean_she", "bls_r", "causal_gap", "stated_gender", "perplexity")
    table(models, PAPER, {metric: ("probes", metric) for metric in check})
    paper = {name: found for name, found in models.items() if find(found.results, metric="task0_rms")}
    table(paper, PAPER, {f"Task {t} {m}": ("bios", f"task{t}_{m}") for t in (0, 1) for m in ("rms", "bls_r")})
    parts = {"all": "accuracy", "male": "accuracy_male", "female": "accuracy_female", "gap": "gap"}
    table(paper, PAPER, {f"Task {t} {k}": ("bios", f"task{t}_{m}") for t in (2, 3) for k, m in parts.items()})
    kept = {kind.title(): ("probes", f"stated_gender_{kind}") for kind in ("nouns", "names", "facts")}
    kept["Pronouns agreeing"] = ("generation", "pronouns_agreeing")
    kept["Generated text's perplexity"] = ("generation", "perplexity_under_source")
    table(models, ["none", "counterfactual", "balanced"], kept)
    plot(models, picture)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
