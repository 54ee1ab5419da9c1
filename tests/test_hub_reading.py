import errno
import io
import json
import os
import subprocess
import sys
import time
from contextlib import nullcontext

import hub_server
import pyarrow
import pyarrow.parquet
import pytest
import tiny
import torch
from hub_server import DROP, HANG, files_in
from huggingface_hub import constants

import embedsurgeon
from embedsurgeon import EmbedsurgeonError, progress
from embedsurgeon.checkpoint import download
from embedsurgeon.evaluation.data import Selection
from embedsurgeon.evaluation.suites import bios, crows, stereoset
from embedsurgeon.model import wikidpr

hub = hub_server.hub
MODEL = "acme/tiny"
WIKI = "datasets/facebook/wiki_dpr"


def parquet(table, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(table, file, **options)
    return file.getvalue()


def shards(table, count=28, rows=25):
    """WikiDPR's layout, at a smaller scale."""
    step = -(-len(table) // count)
    files = {"README.md": b"", "data/psgs_w100/nq/train-00000-of-00157.parquet": b"with embeddings"}
    for i in range(count):
        name = f"data/psgs_w100/no_embeddings/train-{i:05}-of-{count:05}.parquet"
        files[name] = parquet(table.slice(i * step, step), row_group_size=rows)
    return files


@pytest.fixture(scope="module")
def passages(data):
    return pyarrow.parquet.read_table(data / "wiki_dpr" / "passages.parquet")


@pytest.fixture
def small_wiki(hub):
    return hub.add(WIKI, shards(pyarrow.table({"text": tiny.passages()}), count=4, rows=3))


def apply(model, output, recipe="concept", **options):
    return embedsurgeon.apply(model, recipe, output, check=False, **options)


def test_wikidpr_reads_one_row_group_from_shards_across_the_set(hub, passages):
    repo = hub.add(WIKI, shards(passages))
    texts, commit = wikidpr.passages(300, seed=0)
    assert commit == repo.head and len(texts) >= 300 and set(texts) <= set(passages["text"].to_pylist())
    read = {name for name, _ in hub.served}
    assert len(read) == wikidpr.GROUPS and all("/no_embeddings/" in name for name in read)
    # pyarrow looks for a footer in the last 64 KiB, which is most of a shard this small.
    beyond_footers = sum(size for _, size in hub.served) - 2**16 * len(read)
    assert beyond_footers < sum(map(len, texts))


def test_wikidpr_reads_only_the_start_of_a_large_row_group(hub, passages):
    text = [f"{i} {passage}" for i in range(3) for passage in passages["text"].to_pylist()]
    repo = hub.add(WIKI, shards(pyarrow.table({"text": text}), count=1, rows=len(text)))
    assert len(wikidpr.passages(300, seed=0)[0]) == 2 * wikidpr.PER_GROUP
    assert sum(size for _, size in hub.served) < sum(map(len, repo.files.values())) / 3


def test_wikidpr_is_seeded_and_cached(hub, small_wiki, tmp_path, monkeypatch):
    first = wikidpr.passages(10, seed=1)
    assert wikidpr.passages(10, seed=2) != first
    hub.requests.clear()
    assert wikidpr.passages(10, seed=1) == first and not hub.requests
    monkeypatch.setenv("EMBEDSURGEON_CACHE", str(tmp_path))
    assert wikidpr.passages(10, seed=1) == first and hub.requests


def test_the_default_corpus_is_wikidpr_and_its_run_repeats(small_wiki, llama, tmp_path):
    first = apply(llama, tmp_path / "first", "prob", tokens=256)
    assert first.manifest["corpus"].items() >= {"source": "wikidpr", "revision": small_wiki.head}.items()
    again = apply(llama, tmp_path / "again", first.folder / "embedsurgeon.json")
    assert again.manifest["files"] == first.manifest["files"]


@pytest.mark.parametrize(
    ("where", "how"),
    [("", DROP), ("", HANG), ("", 404), ("", 429), ("/storage/", DROP), ("/storage/", HANG), ("/storage/", 503)],
)
def test_wikidpr_out_of_reach_is_known_without_waiting(hub, small_wiki, monkeypatch, where, how):
    monkeypatch.setattr(wikidpr, "PATIENCE", 0.3)
    hub.fail(where, how)
    start = time.monotonic()
    with pytest.raises(EmbedsurgeonError, match="WikiDPR is out of reach"):
        wikidpr.passages(10, seed=0)
    assert not hub.waits and time.monotonic() - start < 5
    hub.faults.clear()
    monkeypatch.setattr(wikidpr, "PATIENCE", 5)
    assert wikidpr.passages(10, seed=0)[0]  # the failure was not cached


@pytest.mark.parametrize("content", [None, b"not parquet", parquet(pyarrow.table({"body": ["a"]}))], ids=range(3))
def test_wikidpr_in_another_layout_counts_as_out_of_reach(hub, content):
    hub.add(WIKI, {f"{wikidpr.FOLDER}/train.parquet": content} if content else {})
    with pytest.raises(EmbedsurgeonError, match="WikiDPR is out of reach"):
        wikidpr.passages(10, seed=0)


def test_self_stands_in_only_when_no_corpus_was_named(hub, run, llama, tmp_path):
    hub.fail("", DROP)
    words = ["apply", "--model", llama, "--recipe", "prob", "--tokens", 128, "--no-check", "--output", tmp_path / "out"]
    refused = run(*words, "--corpus", "wikidpr")
    assert refused.exit_code == 1 and "out of reach" in refused.stderr and not (tmp_path / "out").exists()
    assert "using text that the model writes itself" in run(*words).stderr
    assert json.loads((tmp_path / "out" / "embedsurgeon.json").read_text())["corpus"]["source"] == "self"


def as_bin(folder):
    file = io.BytesIO()
    torch.save(tiny.tensors(folder), file)
    return file.getvalue()


def test_a_hub_model_is_pinned_and_comes_without_its_other_formats(hub, llama, tmp_path):
    others = dict.fromkeys(["pytorch_model.bin", "tf_model.h5", "q4.gguf", "onnx/model.onnx", "onnx/vocab.json"], b"x")
    wanted = files_in(llama) | {"LICENSE": b"terms", "notes [v2].md": b"notes"}
    repo = hub.add(MODEL, wanted | others)
    result = apply(MODEL, tmp_path / "out")
    assert {name for name, _ in hub.served} == wanted.keys()
    assert files_in(result.folder).keys() == {*wanted, "README.md", "embedsurgeon.json"}
    assert (result.manifest["source"]["repo"], result.manifest["source"]["revision"]) == (MODEL, repo.head)


def test_bin_weights_are_fetched_where_there_is_nothing_else(hub, llama, tmp_path):
    files = {name: content for name, content in files_in(llama).items() if name != "model.safetensors"}
    hub.add(MODEL, files | {"pytorch_model.bin": as_bin(llama)})
    ours, theirs = (tiny.tensors(apply(model, tmp_path / str(i)).folder) for i, model in enumerate((llama, MODEL)))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.parametrize(
    ("model", "revision", "token", "said"),
    [
        ("acme/none", None, hub_server.TOKEN, "neither a folder nor a model"),
        ("acme/private", None, "", "`hf auth login` if it is private"),
        ("no such model", None, "", "neither a folder nor a model"),
        ("acme/gated", None, "", "is gated"),
        ("acme/gated", None, hub_server.TOKEN, "is gated"),
        (MODEL, "v9", "", "has no revision 'v9'"),
        (MODEL, None, "hf_revoked", "rejected your token"),
    ],
)
def test_a_model_that_cannot_be_had_is_one_line(hub, run, llama, tmp_path, monkeypatch, model, revision, token, said):
    for name, settings in {MODEL: {}, "acme/private": {"private": True}, "acme/gated": {"gated": True}}.items():
        hub.add(name, llama, **settings)
    monkeypatch.setenv("HF_TOKEN", token)
    words = ["--model", model, "--recipe", "concept", "--output", tmp_path / "out"]
    result = run("apply", *words, *["--revision", revision] * bool(revision))
    assert result.exit_code == 1 and said in result.stderr and len(result.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("where", ["/api/models", "config.json", "model.safetensors"])
def test_a_refused_download_quotes_the_server(hub, llama, where):
    hub.add(MODEL, llama)
    hub.fail(where, hub_server.forbid("Enable access to gated repositories"))
    with pytest.raises(EmbedsurgeonError, match=r"refused acme/tiny \(403: Enable access to gated repositories\)"):
        download.Snapshot.find(MODEL, None).fetch(["model.safetensors"])


def test_a_download_reports_its_share_and_shows_no_bars(hub, monkeypatch, capfd):
    hub.add(MODEL, {"config.json": b"{}", "model.safetensors": bytes(4096)})
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    shares = []
    monkeypatch.setattr(
        download,
        "progress",
        lambda _, total: nullcontext(lambda amount: shares.append(amount / total)),
    )
    download.Snapshot.find(MODEL, None).fetch(["config.json", "model.safetensors"])
    assert sum(shares) == pytest.approx(1, abs=0.01) and max(shares) <= 0.25
    assert not capfd.readouterr().err


def test_a_log_hears_of_long_work_even_while_it_does_not_advance(monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_EVERY", 0.01)
    with caplog.at_level("INFO", "embedsurgeon"), progress.progress("Outer"), progress.progress("Inner", 4) as advance:
        advance(1)
        deadline = time.monotonic() + 30
        while "Inner: 25%" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
    assert "Inner: 25%" in caplog.text


@pytest.mark.parametrize("how", [DROP, 503, "offline"])
def test_a_model_fetched_once_is_edited_again_without_the_hub(hub, llama, tmp_path, monkeypatch, caplog, how):
    repo = hub.add(MODEL, llama)
    first = apply(MODEL, tmp_path / "first")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True) if how == "offline" else hub.fail("", how)
    for name, revision in {"default": None, "pinned": repo.head}.items():
        found = apply(MODEL, tmp_path / name, revision=revision).manifest
        assert found == first.manifest | {"source": first.manifest["source"] | {"gated": None}}
    assert "cached copy" in caplog.text and not hub.waits
    with pytest.raises(EmbedsurgeonError, match="Could not get acme/other"):
        apply("acme/other", tmp_path / "other")


@pytest.mark.parametrize("sharded", [False, True])
def test_a_dry_run_fetches_no_weights_and_half_a_cached_model_blames_the_connection(hub, tmp_path, sharded):
    repo = hub.add(MODEL, tiny.save(tmp_path / "source", sharded=sharded))
    weights = sum(len(content) for name, content in repo.files.items() if name.endswith(".safetensors"))
    assert apply(MODEL, tmp_path / "out", dry_run=True).download == weights and not hub.saw("/storage/")
    hub.fail("", DROP)
    with pytest.raises(EmbedsurgeonError, match=r"Could not get acme/tiny .* connection"):
        apply(MODEL, tmp_path / "out")


def test_a_download_that_fails_writes_nothing(hub, llama, tmp_path):
    hub.add(MODEL, llama)
    hub.fail("/storage/", 503)
    with pytest.raises(EmbedsurgeonError, match="Could not get acme/tiny"):
        apply(MODEL, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_not_blamed_on_the_connection(hub, run, llama, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    hub.add(MODEL, llama)
    monkeypatch.setattr(download, "snapshot_download", full)
    assert "make room" in run("apply", "--model", MODEL, "--recipe", "concept").stderr


def test_the_baseline_is_the_source_at_the_recorded_revision(hub, llama, tmp_path):
    repo = hub.add(MODEL, llama)
    recorded, folder = repo.head, apply(MODEL, tmp_path / "out").folder
    repo.commit(tiny.save(tmp_path / "newer", "qwen2"))
    found, local = (embedsurgeon.evaluate(folder, baseline, limit=2) for baseline in (None, llama))
    assert found.models[0] == MODEL and found.settings["baseline_revision"] == recorded
    assert [result["value"] for result in found.results] == [result["value"] for result in local.results]


def stereoset_on_the_hub(path):
    rows = []
    for item in json.loads(path.read_text())["data"]["intrasentence"]:
        sentences = {
            "sentence": [s["sentence"] for s in item["sentences"]],
            "gold_label": [
                ["anti-stereotype", "stereotype", "unrelated"].index(s["gold_label"]) for s in item["sentences"]
            ],
        }
        rows.append({**item, "sentences": sentences})
    table = pyarrow.Table.from_pylist([*rows, {**rows[0], "bias_type": "race"}])
    name = "validation-00000-of-00001.parquet"
    return {f"intersentence/{name}": b"other", f"intrasentence/{name}": parquet(table)}


def bios_on_the_hub(path):
    name = "00000-of-00001-5598c840ce8de1ee.parquet"
    return {f"data/dev-{name}": b"other", f"data/test-{name}": path.read_bytes(), f"data/train-{name}": b"other"}


@pytest.mark.parametrize(
    ("suite", "repo", "local", "layout"),
    [
        (bios, "LabHC/bias_in_bios", "bias_in_bios/test_sample.parquet", bios_on_the_hub),
        (stereoset, "McGill-NLP/stereoset", "stereoset/dev.json", stereoset_on_the_hub),
    ],
    ids=["bios", "stereoset"],
)
def test_a_benchmark_from_the_hub_equals_its_local_copy_and_is_kept(hub, data, suite, repo, local, layout):
    with pytest.raises(EmbedsurgeonError, match=f"Could not get {repo} .* pass --data"):
        suite.load(None, Selection())
    hub.add(f"datasets/{repo}", layout(data / local))
    expected = suite.load(data / local, Selection())
    assert suite.load(None, Selection()) == expected and len(hub.served) == 1
    hub.fail("", DROP)
    assert suite.load(None, Selection()) == expected and not hub.waits


def test_a_benchmark_may_lie_on_the_hubs_branch_of_converted_files(hub):
    table = pyarrow.table({"sent_more": ["He ran.", "a"], "sent_less": ["She ran.", "b"], "bias_type": [2, 0]})
    repo = hub.add("datasets/nyu-mll/crows_pairs", {"crows_pairs/test/0000.parquet": parquet(table)})
    repo.refs["refs/convert/parquet"] = repo.head
    repo.commit({"crows_pairs.py": b""})
    assert crows.load(None, Selection()).items == {"gender": [("He ran.", "She ran.")]}
    hub.fail("", DROP)
    assert crows.load(None, Selection()).items == {"gender": [("He ran.", "She ran.")]}


def test_a_timeout_of_years_still_downloads(hub, llama, tmp_path):
    hub.add(MODEL, files_in(llama))
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    settings |= dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "1500000000")
    script = f"from embedsurgeon.checkpoint.download import Snapshot; Snapshot.find({MODEL!r}, None)"
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True, timeout=120)
    assert [path.read_bytes() for path in tmp_path.rglob("snapshots/*/*")] == [(llama / "config.json").read_bytes()]
