"""Whole commands against plain.py, in one run, with a cold embedsurgeon cache unless a job says otherwise.

python benchmarks/speed.py DATA SCRATCH [JOB...]
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import generated, timed

HERE = Path(__file__).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTIL = "distilbert/distilgpt2"
FOUR = ["prob", "concept", "prob_then_concept", "concept_then_prob"]
BEST_BATCH = {SMOL: 8, "1.8B": 4}  # sequences of 128 tokens; the job "batch" shows the others


class Bench:
    def __init__(self, data, scratch, work):
        self.data, self.scratch, self.work = data, scratch, work
        self.corpus = data / "wiki_dpr" / "passages.parquet"
        os.environ["EMBEDSURGEON_CACHE"] = str(work / "cache")

    def model(self, name):
        return generated(name, self.scratch) if name in ("1.8B", "7B") else name

    def apply(self, model, recipes, tokens, *options, cold=True):
        if cold:
            shutil.rmtree(self.work / "cache", ignore_errors=True)
        words = ["--model", self.model(model), "--output", self.work / "out"]
        words += ["--corpus", self.corpus, "--tokens", tokens, *(f"--recipe={recipe}" for recipe in recipes)]
        label = (
            f"{Path(model).name} {Path(recipes[0]).stem if len(recipes) == 1 else 'four'} {tokens} {' '.join(options)}"
        )
        found = timed(label + ("" if cold else " (cached)"), "-m", "embedsurgeon", "apply", *words, *options)
        shutil.rmtree(self.work / "out")
        return found

    def plain(self, model, recipes, tokens):
        words = [self.model(model), self.work / "out", self.corpus, tokens, BEST_BATCH[model], *recipes]
        found = timed(f"  plain script, batch {BEST_BATCH[model]}", HERE / "plain.py", *words)
        shutil.rmtree(self.work / "out")
        return found

    def versus(self, model, recipes, tokens, runs=1):
        """Short jobs are noisy, so they run in turn several times."""
        speeds, memories = [], []
        for _ in range(runs):
            ours = self.apply(model, recipes, tokens, "--no-check", "--device=cpu")
            plain = self.plain(model, recipes, tokens)
            speeds.append(plain[0] / ours[0])
            memories.append(ours[1] / plain[1])
        print(
            f"  => {statistics.median(speeds):.2f} times the speed ({min(speeds):.2f} to {max(speeds):.2f}), "
            f"{statistics.median(memories):.2f} of the memory",
            flush=True,
        )


def batch_sizes(bench):
    """The baseline's corpus pass alone, which is all that its batch size changes."""
    import plain
    import torch

    for name in BEST_BATCH:
        model = plain.AutoModelForCausalLM.from_pretrained(bench.model(name), dtype=torch.float32)
        ids = torch.randint(40_000, (16, plain.LENGTH))
        plain.averages(model, [ids[:1]])
        for size in (1, 2, 4, 8, 16):
            start = time.perf_counter()
            plain.averages(model, ids.split(size))
            print(f"plain script, {name}, batch {size}: {ids.numel() / (time.perf_counter() - start):.0f} tokens/s")


def corpus_pass(bench, tokens):
    """The pass's matrix-product rate, against the best of a large product through torch and through oneDNN.

    It covers the trunk, the head and the softmax. Only the products with weights count as work, and padding does not.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command does
    import torch
    from embedsurgeon.editing.subject import Subject

    from embedsurgeon.checkpoint.source import Source
    from embedsurgeon.editing import recipe, runner
    from embedsurgeon.editing.steps import probability
    from embedsurgeon.model import kernels

    def rate(product):
        start = time.perf_counter()
        product(matrix, matrix)
        return 2 * 3072**3 / (time.perf_counter() - start) / 1e9

    matrix = torch.randn(3072, 3072)
    source = Source(bench.model("1.8B"))
    job = runner.prepare(source, [recipe.load("prob")], runner.Inputs(bench.corpus, tokens), torch.device("cpu"))
    subject = Subject(job)
    assert job.model.network.tree_limit >= 0 and job.model.fingerprint  # loaded and hashed before the clock starts
    limits = [max(rate(product) for _ in range(10)) for product in (torch.mm, kernels.linear)]
    start = time.perf_counter()
    states = subject.states(job.reads)
    probability.measure(subject.head(torch.float32), states)
    weights = source.skeleton.num_parameters() - source.skeleton.get_input_embeddings().weight.numel()
    found = 2 * weights * len(states) / (time.perf_counter() - start) / 1e9
    print(
        f"corpus pass, {tokens} tokens: {found:.0f} GFLOP/s, {found / max(limits):.0%} of the best; "
        f"torch.mm {limits[0]:.0f}, oneDNN {limits[1]:.0f}"
    )


def four(bench):
    bench.versus(SMOL, FOUR, 8192, 3)
    bench.apply(SMOL, ["prob"], 8192, "--no-check", cold=False)
    bench.apply(SMOL, ["prob"], 8192, "--check", cold=False)


def growth(bench):
    for tokens in (8192, 81_920):
        bench.apply(DISTIL, ["prob"], tokens, "--no-check")
    for limit in (100, 1000):
        suite = ["--suite", "perplexity", "--data", bench.data / "wikitext2" / "valid.txt", "--limit", limit]
        timed(f"eval perplexity, {limit} passages", "-m", "embedsurgeon", "eval", f"--model={DISTIL}", *suite)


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
    "batch": batch_sizes,
    "concept": lambda bench: bench.versus("1.8B", ["concept"], 4096, 5),
    "4k": lambda bench: bench.versus("1.8B", ["concept_then_prob"], 4096),
    "32k": lambda bench: bench.versus("1.8B", ["concept_then_prob"], 32_768),
    "four": four,
    "pass-4k": lambda bench: corpus_pass(bench, 4096),
    "pass-32k": lambda bench: corpus_pass(bench, 32_768),
    "growth": growth,
    "7B-prob": lambda bench: bench.apply("7B", ["concept_then_prob"], 512, "--check", "--device=cpu"),
    "7B-counterfactual": lambda bench: bench.apply("7B", ["counterfactual"], 512, "--check", "--device=cpu"),
    "balanced": short_balanced,
    "gpu": gpu,
}

if __name__ == "__main__":
    data, scratch = map(Path, sys.argv[1:3])
    scratch.mkdir(parents=True, exist_ok=True)
    jobs = sys.argv[3:] or [job for job in JOBS if job != "gpu"]
    if len(jobs) == 1:
        with tempfile.TemporaryDirectory(dir=scratch) as work:
            JOBS[jobs[0]](Bench(data, scratch, Path(work)))
    else:  # a process each, so that no job inherits another's memory or settings
        for job in jobs:
            subprocess.run([sys.executable, __file__, data, scratch, job], check=True)
