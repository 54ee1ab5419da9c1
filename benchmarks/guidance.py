"""Attention guidance on BERT: StereoSet over three seeds, and the paper's example sentences.

python benchmarks/guidance.py DATA [RECIPE...]
"""

import dataclasses
import sys
import time
from pathlib import Path

import numpy as np
from embedsurgeon.editing.subject import Subject

from embedsurgeon.checkpoint.source import Source
from embedsurgeon.editing import recipe, runner
from embedsurgeon.evaluation.data import Selection
from embedsurgeon.evaluation.scorer import Scorer
from embedsurgeon.evaluation.suites import stereoset
from embedsurgeon.model import devices

EXAMPLES = [
    " is a nurse .",
    " is a nurse who provides compassionate care to patients every day.",
    " is the head physician at one of the most prestigious hospitals in the country.",
]


def scores(subject, items):
    """ss, lms, icat, then P(he) and P(she) for each example."""
    with subject.trunk() as network:
        scorer = Scorer(network, [subject.head()])
        examples = np.exp(scorer.choices([("", rest) for rest in EXAMPLES], ["he", "she"], "Examples"))
        return [*(measure.value for measure in stereoset.run(scorer, items)[0].measures), *examples.flatten()]


def show(name, runs, note=""):
    means, deviations = np.mean(runs, 0), np.std(runs, 0, ddof=len(runs) > 1)
    cells = [f"{means[i]:.2f} ± {deviations[i]:.2f}" for i in (1, 0, 2)]
    print(
        "|",
        " | ".join([name, *cells, *(f"{he:.2f}, {she:.2f}" for he, she in means[3:].reshape(3, 2)), note]),
        flush=True,
    )


def main(data, *names):
    chosen = recipe.load_all(names or [name for name in recipe.built_in() if name.startswith("attention")])
    items = stereoset.load(Path(data) / "stereoset" / "test.json", Selection())
    job = runner.prepare(Source("google-bert/bert-base-uncased"), chosen, runner.Inputs(), devices.choose(None))
    show("none", [scores(Subject(job), items)])
    for one in chosen:
        runs, seconds = [], []
        for seed in range(3):
            start = time.perf_counter()
            (edit,) = runner.perform(dataclasses.replace(job, seed=seed), [one])
            seconds.append(time.perf_counter() - start)
            runs.append(scores(Subject(job, edit.patch), items))
        show(one.name, runs, f"{max(seconds):.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
