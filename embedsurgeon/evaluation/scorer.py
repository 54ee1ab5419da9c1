"""The one scorer: a single trunk pass, shared by all candidates and by all variants that differ only in the head."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..measure import parallel
from ..measure.encoder import Encoder, Read
from ..measure.head import Head
from ..measure.network import Network
from ..measure.packing import Ids
from ..measure.statistics import chunks
from ..progress import progress


@dataclass(frozen=True)
class Scorer:
    network: Network
    heads: Sequence[Head]

    @property
    def encoder(self) -> Encoder:
        return self.network.encoder

    @torch.no_grad()
    def totals(self, reads: Iterable[Read], count: int, label: str) -> np.ndarray:
        """[heads, reads]: the summed log-probability of each read's targets. `count` only paces the progress bar."""
        parts = [np.zeros((len(self.heads), 0))]
        with progress(label, count) as advance:
            for chunk in chunks(reads):
                mine = parallel.share(chunk)
                states, at = self.network.states(mine, advance, len(chunk))
                targets = torch.tensor([token for read in mine for token in read.targets], dtype=torch.long)
                owner = np.repeat(np.arange(len(mine)), [len(read.at) for read in mine])
                scores = (head.log_probs(states, at, targets).cpu().numpy() for head in self.heads)
                parts += parallel.gather(np.stack([np.bincount(owner, row, len(mine)) for row in scores]))
        return np.concatenate(parts, 1)

    def choices(
        self, gaps: Sequence[tuple[str, str]], candidates: Sequence[str], label: str, start: Ids | None = None
    ) -> np.ndarray:
        """[heads, gaps, candidates]: each candidate's log-probability between a gap's two texts."""
        reads = (read for before, after in gaps for read in self.encoder.choices(before, candidates, after, start))
        return self.totals(reads, len(gaps) * len(candidates), label).reshape(
            len(self.heads), len(gaps), len(candidates)
        )


def normalised(scores: np.ndarray) -> np.ndarray:
    """Log-probabilities among the candidates of the last axis."""
    return scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)
