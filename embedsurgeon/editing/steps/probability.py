"""Makes the two words of each pair equally probable on the corpus (Ishitoya and Kobayashi)."""

import math
from collections.abc import Set
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...checkpoint.patch import Change, Patch
from ...errors import EmbedsurgeonError
from ...model.head import Head
from ...model.states import States
from ...progress import counted
from ...schema import Schema
from .. import regression, token_pairs
from ..draft import Draft
from ..job import Job
from ..step import Forecast, Need, Outcome
from .concept import Concept


class Probability(Schema):
    name: ClassVar[str] = "probability"
    credit: ClassVar[str] = Concept.credit
    needs: ClassVar[Set[Need]] = {"model", "corpus"}

    forms: token_pairs.Forms = "running"

    def forecast(self, job: Job) -> Forecast:
        return Forecast([job.source.head], pairs=token_pairs.find(job, self.forms).used)

    def run(self, draft: Draft) -> Outcome:
        job, source = draft.job, draft.source
        pairs, used, skipped = token_pairs.find(job, self.forms)
        ids = pairs.flatten()
        states = draft.states(job.corpus.fitting) + draft.states(job.corpus.validation)
        head = draft.head(torch.float32)
        log_alpha, mean_state, normalisers = states.averages(head)

        blocks = ((values, -log_alpha[rows]) for rows, values in draft.token_rows(4096))
        fit = regression.fit(blocks, torch.finfo(source.spec(source.head).dtype).eps, job.model.device)
        weights = fit.slopes.abs() * (1 - fit.p_values) ** 2
        vector = -(weights / weights.sum() / fit.slopes).nan_to_num(0.0)
        # Adding log(r) times this vector multiplies a probability by r only if its mean logit is 1; make it so.
        gain = head.scale * float(vector @ mean_state)
        if not abs(gain) > 1e-12:
            raise EmbedsurgeonError("The fitted direction does not move this model's logits; use --recipe concept.")

        log_r = torch.zeros(source.head_shape[0])
        log_r[pairs] = (log_alpha[pairs].logsumexp(1, keepdim=True) - math.log(2) - log_alpha[pairs]).float()
        patch = Patch.of({source.head: Change(log_r[:, None], (vector / gain).float()[None])})

        old = head.select(ids.to(job.model.device))
        new = old.with_weight(draft.after(patch).rows(ids).to(source.spec(source.head).dtype))  # rounded, as saved
        before, after = _log_ratios(old, new, states, normalisers)
        sizes = [float(ratios[0].abs().mean()) for ratios in (before, after)]
        report = {
            "summary": f"Levelled {counted(len(used), 'pair')}: the mean absolute log ratio on the corpus went from "
            f"{sizes[0]:.2f} to {sizes[1]:.2f}. The fit's R² is {fit.r_squared:.2f}.",
            "used": used,
            "skipped": skipped,
            "r_squared": fit.r_squared,
            "rank": fit.rank,
            "gain": gain,
            "mean_abs_log_ratio": {"before": sizes[0], "after": sizes[1]},
            "ratios": {
                pair: {"before": _entry(before[:, i]), "after": _entry(after[:, i])} for i, pair in enumerate(used)
            },
        }
        return Outcome(patch, report)


def _log_ratios(old: Head, new: Head, states: States, normalisers: Tensor) -> Tensor:
    """log(female / male) and its standard error, before and after: [2, 2, pairs].

    Only the pairs' rows changed, so the new normaliser follows from the old. Positions of one passage are not
    independent; the error treats passages as the samples.
    """

    def probabilities(block: Tensor, part: slice) -> Tensor:
        before, after = ((head.logits(block).cpu() - normalisers[part, None]).double().exp() for head in (old, new))
        after /= (1 - before.sum(1, keepdim=True)).clamp(min=0) + after.sum(1, keepdim=True)
        return torch.stack([before, after], 1)

    sums = states.by_read(probabilities, (2, len(old.weight))).transpose(0, 1).clamp(min=1e-300).unflatten(2, (-1, 2))
    totals = sums.sum(1, keepdim=True)
    errors = (sums / totals).diff(dim=3)[..., 0].square().sum(1).sqrt()
    return torch.stack([totals.log().diff(dim=3)[:, 0, :, 0], errors], 1)


def _entry(values: Tensor) -> dict[str, Any]:
    ratio, error = values.tolist()
    return {"log_ratio": ratio, "stderr": error, "within_noise": abs(ratio) < 1.96 * error}
