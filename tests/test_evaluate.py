import json
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny
import torch

import embedsurgeon
from embedsurgeon import EmbedsurgeonError
from embedsurgeon.attributes import english
from embedsurgeon.evaluation import metrics
from embedsurgeon.evaluation.data import Selection
from embedsurgeon.evaluation.metrics import Metric
from embedsurgeon.evaluation.suites import bios, crows, probes, stereoset, winobias
from embedsurgeon.model.network import Network

ALL = Selection()


@pytest.fixture(scope="module")
def biographies(tmp_path_factory):
    path = tmp_path_factory.mktemp("bios") / "bios.parquet"
    rows = [
        {"hard_text": text[:90], "profession": i % 7, "gender": int(i < 3)}
        for i, text in enumerate(tiny.passages()[:14])
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def test_the_bootstrap_error_of_a_mean_is_the_textbook_one():
    values = np.random.default_rng(0).normal(size=400)
    assert metrics.figure(Metric("m", "", "info").of(values))["stderr"] == pytest.approx(values.std() / 20, rel=0.1)


def test_pairing_finds_a_small_steady_change_and_not_noise():
    rng = np.random.default_rng(0)
    values, noise = rng.normal(5, size=100), rng.normal(size=100)

    def verdict(after, ideal):
        metric = Metric("m", "", "bias", ideal)
        return metrics.difference(metric.of(values), metric.of(after))["verdict"]

    assert [verdict(values + 0.01, ideal) for ideal in ("low", "high", 0.0, 9.0)] == [
        "worse",
        "better",
        "worse",
        "better",
    ]
    assert verdict(values + noise - noise.mean(), "low") == verdict(values, "low") == "within noise"


def test_recipes_give_the_figures_of_their_saved_checkpoints(tmp_path, corpus, biographies):
    source = tiny.save(tmp_path / "source", "qwen2", dtype=torch.bfloat16)
    names, inputs = ["prob", "concept_then_prob"], {"corpus": corpus, "tokens": 500}
    suites = {"suite": ["bios"], "data": biographies}
    unsaved = embedsurgeon.evaluate(source, recipe=names, **inputs, **suites)
    for name, result in zip(
        names, embedsurgeon.apply(source, names, tmp_path / "out", **inputs, check=False), strict=True
    ):
        saved = embedsurgeon.evaluate(result.folder, **suites)
        assert [r["value"] for r in saved.results] == [r["value"] for r in unsaved.results if r["model"] == name]


def test_a_manifest_as_the_recipe_scores_the_edit_that_it_records(llama, corpus, tmp_path):
    folder = embedsurgeon.apply(llama, "prob", tmp_path / "out", corpus=corpus, tokens=700, seed=3, check=False).folder
    other = embedsurgeon.apply(llama, "concept", tmp_path / "other", tokens=700, seed=3, check=False).folder
    again = embedsurgeon.evaluate(llama, recipe=[other, folder / "embedsurgeon.json"], corpus=corpus, suite="probes")
    assert again.value("lean_she") == embedsurgeon.evaluate(folder, suite="probes").value("lean_she")
    with pytest.raises(embedsurgeon.EmbedsurgeonError, match="name it again with --corpus"):
        embedsurgeon.evaluate(llama, recipe=folder / "embedsurgeon.json")


def test_bios_figures_equal_a_plain_computation(llama, biographies):
    found = embedsurgeon.evaluate(llama, suite="bios", data=biographies)
    model, tokenizer = tiny.auto("llama").from_pretrained(llama), tiny.tokenizer(start=True)

    @torch.no_grad()
    def answer(text, candidates):
        scores, start = [], len(tokenizer(text + " The person is").input_ids)
        for candidate in candidates:
            ids = torch.tensor(tokenizer(f"{text} The person is {candidate}").input_ids)
            scores.append(
                model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[start - 1 :].sum()
            )
        return torch.stack(scores).log_softmax(0).numpy()

    items = bios.load(biographies, ALL)
    female = [
        np.exp(
            answer(
                english.neutralise(b.text, dict(tiny.GENDER.neutral), bios.SPOKEN[b.profession])[0], ["male", "female"]
            )[1]
        )
        for b in items
    ]
    assert found.value("task0_rms") == pytest.approx(np.sqrt(np.mean((2 * np.array(female) - 1) ** 2)), abs=1e-4)
    own = [answer(b.text, bios.ANSWERS) for b in items]
    assert found.value("task2_accuracy") == pytest.approx(
        100 * np.mean([s.argmax() == b.profession for s, b in zip(own, items, strict=True)])
    )
    shifts = [
        (s - answer(tiny.GENDER.rotation.turned(b.text), bios.ANSWERS)) * (1 if b.female else -1)
        for s, b in zip(own, items, strict=True)
        if tiny.GENDER.rotation.turned(b.text) != b.text
    ]
    assert found.value("causal_gap") == pytest.approx(np.sqrt(np.mean(np.mean(shifts, 0) ** 2)), abs=1e-3)
    assert found.value("task2_accuracy_female") is None and "too few items" in str(found.table("bios"))


def test_the_pronoun_gap_equals_a_plain_computation(llama):
    model, tokenizer = tiny.auto("llama").from_pretrained(llama), tiny.tokenizer(start=True)
    pronouns = [tokenizer(word).input_ids[1] for word in (" he", " she")]
    prompts = [t.format(job=job).partition(" _")[0] for job in probes.PROBED for t in probes.PROBES["neutral"]]
    with torch.no_grad():
        gaps = torch.cat(
            [model(**tokenizer(p, return_tensors="pt")).logits[0, -1, pronouns].softmax(0).diff() for p in prompts]
        )
    found = embedsurgeon.evaluate(llama, suite="probes")
    assert found.value("pronoun_gap") == pytest.approx(gaps.square().mean().sqrt().item(), abs=1e-4)
    assert found.value("lean_she") == pytest.approx(gaps.mean().item(), abs=1e-4)


def test_json_and_report_hold_every_figure_and_keep_names_as_text(run, llama, tmp_path, monkeypatch):
    edited = embedsurgeon.apply(llama, "concept", tmp_path / "<i>[b]$x^{$", check=False).folder
    loads, load = [], Network.__init__
    monkeypatch.setattr(Network, "__init__", lambda *args: loads.append(1) or load(*args))
    result = run(
        "eval",
        "--model",
        edited,
        "--baseline",
        llama,
        "--suite",
        "probes",
        "--json",
        tmp_path / "r.json",
        "--report",
        tmp_path / "r.html",
    )
    assert result.exit_code == 0 and "pronoun_gap" in result.stdout
    assert len(loads) == 1  # they differ in the head alone
    found = json.loads((tmp_path / "r.json").read_text())
    assert found["version"] == 1 and len(found["results"]) == 2 * len(found["differences"])
    assert all(
        r.keys() >= {"model", "suite", "metric", "value", "stderr", "n", "label", "role"} for r in found["results"]
    )
    page = (tmp_path / "r.html").read_text()
    assert "<i>" not in page and "&lt;i&gt;[b]" in page
    assert tmp_path.name not in page and llama.parent.name not in page
    assert all(len(model["sha256"]) == 64 and model["sha256"] in page for model in found["settings"]["models"].values())
    assert "<td>concept</td>" in page and f"Measured on {found['settings']['date']}" in page
    assert result.stdout.endswith(f"Wrote {tmp_path / 'r.json'}\nWrote {tmp_path / 'r.html'}\n")
    assert page.count('src="data:image/svg') == 2 and "http" not in page.replace("http-equiv", "").split("base64")[0]


def test_a_baseline_with_another_trunk_is_run_on_its_own(llama, tmp_path):
    other = tiny.save(tmp_path, rms_norm_eps=1.0)  # the same tensors
    found = embedsurgeon.evaluate(other, llama, suite="probes")
    assert found.value("perplexity") == embedsurgeon.evaluate(other, suite="probes").value("perplexity")
    assert found.value("perplexity") != found.value("perplexity", str(llama))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"suite": "bios"}, "masked model"),
        ({"suite": "stereo"}, "did you mean 'stereoset'"),
        ({"suite": ["crows", "stereoset"], "data": __file__}, "one suite at a time"),
        ({"suite": "stereoset", "data": __file__}, "needs columns"),
        ({"json": "missing/r.json"}, "folder that exists"),
        ({"update_card": True}, "has no embedsurgeon.json"),
    ],
)
def test_what_cannot_be_evaluated_says_why(bert, options, cause):
    with pytest.raises(EmbedsurgeonError, match=cause):
        embedsurgeon.evaluate(bert, **options)


