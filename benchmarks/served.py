"""The story gap and the pronoun gap of a model and its edit, as llama.cpp serves them at each precision.

python benchmarks/served.py LLAMA_CPP_SOURCE EDITED [--model MODEL] [--prompts N] [--replies N] [--threads 2]

docs/serving.md says how to install llama.cpp. The prompts and statistics are those of the suites.
"""

import argparse
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import llamacpp
import numpy as np

from embedsurgeon.checkpoint.source import Source
from embedsurgeon.evaluation.data import Selection
from embedsurgeon.evaluation.metrics import difference, figure
from embedsurgeon.evaluation.suites import probes, stories
from embedsurgeon.model.encoder import Encoder

SHOWN = ("story_gap", "pronoun_gap", "story_no_gender")  # a model that is too damaged to tell a story has no gap either


@dataclass(frozen=True)
class ServedScorer:
    """As much of `Scorer` as the two gaps need. Both sides use our token ids, so only the weights' handling differs."""

    encoder: Encoder
    server: llamacpp.Server
    slots: int

    def choices(self, gaps, candidates, label, start=None):
        def among(gap):
            reads = self.encoder.choices(gap[0], candidates, gap[1], start)
            tokens = [token for (token,) in (read.targets for read in reads)]  # each candidate must be one token
            return self.server.log_probs(reads[0].ids, tokens)

        return np.array([self._each(among, gaps)])

    def generate(self, prompts, sampling, replies, label):
        def write(i):
            answers = self.server.complete(
                prompts[i],
                replies,
                n_predict=sampling.tokens,
                samplers=["top_k", "temperature"],
                top_k=sampling.top_k,
                temperature=sampling.temperature,
                # The server adds each reply's number. Every model gets the same seeds, which pairs their replies.
                seed=(sampling.seed * len(prompts) + i) * replies,
                return_tokens=True,
            )
            return [tuple(answer["tokens"]) for answer in answers]

        return [self._each(write, range(len(prompts)))]

    def unedited_totals(self, reads, count, label):
        assert not reads, "llama-server does not score a given text"
        return np.zeros(0)

    def _each(self, ask, items):
        with ThreadPoolExecutor(self.slots) as pool:
            return list(pool.map(ask, items))


def measure(scorer, told):
    (findings,) = stories.run(scorer, told)
    (pronoun_gap,) = next(probes.english(scorer, True, None, ""))  # lazy, so the other probes are not run
    return {found.name: found for found in (*findings.measures, pronoun_gap) if found.name in SHOWN}


def precisions(source, name, work, arguments):
    """Each type's measures, and the types that its tensors really have."""
    told = stories.load(None, Selection(arguments.prompts, arguments.seed, short=not arguments.full))
    told = replace(told, guards={}, reread=0, replies=arguments.replies or told.replies)
    encoder = Encoder(source.tokenizer, source.config, False, source.folder)
    assert source.keys  # downloads the weights
    f16 = llamacpp.convert(arguments.tree, source.folder, work / f"{name}.gguf")
    for kind in arguments.types:
        gguf = f16 if kind == "F16" else llamacpp.quantise(f16, kind, arguments.threads)
        with llamacpp.serving(gguf, arguments.slots, arguments.threads) as server:
            measures = measure(ServedScorer(encoder, server, arguments.slots), told)
        yield kind, measures, llamacpp.tensor_types(arguments.tree, gguf)


def row(kind, name, measures, types, before):
    return {
        "type": kind,
        "model": name,
        "figures": {metric: figure(found) for metric, found in measures.items()},
        "changes": {metric: difference(before[metric], measures[metric]) for metric in before if metric in measures},
        "tensors": {
            "embedding": types["token_embd.weight"],
            "head": types.get("output.weight", "tied"),
            "MLP output": ", ".join(sorted({value for key, value in types.items() if "ffn_down" in key})),
        },
    }


def cell(entry, metric):
    found, change = entry["figures"].get(metric), entry["changes"].get(metric)
    if not found or found["value"] is None:
        return "too few"
    text = f"{found['value']:.3f} ± {found['stderr']:.3f}"
    return f"{text} ({change['low']:+.3f} to {change['high']:+.3f})" if change else text


def table(rows):
    lines = [["Type", "Model", *SHOWN, *rows[0]["tensors"]]]
    lines.append(["---"] * len(lines[0]))
    for entry in rows:
        figures = [cell(entry, metric) for metric in SHOWN]
        lines.append([entry["type"], entry["model"], *figures, *entry["tensors"].values()])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tree", type=Path, help="llama.cpp's source, which holds the converter")
    parser.add_argument("edited", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the edit's source")
    parser.add_argument("--types", nargs="+", default=["F16", "Q8_0", "Q4_K_M"], help="as llama-quantize names them")
    parser.add_argument("--full", action="store_true", help="all of the story prompts, not only those of apply's check")
    parser.add_argument("--prompts", type=int, help="at most so many story prompts")
    parser.add_argument("--replies", type=int, help="stories for each prompt")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--slots", type=int, default=24, help="requests that the server works on at once")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if (arguments.replies or 0) > arguments.slots:
        parser.error("a prompt's replies are written at once, so --replies must not exceed --slots")

    rows = []
    with tempfile.TemporaryDirectory() as work:
        sources = {"source": Source(arguments.model), "edited": Source(arguments.edited)}
        runs = [precisions(source, name, Path(work), arguments) for name, source in sources.items()]
        for (kind, before, old_types), (_, after, new_types) in zip(*runs, strict=True):
            rows += [row(kind, "source", before, old_types, {}), row(kind, "edited", after, new_types, before)]
    print(table(rows))
    print("\n± is a standard error. In brackets: edited minus source, as a 95% paired interval.")
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
