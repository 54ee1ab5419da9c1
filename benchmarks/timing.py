"""What the benchmarks share: clocks, the search for a baseline's best setting, and the generated models."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_settings(parser, batches, unit):
    """A baseline's dtypes and batch sizes. With one of each there is no trial."""
    dtypes = ["auto", "float32"]
    parser.add_argument("--dtype", nargs="+", default=dtypes, help="for the baseline; auto is the checkpoint's own")
    parser.add_argument("--batch", nargs="+", type=int, default=batches, help=f"for the baseline, in {unit}")


def fastest(prepare, dtypes, batches):
    """The best dtype at the first batch size, then the best batch size for it.

    `prepare(dtype)` loads the baseline, and returns a function from a batch size to its rate in a short trial.
    """

    def best(dtype, sizes):
        rate, rates = prepare(dtype), {}
        for size in sizes:
            rates[size] = rate(size)
            print(f"  trial, --dtype {dtype} --batch {size}: {rates[size]:.3g} a second", flush=True)
        return rates

    first = {dtype: best(dtype, batches[:1]) for dtype in dtypes} if dtypes[1:] else {}
    dtype = max(dtypes, key=lambda dtype: first[dtype][batches[0]]) if first else dtypes[0]
    if not batches[1:]:
        return dtype, batches[0]
    rates = first.get(dtype, {}) | best(dtype, batches[1:] if first else batches)
    return dtype, max(rates, key=rates.get)


def clocked(work, *arguments):
    """The result, and the seconds that it took."""
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def generated(shape, scratch):
    """Written in another process, whose memory would otherwise count towards every later peak."""
    if not (scratch / shape / "model.safetensors.index.json").exists():
        subprocess.run([sys.executable, Path(__file__).with_name("shapes.py"), shape, scratch / shape], check=True)
    return scratch / shape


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
