"""`apply` as a whole process with a cold cache, against plain.py; and its corpus pass, against the processor's best.

python benchmarks/speed.py apply CORPUS.parquet --model MODEL --tokens 8192 32768 [--dtype auto --batch 4]
python benchmarks/speed.py apply CORPUS.parquet --recipe prob concept prob_then_concept concept_then_prob
python benchmarks/speed.py pass CORPUS.parquet --model MODEL --tokens 8192

The model may be 1.8B or 7B, for random weights in that shape.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

from timing import SMOL, add_settings, clocked, fastest, generated, timed

TRIAL = 8  # sequences, or one batch if that is more
SIDE = 3072  # of the matrices that show the processor's best rate

# torch is imported late throughout: a child's peak memory starts from its parent's.


def best_setting(model, dtypes, batches):
    """By tokens a second in the baseline's corpus pass."""
    import plain
    import torch

    def prepare(dtype):
        loaded = plain.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

        def rate(batch):
            ids = torch.randint(loaded.config.vocab_size, (max(TRIAL, batch), plain.LENGTH))
            return ids.numel() / clocked(plain.averages, loaded, ids.split(batch))[1]

        plain.averages(loaded, [torch.zeros(1, 8, dtype=torch.long)])  # maps the weights in
        return rate

    return fastest(prepare, dtypes, batches)


def ours(args, tokens):
    with tempfile.TemporaryDirectory(dir=args.scratch) as work:
        os.environ["EMBEDSURGEON_CACHE"] = f"{work}/cache"
        words = ["--model", args.model, "--output", f"{work}/out", "--corpus", args.corpus, "--tokens", tokens]
        words += ["--device", args.device, "--check" if args.check else "--no-check"]
        words += [f"--recipe={name}" for name in args.recipe]
        return timed(f"apply, {Path(args.model).name}, {tokens} tokens", "-m", "embedsurgeon", "apply", *words)


def baseline(args, tokens, dtype, batch):
    with tempfile.TemporaryDirectory(dir=args.scratch) as work:
        words = [args.model, work, args.corpus, tokens, dtype, batch, *args.recipe]
        return timed(f"plain.py, --dtype {dtype} --batch {batch}", Path(__file__).with_name("plain.py"), *words)


def apply(args):
    if args.alone:
        for tokens in args.tokens:
            ours(args, tokens)
        return
    setting = args.dtype[0], args.batch[0]
    if args.dtype[1:] or args.batch[1:]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            setting = pool.submit(best_setting, args.model, args.dtype, args.batch).result()
    for tokens in args.tokens:
        runs = [(ours(args, tokens), baseline(args, tokens, *setting)) for _ in range(args.runs)]
        speeds = [plain[0] / own[0] for own, plain in runs]
        memory = statistics.median(own[1] / plain[1] for own, plain in runs)
        print(
            f"=> {statistics.median(speeds):.2f} times the speed ({min(speeds):.2f} to {max(speeds):.2f}), "
            f"{memory:.2f} of the memory",
            flush=True,
        )


def product_rates():
    """GFLOP/s of a large product, by every way that torch offers here."""
    import torch

    from embedsurgeon.model import kernels

    wide = torch.randn(SIDE, SIDE)
    ways = {"float32, oneDNN": (kernels.linear, wide, wide)}
    if kernels.NATIVE_BFLOAT16:
        narrow = wide.bfloat16()
        ways["bfloat16, torch"] = torch.nn.functional.linear, narrow, narrow
        ways["bfloat16, packed"] = kernels.linear, narrow, kernels.packed(narrow)
    return {name: 2e-9 * SIDE**3 / min(clocked(*way)[1] for _ in range(8)) for name, way in ways.items()}


def corpus_pass(args):
    """The probability step up to its regression: trunk, head and softmax. Only products with weights count as work."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command does
    import torch

    from embedsurgeon.checkpoint.source import Source
    from embedsurgeon.editing import recipe, regression
    from embedsurgeon.editing.job import Job, Options
    from embedsurgeon.model import structure

    def up_to_regression(job):
        with mock.patch.object(regression, "fit", side_effect=InterruptedError), suppress(InterruptedError):
            recipe.perform(job, chosen)

    source, chosen = Source(args.model), recipe.load_all("prob")
    weights = structure.trunk_size(source.skeleton) + source.head_shape[0] * source.head_shape[1]
    for tokens in args.tokens:
        with tempfile.TemporaryDirectory(dir=args.scratch) as work:
            os.environ["EMBEDSURGEON_CACHE"] = work
            job = Job.of(source, Options(args.corpus, tokens), torch.device("cpu"), recipe.needs(chosen))
            assert job.model.network.tree_limit >= 0 and job.model.fingerprint  # loaded and hashed before the clock
            count = sum(len(read.ids) for read in (*job.corpus.fitting, *job.corpus.validation))
            limits, seconds = product_rates(), clocked(up_to_regression, job)[1]
        found = 2e-9 * weights * count / seconds
        print(f"{count} tokens in {seconds:.1f} s;", "; ".join(f"{way} {rate:.0f}" for way, rate in limits.items()))
        print(f"=> {found:.0f} GFLOP/s, {found / max(limits.values()):.0%} of the best", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["apply", "pass"])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--recipe", nargs="+", default=["concept_then_prob"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[8192])
    parser.add_argument("--runs", type=int, default=1, help="of both, in turn")
    parser.add_argument("--alone", action="store_true", help="without the baseline, for any recipe")
    parser.add_argument("--check", action="store_true", help="with the check that ends apply")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir()))
    add_settings(parser, [4, 2, 8, 16], "sequences of 128 tokens")
    args = parser.parse_args()
    if args.model in ("1.8B", "7B"):
        args.model = str(generated(args.model, args.scratch))
    {"apply": apply, "pass": corpus_pass}[args.job](args)


if __name__ == "__main__":
    main()
