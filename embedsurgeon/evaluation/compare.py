"""Runs suites over variants of a model, and pairs each variant's figures with the first's."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from ..errors import EmbedsurgeonError
from ..model.network import Network
from ..model.variant import Variant
from . import metrics
from .metrics import Findings
from .results import Evaluation, Record
from .scorer import Scorer

Found = dict[str, dict[str, Findings]]  # by model label, then by suite


def suite(name: str) -> ModuleType:
    return import_module(f".suites.{name}", __package__)


def _groups(variants: Mapping[str, Variant], head: str) -> Iterator[dict[str, Variant]]:
    """Variants that change only the head share one trunk pass."""
    if shared := {label: variant for label, variant in variants.items() if set(variant) <= {head}}:
        yield shared
    yield from ({label: variant} for label, variant in variants.items() if label not in shared)


def measure(network: Network, variants: Mapping[str, Variant], suites: Mapping[str, Any]) -> Found:
    """`variants` are by label, the baseline first. `suites` maps each suite's name to what its `load` returned."""
    found: Found = {label: {} for label in variants}
    head, baseline = network.head_name, next(iter(variants.values()))
    for group in _groups(variants, head):
        heads = [network.head.with_weight(v[head]()) if head in v else network.head for v in group.values()]
        trunk = {name: make for v in group.values() for name, make in v.items() if name != head}
        scorer = Scorer(network, heads, partial(network.using, {**network.as_loaded([head, *trunk]), **baseline}))
        with network.using(trunk):
            for name, items in suites.items():
                for label, findings in zip(group, suite(name).run(scorer, items), strict=True):
                    found[label][name] = findings
    return found


def require_figures(found: Found) -> None:
    """A suite leaves out what it has too little for. A model with nothing left could be neither shown nor compared."""
    for model, suites in found.items():
        if not any(findings.measures for findings in suites.values()):
            reasons = [reason for findings in suites.values() for reason in findings.details.get("not_tested", ())]
            raise EmbedsurgeonError(
                " ".join([f"No figure for {model}.", *reasons[:1], "Raise any --limit, or add another --suite."])
            )


def summarise(found: Found, settings: Record) -> Evaluation:
    results, differences, details = [], [], []
    baseline = next(iter(found))
    for model, suites in found.items():
        peers = Counter(measure.metric.role for findings in suites.values() for measure in findings.measures)
        for name, findings in suites.items():
            where = {"model": model, "suite": name}
            before = {measure.name: measure for measure in found[baseline][name].measures if model != baseline}
            for after in findings.measures:
                results.append({**where, **metrics.figure(after)})
                paired = before.get(after.name)
                if paired and (change := metrics.difference(paired, after, peers[after.metric.role])):
                    differences.append({**where, "baseline": baseline, **change})
            if findings.details:
                details.append({**where, **findings.details})
    return Evaluation(settings, results, differences, details)
