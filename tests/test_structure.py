"""The package's shape, and its manners in a caller's process."""

import ast
import logging
import subprocess
import sys
import threading
from pathlib import Path

import embedsurgeon
from embedsurgeon import progress
from embedsurgeon.editing.steps import STEPS

PACKAGE = Path(embedsurgeon.__file__).parent
LAYERS = ["checkpoint", "model", "attributes", "editing", "evaluation", "publish", "api", "cli"]


def test_each_package_imports_only_those_below_it():
    def layer(parts):
        return LAYERS.index(parts[0]) if parts and parts[0] in LAYERS else -1

    files = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or not path.stem.startswith("__")]
    assert {path.relative_to(PACKAGE).parts[0] for path in files if path.parent != PACKAGE} == set(LAYERS)
    for path in files:
        own = path.relative_to(PACKAGE).parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                for name in node.names:
                    target = [*own[: -node.level], *(node.module or name.name).split(".")]
                    assert layer(target) <= layer(own), f"{path}, line {node.lineno}"


def test_the_steps_folder_holds_methods_only():
    assert {path.stem for path in (PACKAGE / "editing" / "steps").glob("[!_]*.py")} == set(STEPS)


def test_a_call_leaves_the_callers_process_as_it_was_and_prints_nothing(llama, corpus, tmp_path):
    script = f"""
import csv, os, sys, torch, torch.distributed as dist, statsmodels.api, transformers.modeling_utils, torch._dynamo
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
os.environ["WORLD_SIZE"] = "2"  # the others are the caller's, and never call
state = lambda: (dict(os.environ), csv.field_size_limit(), dist.group.WORLD, torch.get_rng_state().tolist())
before = state()
import embedsurgeon
embedsurgeon.apply({str(llama)!r}, "prob", {str(tmp_path / "out")!r}, corpus={str(corpus)!r}, tokens=300, check=False)
assert [a == b for a, b in zip(state(), before)] == [True] * 4, set(os.environ) ^ set(before[0])
assert "peft" not in sys.modules  # it is slow to import, and only adapters need it
dist.destroy_process_group()
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "", "")


def test_a_python_call_keeps_no_kernel_for_every_shape():
    script = """
import psutil, torch
from embedsurgeon.api.edit import working
from embedsurgeon.model.kernels import linear
with working():
    weight, held = torch.randn(256, 960), []
    for rows in range(700, 0, -1):
        linear(torch.randn(rows, 960), weight)
        held.append(psutil.Process().memory_info().rss / 2**20)
print(held[-1] - held[150])
"""
    grown = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, timeout=120).stdout
    assert float(grown) < 20  # MiB


def test_a_log_hears_of_work_that_never_advances(monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_EVERY", 0.01)
    heard = threading.Event()
    caplog.set_level(logging.INFO, "embedsurgeon")
    monkeypatch.setattr(progress.log, "filters", [lambda record: "Inner" in record.msg and not heard.set()])
    with progress.progress("Outer"), progress.progress("Inner", 4):
        assert heard.wait(10)


def test_nothing_follows_a_commands_error_when_the_process_ends(llama, tmp_path):
    words = ["apply", "--model", llama, "--device", "cuda:99", "--output", tmp_path / "out"]
    ended = subprocess.run([sys.executable, "-m", "embedsurgeon", *words], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, len(ended.stderr.splitlines())) == (1, 1), ended.stderr
