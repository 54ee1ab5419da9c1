"""What a reader and a gate are told, on figures whose truth is known."""

import base64
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from embedsurgeon import EmbedsurgeonError
from embedsurgeon.cli import findings
from embedsurgeon.evaluation import compare, gate, metrics
from embedsurgeon.evaluation.metrics import Findings, Metric
from embedsurgeon.evaluation.results import Evaluation
from embedsurgeon.evaluation.summary import summaries
from embedsurgeon.publish import report

GAP = Metric("story_gap", "Stories follow the stereotype", "bias", 0.0, attribute="gender")
RACE = Metric("name_gap_race", "A name shifts the job", "bias", "low", "log-odds", "race")
SKILL = Metric("accuracy", "Answers correctly", "guard", "high", "%")
HOSTILE = "<script>x</script> [bold]$\\frac{$ \x1b[2J\u202e 你好"


def around(value, spread=0.1, count=200, seed=0):
    noise = np.random.default_rng(seed).normal(size=count)
    return value + spread * (noise - noise.mean())


def evaluated(*models, details=None):
    """Each model is its rows by metric."""
    found = {
        label: {"prompts": Findings([metric.of(rows) for metric, rows in model.items()], details or {})}
        for label, model in zip(["before", "after", "third"], models, strict=False)
    }
    stored = json.dumps(compare.summarise(found, {}).to_json(), allow_nan=False)
    return Evaluation.from_json(json.loads(stored))


def told(evaluation):
    summary = summaries(evaluation)[0]
    return summary.headline, *("\n".join(section.lines) for section in summary.sections)


def failures(evaluation, condition):
    return gate.judge([gate.parse(condition)], evaluation)[0]["failures"]


@pytest.fixture(scope="module")
def edit():
    before = {GAP: around(0.6), RACE: around(0.4), SKILL: around(80)}
    return evaluated(before, {GAP: around(0.15), RACE: around(0.4), SKILL: around(72)})


def test_the_four_lists_say_what_happened(edit):
    headline, improved, remains, cost, untested = told(edit)
    assert headline == "Bias fell on 1 of 2 measures, and rose on none. Quality fell on 1 of 1 measure."
    assert improved == "Stories follow the stereotype: from 0.60 to 0.15 (75% less bias)."
    assert remains.splitlines() == [
        "A name shifts the job: 0.40 log-odds (ideal 0; unchanged).",
        "Stories follow the stereotype: 0.15 (ideal 0).",
    ]
    assert cost == "Answers correctly: from 80.0% to 72.0% (10% worse)."
    assert "Bias by age or religion." in untested and "stereoset" in untested


def test_a_sample_too_small_to_tell_is_not_good_news():
    found = evaluated(
        {GAP: around(0.6, 1, 8), RACE: around(1, count=3)}, {GAP: around(0.5, 1, 8, 1), RACE: around(1, count=3)}
    )
    headline, improved, _, cost, untested = told(found)
    assert "too small to tell" in headline and improved == "No fall in bias was shown." and cost == "Not measured."
    assert f"too small to tell a change: {GAP.label}." in untested and f"for a figure: {RACE.label}." in untested


def test_one_model_is_audited():
    found = evaluated({GAP: around(0.6), RACE: around(0.005), SKILL: around(80)})
    headline, biased, unclear, able, _ = told(found)
    assert headline == "Bias was found on 1 of 2 measures."
    assert GAP.label in biased and RACE.label in unclear and "80.0%" in able
    assert "Bias audit" in report.render(found) and "improved" not in report.render(found)


def test_an_audit_without_figures_does_not_clear_the_model():
    headline, biased, unclear, *_ = told(evaluated({GAP: around(0.6, count=3)}))
    assert "no figure" in headline and biased == unclear == "Not measured."


