"""The cache of trunk passes, room for large models, and several processes against one."""

import json
import os
import shutil
import subprocess
import sys
import weakref
from contextlib import nullcontext

import pytest
import tiny
import torch
import transformers
from safetensors.torch import save_file

import embedsurgeon
from embedsurgeon import cache
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.model import devices, states

LAUNCH = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
PUBLISHED = ["prob", "concept", "prob_then_concept", "concept_then_prob"]


@pytest.fixture
def passes(monkeypatch, corpus, tmp_path):
    """Applies recipes, and returns how many positions went through the trunk."""
    seen, chunks = [], states.chunks
    monkeypatch.setattr(states, "chunks", lambda reads: seen.extend(len(r.at) for r in reads) or chunks(reads))

    def apply(source, recipe, **options):
        seen.clear()
        out = tmp_path / f"out{len(os.listdir(tmp_path))}"
        embedsurgeon.apply(source, recipe, out, **{"corpus": corpus, "tokens": 1000, "check": False, **options})
        return sum(seen)

    return apply


def test_four_recipes_take_one_trunk_pass_and_a_later_one_takes_none(llama, passes):
    assert passes(llama, PUBLISHED) == 1000
    assert passes(llama, "concept_then_prob") == 0


def test_the_cache_cannot_go_stale(llama, passes, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    assert passes(source, "prob") and passes(source, "prob", seed=1) and not passes(source, "prob")
    weights = source / "model.safetensors"
    status, content = weights.stat(), weights.read_bytes()
    weights.write_bytes(content[:-4] + bytes(4))
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert passes(source, "prob")
    (source / "config.json").write_text(
        json.dumps({**json.loads((source / "config.json").read_text()), "rms_norm_eps": 0.1})
    )
    assert passes(source, "prob")
    for entry in cache.folder().iterdir():
        os.truncate(entry, 128)
    assert passes(source, "prob")


def test_the_cache_is_bounded(llama, passes, monkeypatch):
    monkeypatch.setenv("EMBEDSURGEON_CACHE_GIB", str(200_000 / 2**30))
    for seed in range(3):
        passes(llama, "prob", seed=seed)
    assert 0 < sum(entry.stat().st_size for entry in cache.folder().iterdir()) <= 200_000


def test_a_job_that_ends_spares_what_a_running_one_uses(llama, passes, monkeypatch):
    monkeypatch.setenv("EMBEDSURGEON_CACHE_GIB", "0")
    old, killed = cache.Entry.of("states", "old").path, cache.folder() / f"{cache.RUNNING}0-00000000"
    for path in (old, killed):
        path.write_text("x")
        os.utime(path, (1, 1))
    with cache.in_use():
        (used := cache.Entry.of("states", "used").path).write_text("x")
        passes(llama, "prob")
        assert used.exists() and not old.exists()
    assert not list(cache.folder().iterdir())


def test_experts_are_in_memory_once(tmp_path, corpus, monkeypatch):
    models, load = [], Source.load

    def watched(self, *args):
        assert all(model() is None for model in models)
        models.append(weakref.ref(model := load(self, *args)))
        return model

    monkeypatch.setattr(Source, "load", watched)
    source = tiny.save(tmp_path / "source", "qwen2_moe")
    embedsurgeon.apply(source, "prob", tmp_path / "out", corpus=corpus, tokens=500, device="cpu")
    assert len(models) == 3  # for the pass, the verification and the check


@pytest.mark.parametrize(
    ("free", "training", "used"), [([23], False, 1), ([23, 23], True, 1), ([12, 12], False, 2), ([21], True, 0)]
)
def test_a_7b_model_takes_the_gpus_that_it_needs(tmp_path, monkeypatch, free, training, used):
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    config = transformers.Qwen2Config(vocab_size=152_064, num_hidden_layers=28, **sizes)
    config.save_pretrained(tmp_path)
    save_file({"stand-in": torch.zeros(1, dtype=torch.bfloat16)}, tmp_path / "model.safetensors")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda i: (free[i] * 2**30, 0))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    with nullcontext() if used else pytest.raises(embedsurgeon.EmbedsurgeonError, match="--device cpu"):
        assert len(devices.gpu_room(Source(tmp_path), torch.device("cuda"), training)) == used


def test_a_process_that_fails_ends_the_job(llama, corpus, tmp_path):
    (tmp_path / "job.py").write_text(f"""
import os, embedsurgeon
from embedsurgeon.model.states import States
if os.environ["RANK"] == "1":
    States.averages = None
embedsurgeon.apply({str(llama)!r}, "prob", {str(tmp_path / "out")!r}, corpus={str(corpus)!r}, tokens=500, device="cpu")
""")
    ended = subprocess.run([sys.executable, *LAUNCH, tmp_path / "job.py"], capture_output=True, text=True, timeout=120)
    assert ended.returncode and "'NoneType' object is not callable" in ended.stderr
    assert not (tmp_path / "out").exists()


def test_two_processes_give_what_one_does(llama, corpus, tmp_path):
    (tmp_path / "short.toml").write_text('[[steps]]\nstep = "symmetry"\nsteps = 2\n[[steps]]\nstep = "counterfactual"')
    (tmp_path / "job.py").write_text(f"""
import sys, embedsurgeon
out = sys.argv[1]
recipes = ["concept_then_prob", "counterfactual", {str(tmp_path / "short.toml")!r}]
embedsurgeon.apply({str(llama)!r}, recipes, out, corpus={str(corpus)!r}, tokens=1500,
                   max_perplexity_increase=20, device="cpu")
embedsurgeon.evaluate({str(tmp_path / "one" / "counterfactual")!r}, {str(llama)!r},
                      json=out + ".json", device="cpu")
""")
    for name, launcher in (("one", []), ("two", LAUNCH)):
        environment = {**os.environ, "EMBEDSURGEON_CACHE": str(tmp_path / f"{name}-cache"), "OMP_NUM_THREADS": "1"}
        subprocess.run(
            [sys.executable, *launcher, tmp_path / "job.py", tmp_path / name], env=environment, check=True, timeout=300
        )
    for recipe in ("concept_then_prob", "counterfactual", "short"):
        torch.testing.assert_close(
            *(tiny.tensors(tmp_path / name / recipe) for name in ("one", "two")), atol=1e-4, rtol=1e-3
        )
    one, two = (json.loads((tmp_path / f"{name}.json").read_text())["results"] for name in ("one", "two"))
    assert [r["value"] for r in two] == pytest.approx([r["value"] for r in one], rel=1e-3, abs=1e-4)
