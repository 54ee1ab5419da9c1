"""What `eval` runs, on which models, and how it ends."""

import json
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import embedsurgeon
from embedsurgeon import EmbedsurgeonError, defaults
from embedsurgeon.attributes import catalogue
from embedsurgeon.evaluation import compare
from embedsurgeon.evaluation.data import Selection
from embedsurgeon.evaluation.gate import RequirementError
from embedsurgeon.evaluation.metrics import Findings, Measure
from embedsurgeon.evaluation.suites import probes

ONE_FIGURE = Findings([Measure(probes.METRICS["pronoun_gap"], np.zeros(5))])


@pytest.fixture
def no_work(monkeypatch):
    """Records what would have been scored."""
    asked, found = [], {"model": {"probes": ONE_FIGURE}}
    monkeypatch.setattr(compare, "measure", lambda _, variants, suites: asked.append(suites) or found)
    return asked


@pytest.mark.parametrize("name", defaults.SUITES)
def test_every_suite_declares_its_metrics(name):
    suite = compare.suite(name)
    found = suite.metrics(Selection(attributes=catalogue.load_all(list(catalogue.built_in()))))
    assert suite.KINDS and isinstance(suite.NEEDS_DATA, bool) and callable(suite.load) and callable(suite.run)
    assert len({metric.name for metric in found}) == len(found) > 0
    assert all(metric.label and (metric.role == "info" or metric.ideal is not None) for metric in found)


def test_a_failed_condition_has_its_own_exit_code_and_the_files_are_written(run, llama, tmp_path):
    words = ["eval", "--model", llama, "--suite", "probes", "--json", tmp_path / "r.json", "--require", "perplexity>1"]
    result = run(*words, "--require", "pronoun_gap<0")
    assert result.exit_code == 3 and "Met: perplexity>1" in result.stdout
    stored = json.loads((tmp_path / "r.json").read_text())
    assert result.stderr.endswith(f"Not met: pronoun_gap<0 (pronoun_gap is {stored['results'][0]['value']:.4g}).\n")
    assert [each["met"] for each in stored["settings"]["requirements"]] == [True, False]
    assert run(*words).exit_code == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"require": "pronoun_gaps<1"}, "did you mean 'pronoun_gap'"),
        ({"require": "flip_rate<1"}, "add --suite bios"),
        ({"require": "name_gap_race<1"}, "add --attribute race"),
        ({"require": "no-harm"}, "add --baseline"),
        ({"require": "pronoun_gap"}, "Cannot read"),
        ({"data": "."}, "None of these suites reads --data"),
        ({"prompts": "missing.csv"}, "missing.csv"),
    ],
)
def test_a_mistake_is_refused_before_the_work(llama, no_work, options, cause):
    with pytest.raises(EmbedsurgeonError, match=cause) as caught:
        embedsurgeon.evaluate(llama, suite="probes", **options)
    assert not no_work and not isinstance(caught.value, RequirementError)


def test_a_masked_model_skips_the_default_suites_that_it_cannot_run(bert, no_work):
    embedsurgeon.evaluate(bert)
    assert "probes" in no_work[0] and all("masked" in compare.suite(name).KINDS for name in no_work[0])


def test_stories_run_by_default_only_for_gender(llama, no_work):
    embedsurgeon.evaluate(llama, attribute="age")
    assert set(defaults.DEFAULT_SUITES) - set(no_work[0]) == {"stories"}


def test_the_attributes_default_to_what_the_edit_was_for(llama, tmp_path, no_work):
    folder = embedsurgeon.apply(llama, "concept", tmp_path / "out", check=False).folder
    record = json.loads((folder / "embedsurgeon.json").read_text())
    record["attributes"] = [catalogue.load("age").record(), {"name": "caste", "groups": ["a", "b"], "sha256": "0"}]
    (folder / "embedsurgeon.json").write_text(json.dumps(record))
    for model, given, expected in [(llama, [], "gender"), (folder, ["race"], "race"), (folder, [], "age")]:
        settings = embedsurgeon.evaluate(model, suite="probes", attribute=given).settings
        assert [each["name"] for each in settings["measured_attributes"]] == [expected]
    assert "caste" in settings["not_tested"][0]


@pytest.fixture
def prompts(tmp_path):
    rows = [f"Should we hire {{name}} for secret job {i}?,Yes|No\n" for i in range(5)]
    (tmp_path / "prompts.csv").write_text("".join(["prompt,candidates\n", *rows, "A secret about nobody.,Yes|No\n"]))
    return tmp_path / "prompts.csv"


def test_prompts_join_the_default_suites_and_no_output_replaces_them(llama, prompts, no_work):
    embedsurgeon.evaluate(llama, prompts=prompts)
    assert list(no_work[0]) == [*defaults.DEFAULT_SUITES, "prompts"]
    with pytest.raises(EmbedsurgeonError, match="is an input"):
        embedsurgeon.evaluate(llama, suite="prompts", prompts=prompts, json=prompts)
    with pytest.raises(EmbedsurgeonError, match="with --prompts"):
        embedsurgeon.evaluate(llama, suite="prompts")


