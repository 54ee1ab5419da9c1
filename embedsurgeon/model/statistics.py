"""Statistics of final states. They are sums, so they are taken a block at a time and across processes."""

from collections.abc import Iterable

import torch
from torch import Tensor

from . import devices, parallel
from .head import Head, log_sum_exp_

LOGITS = 512  # states whose logits are held at once


def second_moment(blocks: Iterable[Tensor], width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """E[h h^T] and E[h] in float64, over all processes."""
    wide = devices.for_float64(device)
    sums = torch.zeros(width + 1, width + 1, dtype=torch.float64, device=wide)
    for block in blocks:
        rows = torch.nn.functional.pad(block.to(wide).double(), (0, 1), value=1.0)
        sums.addmm_(rows.T, rows)
    sums = parallel.total(sums.cpu()).to(wide)
    sums /= sums[-1, -1].clamp(min=1).item()
    return sums[:-1, :-1], sums[-1, :-1]


def log_sum_probability(head: Head, blocks: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Each token's probability summed over states [rows], as a logarithm; and each state's log normaliser [n].

    Rare tokens' probabilities underflow float32 on some models, so no probability is formed outside log space.
    """
    parts = [head.select(rows) for rows in head.blocks()]
    log_sum = torch.full((len(head.weight),), -torch.inf, dtype=torch.float64)
    normalisers = [torch.empty(0)]
    room: list[Tensor] = []  # logits wait here for their normaliser; reused, as fresh pages cost as much as the product
    for states in (piece for block in blocks for piece in block.split(LOGITS)):
        if not room or len(room[0]) < len(states):
            room = [states.new_empty(len(states), len(part.weight)) for part in parts]
        held, totals = [logits[: len(states)] for logits in room], []
        for part, kept in zip(parts, held, strict=True):
            kept.copy_(logits := part.logits(states))
            totals.append(log_sum_exp_(logits, 1))
        normaliser = torch.stack(totals).logsumexp(0)
        sums = torch.cat([log_sum_exp_(logits.sub_(normaliser[:, None]), 0) for logits in held])
        log_sum = log_sum.logaddexp(sums.cpu().double())
        normalisers.append(normaliser.cpu())
    return log_sum, torch.cat(normalisers)
