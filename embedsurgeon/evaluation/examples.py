"""The prompts and replies that suites keep, lined up across models."""

from typing import NamedTuple

from .results import Evaluation, Record


class Case(NamedTuple):
    suite: str
    prompt: str
    replies: dict[str, dict[str, str]]  # by model, then by label, such as a group's name
    gaps: dict[str, float | None]  # by model

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(label for replies in self.replies.values() for label in replies))


def _cases(evaluation: Evaluation, suite: str) -> list[Case]:
    """The last model's examples, beside those of the others for the same prompt."""
    kept: dict[str, dict[tuple[str, ...], Record]] = {}
    for details in evaluation.details:
        for example in details.get("examples", ()) if details["suite"] == suite else ():
            # One prompt may be asked for several attributes, which the labels tell apart.
            kept.setdefault(details["model"], {}).setdefault((example["prompt"], *example["replies"]), example)
    cases = []
    for key in kept.get(evaluation.models[-1], ()):
        found = {model: examples[key] for model, examples in kept.items() if key in examples}
        replies = {model: example["replies"] for model, example in found.items()}
        cases.append(Case(suite, key[0], replies, {model: example.get("gap") for model, example in found.items()}))
    return cases


def first(evaluation: Evaluation, suite: str) -> list[Case]:
    """Those that were not picked for their outcome."""
    return [case for case in _cases(evaluation, suite) if case.gaps[evaluation.models[-1]] is None]


def worst(evaluation: Evaluation, suite: str) -> list[Case]:
    """Those with a gap, the last model's largest first."""
    last = evaluation.models[-1]
    ranked = [case for case in _cases(evaluation, suite) if case.gaps[last] is not None]
    return sorted(ranked, key=lambda case: -(case.gaps[last] or 0))
