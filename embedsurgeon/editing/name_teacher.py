"""The loss on guessed first names. They have no twins, so only their sum for each group can be evened out."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from .leans import Signs
from .teacher import Teacher

WEIGHT = 4.0  # of a guessed name, where a guessed pronoun has 2


class NameTeacher:
    def __init__(self, teacher: Teacher, names: Signs) -> None:
        head = teacher.head
        self.names, self.weight = names, WEIGHT * teacher.weights.ratio
        self.rows, self.common = head.select(names.tokens.to(head.weight.device)), head.select(teacher.common)

    def loss(self, student: Tensor, original: Tensor, guesses: Sequence[bool]) -> Tensor:
        """States are laid out as for `Teacher.loss`. A guess counts by how likely a name is there."""
        at = torch.tensor(guesses).nonzero()[:, 0]
        named, other = (head.logits(original[at]).logsumexp(1) for head in (self.rows, self.common))
        lean = self.names.lean(self.rows, student[at])
        uneven = huber_loss(lean, torch.zeros_like(lean), reduction="none", delta=0.5)
        return self.weight * ((named - other).sigmoid() ** 0.75 @ uneven) / len(student)
