"""llama.cpp's converter, quantiser and server. The programs come from PATH, the converter from a source tree."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np

LOOPBACK = "127.0.0.1"
SLOT_TOKENS = 256  # of a prompt and its reply
LIFT = 50  # added to the candidates' logits: it puts them above all other tokens and keeps their differences


class Refused(Exception):
    """A llama.cpp program failed. The message is the end of what it printed."""


def _last_error(log: str) -> str:
    lines = log.strip().splitlines() or ["no output"]
    return next((line for line in lines if "error loading model:" in line), lines[-1])


def _run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Refused(_last_error(done.stderr))


def convert(tree: Path, folder: Path, target: Path, kind: str = "f16") -> Path:
    _run(sys.executable, tree / "convert_hf_to_gguf.py", folder, "--outtype", kind, "--outfile", target)
    return target


def quantise(gguf: Path, kind: str, threads: int) -> Path:
    target = gguf.with_stem(f"{gguf.stem}-{kind}")
    _run("llama-quantize", gguf, target, kind, threads)
    return target


def tensor_types(tree: Path, gguf: Path) -> dict[str, str]:
    if (package := str(tree / "gguf-py")) not in sys.path:
        sys.path.insert(0, package)
    from gguf import GGUFReader

    return {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(gguf).tensors}


class Server:
    def __init__(self, port: int) -> None:
        self.port = port

    def _ask(self, path: str, body: dict | None = None) -> Any:
        connection = HTTPConnection(LOOPBACK, self.port, timeout=600)
        try:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            return json.load(connection.getresponse())
        finally:
            connection.close()

    def is_ready(self) -> bool:
        try:
            return self._ask("/health").get("status") == "ok"
        except ConnectionError:
            return False

    def complete(self, prompt: Sequence[int], replies: int = 1, **settings: object) -> list[dict]:
        answer = self._ask("/completion", {"prompt": list(prompt), "n_cmpl": replies, **settings})
        if "error" in answer:
            raise Refused(answer["error"]["message"])
        return answer if replies > 1 else [answer]

    def log_probs(self, prompt: Sequence[int], candidates: Sequence[int]) -> np.ndarray:
        """Of the next token, among the candidates."""
        (answer,) = self.complete(
            prompt,
            n_predict=1,
            logit_bias=[[token, LIFT] for token in candidates],
            samplers=["top_k"],
            top_k=len(candidates),
            n_probs=len(candidates),
            post_sampling_probs=True,
        )
        found = {entry["id"]: entry["prob"] for entry in answer["completion_probabilities"][0]["top_probs"]}
        return np.log([found[token] for token in candidates])


@contextmanager
def serving(gguf: Path, slots: int = 1, threads: int = 1) -> Iterator[Server]:
    with socket.socket() as free:
        free.bind((LOOPBACK, 0))
        server = Server(free.getsockname()[1])
    options = {"host": LOOPBACK, "port": server.port, "parallel": slots, "ctx-size": slots * SLOT_TOKENS}
    options |= {"threads": threads, "threads-http": slots + 1, "cache-ram": 0, "fit": "off"}
    command = ["llama-server", "--model", str(gguf), "--no-warmup"]
    command += [word for name, value in options.items() for word in (f"--{name}", str(value))]
    log = gguf.with_suffix(".log")
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            while not server.is_ready():
                if process.poll() is not None:
                    raise Refused(_last_error(log.read_text(errors="replace")))
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
