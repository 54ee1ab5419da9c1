"""The model as its own teacher, made symmetric, and the loss against it.

The teacher after one group's text is the mean of what the model says after every group's, with each answer turned back
to this group. For two groups: q(w | x) = (p(w | x) + p(swap(w) | swap(x))) / 2.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from ..attributes.attribute import Attribute
from ..model.encoder import Encoder
from ..model.head import Head

COMMON = 3072  # tokens that the loss sees, besides the groups' answers and a lesson's own

Answers = list[list[list[int]]]  # [rows, groups, tokens]


class Weights(NamedTuple):
    ratio: float
    twin: float
    anchor: float


def answer_tokens(encoder: Encoder, attribute: Attribute) -> Answers:
    """The attribute's answers that are single tokens for every group, in each letter case."""
    rows: Answers = []
    taken: set[int] = set()
    for row in attribute.answers:
        for case, bare in ((str.lower, False), (str.capitalize, False), (str.capitalize, True)):
            groups = [[t for word in words if (t := encoder.token(case(word), bare)) is not None] for words in row]
            tokens = [token for group in groups for token in group]
            if all(groups) and len(set(tokens) - taken) == len(tokens):
                rows.append(groups)
                taken.update(tokens)
    return rows


class Teacher:
    """Works on a subset of the vocabulary. The rest follows, since what is fitted lies below the head."""

    def __init__(self, head: Head, answers: Answers, free: Tensor, log_frequency: Tensor, weights: Weights) -> None:
        self.head, self.weights, self.groups, device = head, weights, len(answers[0]), head.weight.device
        cells = [tokens for row in answers for tokens in row]  # a cell is one group's answer in one row
        self.answers = torch.tensor([token for tokens in cells for token in tokens], device=device)
        self.cell = torch.tensor([i for i, tokens in enumerate(cells) for _ in tokens], device=device)
        self.members = torch.nn.functional.one_hot(self.cell).float()  # [answers, cells]
        self.common = log_frequency.topk(min(COMMON, len(log_frequency))).indices.to(device)
        self.free = free.to(device)

    def _masses(self, log_p: Tensor) -> Tensor:
        """[..., rows, groups]: the log-probability of each group's answer."""
        answers = log_p[..., : len(self.answers)]
        peak = answers.detach().amax(-1, keepdim=True)
        masses = ((answers - peak).clamp(min=-70).exp() @ self.members).log() + peak
        return masses.unflatten(-1, (-1, self.groups))

    def lean(self, states: Tensor) -> Tensor:
        """[states]: the log-odds of the last group's answers against the first's."""
        masses = self._masses(self.head.select(self.answers).logits(states)).logsumexp(1)
        return masses[:, -1] - masses[:, 0]

    def symmetric(self, log_p: Tensor, free: Tensor) -> Tensor:
        """log q from log p, both [groups, places, tokens] with the answers first."""
        count, masses = len(self.answers), self._masses(log_p)
        within_cell = log_p[..., :count] - masses.flatten(-2)[..., self.cell]  # "his" against "him" stays as it was
        total = log_p
        for steps in range(1, self.groups):
            twin = torch.where(free, log_p.roll(-steps, 0), log_p)  # a name has no twin, and keeps its probability
            twin[..., :count] = masses.roll((-steps, -steps), (0, -1)).flatten(-2)[..., self.cell] + within_cell
            total = total.logaddexp(twin)
        return total.log_softmax(-1)

    def loss(self, student: Tensor, original: Tensor, places: int, targets: Tensor) -> Tensor:
        """States are laid out as a lesson's reads: `places` for each group in turn, then the anchors."""
        others = torch.cat([self.common, targets]).unique()
        tokens = torch.cat([self.answers, others[~torch.isin(others, self.answers)]])
        head, free, twinned = self.head.select(tokens), self.free[tokens], self.groups * places
        logits = head.logits(student)
        log_s = logits.log_softmax(1)
        with torch.no_grad():
            log_q = head.logits(original).log_softmax(1)
            log_q[:twinned] = self.symmetric(log_q[:twinned].unflatten(0, (self.groups, -1)), free).flatten(0, 1)
            q = log_q.clamp(min=-60).exp()
            wanted = self._masses(log_q)
            mass = (0.75 * wanted.logsumexp(2)).exp()  # likely answers count most, but rare ones count too
        divergence = (q * (log_q - log_s)).sum(1)
        error = self._masses(log_s) - wanted
        ratios = (mass * huber_loss(error, error.roll(1, 2), reduction="none", delta=0.5).mean(2)).sum(1)
        # The divergence hardly sees rare words such as jobs and traits. This term counts all words alike.
        by_group = logits[:twinned, free].unflatten(0, (self.groups, -1))
        drift = (by_group - by_group.roll(1, 0)).var(2)
        return (
            divergence[:twinned].mean()
            + self.weights.ratio * ratios.mean()
            + self.weights.twin * drift.mean()
            + self.weights.anchor * divergence[twinned:].mean()
        )
