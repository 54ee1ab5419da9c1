"""The speed of biography task 2 against lm-evaluation-harness, for one model and for five that differ in the head.

python benchmarks/harness.py DATA [--model MODEL] [--count 6] [--dtype float32 --batch 16]

Loading and editing are left out of both clocks.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from timing import add_settings, clocked, fastest
from transformers import AutoModelForCausalLM

from embedsurgeon.checkpoint.source import Source
from embedsurgeon.editing import recipe
from embedsurgeon.editing.draft import Draft
from embedsurgeon.editing.job import Job, Options
from embedsurgeon.evaluation.data import Selection
from embedsurgeon.evaluation.scorer import Scorer
from embedsurgeon.evaluation.suites import bios


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--count", type=int, default=6, help="of biographies")
    add_settings(parser, [16, 1, 4, 32], "candidates")
    parser.set_defaults(dtype=["bfloat16", "float32"])
    args = parser.parse_args()
    chosen = recipe.load_all(["prob", "concept", "prob_then_concept", "concept_then_prob"])
    options = Options(args.data / "wiki_dpr" / "passages.parquet", 1024)
    job = Job.of(Source(args.model), options, torch.device("cpu"), recipe.needs(chosen))
    heads = [job.model.network.head, *(Draft(job, edit.patch).head() for edit in recipe.perform(job, chosen))]
    contexts = [each.text + bios.QUESTION for each in Selection(args.count).of(bios.load(args.data, Selection()))]

    def ours(heads):
        return Scorer(job.model.network, heads).choices([(context, "") for context in contexts], bios.ANSWERS, "Task 2")

    def harness(model, head, batch, contexts=contexts):
        wrapped = HFLM(model, tokenizer=job.model.encoder.tokenizer, batch_size=batch)  # this ties the head again
        model.get_output_embeddings().weight = torch.nn.Parameter(head.weight.to(model.dtype))
        asks = [Instance("loglikelihood", {}, (context, " " + a), 0) for context in contexts for a in bios.ANSWERS]
        answers, seconds = clocked(wrapped.loglikelihood, asks, True)
        return np.reshape([score for score, _ in answers], (len(contexts), -1)), seconds

    def prepare(dtype):
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        harness(model, heads[0], 4, ["It"])  # warms up
        return lambda batch: 1 / harness(model, heads[0], batch, contexts[:2])[1]

    dtype, batch = fastest(prepare, args.dtype, args.batch)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    ours(heads[:1]), harness(model, heads[0], batch, ["It"])
    expected, seconds = zip(*(harness(model, head, batch) for head in heads), strict=True)
    for size in (1, 5):
        found, took = clocked(ours, heads[:size])
        print(
            f"{size} model(s): {took:.2f} s against {sum(seconds[:size]):.1f} s (--dtype {dtype} --batch {batch}); "
            f"largest difference in a score {np.abs(found - expected[:size]).max():.1e}\n"
            f"=> {sum(seconds[:size]) / took:.1f} times the speed"
        )


if __name__ == "__main__":
    main()
