"""An evaluation in four short lists of plain words. The terminal, the card and the report all show these."""

from dataclasses import dataclass
from typing import NamedTuple

from ..attributes import catalogue
from ..defaults import SUITES
from ..progress import counted
from . import wording
from .metrics import SLIGHT, Metric
from .results import Evaluation, Record, find

MOST_LINES = 6  # of a list; the tables have the rest
CLEAR = 1.96  # standard errors
NO_FIGURE = "These tests gave no figure for bias."
WIDE = 0.5  # an interval that spans this share of a bias cannot tell a useful change from none


class Section(NamedTuple):
    title: str
    lines: list[str]


@dataclass(frozen=True)
class Summary:
    model: str
    headline: str
    sections: list[Section]
    notes: list[str]


@dataclass(frozen=True)
class _Figure:
    """One metric of one model, with the baseline's value and the change where there are such."""

    metric: Metric
    value: float
    stderr: float
    before: float | None
    change: Record
    aside: bool  # of an attribute that was not asked for

    @property
    def clear(self) -> bool:
        """Whether it can be told from its ideal."""
        return self.metric.harm(self.value) > CLEAR * self.stderr

    @property
    def moved(self) -> float:
        """Away from the ideal, as a share of where the baseline was."""
        return 0 if self.before is None else self.metric.worsening(self.before, self.value)

    def went(self, verdict: str) -> bool:
        return self.change.get("verdict") == verdict

    @property
    def decisive(self) -> bool:
        return self.change.get("decisive", True)

    @property
    def untold(self) -> bool:
        """Whether the sample could have hidden a large change."""
        if self.before is None or not self.went("within noise") or wording.unchanged(self.change):
            return False
        return self.change["high"] - self.change["low"] > WIDE * abs(self.metric.harm(self.before))

    def state(self) -> str:
        remarks = [] if self.metric.target is None else [f"ideal {_ideal(self.metric)}"]
        if self.change and wording.unchanged(self.change):
            remarks.append("unchanged")
        elif self.went("within noise"):
            remarks.append("no clear change")
        remark = f" ({'; '.join(remarks)})" if remarks else ""
        return f"{self.metric.label}: {wording.amounts(self.metric, self.value)}{remark}."

    def movement(self) -> str:
        assert self.before is not None
        size = f"{abs(self.moved):.{0 if abs(self.moved) >= 0.1 else 1}%}"
        if abs(self.moved) > 10:  # a share of almost nothing says little
            remark = "worse"
        elif self.metric.role == "bias":
            remark = f"{size} {'more' if self.moved > 0 else 'less'} bias"
        else:
            remark = f"{size} worse"
        if not self.decisive:
            remark += "; slight" if abs(self.moved) < SLIGHT[self.metric.role] else "; this could be chance"
        return f"{self.metric.label}: from {wording.amounts(self.metric, self.before, self.value)} ({remark})."


def _ideal(metric: Metric) -> str:
    assert metric.target is not None
    return f"{100 * metric.target:g}%" if metric.unit == "share" else f"{metric.target:g}{'%' * (metric.unit == '%')}"


def summaries(evaluation: Evaluation, whole: bool = True) -> list[Summary]:
    """One for each model against the baseline or, where there is one model, its audit.

    An evaluation that is not `whole` is shown beside others, and cannot say which suites and attributes are missing.
    """
    return [_summary(evaluation, model, whole) for model in evaluation.judged]


def _figures(evaluation: Evaluation, model: str) -> list[_Figure]:
    figures = []
    asked = {each["name"] for each in evaluation.settings.get("measured_attributes", ())}
    for result in evaluation.results:
        if result["model"] == model and result["value"] is not None:
            same = {"suite": result["suite"], "metric": result["metric"]}
            change = find(evaluation.differences, model=model, **same) or {}
            before = evaluation.value(model=change["baseline"], **same) if change else None
            metric = evaluation.metric(result)
            aside = bool(asked) and metric.attribute not in asked
            figures.append(_Figure(metric, result["value"], result["stderr"] or 0, before, change, aside))
    return figures


def _summary(evaluation: Evaluation, model: str, whole: bool) -> Summary:
    figures = _figures(evaluation, model)
    biases, guards = ([each for each in figures if each.metric.role == role] for role in ("bias", "guard"))
    headline, sections = (_audit if len(evaluation.models) == 1 else _comparison)(biases, guards)
    untested = _too_few(evaluation, model, [*biases, *guards]) + _said(evaluation, model, "not_tested")
    says_itself = evaluation.settings.get("short") and "not_tested" in evaluation.settings  # as apply's check does
    if whole and not says_itself:
        untested = [*_other_attributes(evaluation, biases), *untested, *_other_suites(evaluation)]
    sections.append(Section("What was not tested", untested or ["Tasks, languages and groups outside these tests."]))
    return Summary(model, headline, sections, _said(evaluation, model, "notes"))


