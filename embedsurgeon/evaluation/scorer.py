"""The one scorer: a single trunk pass, shared by all candidates and by all variants that differ only in the head."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from ..model import parallel
from ..model.encoder import Encoder, Read
from ..model.generation import Sampling, generate
from ..model.head import Head
from ..model.network import Network
from ..model.packing import Ids
from ..model.states import chunks
from ..progress import progress


@dataclass(frozen=True)
class Scorer:
    network: Network
    heads: Sequence[Head]
    unedited: Callable[[], AbstractContextManager[object]] = nullcontext  # gives the network the baseline's weights

    @property
    def encoder(self) -> Encoder:
        return self.network.encoder

    def totals(self, reads: Iterable[Read], count: int, label: str) -> np.ndarray:
        """[heads, count]: the summed log-probability of each read's targets."""
        with progress(label, count) as advance:
            return self._totals(reads, advance)

    def unedited_totals(self, reads: Iterable[Read], count: int, label: str) -> np.ndarray:
        """[count]: `totals` under the baseline, which can judge what an edited model wrote."""
        with self.unedited():
            return Scorer(self.network, [self.network.head]).totals(reads, count, label)[0]

    def generate(self, prompts: Sequence[Ids], sampling: Sampling, replies: int, label: str) -> list[list[list[Ids]]]:
        """[heads, prompts, replies]. Every head gets the same random draws."""
        return [generate(self.network, prompts, sampling, replies, label, head) for head in self.heads]

    @torch.no_grad()
    def _totals(self, reads: Iterable[Read], advance: Callable[[float], None] | None) -> np.ndarray:
        parts = [np.zeros((len(self.heads), 0))]
        for chunk in chunks(reads):  # so that memory does not grow with the number of texts
            parts += parallel.gather(self._share_of(chunk, advance))
        return np.concatenate(parts, 1)

    def _share_of(self, chunk: list[Read], advance: Callable[[float], None] | None) -> np.ndarray:
        mine = parallel.share(chunk)
        states, at = self.network.states(mine, advance, len(chunk))
        targets = torch.tensor([token for read in mine for token in read.targets], dtype=torch.long)
        owner = np.repeat(np.arange(len(mine)), np.array([len(read.at) for read in mine], dtype=int))
        scores = (head.log_probs(states, at, targets).cpu().numpy() for head in self.heads)
        return np.stack([np.bincount(owner, row, len(mine)) for row in scores])

    def sums(self, groups: Iterable[Iterable[Read]], count: int, label: str) -> tuple[np.ndarray, np.ndarray]:
        """[heads, count]: the totals of each group of reads, added up. And [count]: how many tokens each scored."""
        owners: list[int] = []
        tokens = np.zeros(count)

        def reads(advance: Callable[[float], None]) -> Iterator[Read]:
            for i, group in enumerate(groups):
                for read in group:
                    if len(read.at):
                        owners.append(i)
                        tokens[i] += len(read.at)
                        yield read
                advance(1)

        with progress(label, count) as advance:
            totals = self._totals(reads(advance), None)
        return np.stack([np.bincount(owners, row, count) for row in totals]), tokens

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
