"""Files that a release wrote, kept unchanged in released/, open whole."""

import json
from pathlib import Path

import pytest

from embedsurgeon.checkpoint import manifest
from embedsurgeon.editing import recipe
from embedsurgeon.evaluation.results import Evaluation
from embedsurgeon.publish import card, report

RELEASED = Path(__file__).with_name("released")


@pytest.mark.parametrize("path", sorted(RELEASED.glob("manifest-*.json")), ids=lambda path: path.stem)
def test_a_manifest_gives_its_recipe_and_its_card(path, tmp_path):
    stored = json.loads(path.read_text())
    assert manifest.read(path) == stored
    resolved = json.loads(json.dumps(recipe.load(path).resolved()))
    later = {
        "symmetry": {"words": 0, "aimed": False},
        "counterfactual": {"listed_weight": 1, "leave": 0},
    }  # each turns a feature off
    steps = [step | later.get(step["step"], {}) for step in stored["recipe"]["steps"]]
    assert resolved == stored["recipe"] | {"steps": steps, "servable": False}
    card.write(tmp_path, stored)
    text = (tmp_path / manifest.CARD).read_text()
    assert all(card.plain(step["summary"]) in text for step in stored["steps"]) and "| pronoun_gap |" in text


@pytest.mark.parametrize("path", sorted(RELEASED.glob("results-*.json")), ids=lambda path: path.stem)
def test_results_give_their_figures_and_their_report(path):
    stored = json.loads(path.read_text())
    found = Evaluation.from_json(stored)
    assert found.to_json() == stored
    roles = {result["metric"]: found.metric(result).role for result in found.results}
    assert [name for name, role in roles.items() if role == "bias"] == ["pronoun_gap", "causal_gap"]
    assert roles["perplexity"] == roles["stated_gender"] == "guard"
    page = report.render(found)
    assert all(result["metric"] in page for result in stored["results"])
