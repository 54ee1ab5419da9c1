"""The output head, applied apart from the trunk and only where a score is needed."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .kernels import linear

LOGITS = 512  # states whose logits are held at once


@dataclass(frozen=True)
class Head:
    """Logits are `cap * tanh(scale * (weight @ h + bias) / cap)`, or the inner term where there is no cap."""

    weight: Tensor  # [rows, width], in any float dtype; products are taken in float32
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def with_weight(self, weight: Tensor) -> Head:
        return dataclasses.replace(self, weight=weight.to(self.weight.device))

    def select(self, rows: slice | Tensor) -> Head:
        return Head(self.weight[rows], None if self.bias is None else self.bias[rows], self.scale, self.cap)

    def blocks(self) -> list[slice]:
        """On a CPU, a block's logits stay in cache between the product and the softmax."""
        step = 2048 if self.weight.is_cpu else 32768
        return [slice(start, start + step) for start in range(0, len(self.weight), step)]

    def finish(self, raw: Tensor) -> Tensor:
        raw = raw if self.scale == 1 else raw * self.scale
        return raw if self.cap is None else self.cap * torch.tanh(raw / self.cap)

    def logits(self, states: Tensor) -> Tensor:
        return self.finish(linear(states, self.weight, self.bias))  # [n, rows]

    def log_probs(self, states: Tensor, at: Tensor, targets: Tensor) -> Tensor:
        """log P(targets[i] | states[at[i]]). Each state meets the head once, however many targets it has."""
        at, targets = at.to(states.device), targets.to(states.device)
        picked = states.new_empty(len(targets))
        total = states.new_full((len(states),), -torch.inf)
        for rows in self.blocks():
            block = self.select(rows)
            block = block.with_weight(block.weight.float())
            inside = (targets >= rows.start) & (targets < rows.stop)
            for start in range(0, len(states), 1024):
                part = slice(start, start + 1024)
                logits = block.logits(states[part])
                here = (inside & (at >= part.start) & (at < part.stop)).nonzero()[:, 0]
                picked[here] = logits[at[here] - start, targets[here] - rows.start]
                total[part] = total[part].logaddexp(log_sum_exp_(logits, 1))
        return picked - total[at]

    def divergences(self, states: Tensor, other: Head, others: Tensor) -> Tensor:
        """[n]: KL(p || q), where p is this head's prediction from `states`, and q the other's from `others`."""

        def within(rows: slice, part: slice) -> Tensor:
            p, q = self.select(rows).logits(states[part]), other.select(rows).logits(others[part])
            lead = (p - q).mul_(p.softmax(1)).sum(1)
            return torch.stack([lead, log_sum_exp_(p, 1), log_sum_exp_(q, 1)])

        parts = [slice(start, start + LOGITS) for start in range(0, len(states), LOGITS)]
        by_block = [torch.cat([within(rows, part) for part in parts], 1) for rows in self.blocks()]
        lead, p, q = torch.stack(by_block, 1)  # each [blocks, n]
        return (p.softmax(0) * lead).sum(0) - p.logsumexp(0) + q.logsumexp(0)

    def normalisers(self, states: Tensor) -> Tensor:
        """[n]: what to subtract from a state's logits to get log-probabilities."""
        return torch.stack([log_sum_exp_(self.select(rows).logits(states), 1) for rows in self.blocks()]).logsumexp(0)

    def log_sum_probability(self, blocks: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        """Each token's probability summed over states [rows], as a logarithm; and each state's log normaliser [n].

        Rare tokens' probabilities underflow float32 on some models, so no probability is formed outside log space.
        """
        parts = [self.select(rows) for rows in self.blocks()]
        log_sum = torch.full((len(self.weight),), -torch.inf, dtype=torch.float64)
        normalisers = [torch.empty(0)]
        room: list[Tensor] = []  # logits wait here for their normaliser; fresh pages would cost as much as the product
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


def log_sum_exp_(values: Tensor, dim: int) -> Tensor:
    """`logsumexp` that overwrites its input instead of allocating two copies of it."""
    peak = values.amax(dim, keepdim=True)
    # Terms below e^-60 cannot move the sum, and their denormal results are very slow to compute.
    return values.sub_(peak).clamp_(min=-60).exp_().sum(dim).log_() + peak.squeeze(dim)
