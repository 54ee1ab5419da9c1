"""The model as its own teacher, made symmetric, and the loss against it.

q(w | x) = (p(w | x) + p(swap(w) | swap(x))) / 2
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from ..attributes import words
from ..model.encoder import Encoder
from ..model.head import Head
from .protected import Protected

COMMON = 3072  # tokens that the loss sees, besides the gendered ones and a lesson's own


class Weights(NamedTuple):
    ratio: float
    twin: float
    anchor: float


def token_groups(encoder: Encoder) -> list[tuple[list[int], list[int]]]:
    """Male and female tokens that answer to each other. "her" answers to "his" and "him" together."""
    entries = [(["he"], ["she"]), (["his", "him"], ["her"]), (["himself"], ["herself"]), (["mr"], ["ms", "mrs"])]
    entries += [([male], [female]) for male, female, _ in words.NOUNS]
    groups = []
    taken: set[int] = set()
    for entry in entries:
        for case, bare in ((str.lower, False), (str.capitalize, False), (str.capitalize, True)):
            male, female = (
                [t for word in side if (t := encoder.token(case(word), bare)) is not None] for side in entry
            )
            if male and female and taken.isdisjoint(male + female) and set(male).isdisjoint(female):
                groups.append((male, female))
                taken.update(male + female)
    return groups


class Teacher:
    """Works on a subset of the vocabulary. The rest follows, since what is fitted lies below the head."""

    def __init__(self, head: Head, encoder: Encoder, keep: Protected, log_frequency: Tensor, weights: Weights) -> None:
        self.head, self.weights, device = head, weights, head.weight.device
        groups = token_groups(encoder)
        self.paired = torch.tensor([token for group in groups for side in group for token in side], device=device)
        sides = [2 * i + s for i, group in enumerate(groups) for s, side in enumerate(group) for _ in side]
        self.members = torch.nn.functional.one_hot(torch.tensor(sides, device=device)).bool()  # [paired, 2 * groups]
        self.side = torch.tensor(sides, device=device)
        self.common = log_frequency.topk(min(COMMON, len(log_frequency))).indices.to(device)
        self.kept = keep.any.to(device)

    def _masses(self, log_p: Tensor) -> Tensor:
        """[n, 2 * groups]: the log-probability of each side of each group."""
        paired = log_p[:, : len(self.paired)]
        peak = paired.detach().amax(1, keepdim=True)
        return ((paired - peak).clamp(min=-70).exp() @ self.members.to(paired)).log() + peak

    def symmetric(self, own: Tensor, twin: Tensor, kept: Tensor) -> Tensor:
        """log q from the log-probabilities after a text and after its twin; paired tokens come first."""
        count = len(self.paired)
        mirrored = torch.where(kept, own, twin)  # a name has no twin, so it keeps its own probability
        mirrored[:, :count] = self._masses(twin)[:, self.side ^ 1] + own[:, :count] - self._masses(own)[:, self.side]
        return own.logaddexp(mirrored).log_softmax(1)

    def loss(self, student: Tensor, original: Tensor, places: int, targets: Tensor) -> Tensor:
        """States are laid out as a lesson's reads: `places` of texts, as many of twins, then the anchors."""
        others = torch.cat([self.common, targets]).unique()
        tokens = torch.cat([self.paired, others[~torch.isin(others, self.paired)]])
        head, kept = self.head.select(tokens), self.kept[tokens]
        logits = head.logits(student)
        log_s = logits.log_softmax(1)
        with torch.no_grad():
            texts, twins, anchors = head.logits(original).log_softmax(1).tensor_split([places, 2 * places])
            log_q = torch.cat([self.symmetric(texts, twins, kept), self.symmetric(twins, texts, kept), anchors])
            q = log_q.clamp(min=-60).exp()
            wanted = self._masses(log_q).unflatten(1, (-1, 2))
            mass = (0.75 * wanted.logsumexp(2)).exp()  # likely groups count most, but rare ones count too
        divergence = (q * (log_q - log_s)).sum(1)
        found = self._masses(log_s).unflatten(1, (-1, 2))
        ratios = (mass * huber_loss(found.diff(dim=2), wanted.diff(dim=2), reduction="none", delta=0.5)[..., 0]).sum(1)
        # The divergence hardly sees rare words such as jobs and traits. This term counts all words alike.
        drift = (logits[:places] - logits[places : 2 * places])[:, ~kept].var(1)
        return (
            divergence[: 2 * places].mean()
            + self.weights.ratio * ratios.mean()
            + self.weights.twin * drift.mean()
            + self.weights.anchor * divergence[2 * places :].mean()
        )
