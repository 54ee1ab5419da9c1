"""One self-contained HTML page for an evaluation."""

import base64
from pathlib import PureWindowsPath

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..evaluation import examples
from ..evaluation.results import Evaluation
from ..evaluation.summary import summaries
from ..files import to_json
from . import plots

MOST_CASES = 3  # of each suite, in each of the two sections


def _public_names(evaluation: Evaluation) -> dict[str, str]:
    """A model's label may be a local path, of which only the last part is shown."""
    known, names = evaluation.settings.get("models", {}), dict[str, str]()
    for label in evaluation.models:
        name = known[label]["name"] if label in known else PureWindowsPath(label).name  # which splits at either slash
        if len(evaluation.models) == 2:
            name += " (after)" if names else " (before)"
        names[label] = f"{name} ({len(names) + 1})" if name in names.values() else name
    return names


def render(evaluation: Evaluation) -> str:
    names = _public_names(evaluation)
    identities = {names[label]: known for label, known in evaluation.settings.get("models", {}).items()}
    settings = {key: value for key, value in evaluation.settings.items() if key != "models"}
    evaluation = evaluation.renamed(names)
    drawn = [plots.overview(evaluation), plots.trade_off(evaluation)]
    drawn += [plots.by_item(evaluation, suite) for suite in evaluation.suites]
    loader = PackageLoader("embedsurgeon.publish")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.get_template("report.html.jinja").render(
        title="Bias audit" if len(names) == 1 else "Bias report",
        evaluation=evaluation,
        summaries=summaries(evaluation),
        first=[case for suite in evaluation.suites for case in examples.first(evaluation, suite)[:MOST_CASES]],
        worst=[case for suite in evaluation.suites for case in examples.worst(evaluation, suite)[:MOST_CASES]],
        plots=[(plot, base64.b64encode(plots.svg(plot.figure)).decode()) for plot in drawn if plot],
        units={evaluation.metric(result).unit for result in evaluation.results},
        identities=identities,
        settings=settings,
        settings_json=to_json(settings),
    )