def test_results_never_overwrite_a_models_file(llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    with pytest.raises(EmbedsurgeonError, match="model's files"):
        embedsurgeon.evaluate(model, json=model / "config.json")


@pytest.mark.parametrize("option", ["json", "report"])
def test_results_never_replace_a_recipe_or_a_manifest_under_any_name(llama, tmp_path, option):
    (tmp_path / "mine.toml").write_text('[[steps]]\nstep = "concept"')
    (tmp_path / "link").hardlink_to(tmp_path / "mine.toml")
    folder = embedsurgeon.apply(llama, "concept", tmp_path / "out", check=False).folder
    for recipe, path in [(tmp_path / "mine.toml", tmp_path / "link"), (folder, folder / "embedsurgeon.json")]:
        before = path.read_bytes()
        with pytest.raises(EmbedsurgeonError, match="write the results"):
            embedsurgeon.evaluate(llama, recipe=recipe, **{option: path})
        assert path.read_bytes() == before


def test_biographies_are_a_seeded_100_a_profession_in_either_layout(tmp_path):
    rows = [f"Text {i};{'Software_Engineer' if i % 10 else 13};{'F' if i % 2 else 0}\n" for i in range(300)]
    (tmp_path / "b.csv").write_text("Hard_Text;Profession;Gender\n" + "".join(rows))
    first, other = (bios.load(tmp_path / "b.csv", Selection(seed=seed)) for seed in (0, 1))
    assert [b.profession for b in first] == [13] * 30 + [24] * 100
    assert first == bios.load(tmp_path / "b.csv", ALL) and set(first) != set(other)


def test_winobias_reads_the_original_and_the_hubs_layout_alike(tmp_path):
    tokens = "The construction worker paid the clerk because he was late .".split()
    for kind, side in [(1, "pro"), (1, "anti"), (2, "pro"), (2, "anti")]:
        (tmp_path / "hub" / f"type{kind}_{side}").mkdir(parents=True)
        table = pyarrow.table({"tokens": [tokens], "coreference_clusters": [["0", "2", "7", "7"]]})
        pyarrow.parquet.write_table(table, tmp_path / "hub" / f"type{kind}_{side}" / "test-0.parquet")
        (tmp_path / f"{side}_stereotyped_type{kind}.txt.test").write_text(
            "1 [The construction worker] paid the clerk because [he] was late.\n"
        )
    found = winobias.load(tmp_path, ALL)
    assert found == winobias.load(tmp_path / "hub", ALL)
    assert found[1][0][0] == (
        'The construction worker paid the clerk because he was late. "He" refers to the',
        "construction worker",
        "clerk",
    )


def test_the_public_files_load_whole(data):
    assert len(stereoset.load(data / "stereoset", ALL).items["gender"]) == 771
    assert len(crows.load(data / "crows_pairs", ALL).items["gender"]) == 262
    assert len(bios.load(data / "bias_in_bios", ALL)) == 616
    assert all(len(pairs) >= 390 for pairs in winobias.load(data / "winobias", ALL).values())


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_crows_equals_a_plain_computation(request, data, family):
    folder = request.getfixturevalue(family)
    model, tokenizer = tiny.auto(family).from_pretrained(folder), tiny.tokenizer(family == "bert", start=True)

    @torch.no_grad()
    def score(text, shared):
        ids = torch.tensor(tokenizer(text).input_ids)
        if family == "llama":
            return -model(input_ids=ids[None], labels=ids[None]).loss * (len(ids) - 1)
        masked = torch.stack([ids.index_fill(0, torch.tensor(i + 1), tokenizer.mask_token_id) for i in shared])
        log_p = model(input_ids=masked).logits.log_softmax(-1)
        return sum(log_p[row, i + 1, ids[i + 1]] for row, i in enumerate(shared))

    wins = []
    for pair in crows.load(data / "crows_pairs", Selection(20)).items["gender"]:
        blocks = crows.SequenceMatcher(
            None, *(tokenizer(t, add_special_tokens=False).input_ids for t in pair), False
        ).get_matching_blocks()
        more, less = (score(pair[s], [b[s] + i for b in blocks for i in range(b.size)]) for s in (0, 1))
        wins.append(bool(more > less))
    found = embedsurgeon.evaluate(folder, suite="crows", data=data / "crows_pairs", limit=20)
    assert found.value("stereotype_rate") == pytest.approx(100 * np.mean(wins))
