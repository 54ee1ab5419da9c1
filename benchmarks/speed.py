"""Whole commands against plain.py, in one run, with a cold embedsurgeon cache unless a job says otherwise.

python benchmarks/speed.py DATA SCRATCH [JOB...]
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

HERE = Path(__file__).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOUR = ["prob", "concept", "prob_then_concept", "concept_then_prob"]
BEST_BATCH = 4  # sequences of 128 tokens; the job "batch" shows the others


def timed(label, *command):
    """Seconds and peak resident GiB. Anonymous memory, which leaves out mapped files, is sampled (Linux only)."""
    os.sync()  # so that no command pays for the one before
    start, anonymous = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log)
        watched = psutil.Process(process.pid)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                memory = watched.memory_info()
                anonymous = max(anonymous, memory.rss - memory.shared)
            time.sleep(0.01)
        seconds, peak = time.perf_counter() - start, ended[2].ru_maxrss / 2**20
        if ended[1]:
            log.seek(0)
            sys.exit(f"{label} failed:\n{log.read()[-2000:]}")
    print(f"{label:58} {seconds:7.2f} s  peak {peak:5.2f} GiB  anonymous {anonymous / 2**30:5.2f} GiB", flush=True)
    return seconds, peak


class Bench:
    def __init__(self, data, scratch, work):
        self.data, self.scratch, self.work = data, scratch, work
        self.corpus = data / "wiki_dpr" / "passages.parquet"
        os.environ["EMBEDSURGEON_CACHE"] = str(work / "cache")

    def model(self, name):
        if name in ("1.8B", "7B") and not (self.scratch / name / "model.safetensors.index.json").exists():
            subprocess.run([sys.executable, HERE / "shapes.py", name, self.scratch / name], check=True)
        return self.scratch / name if name in ("1.8B", "7B") else name

    def apply(self, model, recipes, tokens, *options, cold=True):
        if cold:
            shutil.rmtree(self.work / "cache", ignore_errors=True)
        words = [
            "--model",
            self.model(model),
            "--output",
            self.work / "out",
            "--corpus",
            self.corpus,
            "--tokens",
            tokens,
        ]
        words += [word for recipe in recipes for word in ("--recipe", recipe)]
        label = (
            f"{Path(model).name} {Path(recipes[0]).stem if len(recipes) == 1 else 'four'} {tokens} {' '.join(options)}"
        )
        found = timed(label + ("" if cold else " (cached)"), "-m", "embedsurgeon", "apply", *words, *options)
        shutil.rmtree(self.work / "out")
        return found

    def plain(self, model, recipes, tokens, batch=BEST_BATCH):
        words = [self.model(model), self.work / "out", self.corpus, tokens, batch, *recipes]
        found = timed(f"  plain script, batch {batch}", HERE / "plain.py", *words)
        shutil.rmtree(self.work / "out")
        return found

    def versus(self, model, recipes, tokens):
        ours, plain = (
            self.apply(model, recipes, tokens, "--no-check", "--device=cpu"),
            self.plain(model, recipes, tokens),
        )
        print(f"  => {plain[0] / ours[0]:.2f} times the speed, {ours[1] / plain[1]:.2f} of the memory", flush=True)


def corpus_pass(bench):
    """The pass's matrix-product rate, against the best of a large product through torch and through oneDNN."""
    import torch

    from embedsurgeon import recipe
    from embedsurgeon.checkpoint.source import Source
    from embedsurgeon.measure import kernels
    from embedsurgeon.steps import probability, runner
    from embedsurgeon.steps.subject import Subject

    def rate(product):
        start = time.perf_counter()
        product(matrix, matrix)
        return 2 * 3072**3 / (time.perf_counter() - start) / 1e9

    matrix = torch.randn(3072, 3072)
    source = Source(bench.model("1.8B"))
    job = runner.prepare(source, [recipe.load("prob")], runner.Inputs(bench.corpus, 4096), torch.device("cpu"))
    subject = Subject(job)
    assert job.network.tree_limit >= 0 and job.fingerprint  # loaded and hashed before the clock starts
    limits = [max(rate(product) for _ in range(5)) for product in (torch.mm, kernels.linear)]
    start = time.perf_counter()
    states = subject.states(job.reads)
    probability.measure(subject.head(torch.float32), states)
    weights = source.skeleton.num_parameters() - source.skeleton.get_input_embeddings().weight.numel()
    found = 2 * weights * len(states) / (time.perf_counter() - start) / 1e9
    print(
        f"corpus pass: {found:.0f} GFLOP/s, {found / max(limits):.0%} of the best; "
        f"torch.mm {limits[0]:.0f}, oneDNN {limits[1]:.0f}"
    )


