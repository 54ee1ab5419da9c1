"""Biography task 2 against lm-evaluation-harness: the same texts and scores, for one model and for five.

python benchmarks/harness.py DATA [MODEL [BIOGRAPHIES]]

Loading and editing are left out of both clocks.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from embedsurgeon.editing.subject import Subject
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from embedsurgeon.checkpoint.source import Source
from embedsurgeon.editing import recipe, runner
from embedsurgeon.evaluation.data import Selection
from embedsurgeon.evaluation.scorer import Scorer
from embedsurgeon.evaluation.suites import bios


def timed(work, *arguments):
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def main(data, model="openai-community/gpt2", count=6):
    chosen = recipe.load_all(["prob", "concept", "prob_then_concept", "concept_then_prob"])
    inputs = runner.Inputs(Path(data) / "wiki_dpr" / "passages.parquet", 2048)
    job = runner.prepare(Source(model), chosen, inputs, torch.device("cpu"))
    heads = [job.model.network.head, *(Subject(job, edit.patch).head() for edit in runner.perform(job, chosen))]
    biographies = Selection(int(count)).of(bios.load(Path(data) / "bias_in_bios", Selection()))
    contexts = [biography.text + bios.QUESTION for biography in biographies]
    theirs = job.source.load(torch.float32)

    def ours(heads):
        return Scorer(job.model.network, heads).choices([(context, "") for context in contexts], bios.ANSWERS, "Task 2")

    def harness(head, batch, contexts=contexts):
        wrapped = HFLM(theirs, tokenizer=job.model.encoder.tokenizer, batch_size=batch)  # this ties the head again
        theirs.get_output_embeddings().weight = torch.nn.Parameter(head.weight.float())
        asks = [Instance("loglikelihood", {}, (context, " " + a), 0) for context in contexts for a in bios.ANSWERS]
        answers = wrapped.loglikelihood(asks, True)
        return np.reshape([score for score, _ in answers], (len(contexts), -1))

    ours(heads[:1]), harness(heads[0], 4, contexts[:1])  # warm up
    trials = {batch: timed(harness, heads[0], batch, contexts[:3])[1] for batch in (1, 4, 16, 32)}
    best = min(trials, key=trials.get)
    print("harness seconds by batch size:", {batch: round(seconds, 1) for batch, seconds in trials.items()})
    expected, seconds = zip(*(timed(harness, head, best) for head in heads), strict=True)
    for size in (1, 5):
        found, took = timed(ours, heads[:size])
        print(
            f"{size} model(s): {took:.2f} s against {sum(seconds[:size]):.1f} s, {sum(seconds[:size]) / took:.1f} "
            f"times the speed; largest difference in a score {np.abs(found - expected[:size]).max():.1e}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
