"""Ordinary least squares over a whole vocabulary, by way of an equivalent square system."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from statsmodels.regression.linear_model import OLS, OLSResults
from torch import Tensor

from ..errors import EmbedsurgeonError
from ..model import devices
from ..model.kernels import linear


class Fit(NamedTuple):
    slopes: Tensor
    p_values: Tensor
    r_squared: float
    rank: int  # without the intercept


def fit(blocks: Iterable[tuple[Tensor, Tensor]], precision: float, device: torch.device) -> Fit:
    """Fits `y ~ X @ slopes + intercept` from blocks (X, y). `precision` is the relative rounding error of X.

    A direction in which X varies no more than its rounding, such as one that was projected out, is dropped.
    """
    wide = devices.for_float64(device)
    # On a CPU float32 products are four times as quick, and their error is far below a bfloat16 head's own rounding.
    dtype = torch.float32 if wide.type == "cpu" and precision >= torch.finfo(torch.bfloat16).eps else torch.float64
    gram = shift = None
    for x, y in blocks:
        rows = torch.cat([x.to(wide, dtype), y.to(wide, dtype)[:, None], x.new_ones(len(x), 1).to(wide, dtype)], 1)
        if gram is None or shift is None:
            shift = rows[:, :-1].mean(0)  # near the true mean, so that centring afterwards cancels no digits
            gram = torch.zeros(len(shift) + 1, len(shift) + 1, dtype=torch.float64, device=wide)
        rows[:, :-1] -= shift
        columns, half = rows.T.contiguous(), len(gram) // 2  # the matrix is symmetric, so a quarter is left out
        gram[:half] += linear(columns[:half], columns)
        gram[half:, half:] += linear(columns[half:], columns[half:])
    assert gram is not None and shift is not None
    gram = gram.triu() + gram.triu(1).T
    count, sums = round(gram[-1, -1].item()), gram[-1, :-1]
    centred = gram[:-1, :-1] - torch.outer(sums, sums) / count
    xx, xy, yy = centred[:-1, :-1], centred[:-1, -1], centred[-1, -1]

    variances, axes = torch.linalg.eigh(xx)
    squares = xx.diagonal() + count * (shift + sums / count)[:-1] ** 2
    keep = variances > (squares @ axes**2 * precision**2 / 3).clamp(min=1e-12 * variances[-1].item())
    lengths, axes, rank = variances[keep].sqrt(), axes[:, keep], int(keep.sum())
    if count <= rank + 1 or not rank:
        raise EmbedsurgeonError("The model has too few tokens for its width to fit a regression; use --recipe concept.")

    # In its own axes the system is diagonal. One more row carries the residual.
    explained = (xy @ axes) / lengths
    residual = (yy - explained.square().sum()).clamp(min=0)
    design = np.vstack([np.diag(lengths.cpu().numpy()), np.zeros(rank)])
    model = OLS(np.append(explained.cpu().numpy(), residual.sqrt().item()), design, hasconst=False)
    model.rank, model.df_model, model.df_resid = rank, rank, count - rank - 1
    # `model.fit()` would decompose this diagonal matrix, which takes longer than all the rest.
    result = OLSResults(model, (explained / lengths).cpu().numpy(), np.diag(lengths.cpu().numpy() ** -2.0))
    test = result.t_test(axes.cpu().numpy())  # back in the head's coordinates
    return Fit(
        torch.from_numpy(test.effect), torch.from_numpy(test.pvalue).nan_to_num(1.0), float(result.rsquared), rank
    )
