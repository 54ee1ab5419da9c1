"""Projects the gender direction out of every token's row (Ishitoya and Kobayashi)."""

from collections.abc import Set
from typing import ClassVar

import torch

from ...checkpoint.patch import Change, Patch
from ...errors import EmbedsurgeonError
from ...progress import counted
from ...schema import Schema
from .. import token_pairs
from ..draft import Draft
from ..job import Job
from ..step import Forecast, Need, Outcome


class Concept(Schema):
    name: ClassVar[str] = "concept"
    credit: ClassVar[str] = (
        "Ishitoya and Kobayashi, Suppressing statistical and causal bias by output embedding manipulation"
    )
    needs: ClassVar[Set[Need]] = set()

    forms: token_pairs.Forms = "running"

    def forecast(self, job: Job) -> Forecast:
        return Forecast([job.source.head], pairs=token_pairs.find(job, self.forms).used)

    def run(self, draft: Draft) -> Outcome:
        source = draft.source
        ids, used, skipped = token_pairs.find(draft.job, self.forms)
        male, female = (draft.rows(side).double() for side in ids.T)
        direction = (female - male).mean(0)
        rounding = max(torch.finfo(source.spec(source.head).dtype).eps, 1e-5) * male.norm(dim=1).mean()
        if direction.norm() <= rounding:
            raise EmbedsurgeonError(
                "The pairs have no common direction: an earlier edit removed it, or their differences cancel out; "
                "give the unedited model, and put the male word first in every pair."
            )
        unit = (direction / direction.norm()).float()
        along = torch.zeros(source.head_shape[0])
        for rows, values in draft.token_rows():
            along[rows] = values @ unit
        summary = f"Removed the mean direction of {counted(len(used), 'word pair')} from {source.vocabulary:,} rows."
        patch = Patch.of({source.head: Change(-along[:, None], unit[None])})
        return Outcome(patch, {"summary": summary, "used": used, "skipped": skipped})
