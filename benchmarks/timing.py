"""What speed.py and calls.py share: the time and memory of a whole process, and the generated models."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil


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
