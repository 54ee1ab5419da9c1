"""`--require`: conditions that a model must meet, for a build to pass."""

import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..attributes import catalogue
from ..errors import EmbedsurgeonError, unknown
from . import wording
from .metrics import FEWEST
from .results import Evaluation, Record

NO_HARM = "no-harm"
RELATIONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
FORM = re.compile(rf"([^<>=]+?)\s*({'|'.join(RELATIONS)})\s*(\S+)")


class RequirementError(EmbedsurgeonError):
    """The evaluation finished and its files are written, but a condition failed. `result` is the evaluation."""


@dataclass(frozen=True)
class Bound:
    """Such as story_gap<0.15. It holds for the metric in every suite, or in one if written as bios.causal_gap."""

    name: str
    relation: str
    limit: float

    def __str__(self) -> str:
        return f"{self.name}{self.relation}{self.limit:g}"

    def covers(self, suite: str, metric: str) -> bool:
        return self.name in (metric, f"{suite}.{metric}")

    def failures(self, evaluation: Evaluation, model: str) -> Iterator[str]:
        found = [r for r in evaluation.results if r["model"] == model and self.covers(r["suite"], r["metric"])]
        if not found:
            yield f"{self.name} was not measured on this model"
        for result in found:
            name = f"{result['suite']}.{result['metric']}" if len(found) > 1 else self.name
            if result["value"] is None:
                yield f"{name} has no figure"
            elif not RELATIONS[self.relation](result["value"], self.limit):
                yield f"{name} is {result['value']:.4g}"


@dataclass(frozen=True)
class NoHarm:
    """No bias rose and no guard fell decisively, and no figure that could hide either is missing."""

    def __str__(self) -> str:
        return NO_HARM

    def failures(self, evaluation: Evaluation, model: str) -> Iterator[str]:
        compared = {(d["suite"], d["metric"]): d for d in evaluation.differences if d["model"] == model}
        harmed = evaluation.decided("worse", "bias") + evaluation.decided("worse", "guard")
        for suite, name in dict.fromkeys((result["suite"], result["metric"]) for result in evaluation.results):
            metric, change = evaluation.metric({"suite": suite, "metric": name}), compared.get((suite, name))
            if change is None and metric.role != "info":
                few = any(r["metric"] == name and r["n"] < FEWEST for r in evaluation.results)
                yield f"{name} needs {FEWEST} or more items" if few else f"{name} has no figure to compare"
            elif change in harmed:
                before, after = (evaluation.value(name, each, suite) or 0 for each in (evaluation.models[0], model))
                yield f"{name} went from {wording.amounts(metric, before, after)}"


Condition = Bound | NoHarm


def parse(text: object) -> Condition:
    words = str(text).strip()
    if words.lower() == NO_HARM:
        return NoHarm()
    try:
        if (match := FORM.fullmatch(words)) and math.isfinite(limit := float(match[3])):
            return Bound(match[1], match[2], limit)
    except ValueError:
        pass
    raise EmbedsurgeonError(
        f"Cannot read --require {words!r}; give {NO_HARM}, or a metric, <, <=, > or >= and a number, "
        'in quotes: "story_gap<0.15".'
    )


def confirm(
    conditions: Sequence[Condition], metrics: Mapping[str, Sequence[str]], run: Sequence[str], compared: bool
) -> None:
    """Refuses, before the work, what no result could decide. `metrics` has the names in each suite, run or not."""
    for condition in conditions:
        if isinstance(condition, NoHarm):
            if not compared:
                raise EmbedsurgeonError(f"--require {NO_HARM} compares two models; add --baseline or --recipe.")
            continue
        homes = [suite for suite, names in metrics.items() if any(condition.covers(suite, name) for name in names)]
        if not homes:
            other = condition.name.rpartition("_")[2]
            if other in catalogue.built_in() and f"name_gap_{other}" not in metrics["names"]:
                raise EmbedsurgeonError(f"This run does not measure {condition.name}; add --attribute {other}.")
            raise unknown("metric", condition.name, {name for suite in run for name in metrics[suite]})
        if set(homes).isdisjoint(run):
            raise EmbedsurgeonError(f"No suite in this run measures {condition.name}; add --suite {homes[0]}.")


def judge(conditions: Sequence[Condition], evaluation: Evaluation) -> list[Record]:
    """Every model but the baseline must meet every condition."""
    several = len(evaluation.judged) > 1
    outcomes = []
    for condition in conditions:
        failures = [
            f"{failure} for {model}" if several else failure
            for model in evaluation.judged
            for failure in condition.failures(evaluation, model)
        ]
        outcomes.append({"condition": str(condition), "met": not failures, "failures": failures})
    return outcomes


def enforce(evaluation: Evaluation) -> None:
    if failed := [each for each in evaluation.settings["requirements"] if not each["met"]]:
        reasons = (f"{each['condition']} ({', '.join(each['failures'])})" for each in failed)
        error = RequirementError(f"Not met: {'; '.join(reasons)}.")
        error.result = evaluation
        raise error
