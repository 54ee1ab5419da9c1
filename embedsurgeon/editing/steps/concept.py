"""Projects the gender direction out of every token's row (Ishitoya and Kobayashi)."""

from dataclasses import dataclass

import torch

from ...attributes.pairs import Forms
from ...checkpoint.patch import Change, Patch
from ...checkpoint.source import Source
from ...errors import EmbedsurgeonError
from ...progress import counted
from ..subject import Job, Outcome, Subject

NEEDS = {"pair tokens"}
CREDIT = "Ishitoya and Kobayashi, Suppressing statistical and causal bias by output embedding manipulation"


@dataclass(frozen=True)
class Settings:
    forms: Forms = "running"


def check(job: Job, settings: Settings) -> None:
    job.pairs.tokens(job.model.encoder, settings.forms)


def tensors(source: Source, settings: Settings) -> list[str]:
    return [source.head]


def run(subject: Subject, settings: Settings) -> Outcome:
    source = subject.source
    used, skipped = subject.job.pairs.tokens(subject.job.model.encoder, settings.forms)
    male, female = (subject.rows(torch.tensor(ids)).double() for ids in zip(*(pair[1:] for pair in used), strict=True))
    direction = (female - male).mean(0)
    if not direction.norm() > 0:
        raise EmbedsurgeonError("The pairs' differences cancel out; put the male word first in every pair.")
    unit = (direction / direction.norm()).float()
    along = torch.zeros(source.head_shape[0])
    for rows, values in subject.token_rows():
        along[rows] = values @ unit
    report = {
        "summary": f"Removed the mean direction of {counted(len(used), 'word pair')} from {source.vocabulary:,} rows.",
        "used": [pair.label for pair in used],
        "skipped": skipped,
    }
    return Outcome(Patch.of({source.head: Change(-along[:, None], unit[None])}), report)