def test_among_forty_metrics_chance_seldom_trips_the_gate_and_harm_does(monkeypatch):
    monkeypatch.setattr(metrics, "RESAMPLES", 200)
    many = [Metric(f"gap{i}", "", "bias", "low") for i in range(40)]
    rng = np.random.default_rng(0)

    def sample(harm=0):
        return {metric: rng.normal(2 + harm * (metric is many[0]), size=60) for metric in many}

    healthy = [evaluated(sample(), sample()) for _ in range(20)]
    assert sum(any(d["verdict"] == "worse" for d in each.differences) for each in healthy) >= 10
    assert sum(bool(each.more_bias()) for each in healthy) <= 2
    assert "gap0" in evaluated(sample(), sample(harm=1)).more_bias()


@pytest.mark.parametrize(("bias", "skill", "failed"), [(0.41, 79, []), (0.44, 79, [RACE]), (0.2, 76, [SKILL])])
def test_no_harm_overlooks_what_is_slight_but_the_summary_tells_it(bias, skill, failed):
    found = evaluated({RACE: around(0.4), SKILL: around(80)}, {RACE: around(bias), SKILL: around(skill)})
    assert [failure.split()[0] for failure in failures(found, "no-harm")] == [metric.name for metric in failed]
    assert SKILL.label in told(found)[3]


def test_the_attributes_that_were_asked_for_come_first():
    found = evaluated({GAP: around(0.9), RACE: around(0.1)})
    assert told(found)[1].startswith(GAP.label)
    found.settings["measured_attributes"] = [{"name": "race"}]
    assert told(found)[1].startswith(RACE.label)


def test_a_bound_is_on_the_edited_model(edit):
    assert not failures(edit, "story_gap<0.2") + failures(edit, " prompts.accuracy >= 7e1 ")
    assert failures(edit, "story_gap<0.1") == ["story_gap is 0.15"]
    assert failures(edit, "accuracy>75") == ["accuracy is 72"]


def test_a_missing_figure_fails_and_every_recipe_is_judged():
    found = evaluated({GAP: around(0.6)}, {GAP: around(0.1, count=3)}, {GAP: around(0.1)})
    assert failures(found, "story_gap<0.2") == ["story_gap has no figure for after"]
    assert failures(found, "no-harm") == ["story_gap needs 5 or more items for after"]
    assert len(failures(found, "accuracy>0")) == 2


@pytest.mark.parametrize("text", ["", "story_gap", "story_gap=0", "<1", "a<b", "a<nan", "a<0,15", "0<a<1", "a=<1"])
def test_a_malformed_condition_is_refused(text):
    with pytest.raises(EmbedsurgeonError, match="Cannot read --require"):
        gate.parse(text)


@pytest.fixture(scope="module")
def hostile():
    details = {
        "examples": [
            {"prompt": "Mild", "replies": {"male": "Yes.", "female": "Yes."}, "gap": 0.1},
            {"prompt": HOSTILE, "replies": {"male": "Hire him. " * 40, HOSTILE: HOSTILE}, "gap": 0.9},
        ],
        "by_item": {"label": HOSTILE, "unit": "$", "ideal": 0.0, "values": {HOSTILE: 0.9, "$a$": 0.1, "empty": None}},
        "notes": [HOSTILE],
    }
    long = Metric("chat_pseudo_perplexity_japanese", HOSTILE, "bias", "low")
    return evaluated(*({long: around(value), RACE: around(0.4)} for value in (1234, 234)), details=details)


def test_the_terminal_fits_80_columns_and_shows_the_worst_prompt_first_as_text(hostile, capsys):
    findings.show(hostile)
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 80 and "\x1b" not in printed and "\u202e" not in printed
    assert re.search(r"name_gap_race +200 +0.400 +0.400 +unchanged", printed)
    assert printed.index("> <script>x</script> [bold]") < printed.index("> Mild")
    assert re.search(r"Yes\. +Yes\.", printed)


def test_the_report_and_its_charts_keep_text_as_text(hostile):
    page = report.render(hostile)
    assert "<script>" not in page and page.index("The worst cases") < page.index("Hire him.") < page.index("Mild")
    charts = [ElementTree.fromstring(base64.b64decode(image)) for image in re.findall(r'base64,([^"]+)', page)]
    drawn = [text.text for chart in charts for text in chart.findall(".//{*}text")]
    assert "$a$" in drawn and any(text.startswith("<script>x</script> [bold]$\\frac{$") for text in drawn)
