"""LEACE, SentenceDebias and INLP on final states, folded into the head: a step that quality.py adds as a baseline.

All three learn from the twins that `counterfactual` learns from, for any number of groups, and edit every row. Each
acts about the mean state, which would take a bias that most heads lack. A linear function of the erased state that is
nearly 1 everywhere stands in for that constant, so the erasure stays exact and a checkpoint could hold it.
"""

from collections.abc import Set
from typing import ClassVar, Literal

import torch

from embedsurgeon.checkpoint.patch import Change, Patch
from embedsurgeon.editing import contrasts
from embedsurgeon.editing.step import Forecast, Need, Outcome
from embedsurgeon.schema import Schema

INLP_ROUNDS = 10


def twin_states(draft):
    """For each attribute, [groups, places, width]."""
    for attribute, (pieces, _) in zip(draft.job.inputs.attributes, contrasts.passages(draft.job), strict=True):
        kinds = contrasts.contrasts(draft.job, attribute, pieces)
        read = [[draft.states(reads, "Reading the twins") for reads in zip(*kind.twins, strict=True)] for kind in kinds]
        groups = zip(*read, strict=True)
        yield torch.stack([torch.cat([block.cpu() for each in group for block in each.blocks()]) for group in groups])


# Each method returns `left` [width, rank] and `right` [rank, width]: a centred state h loses `left @ right @ h`.


def leace(twins):
    from concept_erasure import LeaceEraser

    # One centred indicator a group, which is zero on the other attributes' texts.
    labels = [(torch.eye(len(each)) - 1 / len(each)).repeat_interleave(each.shape[1], 0) for each in twins]
    states = torch.cat([each.flatten(0, 1) for each in twins]).double()
    eraser = LeaceEraser.fit(states, torch.block_diag(*labels).double())
    return eraser.proj_left, eraser.proj_right


def _projection(directions):
    _, sizes, axes = torch.linalg.svd(torch.cat(directions).double(), full_matrices=False)
    axes = axes[sizes > 1e-4 * sizes[0]]
    return axes.T, axes


def sentence_debias(twins):
    spreads = [(each - each.mean(0)).flatten(0, 1).double() for each in twins]
    axes = [torch.linalg.eigh(spread.T @ spread).eigenvectors.T for spread in spreads]
    return _projection([found[1 - len(each) :] for found, each in zip(axes, twins, strict=True)])


def inlp(twins):
    from sklearn.linear_model import LogisticRegression

    normals = []
    for each in twins:
        states, labels = each.flatten(0, 1).double(), torch.arange(len(each)).repeat_interleave(each.shape[1])
        for _ in range(INLP_ROUNDS):
            normals.append(torch.tensor(LogisticRegression(max_iter=300).fit(states - states.mean(0), labels).coef_))
            left, right = _projection(normals)
            states = states - states @ right.T @ left.T
    return _projection(normals)


METHODS = {"LEACE": leace, "SentenceDebias": sentence_debias, "INLP": inlp}


class Eraser(Schema):
    name: ClassVar[str] = "eraser"
    credit: ClassVar[str] = "Belrose et al. (2023), Liang et al. (2020) or Ravfogel et al. (2020)"
    needs: ClassVar[Set[Need]] = {"model", "corpus"}

    method: Literal["LEACE", "SentenceDebias", "INLP"]

    def forecast(self, job):
        return Forecast([job.source.head])

    def run(self, draft):
        twins = list(twin_states(draft))
        left, right = METHODS[self.method](twins)
        states = torch.cat([each.flatten(0, 1) for each in twins]).double()
        erasure = torch.eye(len(left)) - left @ right
        moment, mean = erasure @ (states.T @ states / len(states)) @ erasure.T, states.mean(0)
        one = erasure.T @ torch.linalg.pinv(moment, rtol=1e-10, hermitian=True) @ erasure @ mean
        lost = torch.cat([rows @ left.float() for _, rows in draft.token_rows()])
        lost = torch.nn.functional.pad(lost, (0, 0, 0, draft.source.head_shape[0] - len(lost)))
        change = Change(-lost, (right - torch.outer(right @ mean, one)).float())
        error = float((states @ one - 1).square().mean().sqrt())
        summary = f"Applied {self.method}; its constant is met to within {error:.1%} (RMS)."
        return Outcome(Patch.of({draft.source.head: change}), {"summary": summary})
