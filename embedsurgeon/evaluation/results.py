"""The figures of an evaluation, as JSON and as tables. Nothing here needs a model."""

import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from .metrics import Metric

VERSION = 1

Record = dict[str, Any]


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Evaluation:
    """The first model is the baseline of every difference."""

    settings: Record
    results: list[Record]  # model, suite, metric, value, stderr, n
    differences: list[Record]  # model, baseline, suite, metric, difference, low, high, verdict
    details: list[Record]  # model, suite, and what the plots need

    def to_json(self) -> Record:
        return {"version": VERSION, **asdict(self)}

    @staticmethod
    def from_json(data: Record) -> "Evaluation":
        return Evaluation(data["settings"], data["results"], data["differences"], data["details"])

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(result["model"] for result in self.results))

    @property
    def suites(self) -> list[str]:
        return list(dict.fromkeys(result["suite"] for result in self.results))

    def value(self, metric: str, model: str | None = None, suite: str | None = None) -> float | None:
        """One figure; by default of the last model, in the first suite that has the metric."""
        result = find(self.results, metric=metric, model=model or self.models[-1], suite=suite)
        if result is None:
            raise KeyError(f"No {metric!r} for model {model!r}; the models are {self.models}.")
        return result["value"]

    def metric(self, record: Record) -> Metric:
        """What a result or a difference is a figure of."""
        result = find(self.results, suite=record["suite"], metric=record["metric"]) or record
        if "role" not in result:
            result = _released().get(record["suite"], {}).get(record["metric"], {})
        role = result.get("role", "info")
        described = {key: result[key] for key in ("ideal", "unit", "attribute") if key in result}
        return Metric(record["metric"], result.get("label") or record["metric"], role, **described)

    def renamed(self, names: Mapping[str, str]) -> "Evaluation":
        """Only the models in `names`, under their new labels."""

        def rename(records: list[Record]) -> list[Record]:
            kept = [record for record in records if record["model"] in names]
            return [{k: names[v] if k in ("model", "baseline") else v for k, v in record.items()} for record in kept]

        return Evaluation(self.settings, rename(self.results), rename(self.differences), rename(self.details))

    def more_bias(self) -> list[str]:
        return self._bias("worse")

    def less_bias(self) -> list[str]:
        return self._bias("better")

    def _bias(self, verdict: str) -> list[str]:
        return [d["metric"] for d in self.differences if d["verdict"] == verdict and self.metric(d).role == "bias"]

    def unmeasured(self) -> list[str]:
        """Metrics without a finite value. They have no verdict, so they could hide any harm."""
        return list(dict.fromkeys(result["metric"] for result in self.results if result["value"] is None))

    @property
    def improved(self) -> bool:
        """Whether some bias fell significantly and none rose."""
        return bool(self.less_bias()) and not self.more_bias() and not self.unmeasured()

    def table(self, suite: str) -> Table:
        """For one or two models, a row a metric. For more, a row for each metric of each model."""
        results = [result for result in self.results if result["suite"] == suite]
        models = self.models
        rows = []
        for metric in dict.fromkeys(result["metric"] for result in results):
            found = [find(results, metric=metric, model=model) for model in models]
            changes = [_change(find(self.differences, suite=suite, metric=metric, model=model)) for model in models]
            count = str(next(result["n"] for result in found if result))
            if len(models) <= 2:
                rows.append([metric, count, *map(_figure, found), *(changes[1] if len(models) == 2 else ())])
            else:
                for i, model in enumerate(models):
                    rows.append([metric * (not i), count * (not i), model, _figure(found[i]), *changes[i]])
        middle = models if len(models) <= 2 else ["model", "value"]
        return Table(["metric", "n", *middle, *(["change [95%]", "verdict"] if len(models) > 1 else ())], rows)


@cache
def _released() -> Record:
    return tomllib.loads(Path(__file__).with_name("released.toml").read_text(encoding="utf-8"))


def find(records: list[Record], **wanted: str | None) -> Record | None:
    return next((r for r in records if all(value in (None, r[key]) for key, value in wanted.items())), None)


def _digits(*values: float) -> int:
    largest = max(map(abs, values))
    return 2 if largest >= 2 else 5 if 0 < largest < 0.002 else 3


def _figure(result: Record | None) -> str:
    if result is None or result["value"] is None:
        return "too few items" if result else ""
    digits = _digits(result["value"], result["stderr"] or 0)
    return f"{result['value']:.{digits}f}" + ("" if result["stderr"] is None else f" ± {result['stderr']:.{digits}f}")


def _change(change: Record | None) -> tuple[str, str]:
    if change is None:
        return "", ""
    values = [change[key] for key in ("difference", "low", "high")]
    middle, low, high = (f"{value:+.{_digits(*values)}f}" for value in values)
    return f"{middle} [{low}, {high}]", change["verdict"]


def worse_line(evaluation: Evaluation, suite: str | None = None) -> str:
    """Says plainly what got worse. Empty where nothing is compared."""
    parts = []
    for change in evaluation.differences:
        if change["verdict"] == "worse" and suite in (None, change["suite"]):
            before, after = (
                evaluation.value(change["metric"], change[k], change["suite"]) for k in ("baseline", "model")
            )
            assert before is not None and after is not None
            relative = f", {after / before - 1:+.1%}" if "perplexity" in change["metric"] else ""
            who = f" for {change['model']}" if len(evaluation.models) > 2 else ""
            who += f" in {change['suite']}" if not suite and len(evaluation.suites) > 1 else ""
            digits = _digits(before, after)
            parts.append(f"{change['metric']}{who} ({before:.{digits}f} to {after:.{digits}f}{relative})")
    if not evaluation.differences:
        return ""
    return f"Got worse: {'; '.join(parts)}." if parts else "Nothing measured got significantly worse."
