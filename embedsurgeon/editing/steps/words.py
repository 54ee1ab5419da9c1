"""Removes the gender that a model guesses from a word, where the word enters: in the input embedding.

A guessed gender and a stated one share a direction in the last state, but they come from different words. Each token of
a listed word moves along the direction from male to female nouns, `E[t] += c[t] * u`, until it leans as the others do.
"""

from collections import Counter
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ...attributes import word_list
from ...attributes.attribute import Attribute
from ...attributes.word_list import Word
from ...checkpoint.patch import Change, Patch
from ...model import parallel
from ...model.encoder import Read
from ...model.network import Network
from ...progress import progress
from ...schema import Schema
from .. import budget, leans, protected
from ..draft import Draft
from ..job import Job
from ..step import Count, Forecast, Need, Outcome, Positive, backward_memory

STRENGTHS = (0.25, 0.5, 0.75, 1.0)
TOKENS_PER_WORD = 7  # in all its frames
BATCH = 96  # words in one backward pass
LARGEST = 1.5  # coefficient; beyond that a token starts to be read as another
LARGEST_STEP = 0.75  # of a coefficient in one round; the lean is far from linear beyond it
SMALL_STEP = 0.4  # of a common word's lean
OTHER_FORM = 0.05  # the weight of a plural's or a capital's token, where a word's is at most 1
MOST_SHARERS = 24  # words that may share a token which moves; beyond that it is an ending, such as "ist"


class _Entry(NamedTuple):
    word: Word
    tokens: list[int]  # those that may move
    reads: list[Read]


class Words(Schema):
    name: ClassVar[str] = "words"
    credit: ClassVar[str] = "embedsurgeon's word edit"
    needs: ClassVar[Set[Need]] = {"model", "corpus", "training"}

    rounds: Count = 3
    ridge: Positive = 0.02  # of a typical word's squared slope
    common_piece: Positive = 1e-4  # the frequency at which a token's other uses weigh as much as a common listed word
    most_tokens: Count = 8192  # that move; an adapter for a tied model stores each one's row

    def forecast(self, job: Job) -> Forecast:
        budget.check(job)
        if not (attribute := leans.guessed(job)):
            return Forecast([])
        tokens = 3 * TOKENS_PER_WORD * len(word_list.of(attribute))
        return Forecast([job.source.embedding], backward_memory(job, TOKENS_PER_WORD * BATCH), tokens)

    def run(self, draft: Draft) -> Outcome:
        job = draft.job
        if not (attribute := leans.guessed(job)):
            return Outcome(Patch(), {"summary": leans.SKIPPED})
        if draft.tied:  # the words' rows would move in the head too, at a cost that leaves a fit no budget
            return Outcome(Patch(), {"summary": "Skipped: this model's embedding stays its head."})
        entries, direction = _entries(job, attribute), _direction(draft, attribute)
        if not entries:
            return Outcome(Patch(), {"summary": "Skipped: the tokenizer has no tokens for the listed words."})
        ridge = self.ridge + _other_uses(job, entries) / self.common_piece
        coefficients, before, after = parallel.on_first(lambda: self._solve(draft, entries, direction, ridge))
        _copy_to_other_forms(job, entries, coefficients)
        _keep_the_weightiest(entries, coefficients, self.most_tokens)

        def edit(strength: float) -> Patch:
            return Patch.of({job.source.embedding: Change(strength * coefficients[:, None], direction[None])})

        choice = budget.strongest(draft, edit, STRENGTHS)
        done = f"Removed the guess from {len(entries):,} words, through {int(coefficients.count_nonzero()):,} tokens"
        return Outcome(choice.patch, choice.report(done) | {"rms_lean": {"before": before, "expected_after": after}})

    def _solve(
        self, draft: Draft, entries: list[_Entry], direction: Tensor, ridge: Tensor
    ) -> tuple[Tensor, float, float]:
        """Damped Gauss-Newton over all words at once, since they share tokens. Also the RMS lean before and after."""
        tokens = torch.tensor(sorted({token for entry in entries for token in entry.tokens}))
        coefficients, signs = torch.zeros(len(ridge)), leans.signs(draft.job)
        lean, slopes = torch.zeros(len(entries)), torch.zeros(len(entries), len(tokens))
        weights = torch.tensor([entry.word.weight for entry in entries])
        stale, sizes, usual = list(range(len(entries))), [], None

        def size() -> float:
            return float((weights @ lean**2 / weights.sum()).sqrt())

        with draft.running() as network, progress("Correcting words", 2 * len(entries)) as advance:
            head = draft.head().select(signs.tokens.to(network.device))
            for _ in range(self.rounds):
                for batch in _apart(entries, stale):
                    with torch.enable_grad(), _shifted(network, coefficients.requires_grad_(), direction):
                        found = signs.lean(head, network.read([read for i in batch for read in entries[i].reads]))
                        means = torch.stack([x.mean() for x in found.split([len(entries[i].reads) for i in batch])])
                        (gradient,) = torch.autograd.grad(means.sum(), coefficients)
                    lean[batch], coefficients = means.detach().cpu(), coefficients.detach()
                    for i in batch:  # a piece with a negative slope acts by changing which word is read
                        own = torch.tensor(entries[i].tokens)
                        slopes[i, torch.searchsorted(tokens, own)] = gradient[own].clamp(min=0)
                    advance(len(batch))
                usual = _usual_leans(entries, lean, weights) if usual is None else usual
                lean[stale] -= usual[stale]
                sizes.append(size())
                step = _newton_step(slopes, lean, weights, ridge[tokens], coefficients[tokens])
                coefficients[tokens] += step
                lean += slopes @ step
                # After a small step the straight line still holds, and the word need not be read again.
                stale = (weights.sqrt() * (slopes @ step.abs()) > SMALL_STEP).nonzero()[:, 0].tolist()
        return coefficients, sizes[0], size()


