"""Each gets one line that names the cause, a non-zero exit, and nothing written."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import tiny
import torch

import embedsurgeon
from embedsurgeon.editing import plan, regression


def configured(**changes):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, **changes}))

    return change


def adapter_only(folder):
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    (folder / "config.json").rename(folder / "adapter_config.json")


@pytest.fixture
def refused(run, llama, corpus, tmp_path):
    def attempt(cause, *words, model=llama):
        defaults = {"--recipe": "prob", "--corpus": corpus, "--tokens": 500}
        words = [*words, *(word for item in defaults.items() if item[0] not in words for word in item)]
        result = run("apply", "--model", model, "--output", tmp_path / "new" / "out", *words)
        assert result.exit_code != 0
        assert len(result.stderr.splitlines()) == 1 and cause in result.stderr, result.stderr
        assert not (tmp_path / "new").exists()

    return attempt


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "is not a folder"),
        (configured(quantization_config={"quant_method": "gptq"}), "quantised (gptq)"),
        (configured(model_type="vit"), "causal or masked language model"),
        (configured(model_type="t5"), "causal or masked language model"),
        (configured(architectures=["LlamaForSequenceClassification"]), "no language-model head"),
        (configured(tie_word_embeddings=False), "stores no language-model head"),
        (configured(num_hidden_layers=3), "lacks the tensor"),
        (configured(intermediate_size=40), "contradicts"),
        (configured(model_type="custom", auto_map={"AutoConfig": "x.Y"}), "--trust-remote-code"),
        (adapter_only, "not PEFT's"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9000), "truncated"),
        (lambda folder: (folder / "config.json").write_text("{"), "not a valid JSON"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "no usable tokenizer"),
    ],
)
def test_a_bad_model(refused, llama, tmp_path, damage, cause):
    model = shutil.copytree(llama, tmp_path / "model")
    damage(model)
    refused(cause, model=model)


@pytest.mark.parametrize(
    ("option", "name", "content", "cause"),
    [
        ("--corpus", "c.txt", b" \n\n", "is empty"),
        ("--corpus", "c.csv", b"id,words\n1,a b c\n", "column named 'text'"),
        ("--corpus", "c.csv", b"id,text\n1,one, two\n", "row 2"),
        ("--corpus", "c.tsv", b'id\ttext\n1\t"Never closed\n2\tmore\n', "stray quotation mark"),
        ("--corpus", "c.csv", b"content,sentence\na,b\n", "rename one to 'text'"),
        ("--pairs", "p.csv", b"he,she\nwoman,man\n", "woman/man in the other order"),
        ("--corpus", "c.jsonl", b'{"text": "a"}\nnonsense\n', "line 2"),
        ("--corpus", "c.parquet", b"PAR1", "not readable parquet"),
        ("--corpus", "c.txt", "ein schöner Tag".encode("utf-16"), "UTF-8"),
        ("--pairs", "p.csv", b"zzzqqq,qqqzzz\n", "No usable pair"),
        ("--pairs", "p.csv", b"he,she\nking\n", "row 2"),
        ("--recipe", "r.toml", b'[[steps]]\nstep = "concpet"', "did you mean 'concept'"),
        ("--recipe", "r.toml", b'[[steps]]\nstep = "concept"\nform = "bare"', "did you mean 'forms'"),
        (
            "--recipe",
            "r.toml",
            b'[[steps]]\nstep = "symmetry"\nrank = 0',
            "rank is not valid: input should be greater than 0",
        ),
        ("--recipe", "r.toml", b'title = "x"\n[[steps]]\nstep = "concept"', "Unknown recipe key 'title'"),
        ("--recipe", "r.toml", b"steps = [", "not valid TOML"),
        ("--recipe", "r.json", b'{"version": 99}', "upgrade embedsurgeon"),
    ],
)
def test_a_bad_file(refused, tmp_path, option, name, content, cause):
    (tmp_path / name).write_bytes(content)
    refused(cause, option, tmp_path / name)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--recipe", "concept_than_prob"], "did you mean 'concept_then_prob'"),
        (["--recipe", "attention_auto"], "needs a masked model"),
        (["--corpus", "nowhere.txt"], "does not exist"),
        (["--tokens", 10**9], "--tokens"),
        (["--device", "cuda:99"], "not available"),
        (["--max-perplexity-increase", "-1"], "positive percentage"),
        (["--public"], "--push"),
        (["--outptu", "x"], "--output"),
    ],
)
def test_a_bad_option(refused, words, cause):
    refused(cause, *words)


def test_a_masked_model_cannot_write_its_corpus(refused, bert):
    refused("--corpus a text file", "--corpus", "self", model=bert)


def test_too_little_disk(refused, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    refused("of disk for the output")
    refused("use fewer --tokens", "--corpus", "self", "--tokens", 10**6)
    refused("use fewer recipes", "--recipe", "prob", "--recipe", "concept")


def test_a_cache_that_cannot_be_written(refused, corpus, monkeypatch):
    monkeypatch.setenv("EMBEDSURGEON_CACHE", str(corpus))
    refused("set EMBEDSURGEON_CACHE")


@pytest.mark.parametrize("option", ["tokens", "seed", "limit"])
def test_a_count_must_be_whole(llama, option):
    with pytest.raises(embedsurgeon.EmbedsurgeonError, match="whole number"):
        embedsurgeon.evaluate(llama, recipe="concept", **{option: 1e3})


def test_a_long_list_of_pairs_is_cut_short_on_screen(run, llama, tmp_path):
    (tmp_path / "pairs.csv").write_text("he,she\n" + "".join(f"his{i},her{i}\n" for i in range(1000, 2000)))
    words = ["--recipe", "concept", "--pairs", tmp_path / "pairs.csv", "--output", tmp_path / "out", "--no-check"]
    printed = run("apply", "--model", llama, *words, "--list-pairs").stdout
    assert "and 940 more" in " ".join(printed.split()) and len(printed) < 2000


def test_too_little_memory_names_what_would_fit(refused, monkeypatch):
    monkeypatch.setattr(plan, "free_memory", lambda: 2**29)
    refused("--recipe concept --no-check would fit")


def test_processes_on_one_machine_share_its_memory(monkeypatch):
    alone = plan.free_memory()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert plan.free_memory() == pytest.approx(alone / 4, rel=0.2)


@pytest.mark.parametrize("words", [[], ["--recipe", "concept"]])
def test_eval_refuses_a_model_that_cannot_fit(run, llama, monkeypatch, words):
    monkeypatch.setattr(plan, "free_memory", lambda: 2**29)
    result = run("eval", "--model", llama, *words)
    assert result.exit_code == 1 and result.stderr.endswith("is free; use a larger machine.\n")


@pytest.mark.parametrize(
    "fail",
    [lambda: torch.empty(2**60, dtype=torch.uint8), Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory."))],
)
def test_running_out_of_memory_all_the_same(refused, monkeypatch, fail):
    monkeypatch.setattr(regression, "fit", lambda *_: fail())
    refused("Out of memory")


def test_a_dry_run_prints_the_plan_and_writes_nothing(run, llama, tmp_path):
    words = ["--recipe", "concept", "--output", tmp_path / "out", "--dry-run", "--list-pairs"]
    result = run("apply", "--model", llama, *words)
    assert all(part in result.stdout for part in ("lm_head.weight", "he/she", "Download: 0 MiB", "Memory:", "Disk:"))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("words", ["--help", "recipes", "apply --modle x", "apply --model x --recipe blanced"])
def test_quick_answers_import_no_torch(words):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "embedsurgeon", *words.split()], capture_output=True, text=True
    )
    assert " click\n" in result.stderr and " torch\n" not in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "call",
    [
        lambda folder: embedsurgeon.evaluate(tiny.model()),
        lambda folder: embedsurgeon.apply(tiny.model().model, "concept", tokenizer=tiny.tokenizer()),
        lambda folder: embedsurgeon.apply(tiny.model(), "concept", tokenizer=str(folder)),
        lambda folder: embedsurgeon.apply(tiny.model(vocab_size=20_000), "concept", tokenizer=tiny.tokenizer()),
        lambda folder: embedsurgeon.apply(tiny.model(vocab_size=500), "concept", tokenizer=tiny.tokenizer()),
        lambda folder: embedsurgeon.apply(folder, "prob", corpus=["some text"]),
        lambda folder: embedsurgeon.apply(folder, "prob", tokens="1024"),
    ],
)
def test_the_wrong_object_in_python(llama, call):
    with pytest.raises(embedsurgeon.EmbedsurgeonError):
        call(llama)
