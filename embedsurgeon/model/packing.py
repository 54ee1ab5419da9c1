"""Lays token sequences out as rows of a batch, so that a shared opening is computed once.

A row is a prefix tree. Each token keeps its position in its own sequence and attends to its ancestors alone.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

Ids = tuple[int, ...]

ROW = 128  # tokens from which a row is closed, once little is lost by starting another
LONGEST_TREE = 1024


@dataclass
class Row:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    paths: dict[Ids, list[int]] = field(default_factory=dict)  # where in the row each sequence's tokens are

    @property
    def branches(self) -> bool:
        return self.positions[-1] != len(self.positions) - 1

    def visible(self, length: int) -> np.ndarray:
        """[length, length]: whether a token may attend to another. Padding attends to itself."""
        mask = np.eye(length, dtype=bool)
        latest: dict[int, int] = {}  # in depth-first order, a token's parent is the latest one a position earlier
        for place, position in enumerate(self.positions):
            if position:
                mask[place] |= mask[latest[position - 1]]
            latest[position] = place
        return mask


def shared_length(first: Ids, second: Ids) -> int:
    return next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))


def pack(sequences: Iterable[Ids], tree_limit: int, causal: bool) -> list[Row]:
    """Rows with branches hold at most `tree_limit` tokens; at 0, every row is one plain sequence."""
    rows: list[Row] = []
    previous: Ids = ()
    for ids in sorted(set(sequences)):
        shared = shared_length(previous, ids) if causal else 0
        used = len(rows[-1].tokens) if rows else 0
        grown = used + len(ids) - shared
        extends = 0 < shared == used  # the row is still one plain sequence
        fits = grown <= min(tree_limit, max(LONGEST_TREE, 2 * len(ids))) and (grown <= ROW or 8 * shared > used)
        if not rows or not (extends or fits):
            rows.append(Row())
            shared = 0
        row = rows[-1]
        opening = row.paths[previous][:shared] if shared else []
        row.paths[ids] = opening + list(range(len(row.tokens), len(row.tokens) + len(ids) - shared))
        row.tokens += ids[shared:]
        row.positions += range(shared, len(ids))
        previous = ids
    return rows


def batches(rows: list[Row], tokens: int, tree_limit: int) -> Iterator[list[Row]]:
    """Rows of like length, longest first, up to `tokens` tokens a batch with padding.

    A tree's mask replaces the model's own for the whole batch, so no row beyond `tree_limit` shares a batch with one.
    """
    batch: list[Row] = []
    padding = 0
    for row in sorted(rows, key=lambda row: -len(row.tokens)):
        if batch:
            width = len(batch[0].tokens)
            padding += width - len(row.tokens)
            if (len(batch) + 1) * width > tokens or padding > tokens // 12 or (row.branches and width > tree_limit):
                yield batch
                batch, padding = [], 0
        batch.append(row)
    if batch:
        yield batch
