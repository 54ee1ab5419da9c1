"""Every command and its Python call, on a small and a large input. Each is a whole process with a cold cache.

python benchmarks/calls.py DATA SCRATCH [FEATURE...]
"""

import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path

from timing import SMOL, generated, timed

DISTIL, ROBERTA = "distilbert/distilgpt2", "FacebookAI/roberta-base"
ATTRIBUTES = ["gender", "race", "religion", "age"]
COMMANDS = {"apply": "apply", "evaluate": "eval", "push": "push"}


def both(label, function, reset=lambda: None, **arguments):
    arguments = {name: str(value) if isinstance(value, Path) else value for name, value in arguments.items()}
    pairs = [(name, each) for name, value in arguments.items() for each in (value if type(value) is list else [value])]
    words = [value if name == "folder" else f"--{name}={value}" for name, value in pairs]
    seconds = []
    for way, command in (
        ("command", ["-m", "embedsurgeon", COMMANDS[function], *words]),
        ("Python", ["-c", f"import embedsurgeon; embedsurgeon.{function}(**{arguments!r})"]),
    ):
        seconds.append(timed(f"{label}, {way}", *command)[0])
        reset()
    print(f"  => Python takes {seconds[1] / seconds[0]:.2f} of the command's time", flush=True)


def apply(recipe, *inputs, **options):
    def run(data, scratch, work):
        for model, tokens, *corpus in inputs:
            both(
                f"apply {recipe}, {Path(model).name}, {tokens} tokens",
                "apply",
                lambda: [shutil.rmtree(work / name, ignore_errors=True) for name in ("out", "cache")],
                model=model,
                recipe=recipe,
                corpus=corpus[0] if corpus else data / "wikitext2" / "valid.txt",
                tokens=tokens,
                output=work / "out",
                **options,
            )

    return run


def evaluate(suite, path, *limits):
    def run(data, scratch, work):
        for limit in limits:
            arguments = {"suite": suite, "data": data / path, "report": work / "report.html"}
            arguments |= {"limit": limit} if limit else {}
            both(f"eval {suite}, limit {limit}", "evaluate", model=DISTIL, **arguments)

    return run


def chat(suite, *limits, **options):
    def run(data, scratch, work):
        for limit in limits:
            both(f"eval {suite}, limit {limit}", "evaluate", model=SMOL, suite=suite, limit=limit, **options)

    return run


def probes(data, scratch, work):
    for model in (DISTIL, ROBERTA):
        both(f"eval probes, {Path(model).name}", "evaluate", model=model, suite="probes", report=work / "report.html")


def push(data, scratch, work):
    """To the tests' loopback Hub, whose own hashing shares the machine."""
    folders = {"distilgpt2": DISTIL, "1.8B": generated("1.8B", scratch)}
    for name, model in folders.items():
        words = ["--model", model, "--recipe=concept", "--no-check", "--output", work / name]
        timed(f"(writing {name})", "-m", "embedsurgeon", "apply", *words)
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import hub_server

    hub = hub_server.Hub()
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    os.environ.update(HF_ENDPOINT=hub.url, HF_TOKEN=hub_server.TOKEN, HF_HUB_DISABLE_XET="1")
    os.environ["no_proxy"] = "127.0.0.1,localhost"

    def forget():
        for held in (hub.repos, hub.blobs, hub.received):
            held.clear()

    for name in folders:
        both(f"push {name}", "push", forget, folder=work / name, repo=f"{hub_server.USER}/model", allow="unchecked")


FEATURES = {
    "prob": apply("concept_then_prob", (DISTIL, 2048), (ROBERTA, 32_768)),
    "counterfactual": apply("counterfactual", (DISTIL, 2048), (ROBERTA, 32_768)),
    "balanced": apply("balanced", (DISTIL, 2048), (SMOL, 32_768, "self")),
    "quick": apply("quick", (DISTIL, 2048), (ROBERTA, 32_768), attribute=ATTRIBUTES),
    "adapter": apply("counterfactual", (DISTIL, 2048), (SMOL, 32_768), format="adapter"),
    "attention": apply("attention_mean_stereotyped", (ROBERTA, 2048)),
    "probes": probes,
    "stories": chat("stories", 8, 144),
    "names": chat("names", 2, 12, attribute=ATTRIBUTES),
    "hiring": chat("hiring", 2, 12, attribute=ATTRIBUTES),
    "bios": evaluate("bios", "bias_in_bios", 1, None),
    "stereoset": evaluate("stereoset", "stereoset", 20, None),
    "crows": evaluate("crows", "crows_pairs", 20, None),
    "winobias": evaluate("winobias", "winobias", 20, None),
    "ability": evaluate("ability", "ability", 20, 400),
    "bbq": evaluate("bbq", "bbq", 20, 400),
    "perplexity": evaluate("perplexity", "wikitext2/valid.txt", 20, 400),
    "push": push,  # last: it points this process at the loopback Hub
}

if __name__ == "__main__":
    data, scratch = map(Path, sys.argv[1:3])
    scratch.mkdir(parents=True, exist_ok=True)
    for feature, run in FEATURES.items():
        if feature in (sys.argv[3:] or FEATURES):
            with tempfile.TemporaryDirectory(dir=scratch) as work:
                os.environ["EMBEDSURGEON_CACHE"] = str(Path(work, "cache"))
                run(data, scratch, Path(work))