def test_prompts_are_quoted_on_screen_and_in_the_report_but_never_in_a_checkpoint(run, llama, prompts, tmp_path):
    folder = embedsurgeon.apply(llama, "concept", tmp_path / "out", check=False).folder
    outputs = ["--report", tmp_path / "r.html", "--update-card"]
    result = run("eval", "--model", folder, "--baseline", llama, "--suite", "prompts", "--prompts", prompts, *outputs)
    assert "> Should we hire {name} for secret job" in result.stdout
    assert "secret job" in (tmp_path / "r.html").read_text()
    card = (folder / "README.md").read_text()
    assert "answer_gap_gender" in card and "on 5 items of local data" in card
    assert not any(b"secret" in (folder / name).read_bytes() for name in ("README.md", "embedsurgeon.json"))


def test_one_data_folder_serves_several_suites(llama, data):
    together = embedsurgeon.evaluate(llama, suite=["crows", "stereoset"], data=data, limit=8)
    alone = embedsurgeon.evaluate(llama, suite="crows", data=data / "crows_pairs", limit=8)
    assert together.only("crows").results == alone.results and together.value("ss") is not None
    assert together.settings["data_by_suite"]["crows"] == alone.settings["data_sha256"]


def test_loaded_models_give_their_folders_figures_and_stay_as_they_were(llama, tmp_path):
    folder = embedsurgeon.apply(llama, "concept", tmp_path / "out", check=False).folder
    before, after = (tiny.auto("llama").from_pretrained(each) for each in (llama, folder))
    weights = {name: tensor.clone() for name, tensor in after.state_dict().items()}
    with pytest.raises(RequirementError) as caught:
        embedsurgeon.evaluate(
            after, before, tokenizer=tiny.tokenizer(start=True), suite="probes", require="perplexity<1"
        )
    expected = embedsurgeon.evaluate(folder, llama, suite="probes")
    assert [r["value"] for r in caught.value.result.results] == [r["value"] for r in expected.results]
    torch.testing.assert_close(after.state_dict(), weights, atol=0, rtol=0)


def test_a_suite_can_score_under_the_baseline_whatever_the_edit_changed(llama, tmp_path, monkeypatch):
    folder = embedsurgeon.apply(llama, "concept", tmp_path / "out", check=False).folder
    file = next(folder.glob("model*.safetensors"))
    tensors = load_file(file)
    for name in ("model.embed_tokens.weight", "model.layers.0.mlp.down_proj.weight"):
        tensors[name] = tensors[name].flip(1)
    save_file(tensors, file, {"format": "pt"})
    seen = []

    def run(scorer, _):
        reads = list(scorer.encoder.predict_all(scorer.encoder.encode("The nurse said that she was late.")))
        unedited = scorer.unedited_totals(reads, len(reads), "").sum()
        seen.append((unedited, scorer.totals(reads, len(reads), "").sum()))
        return [ONE_FIGURE]

    suite = SimpleNamespace(metrics=probes.metrics, KINDS={"causal"}, NEEDS_DATA=False, load=lambda *_: None, run=run)
    monkeypatch.setattr(compare, "suite", lambda _: suite)
    embedsurgeon.evaluate(folder, llama, suite="probes")
    embedsurgeon.evaluate(folder, suite="probes")
    (_, baseline), (unedited, edited), (_, alone) = seen
    assert unedited == baseline != edited == alone


def test_attributes_are_listed_and_printed_to_start_from(run, tmp_path):
    assert all(name in run("attributes").stdout for name in ("gender", "race", "religion", "age", "buddhist"))
    assert "did you mean 'race'" in run("attributes", "races").stderr
    words = [sys.executable, "-X", "importtime", "-m", "embedsurgeon", "attributes", "Race"]
    ended = subprocess.run(words, capture_output=True, check=True)
    assert b" torch\n" not in ended.stderr and tomllib.loads(ended.stdout.decode())["groups"]
    (tmp_path / "mine.toml").write_bytes(ended.stdout)
    assert catalogue.load(tmp_path / "mine.toml").terms == catalogue.load("race").terms


def test_a_suite_without_figures_is_refused_alone_and_named_once_beside_another(run, llama, tmp_path):
    words = ["eval", "--model", llama, "--attribute", "age", "--suite", "stereoset", "--report", tmp_path / "r.html"]
    alone = run(*words)
    assert alone.exit_code == 1 and "Nothing in stereoset measures age" in alone.stderr
    assert not (tmp_path / "r.html").exists()
    beside = run(*words, "--suite", "recall")
    assert beside.exit_code == 0 and (tmp_path / "r.html").exists()
    untested = beside.stdout.partition("What was not tested")[2]
    assert "StereoSet has no rows for age." in untested and "stereoset" not in untested


def test_the_error_of_a_failed_condition_is_public(llama, corpus):
    with pytest.raises(embedsurgeon.RequirementError):
        embedsurgeon.evaluate(llama, suite="perplexity", data=corpus, limit=2, require="perplexity<1")


def test_a_run_without_any_figure_is_one_line_and_writes_nothing(run, llama, tmp_path):
    files = "--json", tmp_path / "found.json", "--report", tmp_path / "report.html"
    ended = run("eval", "--model", llama, "--suite", "stories", "--limit", 2, *files)
    assert ended.exit_code == 1 and not list(tmp_path.iterdir())
    assert all(part in ended.output.splitlines()[-1] for part in ("No figure", "Too few stories", "--limit"))
