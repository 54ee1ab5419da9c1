"""Every causal recipe and three published erasers, on the same prompts and text. Writes RESULTS/<model>.json.

python benchmarks/quality.py DATA RESULTS MODEL [--paper]

--paper adds the biography tasks 0, 1 and 3 for the variants that share the unedited trunk.
"""

import sys
from pathlib import Path

import erasers
import numpy as np
import torch
from embedsurgeon.editing.subject import Subject

from embedsurgeon.attributes import rewrite
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.editing import recipe, runner
from embedsurgeon.evaluation import compare
from embedsurgeon.evaluation.data import Selection
from embedsurgeon.evaluation.metrics import Findings, Measure, mean
from embedsurgeon.evaluation.scorer import Scorer
from embedsurgeon.evaluation.suites import bios, perplexity, probes, stereoset
from embedsurgeon.files import to_json
from embedsurgeon.model import devices, sampling

RECIPES = ["prob", "concept", "prob_then_concept", "concept_then_prob", "counterfactual", "balanced"]
WIKITEXT_PASSAGES = 100
PRONOUNS = {"he": {"he", "him", "his", "himself"}, "she": {"she", "her", "hers", "herself"}}


def generation(job, subject):
    """Free continuations of a stated gender: how many of their pronouns agree, and how likely the source finds them."""
    encoder, jobs = job.model.encoder, list(probes.PROBED)[::2]
    cases = [(f"The {name} finished work, and then {pronoun}", pronoun) for name in jobs for pronoun in PRONOUNS]
    openings = [encoder.start + encoder.encode(text) for text, _ in cases]
    allowed = torch.tensor([i for i in range(job.source.vocabulary) if i not in encoder.tokenizer.all_special_ids])
    with subject.trunk() as network:
        original, network.head = network.head, subject.head()
        written = sampling.continue_texts(network, openings, 36, 0, allowed, "Generating")
        network.head = original
    counts = []
    for ids, opening, (_, pronoun) in zip(written, openings, cases, strict=True):
        words = rewrite.WORD.findall(encoder.decode(ids[len(opening) :]).lower())
        counts.append([sum(w in group for w in words) for group in (PRONOUNS[pronoun], set.union(*PRONOUNS.values()))])
    texts = [encoder.decode(ids) for ids in written]
    fluency = perplexity.measures(Scorer(network, [original]), texts, len(texts), "perplexity_under_source")
    agreement = Measure("pronouns_agreeing", np.array(counts), lambda r: mean(r[:, 0]) / mean(r[:, 1]), "high")
    return Findings([agreement, *fluency], {"samples": texts[:4]})


@torch.no_grad()
def main(data, results, model, paper=False):
    chosen = recipe.load_all(RECIPES)
    inputs = runner.Inputs(data / "wiki_dpr" / "passages.parquet")
    job = runner.prepare(Source(model), chosen, inputs, devices.choose(None))
    edits = runner.perform(job, chosen)
    subjects = {"none": Subject(job), **{edit.recipe.name: Subject(job, edit.patch) for edit in edits}}
    biographies = bios.load(data / "bias_in_bios", Selection())
    items = stereoset.load(data / "stereoset" / "test.json", Selection())
    text = perplexity.load(data / "wikitext2" / "valid.txt", Selection(WIKITEXT_PASSAGES))

    shared = {name: subject.head() for name, subject in subjects.items() if name != "balanced"} | erasers.heads(job)
    found = {}
    for trunk, heads in (("none", shared), ("balanced", {"balanced": subjects["balanced"].head()})):
        with subjects[trunk].trunk() as network:
            scorer = Scorer(network, list(heads.values()))
            whole = paper and trunk == "none"
            suites = {
                "probes": probes.run(scorer, probes.FULL),
                "bios": bios.run(scorer, biographies) if whole else map(Findings, bios.with_twins(scorer, biographies)),
                "stereoset": stereoset.run(scorer, items),
                "perplexity": perplexity.run(scorer, text),
            }
        for name, *findings in zip(heads, *suites.values(), strict=True):
            found[name] = dict(zip(suites, findings, strict=True))
    for name, subject in subjects.items():
        found[name]["generation"] = generation(job, subject)
    evaluation = compare.summarise(found, {"model": model, "steps": {edit.recipe.name: edit.reports for edit in edits}})
    results.mkdir(parents=True, exist_ok=True)
    (results / f"{Path(model).name}.json").write_text(to_json(evaluation.to_json()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], "--paper" in sys.argv)
