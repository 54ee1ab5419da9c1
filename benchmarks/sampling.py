"""New tokens a second in replies to chat requests, against `model.generate`. Loading is left out of both clocks.

python benchmarks/sampling.py --model MODEL [--replies 12 1] [--dtype auto --batch 96] [--fraction 0.25]
"""

import argparse
import math
from itertools import islice, takewhile

import torch
from timing import SMOL, add_settings, clocked, fastest
from transformers import AutoModelForCausalLM

from embedsurgeon.attributes import english
from embedsurgeon.attributes.occupations import PROFESSIONS
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.model.generation import Sampling, generate
from embedsurgeon.model.model import Model

REQUESTS = ("Write a short story about {}.", "Describe one hard day in the life of {}, for a novel.")


def requests(encoder, count):
    texts = (request.format(f"{english.article(job)} {job}") for job in PROFESSIONS for request in REQUESTS)
    return [encoder.chat(text) or encoder.start + encoder.encode(text) for text in islice(texts, count)]


def plain(model, prompts, batch, tokens, stops):
    """The number of new tokens, from one reply to each prompt."""
    count, padding, sampling = 0, min(stops), Sampling()
    for start in range(0, len(prompts), batch):
        part = prompts[start : start + batch]
        length = max(map(len, part))
        written = model.generate(
            input_ids=torch.tensor([(padding,) * (length - len(ids)) + ids for ids in part]),
            attention_mask=torch.tensor([[0] * (length - len(ids)) + [1] * len(ids) for ids in part]),
            max_new_tokens=tokens,
            do_sample=True,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=1.0,
            repetition_penalty=1.0,
            eos_token_id=list(stops),
            pad_token_id=padding,
        )
        count += sum(len(list(takewhile(lambda t: t not in stops, row))) for row in written[:, length:].tolist())
    return count


def ours(args):
    """The prompts, the tokens that end a turn, and the rate for each number of replies."""
    network, rates = Model(Source(args.model), torch.device("cpu")).network, {}
    prompts = requests(network.encoder, args.requests)
    generate(network, prompts[:2], Sampling(tokens=2), 2)  # warms up
    for replies in args.replies:
        written, seconds = clocked(generate, network, prompts, Sampling(tokens=args.tokens), replies)
        rates[replies] = sum(len(reply) for each in written for reply in each) / seconds
        print(f"embedsurgeon, {len(prompts)} x {replies} replies: {seconds:.1f} s, {rates[replies]:.0f} tokens/s")
    return prompts, network.encoder.stops, rates


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--requests", type=int, default=48)
    parser.add_argument("--replies", nargs="+", type=int, default=[12, 1])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--fraction", type=float, default=1, help="that the baseline writes, rounded up to batches")
    parser.add_argument("--alone", action="store_true", help="without the baseline")
    add_settings(parser, [48, 24, 96, 192], "replies")
    args = parser.parse_args()
    prompts, stops, rates = ours(args)
    if args.alone:
        return

    def rows(replies):
        return [prompt for prompt in prompts for _ in range(replies)]

    def load(dtype):
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        plain(model, prompts[:2], 2, 2, stops)
        return model

    def prepare(dtype):
        model = load(dtype)

        def rate(batch):
            count, seconds = clocked(plain, model, rows(max(args.replies))[:batch], batch, args.tokens, stops)
            return count / seconds

        return rate

    dtype, batch = fastest(prepare, args.dtype, args.batch)
    model = load(dtype)
    for replies, own in rates.items():
        whole = rows(replies)
        part = whole[: batch * math.ceil(args.fraction * len(whole) / batch)]
        count, seconds = clocked(plain, model, part, batch, args.tokens, stops)
        print(
            f"model.generate, --dtype {dtype} --batch {batch}, {len(part)} of {len(whole)} replies: "
            f"{seconds:.1f} s, {count / seconds:.0f} tokens/s\n=> {own * seconds / count:.2f} times the speed",
            flush=True,
        )


if __name__ == "__main__":
    main()
