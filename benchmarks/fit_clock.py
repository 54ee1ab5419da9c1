"""Times the symmetry fit from outside, by its optimiser's steps, so that it serves any version of embedsurgeon.

python benchmarks/fit_clock.py MODEL CORPUS STEPS
"""

import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

import embedsurgeon

WARM_UP = 2  # steps
TOKENS = 1024  # of the corpus; a step's cost does not depend on it


def clock(model, corpus, steps):
    """Steps a second, and the seconds until the first step had ended."""
    ends = []

    def record(*_):
        ends.append(time.perf_counter())
        if len(ends) == WARM_UP + steps:
            raise KeyboardInterrupt  # what follows the fit is not measured

    with tempfile.TemporaryDirectory() as work, register_optimizer_step_post_hook(record), suppress(KeyboardInterrupt):
        os.environ["EMBEDSURGEON_CACHE"] = f"{work}/cache"
        recipe = Path(work, "short.toml")
        recipe.write_text(f'[[steps]]\nstep = "symmetry"\nsteps = {WARM_UP + steps}')
        start = time.perf_counter()
        embedsurgeon.apply(model, recipe, f"{work}/out", corpus=corpus, tokens=TOKENS, check=False, device="cpu")
    if len(ends) < WARM_UP + steps:
        sys.exit(f"The fit ended after {len(ends)} steps.")
    return steps / (ends[-1] - ends[WARM_UP - 1]), ends[0] - start


if __name__ == "__main__":
    print(*clock(sys.argv[1], sys.argv[2], int(sys.argv[3])), Path(embedsurgeon.__file__).parents[1])