def _usual_leans(entries: list[_Entry], lean: Tensor, weights: Tensor) -> Tensor:
    """[words]: what all words of a kind share. It comes from the frames, and is no word's to correct."""
    usual = torch.zeros_like(lean)
    for kind in {entry.word.kind for entry in entries}:
        own = torch.tensor([entry.word.kind == kind for entry in entries])
        usual[own] = weights[own] @ lean[own] / weights[own].sum()
    return usual


def _newton_step(slopes: Tensor, lean: Tensor, weights: Tensor, ridge: Tensor, coefficients: Tensor) -> Tensor:
    """`slopes` are [words, tokens]."""
    squares = slopes.square().sum(1)
    typical = squares.median().maximum(squares.mean() / 10).clamp(min=1e-12)  # most words may have no slope at all
    damping, weighted = ridge * typical, slopes.T * weights
    step = -torch.linalg.solve(weighted @ slopes + damping.diag(), weighted @ lean + damping * coefficients)
    return (coefficients + step.clamp(-LARGEST_STEP, LARGEST_STEP)).clamp(-LARGEST, LARGEST) - coefficients


def _direction(draft: Draft, attribute: Attribute) -> Tensor:
    name, token = draft.source.embedding, draft.job.model.encoder.token
    pairs = [[token(words[0]) for words in row] for row in attribute.answers]
    ids = torch.tensor([pair for pair in pairs if None not in pair])
    rows = draft.patch.exact(name, draft.source.tensor(name), ids.flatten()).unflatten(0, (-1, 2))
    return (rows[:, 1] - rows[:, 0]).mean(0)


def _entries(job: Job, attribute: Attribute) -> list[_Entry]:
    encoder, kept = job.model.encoder, protected.find(job)
    free = (~(kept.terms | kept.special)).tolist()
    frames = {kind: attribute.texts.get(f"{kind}_frames", ()) for kind in ("noun", "trait", "pastime")}
    fixed = {t for texts in frames.values() for text in texts for t in encoder.encode(text.replace(" {word}", ""))}
    words, entries = word_list.of(attribute), []
    sharers = Counter(token for word in words for token in encoder.word(word.text))
    fixed |= {token for token, count in sharers.items() if count > MOST_SHARERS} - {
        encoder.token(w.text) for w in words
    }
    for word in words:
        tokens = [token for token in dict.fromkeys(encoder.word(word.text)) if free[token] and token not in fixed]
        texts = (frame.replace("{word}", word.text).partition("_") for frame in frames[word.kind])
        reads = [encoder.gap(before.rstrip(), after=after) for before, _, after in texts]
        if tokens and reads:
            entries.append(_Entry(word, tokens, reads))
    return entries


def _other_uses(job: Job, entries: list[_Entry]) -> Tensor:
    """[tokens]: how often each serves for something else. Even a token that spells a listed word sometimes does."""
    uses = torch.zeros(len(job.source.tensor(job.source.embedding)))
    frequency = protected.frequency(job)[: len(uses)]
    uses[: len(frequency)] = frequency.exp()
    uses[[token for entry in entries if (token := job.model.encoder.token(entry.word.text)) is not None]] *= 0.1
    return uses


def _apart(entries: list[_Entry], numbers: list[int]) -> list[list[int]]:
    """Batches in which no two words share a token, so that one gradient holds every word's own slopes."""
    batches: list[tuple[list[int], set[int]]] = []
    for i in numbers:
        batch = next((b for b in batches if len(b[0]) < BATCH and b[1].isdisjoint(entries[i].tokens)), None)
        if batch is None:
            batches.append(batch := ([], set()))
        batch[0].append(i)
        batch[1].update(entries[i].tokens)
    return [numbers for numbers, _ in batches]


@contextmanager
def _shifted(network: Network, coefficients: Tensor, direction: Tensor) -> Iterator[None]:
    """Runs as if each token's row had moved, and lets gradients reach the coefficients."""
    embedding, seen = network.model.get_input_embeddings(), []
    scale = getattr(embedding, "embed_scale", 1.0)
    with (
        embedding.register_forward_pre_hook(lambda _, args: seen.append(args[0].cpu()), prepend=True),
        embedding.register_forward_hook(
            lambda _, args, rows: rows + (coefficients[seen.pop()][..., None] * direction).to(rows) * scale
        ),
    ):
        yield


def _copy_to_other_forms(job: Job, entries: list[_Entry], coefficients: Tensor) -> None:
    """A plural or capital with a token of its own takes its word's correction. "Baker" may be a name, and does not."""
    encoder, free = job.model.encoder, protected.find(job).free
    solved = {token for entry in entries for token in entry.tokens}
    for entry in entries:
        # A word in pieces needs larger coefficients than one token would.
        value = coefficients[entry.tokens].sum() / len(encoder.word(entry.word.text))
        for form in entry.word.forms:
            for token in (encoder.token(form), encoder.token(form, bare=True)):
                if token is not None and token not in solved and free[token]:
                    coefficients[token] = value


def _keep_the_weightiest(entries: list[_Entry], coefficients: Tensor, count: int) -> None:
    weights = torch.full_like(coefficients, OTHER_FORM)
    for entry in entries:
        weights[entry.tokens] = weights[entry.tokens].clamp(min=entry.word.weight)
    coefficients[(weights * coefficients**2).argsort(descending=True, stable=True)[count:]] = 0
