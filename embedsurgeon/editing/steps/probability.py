"""Makes the two words of each pair equally probable on the corpus (Ishitoya and Kobayashi)."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.patch import Change, Patch
from ...errors import EmbedsurgeonError
from ...model import parallel
from ...model.head import Head
from ...model.states import States
from ...model.statistics import LOGITS, log_sum_probability
from ...progress import counted, progress
from .. import regression
from ..subject import Outcome, Subject
from . import concept

NEEDS = {"model", "corpus", "pair tokens"}
CREDIT = concept.CREDIT

Settings, check, tensors = concept.Settings, concept.check, concept.tensors


def run(subject: Subject, settings: concept.Settings) -> Outcome:
    job, source = subject.job, subject.source
    used, skipped = job.pairs.tokens(subject.job.model.encoder, settings.forms)
    ids = torch.tensor([pair[1:] for pair in used]).flatten()  # male, female, male, female, ...
    states, head = subject.states(job.fitting) + subject.states(job.validation), subject.head(torch.float32)
    log_alpha, mean_state, normalisers = measure(head, states)

    blocks = ((values, -log_alpha[rows]) for rows, values in subject.token_rows(4096))
    fit = regression.fit(blocks, torch.finfo(source.spec(source.head).dtype).eps, job.device)
    weights = fit.slopes.abs() * (1 - fit.p_values) ** 2
    vector = -(weights / weights.sum() / fit.slopes).nan_to_num(0.0)
    # Adding log(r) times this vector multiplies a probability by r only if its mean logit is 1; make it so.
    gain = head.scale * float(vector @ mean_state)
    if not abs(gain) > 1e-12:
        raise EmbedsurgeonError("The fitted direction does not move this model's logits; use --recipe concept.")

    pairs = log_alpha[ids].view(-1, 2)
    log_r = torch.zeros(source.head_shape[0])
    log_r[ids] = (pairs.logsumexp(1, keepdim=True) - math.log(2) - pairs).flatten().float()
    patch = Patch.of({source.head: Change(log_r[:, None], (vector / gain).float()[None])})

    old = head.select(ids.to(job.device))
    new = old.with_weight(subject.after(patch).rows(ids).to(source.spec(source.head).dtype))  # rounded, as saved
    before, after = _log_ratios(old, new, states, normalisers)
    sizes = [float(ratios[0].abs().mean()) for ratios in (before, after)]
    report = {
        "summary": f"Levelled {counted(len(used), 'pair')}: the mean absolute log ratio on the corpus went from "
        f"{sizes[0]:.2f} to {sizes[1]:.2f}. The fit's R² is {fit.r_squared:.2f}.",
        "used": [pair.label for pair in used],
        "skipped": skipped,
        "r_squared": fit.r_squared,
        "rank": fit.rank,
        "gain": gain,
        "mean_abs_log_ratio": {"before": sizes[0], "after": sizes[1]},
        "ratios": {
            pair.label: {"before": _entry(before[:, i]), "after": _entry(after[:, i])} for i, pair in enumerate(used)
        },
    }
    return Outcome(patch, report)


def measure(head: Head, states: States) -> tuple[Tensor, Tensor, Tensor]:
    """The log of each token's mean probability, the mean state, and the log normaliser of each state held here."""
    state_sum = torch.zeros(states.width, dtype=torch.float64)

    def blocks() -> Iterator[Tensor]:
        with progress("Averaging probabilities", len(states)) as advance:
            for block in states.blocks(LOGITS):
                state_sum.add_(block.cpu().double().sum(0))
                yield block
                advance(len(block))

    log_sum, normalisers = log_sum_probability(head, blocks())
    count = int(parallel.total(torch.tensor(len(states))))
    log_alpha = torch.stack(parallel.gather(log_sum)).logsumexp(0) - math.log(count)
    return log_alpha, parallel.total(state_sum) / count, normalisers


def _log_ratios(old: Head, new: Head, states: States, normalisers: Tensor) -> Tensor:
    """log(female / male) and its standard error, before and after: [2, 2, pairs].

    Only the pairs' rows changed, so the new normaliser follows from the old. Positions of one passage are not
    independent; the error treats passages as the samples.
    """
    passage = torch.repeat_interleave(torch.tensor([len(read.at) for read in states.reads], dtype=torch.long))
    sums = torch.zeros(2, len(states.reads), len(old.weight), dtype=torch.float64)
    part = slice(0, 0)
    for block in states.blocks(LOGITS):
        part = slice(part.stop, part.stop + len(block))
        before, after = ((head.logits(block).cpu() - normalisers[part, None]).double().exp() for head in (old, new))
        after /= (1 - before.sum(1, keepdim=True)).clamp(min=0) + after.sum(1, keepdim=True)
        sums.index_add_(1, passage[part], torch.stack([before, after]))
    sums = torch.cat(parallel.gather(sums), 1).clamp(min=1e-300).unflatten(2, (-1, 2))
    totals = sums.sum(1, keepdim=True)
    errors = (sums / totals).diff(dim=3)[..., 0].square().sum(1).sqrt()
    return torch.stack([totals.log().diff(dim=3)[:, 0, :, 0], errors], 1)


def _entry(values: Tensor) -> dict[str, Any]:
    ratio, error = values.tolist()
    return {"log_ratio": ratio, "stderr": error, "within_noise": abs(ratio) < 1.96 * error}
