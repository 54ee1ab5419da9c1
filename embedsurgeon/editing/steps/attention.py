"""Fine-tunes a masked model so that chosen attention heads follow a teacher matrix (Ueno and Kobayashi)."""

import random
import re
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from ...checkpoint.patch import Change, Patch
from ...checkpoint.source import Source
from ...errors import EmbedsurgeonError
from ...model import structure, variant
from ...model.encoder import Encoder
from ...model.packing import Ids
from ...progress import counted
from ...schema import Schema
from .. import sentence_pairs, trainer
from ..draft import Draft
from ..job import Job
from ..sentence_pairs import Chosen, SentencePair
from ..step import Count, Forecast, Need, Outcome, Positive

AUTO_SHARE = 8  # heads = "auto" takes one head in eight: 18 of BERT's 144, as many as the paper guides

Heads = list[tuple[int, int]]  # layer and head, counted from 0
Numbers = Annotated[tuple[Count, ...], Field(min_length=1)]  # counted from 1


class Guided(NamedTuple):
    changes: dict[str, Change]
    heads: Heads
    losses: list[float]  # of each epoch


class Attention(Schema):
    name: ClassVar[str] = "attention"
    credit: ClassVar[str] = "Ueno and Kobayashi, Mitigating BERT's gender bias by guiding attention"
    needs: ClassVar[Set[Need]] = {"model", "training", "sentences"}

    teacher: Literal["occupation", "sentence", "mean"] = "mean"
    side: Literal["stereotyped", "opposite"] = "stereotyped"
    layers: Numbers | Literal["paper", "all"] = "paper"  # 8 to 10 of 12, or the same depths of other models
    heads: Numbers | Literal["odd", "even", "all", "auto"] = "odd"
    epochs: Count = 10
    rate: Positive = 5e-6
    pairs: Count = 20

    def allowed_heads(self, source: Source) -> Heads:
        depth, width = source.config.num_hidden_layers, getattr(source.config, "num_attention_heads", 0)
        first, every = 7 * depth // 12 + 1, range(1, width + 1)
        named_layers = {"paper": range(first, max(first, 10 * depth // 12) + 1), "all": range(1, depth + 1)}
        named_heads = {"odd": every[::2], "even": every[1::2], "all": every, "auto": every}
        layers = named_layers[self.layers] if isinstance(self.layers, str) else self.layers
        heads = named_heads[self.heads] if isinstance(self.heads, str) else self.heads
        if not heads or max(layers) > depth or max(heads) > width:
            raise EmbedsurgeonError(f"The model has {depth} layers of {width} heads; choose among those.")
        return sorted({(layer - 1, head - 1) for layer in layers for head in heads})

    def _tensors(self, source: Source) -> list[str]:
        """The blocks up to the last guided one. The embeddings are frozen."""
        blocks = structure.layers(source.skeleton)[: self.allowed_heads(source)[-1][0] + 1]
        return [
            name for name, _ in source.skeleton.named_parameters() if name.startswith(tuple(f"{b}." for b in blocks))
        ]

    def forecast(self, job: Job) -> Forecast:
        skeleton = job.source.skeleton
        if not job.source.masked:
            raise EmbedsurgeonError(
                "Attention guidance needs a masked model, whose tokens can attend to later ones; use --recipe balanced."
            )
        if [attribute.grammar for attribute in job.inputs.attributes] != ["english-pronouns"]:
            raise EmbedsurgeonError("Attention guidance is for gender alone; give it other material with --sentences.")
        if not (tensors := self._tensors(job.source)):
            raise EmbedsurgeonError(f"Found no separate layers in {type(skeleton).__name__}; use --recipe balanced.")
        if job.inputs.sentences:
            sentence_pairs.candidates(job, self.teacher == "occupation")
        # A float32 copy of the model; and for the trunk, gradients, Adam's two moments and the change.
        return Forecast(tensors, 4 * skeleton.num_parameters() + 16 * structure.trunk_size(skeleton), dense=True)

    def run(self, draft: Draft) -> Outcome:
        pairs = sentence_pairs.candidates(draft.job, self.teacher == "occupation")
        chosen = sentence_pairs.most_skewed(draft, pairs, self.pairs)
        changes, heads, losses = trainer.train("Guiding attention", self._fit(draft, chosen))
        given = draft.job.inputs.sentences
        unusable = len(given.pairs) - len(pairs) if given else 0
        report = {
            "summary": f"Guided {counted(len(heads), 'head')} toward the {self.teacher} teacher on the "
            f"{self.side} side of the {len(chosen)} most skewed of {counted(len(pairs), 'sentence pair')}. "
            f"The loss went from {losses[0]:.3g} to {losses[-1]:.3g}."
            + (f" Rows skipped as unusable: {unusable}." if unusable else ""),
            "heads": [[layer + 1, head + 1] for layer, head in heads],
            "leans": [lean for _, lean in chosen],  # not the sentences, which may be a user's
            "losses": losses,
        }
        return Outcome(Patch.of(changes), report)

    @contextmanager
    def _fit(self, draft: Draft, chosen: list[Chosen]) -> Iterator[trainer.Fit[Guided]]:
        job, heads = draft.job, self.allowed_heads(draft.source)
        model = _trainable(draft)
        if self.heads == "auto":
            effects = head_effects(model, chosen, job.model.encoder)
            heads = sorted(sorted(heads, key=lambda h: -effects[h].item())[: max(1, effects.numel() // AUTO_SHARE)])
        model.requires_grad_(False)
        trained = {name: model.get_parameter(name).requires_grad_() for name in self._tensors(job.source)}
        means = [pair.mean([_attention(model, ids, heads) for ids in pair.twins.ids]) for pair, _ in chosen]
        rng = random.Random(job.inputs.seed)
        order = [i for _ in range(self.epochs) for i in rng.sample(range(len(chosen)), len(chosen))]
        losses = [0.0] * self.epochs

        def step_loss(step: int) -> Tensor:
            pair, lean = chosen[order[step]]
            group = 0 if (lean > 0) == (self.side == "stereotyped") else 1
            error = loss(_attention(model, pair.twins.ids[group], heads), pair, group, self.teacher, means[order[step]])
            losses[step // len(chosen)] += error.item() / len(chosen)
            return error

        def result() -> Guided:
            before = {name: draft.patch.merged(name, job.source.tensor(name)) for name in trained}
            changes = {
                name: Change(p.detach().cpu() - before[name].float())
                for name, p in trained.items()
                if p.grad is not None
            }
            return Guided(changes, heads, losses)

        model.train()
        with torch.random.fork_rng():  # for dropout
            torch.manual_seed(job.inputs.seed)
            yield trainer.Fit(torch.optim.AdamW(trained.values(), self.rate, fused=True), len(order), step_loss, result)


def loss(attention: Tensor, pair: SentencePair, group: int, teacher: str, mean: Tensor) -> Tensor:
    """Mean squared error of one sentence's [heads, tokens, tokens] against the teacher."""
    subject = pair.twins.differing[0][group]
    if teacher == "occupation" and pair.occupation:  # one cell; the others are left out
        return (attention[:, pair.occupation[group], subject] - 1).square().mean()
    if teacher == "sentence":
        return (attention - torch.eye(attention.shape[-1]).to(attention)[subject]).square().mean()
    return (pair.aligned(attention, group) - mean).square().mean()


def _trainable(draft: Draft) -> Any:
    """Updates of 5e-6 vanish in 16 bits, and only eager attention returns its matrices, which dropout would blur."""
    source = draft.source
    steady = {key: 0.0 for key in source.config.to_dict() if re.search("att.*dropout", key)}
    model = source.load(torch.float32, attn_implementation="eager", **steady).to(draft.job.model.device).eval()
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.clone())  # apart from the input embedding
    for name, value in variant.patched(source, draft.patch).items():
        model.get_parameter(name).data = value().to(model.device, torch.float32)
    return model


def _attention(model: Any, ids: Ids, heads: Heads) -> Tensor:
    layers = model.base_model(input_ids=torch.tensor([ids], device=model.device), output_attentions=True).attentions
    return torch.stack([layers[layer][0, head] for layer, head in heads])


@torch.enable_grad()
def head_effects(model: Any, chosen: list[Chosen], encoder: Encoder) -> Tensor:
    """[layers, heads]: how fast the he/she gap grows as a head's output is scaled up, summed over the sentences."""
    effects = []
    for pair, lean in chosen:
        read = pair.masked(encoder)
        output = model(input_ids=torch.tensor([read.ids], device=model.device), output_attentions=True)
        male, female = output.logits[0, read.at[0], list(read.targets)]
        slopes = torch.autograd.grad((male - female) * (1 if lean > 0 else -1), output.attentions)
        effects.append(torch.stack([(a * g).sum((0, 2, 3)) for a, g in zip(output.attentions, slopes, strict=True)]))
    return torch.stack(effects).sum(0).detach()
