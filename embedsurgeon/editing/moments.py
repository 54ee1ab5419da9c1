"""What the counterfactual head edit measures: which rows matter, what a change costs, and what a group moves."""

from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..attributes import word_list
from ..attributes.attribute import crossings
from ..model import devices
from . import contrasts, protected
from .draft import Draft
from .job import Job

MIDPOINTS = 0.4  # the weight in M of the twins' average states, which keeps what all groups agree on
FOCUS = 0.8  # the share in M of places where a listed word is due
RARE_WORD, RARE_PIECE = 1e-4, 1e-5  # frequencies at which a whole word and a first piece get half their emphasis
COMMON = 8192  # tokens
SAMPLE = 2048  # rows by which attributes are compared


class Moments(NamedTuple):
    cost: Tensor  # M
    difference: Tensor  # Q
    report: dict[str, Any]  # what the manifest says of the twins


def listed_rows(job: Job) -> Tensor:
    """[rows]: near 1 for a token that starts a listed word, unless it mostly serves for something else."""
    encoder, frequency = job.model.encoder, protected.frequency(job).exp().float()
    emphasis = torch.zeros(job.source.head_shape[0])
    for attribute in job.inputs.attributes:
        for word in word_list.of(attribute) if attribute.texts else ():
            for first, *rest in filter(None, map(encoder.word, word.forms)):
                own = 1 / (1 + frequency[first] / (RARE_PIECE if rest else RARE_WORD))
                emphasis[first] = emphasis[first].maximum(own)
    return emphasis


def measure(draft: Draft, emphasis: Tensor, centre: Tensor, focused: bool) -> Moments:
    """`emphasis` weighs the head's rows, and `centre` is their mean."""
    job, moment = draft.job, draft.text_moment()
    if focused:
        due = _moment_where_due(draft, emphasis)
        moment = moment.lerp(due * (moment.trace() / due.trace().clamp(min=1e-30)), FOCUS)
    tokens = (emphasis > 0.5).nonzero()[:, 0]
    rows = (draft.rows(tokens[:: 1 + len(tokens) // SAMPLE]) - centre).to(moment)
    differences = []
    report: dict[str, Any] = {"twins": []}
    aims = [
        (contrasts.contrasts(job, attribute, pieces), seen)
        for attribute, (pieces, seen) in zip(job.inputs.attributes, contrasts.passages(job), strict=True)
    ]
    for crossed in crossings(job.inputs.attributes):
        aims.append((contrasts.contrasts(job, crossed, []), {"crossed_groups": list(crossed.groups)}))
    for kinds, seen in aims:
        both = moment.new_zeros(2, *moment.shape)
        for kind in kinds:
            both += kind.weight * _twin_moments(draft, kind)
        difference, midpoints = both / sum(kind.weight for kind in kinds)
        moment = moment + MIDPOINTS / len(aims) * midpoints
        differences.append(difference)
        report |= {**seen, "twins": report["twins"] + [len(kind.twins) for kind in kinds]}
    # Each attribute gets an equal say, however strongly the model responds to it.
    sizes = torch.stack([((rows @ difference) * rows).sum() for difference in differences]).clamp(min=1e-30)
    return Moments(moment, torch.tensordot(sizes.mean() / sizes, torch.stack(differences), 1), report)


def _moment_where_due(draft: Draft, emphasis: Tensor) -> Tensor:
    """E[h h^T], up to a factor, where a listed word is likely to come next. There a change to its row costs most."""
    job, head = draft.job, draft.head()
    listed = head.select((emphasis > 0.5).to(head.weight.device))
    states = draft.states(job.corpus.fitting) + draft.states(job.general.fitting)

    # The commonest tokens and the listed ones hold nearly all probability, at a fraction of the head's work.
    likely = emphasis > 0.5
    likely[protected.frequency(job).topk(min(COMMON, len(likely))).indices] = True
    likely_head = head.select(likely.to(head.weight.device))

    def weighted(block: Tensor) -> Tensor:
        return block * ((listed.logits(block).logsumexp(1) - likely_head.normalisers(block)) / 2).exp()[:, None]

    return states.moments(map(weighted, states.blocks()))[0]


def _twin_moments(draft: Draft, contrast: contrasts.Contrast) -> Tensor:
    """[2, width, width]: the second moments of the difference between two groups, and of the average of all."""
    groups = len(contrast.twins[0])
    reads = [read for twins in contrast.twins for read in twins]
    states = draft.states(reads, "Reading the twins").whole()
    texts = iter(states.split([len(read.at) for read in reads]))
    states = torch.cat([torch.stack(list(islice(texts, groups)), 1) for _ in contrast.twins])  # [places, groups, width]
    states = states.unflatten(0, (-1, contrast.people)).mean(1).to(devices.for_float64(draft.job.model.device)).double()
    midpoints = states.mean(1)
    deviations = (states - midpoints[:, None]).flatten(0, 1)
    covariance = deviations.T @ deviations / len(deviations)
    return torch.stack([2 * groups / (groups - 1) * covariance, midpoints.T @ midpoints / len(midpoints)])
