"""Markdown tables, and a plot of bias against cost, from what quality.py wrote.

python benchmarks/tables.py RESULTS.json... [--metric story_gap bios.causal_gap] [--plot PLOT.png --cost perplexity]

A cell is a value and half its 95% interval, in bold where a paired test finds it worse than the unedited model's.
Without --metric, each suite gets a table of its measures of bias and its guards.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path


def read(paths):
    """By model and method, then by "suite.metric": the result, with its paired difference if it has one."""
    rows = defaultdict(dict)
    for path in paths:
        found = json.loads(path.read_text())
        model, labels = Path(found["benchmark"]["model"]).name, found["benchmark"]["labels"]
        changes = {(each["model"], each["suite"], each["metric"]): each for each in found["differences"]}
        for result in found["results"]:
            method, suite, metric = result["model"], result["suite"], result["metric"]
            if result["value"] is not None:
                change = changes.get((method, suite, metric))
                rows[model, labels.get(method, method)][f"{suite}.{metric}"] = {**result, "change": change}
    return rows


def figure(result):
    """The value and half its interval. A perplexity with a baseline is given as its change, in per cent."""
    change = result["change"]
    if change and result["metric"].endswith("perplexity"):
        before = result["value"] - change["difference"]
        return 100 * change["difference"] / before, 50 * (change["high"] - change["low"]) / before, "%"
    return result["value"], 1.96 * (result["stderr"] or 0), ""


def cell(result):
    if not result:
        return ""
    value, spread, unit = figure(result)
    digits = 1 if unit or abs(value) >= 10 or result["unit"] in ("%", "points") else 2
    text = f"{value:{'+' if unit else ''}.{digits}f} ± {spread:.{digits}f}{unit}"
    if result["change"] and result["metric"].endswith("loss"):  # small beside its own error, but paired
        text = f"{result['change']['difference']:+.3f} ± {(result['change']['high'] - result['change']['low']) / 2:.3f}"
    return f"**{text}**" if result["change"] and result["change"]["verdict"] == "worse" else text


def table(rows, columns):
    print("\n| Model | Method |", " | ".join(f"`{column}`" for column in columns), "|")
    print("|---" * (len(columns) + 2) + "|")
    last = None
    for (model, method), results in rows.items():
        if any(cells := [cell(results.get(column)) for column in columns]):
            print("|", " | ".join([model * (model != last), method, *cells]), "|")
            last = model


def plot(rows, columns, cost, path):
    from matplotlib.figure import Figure

    models, methods = (list(dict.fromkeys(names)) for names in zip(*rows, strict=True))
    picture = Figure(figsize=(3.7 * len(models) + 2, 3.2 * len(columns)), layout="constrained")
    grid, handles = picture.subplots(len(columns), len(models), sharex="col", squeeze=False), {}
    for (model, method), results in rows.items():
        i, change = methods.index(method), results.get(cost, {}).get("change")
        x, width = figure(results[cost])[:2] if change else (0, 0)
        for axes, column in zip(grid[:, models.index(model)], columns, strict=True):
            if column in results and (change or method == "none"):
                y, height, _ = figure(results[column])
                handles[method] = axes.errorbar(x, y, height, width, color=f"C{i}", marker="osD^v<>PX*"[i % 10], ls="")
                axes.set(title=model, xlabel="change in perplexity (%)", ylabel=column)
    picture.legend(handles.values(), handles, loc="outside right center")
    picture.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--metric", nargs="+", default=[], help="with its suite where the name is shared")
    parser.add_argument("--plot", type=Path, help="of the tables' measures of bias")
    parser.add_argument("--cost", default="perplexity.perplexity", help="the perplexity to plot them against")
    args = parser.parse_args()
    rows = read(args.results)
    known = {column: result for results in rows.values() for column, result in results.items()}

    def column(name):
        matches = [each for each in known if name in (each, each.partition(".")[2])]
        return matches[0] if len(matches) == 1 else parser.error(f"{name}: choose one of {', '.join(matches or known)}")

    tables = defaultdict(list)
    for name in map(column, args.metric or [name for name, result in known.items() if result["role"] != "info"]):
        tables[None if args.metric else known[name]["suite"]].append(name)
    for columns in tables.values():
        table(rows, columns)
    if args.plot:
        biases = [name for columns in tables.values() for name in columns if known[name]["role"] == "bias"]
        plot(rows, biases, column(args.cost), args.plot)


if __name__ == "__main__":
    main()
