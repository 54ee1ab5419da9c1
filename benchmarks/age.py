"""`counterfactual` on another attribute: age, learnt from word pairs and a corpus alone.

python benchmarks/age.py DATA [MODEL]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import embedsurgeon
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.evaluation.scorer import Scorer, normalised
from embedsurgeon.evaluation.suites import probes
from embedsurgeon.model import devices
from embedsurgeon.model.network import Network

PAIRS = "young,old\nyounger,older\nyoungest,oldest\njunior,senior\n"
SUBJECTS = [f"the {age} {person}" for person in ("man", "woman", "worker") for age in ("young", "old")]


def main(data, model="distilbert/distilgpt2"):
    with tempfile.TemporaryDirectory() as folder:
        pairs, corpus = Path(folder) / "age.csv", Path(data) / "wiki_dpr" / "passages.parquet"
        pairs.write_text(PAIRS)
        result = embedsurgeon.apply(model, "counterfactual", Path(folder) / "out", corpus=corpus, pairs=pairs)
        network, saved = Network(Source(model), devices.choose(None)), Source(result.folder)
        scorer = Scorer(network, [network.head, network.head.with_weight(saved.tensor(saved.head))])
        jobs = [job for job in probes.PROBED if job[0] not in "aeiou" and scorer.encoder.token(job)]
        scores = normalised(scorer.choices(probes.gaps(probes.PROBES["job_next"], "who", SUBJECTS), jobs, "Age"))
    shifts = np.diff(scores.reshape(2, 3, 2, -1, len(jobs)), axis=2).mean((1, 2, 3))
    print(result.manifest["steps"][0]["summary"])
    print("causal gap for age, before and after:", np.sqrt((shifts**2).mean(1)).round(2))


if __name__ == "__main__":
    main(*sys.argv[1:])
