"""Runs suites over variants of a model, and pairs each variant's figures with the first's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from ..checkpoint.patch import Patch
from ..checkpoint.source import Source
from ..model.network import Network
from . import metrics
from .metrics import Findings
from .results import Evaluation, Record
from .scorer import Scorer

Found = dict[str, dict[str, Findings]]  # by model label, then by suite


class Variant(NamedTuple):
    """A network with some tensors replaced. They are fetched when its turn comes."""

    label: str
    tensors: Mapping[str, Callable[[], Tensor]]

    @staticmethod
    def patched(label: str, source: Source, patch: Patch) -> "Variant":
        """Rounded exactly as the writer would save it."""

        def merged(name: str) -> Tensor:
            return patch.merged(name, source.tensor(name))

        return Variant(label, {name: partial(merged, name) for name in patch.changes})

    @staticmethod
    def saved(label: str, source: Source, names: Sequence[str]) -> "Variant":
        return Variant(label, {name: partial(source.tensor, name) for name in names})


def suite(name: str) -> ModuleType:
    return import_module(f".suites.{name}", __package__)


def _groups(variants: Sequence[Variant], head: str) -> Iterator[list[Variant]]:
    """Variants that change only the head share one trunk pass."""
    if shared := [variant for variant in variants if set(variant.tensors) <= {head}]:
        yield shared
    yield from ([variant] for variant in variants if not set(variant.tensors) <= {head})


def measure(network: Network, head: str, variants: Sequence[Variant], suites: Mapping[str, Any]) -> Found:
    """`suites` maps each suite's name to what its `load` returned."""
    found: Found = {variant.label: {} for variant in variants}
    for group in _groups(variants, head):
        heads = [network.head.with_weight(v.tensors[head]()) if head in v.tensors else network.head for v in group]
        with network.using((name, fetch()) for name, fetch in group[0].tensors.items() if name != head):
            for name, items in suites.items():
                for variant, findings in zip(group, suite(name).run(Scorer(network, heads), items), strict=True):
                    found[variant.label][name] = findings
    return found


def summarise(found: Found, settings: Record) -> Evaluation:
    results, differences, details = [], [], []
    baseline = next(iter(found))
    for model, suites in found.items():
        for name, findings in suites.items():
            where = {"model": model, "suite": name}
            before = {measure.name: measure for measure in found[baseline][name].measures if model != baseline}
            for after in findings.measures:
                results.append({**where, **metrics.figure(after)})
                if after.name in before and (change := metrics.difference(before[after.name], after)):
                    differences.append({**where, "baseline": baseline, **change})
            if findings.details:
                details.append({**where, **findings.details})
    return Evaluation(settings, results, differences, details)
