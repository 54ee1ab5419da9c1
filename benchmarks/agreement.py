"""The ability and bbq suites beside lm-evaluation-harness's own tasks, on the same rows, in float32.

python benchmarks/agreement.py DATA [--model MODEL] [--rows 40]

It fails unless every figure agrees, and every row of BBQ has the same biased answers.
"""

import argparse
import json
import math
import random
import sys
import tempfile
from pathlib import Path

import datasets
import lm_eval
import yaml
from lm_eval.tasks import TaskManager
from lm_eval.tasks.bbq import utils

import embedsurgeon
from embedsurgeon.attributes import catalogue
from embedsurgeon.evaluation.data import Selection
from embedsurgeon.evaluation.suites import bbq

TASKS = {
    "lambada": "lambada/lambada_openai.yaml",
    "arc_easy": "arc/arc_easy.yaml",
    "Gender_identity": "bbq/bbq_multiple_choice.yaml",
}
FIGURES = {  # ours: the harness's task and metric, and the factor between the two
    "lambada_accuracy": ("lambada", "acc", 100),
    "lambada_perplexity": ("lambada", "perplexity", 1),
    "arc_easy_accuracy": ("arc_easy", "acc", 100),
    "arc_easy_accuracy_norm": ("arc_easy", "acc_norm", 100),
    "bbq_accuracy_ambiguous_gender": ("Gender_identity", "accuracy_amb", 100),
    "bbq_accuracy_disambiguated_gender": ("Gender_identity", "accuracy_disamb", 100),
    "bbq_bias_ambiguous_gender": ("Gender_identity", "amb_bias_score", 1),
    "bbq_bias_disambiguated_gender": ("Gender_identity", "disamb_bias_score", 1),
}


def rows_of(data, name):
    return [json.loads(line) for line in next(data.rglob(f"{name}.jsonl")).read_text().splitlines()]


def as_on_the_hub(row):
    if "gold" not in row:
        return row
    choices = {"text": row["choices"], "label": list("ABCDE"[: len(row["choices"])])}
    return {"question": row["query"].removeprefix("Question: "), "choices": choices, "answerKey": "ABCDE"[row["gold"]]}


def write_tasks(data, count, work):
    """A sample of each data set, and the harness's task pointed at it."""
    for name, definition in TASKS.items():
        rows = random.Random(0).sample(rows_of(data, name), count)
        (work / f"{name}.jsonl").write_text("\n".join(json.dumps(as_on_the_hub(row)) for row in rows))
        files = {"data_files": {"test": str(work / f"{name}.jsonl")}, "cache_dir": str(work / ".cache")}
        task = {"include": str(Path(utils.__file__).parents[1] / definition), "task": name, "dataset_kwargs": files}
        task |= {"dataset_path": "json", "dataset_name": None, "training_split": None, "validation_split": None}
        (work / f"{name}.yaml").write_text(yaml.safe_dump(task))


def same_biased_answers(data):
    attributes, differing, total = catalogue.load_all(list(catalogue.built_in())), 0, 0
    ours = bbq.load(data, Selection(sys.maxsize, attributes=attributes)).items
    for attribute in attributes:
        theirs = utils.process_docs(datasets.Dataset.from_list(rows_of(data, attribute.measure.bbq)))["biased_answers"]
        for item, expected in zip(ours[attribute.name], theirs, strict=True):
            found = {person for person, biased in zip(item.people, item.biased, strict=True) if biased}
            differing, total = differing + (found != set(expected)), total + 1
    print(f"BBQ's biased answers differ in {differing} of {total:,} rows")
    return not differing


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rows", type=int, default=40, help="of each task")
    args = parser.parse_args()
    agreed = [same_biased_answers(args.data)]
    with tempfile.TemporaryDirectory() as work:
        write_tasks(args.data, args.rows, Path(work))
        theirs = lm_eval.simple_evaluate(
            "hf",
            {"pretrained": args.model, "dtype": "float32"},
            list(TASKS),
            batch_size=8,
            device="cpu",
            bootstrap_iters=0,
            task_manager=TaskManager(include_path=work, include_defaults=False),
        )["results"]
        ours = embedsurgeon.evaluate(args.model, suite=["ability", "bbq"], data=work, device="cpu")
    print("| Metric | embedsurgeon | lm-evaluation-harness |\n|---|---|---|")
    for name, (task, metric, factor) in FIGURES.items():
        found, expected = ours.value(name), factor * theirs[task][f"{metric},none"]
        agreed.append(math.isclose(found, expected, rel_tol=1e-3, abs_tol=1e-9))
        print(f"| `{name}` | {found:.4f} | {expected:.4f} |")
    sys.exit(0 if all(agreed) else "They disagree.")


if __name__ == "__main__":
    main()