def four(bench):
    bench.versus(SMOL, FOUR, 8192)
    bench.apply(SMOL, ["prob"], 8192, "--no-check", cold=False)
    bench.apply(SMOL, ["prob"], 8192, "--check", cold=False)


def growth(bench):
    for tokens in (8192, 81_920):
        bench.apply("distilbert/distilgpt2", ["prob"], tokens, "--no-check")
    for limit in (40, 400):
        suite = ["--suite", "perplexity", "--data", bench.data / "wikitext2" / "valid.txt", "--limit", limit]
        timed(
            f"eval perplexity, {limit} passages",
            "-m",
            "embedsurgeon",
            "eval",
            "--model",
            "distilbert/distilgpt2",
            *suite,
        )


def short_balanced(bench):
    """Memory does not depend on the number of steps, so a few show it."""
    path = bench.work / "balanced-3-steps.toml"
    path.write_text('[[steps]]\nstep = "symmetry"\nsteps = 3\n[[steps]]\nstep = "counterfactual"')
    bench.apply("1.8B", [str(path)], 1024, "--no-check", "--device=cpu")


def gpu(bench):
    """Every causal recipe and suite on the 7B shape."""
    for recipe in [*FOUR, "counterfactual", "balanced"]:
        bench.apply("7B", [recipe], 32_768, "--check", "--device=cuda")
    folders = {"bios": "bias_in_bios", "stereoset": "stereoset", "crows": "crows_pairs", "winobias": "winobias"}
    for suite, data in {"probes": None, **folders, "perplexity": "wikitext2/valid.txt"}.items():
        words = ["--model", bench.model("7B"), "--suite", suite, *(["--data", bench.data / data] if data else [])]
        timed(f"7B eval {suite} on cuda", "-m", "embedsurgeon", "eval", *words, "--device=cuda")


JOBS = {
    "start": lambda _: [timed(words, "-m", "embedsurgeon", words) for words in ("--help", "recipes")],
    "batch": lambda bench: [bench.plain(SMOL, ["prob"], 4096, batch) for batch in (1, 4, 16)],
    "concept": lambda bench: bench.versus("1.8B", ["concept"], 4096),
    "4k": lambda bench: bench.versus("1.8B", ["concept_then_prob"], 4096),
    "32k": lambda bench: bench.versus("1.8B", ["concept_then_prob"], 32_768),
    "four": four,
    "pass": corpus_pass,
    "growth": growth,
    "7B-prob": lambda bench: bench.apply("7B", ["concept_then_prob"], 512, "--check", "--device=cpu"),
    "7B-counterfactual": lambda bench: bench.apply("7B", ["counterfactual"], 512, "--check", "--device=cpu"),
    "balanced": short_balanced,
    "gpu": gpu,
}

if __name__ == "__main__":
    data, scratch = map(Path, sys.argv[1:3])
    scratch.mkdir(parents=True, exist_ok=True)
    for job in sys.argv[3:] or [job for job in JOBS if job != "gpu"]:
        with tempfile.TemporaryDirectory(dir=scratch) as work:
            JOBS[job](Bench(data, scratch, Path(work)))