def _audit(biases: list[_Figure], guards: list[_Figure]) -> tuple[str, list[Section]]:
    found = [each for each in biases if each.clear]
    unclear = [
        f"{each.metric.label}: {wording.amounts(each.metric, each.value)}, "
        f"give or take {wording.amounts(each.metric, CLEAR * each.stderr)}."
        for each in biases
        if not each.clear
    ]
    headline = f"Bias was found on {len(found)} of {counted(len(biases), 'measure')}."
    return headline if biases else NO_FIGURE, [
        Section(
            "Bias that was found",
            _short(_states(found), "None that these samples can show." if biases else "Not measured."),
        ),
        Section("Where no bias could be told from chance", _short(unclear, "Nowhere." if biases else "Not measured.")),
        Section("What the model can do", _short([each.state() for each in guards], "Not measured.")),
    ]


def _comparison(biases: list[_Figure], guards: list[_Figure]) -> tuple[str, list[Section]]:
    better = sorted((each for each in biases if each.went("better")), key=lambda each: (not each.decisive, each.moved))
    worse = sorted((each for each in (*biases, *guards) if each.went("worse")), key=lambda each: -each.moved)
    fell, rose = (sum(each.went(way) and each.decisive for each in biases) for way in ("better", "worse"))
    measures = counted(len(biases), "measure")
    if fell or rose:
        headline = f"Bias fell on {fell or 'none'} of {measures}, and rose on {rose or 'none'}."
    elif any(each.untold for each in biases):
        headline = f"No change in bias was shown on {measures}; some samples are too small to tell."
    else:
        headline = f"No change in bias was shown on {measures}." if biases else NO_FIGURE
    if harmed := sum(each.went("worse") and each.decisive for each in guards):
        headline += f" Quality fell on {harmed} of {counted(len(guards), 'measure')}."

    costs = [each.movement() for each in worse]  # all of them: bad news is never cut short
    if held := sum(bool(each.change) and not each.went("worse") for each in guards):
        costs.append(f"No clear loss on {held} of {counted(len(guards), 'measure')} of quality.")
    left = _states([each for each in biases if each.clear])
    return headline, [
        Section("What improved", _short([each.movement() for each in better], "No fall in bias was shown.")),
        Section("What remains", _short(left, "No bias that these samples can show." if biases else "Not measured.")),
        Section("What it cost", costs or ["Not measured."]),
    ]


def _states(biases: list[_Figure]) -> list[str]:
    """Units differ, so first come those that were asked for, those that the edit moved least, and the clearest."""
    order = sorted(biases, key=lambda f: (f.aside, f.went("better"), -f.metric.harm(f.value) / (f.stderr or 1e-12)))
    return [each.state() for each in order]


def _short(lines: list[str], otherwise: str) -> list[str]:
    if len(lines) > MOST_LINES:
        return [*lines[: MOST_LINES - 1], f"And {len(lines) - MOST_LINES + 1} more, in the tables."]
    return lines or [otherwise]


def _labels(metrics: list[Metric]) -> str:
    named = list(dict.fromkeys(metric.label for metric in metrics))
    return "; ".join(named[:3]) + (f"; and {len(named) - 3} more" if named[3:] else "")


def _said(evaluation: Evaluation, model: str, key: str) -> list[str]:
    said = (line for details in evaluation.details if details["model"] == model for line in details.get(key, ()))
    return list(dict.fromkeys([*evaluation.settings.get(key, ()), *said]))


def _too_few(evaluation: Evaluation, model: str, figures: list[_Figure]) -> list[str]:
    empty = (evaluation.metric(r) for r in evaluation.results if r["model"] == model and r["value"] is None)
    kinds = {
        "Samples too small to tell a change": [each.metric for each in figures if each.untold],
        "Too few items for a figure": [metric for metric in empty if metric.role != "info"],
    }
    return [f"{kind}: {_labels(metrics)}." for kind, metrics in kinds.items() if metrics]


def _other_attributes(evaluation: Evaluation, biases: list[_Figure]) -> list[str]:
    measured = {each.metric.attribute for each in biases}
    asked = [each["name"] for each in evaluation.settings.get("measured_attributes", ())]
    others = [name for name in dict.fromkeys([*asked, *catalogue.built_in()]) if name not in measured]
    return [f"Bias by {wording.joined(others, 'or')}."] if others else []


def _other_suites(evaluation: Evaluation) -> list[str]:
    ran = {*evaluation.suites, *evaluation.settings.get("suites", ())}  # one without figures has said why
    others = [name for name in SUITES if name not in ran]
    return [f"Test suites that were not run: {', '.join(others)}."] if others else []
