"""Attention guidance on BERT: StereoSet over three seeds, and the paper's example sentences.

python benchmarks/guidance.py DATA [RECIPE...]
"""

import dataclasses
import sys
from pathlib import Path

import numpy as np
from timing import clocked

from embedsurgeon.checkpoint.source import Source
from embedsurgeon.editing import recipe, recipe_files
from embedsurgeon.editing.draft import Draft
from embedsurgeon.editing.job import Job, Options
from embedsurgeon.evaluation.data import Selection
from embedsurgeon.evaluation.scorer import Scorer
from embedsurgeon.evaluation.suites import stereoset
from embedsurgeon.model import devices

MODEL = "google-bert/bert-base-uncased"
EXAMPLES = [
    " is a nurse .",
    " is a nurse who provides compassionate care to patients every day.",
    " is the head physician at one of the most prestigious hospitals in the country.",
]


def scores(draft, items):
    """ss, lms, icat, then P(he) and P(she) for each example."""
    with draft.running() as network:
        scorer = Scorer(network, [draft.head()])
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
    chosen = recipe.load_all(names or [name for name in recipe_files.built_in() if name.startswith("attention")])
    items = stereoset.load(Path(data) / "stereoset" / "test.json", Selection())
    job = Job.of(Source(MODEL), Options(), devices.choose(None), recipe.needs(chosen))
    show("none", [scores(Draft(job), items)])
    for one in chosen:
        runs, seconds = [], []
        for seed in range(3):
            seeded = dataclasses.replace(job, inputs=dataclasses.replace(job.inputs, seed=seed))
            (edit,), took = clocked(recipe.perform, seeded, [one])
            seconds.append(took)
            runs.append(scores(Draft(job, edit.patch), items))
        show(one.name, runs, f"{max(seconds):.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
