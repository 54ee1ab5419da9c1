"""SentenceDebias, INLP and LEACE on final states, folded into the head.

All three learn from the gender-swapped twins that `counterfactual` learns from. Each acts about the mean state, which
needs a bias in the head: they keep it here, although a saved checkpoint of these models could not.
"""

import dataclasses
import random
from itertools import islice

import torch
from concept_erasure import LeaceEraser
from sklearn.linear_model import LogisticRegression

from embedsurgeon.attributes import rewrite
from embedsurgeon.editing import texts

INLP_ROUNDS = 10


def twin_states(job):
    """Male and female final states, place for place."""
    encoder, rng = job.model.encoder, random.Random(0)
    male = [text for kind in ("leading", "gendered") for text in islice(texts.sentences(kind, rng), 192)]
    for ids in job.corpus.windows[: job.cut]:
        text = encoder.decode(ids[:56])
        words = set(rewrite.WORD.findall(text.lower()))
        if bool(words & {"he", "his", "him"}) != bool(words & {"she", "her"}):
            male.append(rewrite.swap(text) if words & {"she", "her"} else text)
    pairs = [texts.twin_reads(encoder, (text, texts.swap_with_names(text)), encoder.start, rng) for text in male]
    return [job.model.network.read([pair[side] for pair in pairs if pair]).double().cpu() for side in (0, 1)]


def heads(job):
    male, female = twin_states(job)
    states, labels = torch.cat([male, female]), (torch.arange(2 * len(male)) >= len(male)).double()
    mean, identity = states.mean(0), torch.eye(states.shape[1]).double()
    axis = torch.linalg.svd(female - male, full_matrices=False).Vh[0]
    nullspace = identity
    for _ in range(INLP_ROUNDS):
        normal = torch.tensor(LogisticRegression(max_iter=300).fit((states - mean) @ nullspace, labels).coef_[0])
        nullspace = nullspace - torch.outer(normal, normal) / (normal @ normal)
    maps = {
        "SentenceDebias": identity - torch.outer(axis, axis),
        "INLP": nullspace,
        "LEACE": LeaceEraser.fit(states, labels).P,
    }
    head = job.model.network.head
    weight = head.weight.cpu().double()

    def folded(matrix):  # h -> mean + matrix (h - mean)
        bias = (weight @ (mean - matrix @ mean)).to(head.weight) + (0 if head.bias is None else head.bias)
        return dataclasses.replace(head, weight=(weight @ matrix).to(head.weight), bias=bias)

    return {name: folded(matrix) for name, matrix in maps.items()}
