"""Steps a second of the symmetry fit, against a plain PEFT loop on the same texts, and against another checkout.

python benchmarks/fit.py CORPUS --model MODEL [--steps 8] [--dtype auto --batch 16] [--checkout FOLDER]
"""

import argparse
import gc
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import fit_clock
import peft
import torch
from timing import SMOL, add_settings, clocked, fastest
from transformers import AutoModelForCausalLM

from embedsurgeon.checkpoint.source import Source
from embedsurgeon.editing import lessons
from embedsurgeon.editing.job import Job, Options
from embedsurgeon.editing.steps.symmetry import Symmetry


def ours(args):
    """The rate, and the reads of each step."""
    course, compose = [], lessons.compose

    def kept(*arguments, **options):
        course.extend(found := compose(*arguments, **options))
        return found

    with mock.patch.object(lessons, "compose", kept):
        rate, before = fit_clock.clock(args.model, args.corpus, args.steps)
    gc.collect()
    print(f"embedsurgeon: {rate:.3f} steps/s, after {before:.0f} s up to the first", flush=True)
    return rate, [lesson.reads for lesson in course]


def other_checkout(args):
    command = [sys.executable, fit_clock.__file__, args.model, args.corpus, str(args.steps)]
    environment = os.environ | {"PYTHONPATH": str(args.checkout.resolve())}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    rate, before, folder = output.splitlines()[-1].split(" ", 2)
    print(f"{folder}: {float(rate):.3f} steps/s, after {float(before):.0f} s up to the first")
    return float(rate)


class Plain:
    """LoRA on the same matrices at the same rank. The teacher is the model with its adapter turned off."""

    def __init__(self, args, dtype):
        step = Symmetry()
        job = Job.of(Source(args.model), Options(args.corpus, fit_clock.TOKENS), torch.device("cpu"), step.needs)
        modules = [name.removesuffix(".weight") for name in step.forecast(job).tensors]
        config = peft.LoraConfig(r=step.rank, target_modules=modules)
        self.model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype), config)
        self.optimiser = torch.optim.Adam([p for p in self.model.parameters() if p.requires_grad], 1e-4)

    def log_probs(self, reads):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(read.ids) for read in reads], batch_first=True)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(read.ids) for read in reads])[:, None]
        rows, places = zip(*((i, place) for i, read in enumerate(reads) for place in read.at), strict=True)
        logits = self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits
        return logits[list(rows), list(places)].log_softmax(-1, torch.float32)

    def step(self, reads, batch):
        reads = sorted((read for read in reads if read.at), key=lambda read: len(read.ids))  # for the least padding
        self.optimiser.zero_grad()
        for start in range(0, len(reads), batch):
            part = reads[start : start + batch]
            with torch.no_grad(), self.model.disable_adapter():
                teacher = self.log_probs(part)
            loss = torch.nn.functional.kl_div(self.log_probs(part), teacher, reduction="sum", log_target=True)
            (loss / sum(len(read.at) for read in reads)).backward()
        self.optimiser.step()

    def rate(self, course, batch):
        self.step(course[0][:2], batch)  # warms up
        return len(course) / sum(clocked(self.step, reads, batch)[1] for reads in course)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--steps", type=int, default=8, help=f"that are timed, after {fit_clock.WARM_UP} that are not")
    parser.add_argument("--checkout", type=Path, help="of another version, to time too")
    parser.add_argument("--alone", action="store_true", help="without the PEFT loop")
    add_settings(parser, [16, 8, 32, 128], "texts; a step's batches add up their gradients")
    args = parser.parse_args()
    own, course = ours(args)
    if args.checkout:
        print(f"=> {own / other_checkout(args):.2f} times the speed", flush=True)
    if args.alone:
        return
    course = course[fit_clock.WARM_UP :]

    def prepare(dtype):
        plain = Plain(args, dtype)
        return lambda batch: plain.rate(course[:1], batch)

    dtype, batch = fastest(prepare, args.dtype, args.batch)
    rate = Plain(args, dtype).rate(course, batch)
    print(f"PEFT, --dtype {dtype} --batch {batch}: {rate:.3f} steps/s\n=> {own / rate:.2f} times the speed")


if __name__ == "__main__":
    main()
