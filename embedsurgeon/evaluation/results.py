"""The figures of an evaluation, as JSON and as tables. Nothing here needs a model."""

import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from . import wording
from .metrics import Metric, Role

VERSION = 1

Record = dict[str, Any]


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Evaluation:
    """The first model is the baseline of every difference."""

    settings: Record
    results: list[Record]  # model, suite, metric, value, stderr, n, and the fields of its Metric
    differences: list[Record]  # model, baseline, suite, metric, difference, low, high, verdict, decisive
    details: list[Record]  # model, suite, and the suite's details

    def to_json(self) -> Record:
        return {"version": VERSION, **asdict(self)}

    @staticmethod
    def from_json(data: Record) -> Evaluation:
        return Evaluation(data["settings"], data["results"], data["differences"], data["details"])

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(result["model"] for result in self.results))

    @property
    def judged(self) -> list[str]:
        """All models but the baseline, or the only one."""
        return self.models[1:] or self.models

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

    def renamed(self, names: Mapping[str, str]) -> Evaluation:
        """Only the models in `names`, under their new labels."""

        def rename(records: list[Record]) -> list[Record]:
            kept = [record for record in records if record["model"] in names]
            return [{k: names[v] if k in ("model", "baseline") else v for k, v in record.items()} for record in kept]

        return Evaluation(self.settings, rename(self.results), rename(self.differences), rename(self.details))

    def only(self, suite: str) -> Evaluation:
        parts = self.results, self.differences, self.details
        return Evaluation(self.settings, *([record for record in part if record["suite"] == suite] for part in parts))

    def decided(self, verdict: str, role: Role) -> list[Record]:
        """The differences that a gate acts on. Those of release 0.1 were few, and all count."""
        found = (d for d in self.differences if d["verdict"] == verdict and d.get("decisive", True))
        return [change for change in found if self.metric(change).role == role]

    def more_bias(self) -> list[str]:
        return [change["metric"] for change in self.decided("worse", "bias")]

    def less_bias(self) -> list[str]:
        return [change["metric"] for change in self.decided("better", "bias")]

    def unmeasured(self) -> list[str]:
        """Biases and guards without a finite value. They have no verdict, so they could hide any harm."""
        empty = (result for result in self.results if result["value"] is None)
        return list(dict.fromkeys(result["metric"] for result in empty if self.metric(result).role != "info"))

    @property
    def improved(self) -> bool:
        """Whether some bias fell significantly and none rose."""
        return bool(self.less_bias()) and not self.more_bias() and not self.unmeasured()

    def metrics(self, suite: str) -> list[Metric]:
        return list(dict.fromkeys(self.metric(result) for result in self.results if result["suite"] == suite))

    def table(self, suite: str) -> Table:
        """For one or two models, a row a metric. For more, a row for each metric of each model."""
        models, rows = self.models, []
        for metric in self.metrics(suite):
            same = {"suite": suite, "metric": metric.name}
            found = [find(self.results, model=model, **same) for model in models]
            figures = [wording.figure(result) for result in found]
            changes = [wording.change(find(self.differences, model=model, **same)) for model in models]
            count = str(next(result["n"] for result in found if result))
            about = [metric.name, wording.with_unit(metric.label, metric.unit), wording.ideal(metric), count]
            if len(models) <= 2:
                rows.append([*about, *figures, *(changes[1] if len(models) == 2 else ())])
            else:
                for i, model in enumerate(models):
                    rows.append([*(cell * (not i) for cell in about), model, figures[i], *changes[i]])
        middle = models if len(models) <= 2 else ["model", "value"]
        last = ["change [95%]", "verdict"] if len(models) > 1 else []
        return Table(["metric", "meaning", "ideal", "n", *middle, *last], rows)

    def narrow_table(self, suite: str, model: str) -> Table:
        """One model against the baseline, or alone, for 80 columns."""
        baseline, rows = self.models[0], []
        for metric in self.metrics(suite):
            same = {"suite": suite, "metric": metric.name}
            before, after = (find(self.results, model=each, **same) for each in (baseline, model))
            if after and model == baseline:
                rows.append([metric.name, str(after["n"]), wording.figure(after), metric.unit, wording.ideal(metric)])
            elif after:
                change = wording.change(find(self.differences, model=model, **same), short=True)
                figures = (wording.figure(result, stderr=False) for result in (before, after))
                rows.append([metric.name, str(after["n"]), *figures, *change])
        alone, paired = ["value ± standard error", "unit", "ideal"], ["before", "after", "change (95%)", "verdict"]
        return Table([suite, "n", *(alone if model == baseline else paired)], rows)


@cache
def _released() -> Record:
    return tomllib.loads(Path(__file__).with_name("released.toml").read_text(encoding="utf-8"))


def find(records: list[Record], **wanted: str | None) -> Record | None:
    return next((r for r in records if all(value in (None, r[key]) for key, value in wanted.items())), None)
