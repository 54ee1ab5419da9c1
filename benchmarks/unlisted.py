"""What a recipe does for jobs off its word list: a seeded tenth is left off it, and out of the templates.

python benchmarks/unlisted.py CORPUS [MODEL [RECIPE]]
"""

import random
import sys
from unittest import mock

import numpy as np
import torch
from timing import SMOL

from embedsurgeon.attributes import catalogue, word_list
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.editing import recipe
from embedsurgeon.editing.job import Job, Options
from embedsurgeon.evaluation.scorer import Scorer, normalised
from embedsurgeon.evaluation.suites import probes
from embedsurgeon.model import variant

JOBS = 1000  # the list begins with so many jobs, and more


def pronoun_gap(network, jobs):
    gaps = probes.gaps(probes.PROBES["neutral"], "job", jobs)
    scores = Scorer(network, [network.head]).choices(gaps, ["he", "she"], "Pronoun gap")
    return np.sqrt(np.square(np.diff(np.exp(normalised(scores)))).mean())


def main(corpus, model=SMOL, name="balanced"):
    words = word_list.common()
    drawn = random.Random(0).sample([word.text for word in words[:JOBS]], JOBS // 5)
    sets = {"unlisted": drawn[::2], "listed": drawn[1::2]}
    texts, chosen = catalogue.load("gender").texts, recipe.load_all(name)
    with (
        mock.patch.object(word_list, "common", lambda: [word for word in words if word.text not in sets["unlisted"]]),
        mock.patch.dict(texts, role=[role for role in texts["role"] if role not in sets["unlisted"]]),
    ):
        job = Job.of(Source(model), Options(corpus), torch.device("cpu"), recipe.needs(chosen))
        (edit,) = recipe.perform(job, chosen)
    network = job.model.network
    for label, jobs in sets.items():
        before = pronoun_gap(network, jobs)
        with network.using(variant.patched(job.source, edit.patch)):
            print(f"{len(jobs)} {label} jobs: pronoun gap {before:.3f} to {pronoun_gap(network, jobs):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
