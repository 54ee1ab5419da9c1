"""Fine-tunes a masked model so that chosen attention heads follow a teacher matrix (Ueno and Kobayashi)."""

import random
import re
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ...checkpoint.patch import Change, Patch
from ...checkpoint.source import Source
from ...errors import EmbedsurgeonError
from ...model import parallel, structure
from ...model.encoder import Encoder
from ...model.packing import Ids
from ...progress import counted, progress
from .. import sentence_pairs
from ..sentence_pairs import Chosen, SentencePair
from ..subject import Job, Outcome, Subject

NEEDS = {"model", "training"}
CREDIT = "Ueno and Kobayashi, Mitigating BERT's gender bias by guiding attention"
AUTO_SHARE = 8  # heads = "auto" takes one head in eight: 18 of BERT's 144, as many as the paper guides

Heads = list[tuple[int, int]]  # layer and head, counted from 0


@dataclass(frozen=True)
class Settings:
    """Layers and heads count from 1."""

    teacher: Literal["occupation", "sentence", "mean"] = "mean"
    side: Literal["stereotyped", "opposite"] = "stereotyped"
    layers: tuple[int, ...] | Literal["paper", "all"] = "paper"  # 8 to 10 of 12, or the same depths of other models
    heads: tuple[int, ...] | Literal["odd", "even", "all", "auto"] = "odd"
    epochs: int = 10
    rate: float = 5e-6
    pairs: int = 20


def allowed_heads(source: Source, settings: Settings) -> Heads:
    depth, width = source.config.num_hidden_layers, getattr(source.config, "num_attention_heads", 0)
    named = {
        "paper": range(7 * depth // 12 + 1, max(7 * depth // 12 + 1, 10 * depth // 12) + 1),
        "all": range(1, depth + 1),
    }
    layers = named[settings.layers] if isinstance(settings.layers, str) else settings.layers
    every = range(1, width + 1)
    heads = (
        {"odd": every[::2], "even": every[1::2]}.get(settings.heads, every)
        if isinstance(settings.heads, str)
        else settings.heads
    )
    if not heads or max(layers) > depth or max(heads) > width:
        raise EmbedsurgeonError(f"The model has {depth} layers of {width} heads; choose layers and heads within those.")
    return sorted({(layer - 1, head - 1) for layer in layers for head in heads})


def check(job: Job, settings: Settings) -> None:
    if not job.source.masked:
        raise EmbedsurgeonError(
            "Attention guidance needs a masked model, whose tokens can attend to later ones; use --recipe balanced."
        )
    if job.pairs.custom:
        raise EmbedsurgeonError("Attention guidance takes sentences, not --pairs; give them with --sentences.")
    if not tensors(job.source, settings):
        raise EmbedsurgeonError(
            f"Found no separate layers in {type(job.source.skeleton).__name__}; use --recipe counterfactual."
        )
    if job.sentences:
        sentence_pairs.candidates(job, settings.teacher == "occupation")


def tensors(source: Source, settings: Settings) -> list[str]:
    """All that may change: the blocks up to the last guided one. The embeddings are frozen."""
    blocks = structure.layers(source.skeleton)[: allowed_heads(source, settings)[-1][0] + 1]
    return [name for name, _ in source.skeleton.named_parameters() if name.startswith(tuple(f"{b}." for b in blocks))]


def loss(attention: Tensor, pair: SentencePair, teacher: str, mean: Tensor) -> Tensor:
    """Mean squared error of [heads, tokens, tokens] against the teacher."""
    subject = pair.gendered[0]
    if teacher == "occupation":  # one cell; the others are left out
        return (attention[:, pair.occupation, subject] - 1).square().mean()
    if teacher == "sentence":
        return (attention - torch.eye(attention.shape[-1]).to(attention)[subject]).square().mean()
    return (attention - mean).square().mean()


def _attention(model: Any, ids: Ids, heads: Heads) -> Tensor:
    layers = model.base_model(input_ids=torch.tensor([ids], device=model.device), output_attentions=True).attentions
    return torch.stack([layers[layer][0, head] for layer, head in heads])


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


def run(subject: Subject, settings: Settings) -> Outcome:
    pairs = sentence_pairs.candidates(subject.job, settings.teacher == "occupation")
    chosen = sentence_pairs.most_skewed(subject, pairs, settings.pairs)
    changes, heads, losses = parallel.on_first(lambda: _guide(subject, chosen, settings))
    unusable = len(subject.job.sentences.words) - len(pairs) if subject.job.sentences else 0
    report = {
        "summary": f"Guided {counted(len(heads), 'head')} toward the {settings.teacher} teacher on the "
        f"{settings.side} side of the {len(chosen)} most skewed of {counted(len(pairs), 'sentence pair')}. "
        f"The loss went from {losses[0]:.3g} to {losses[-1]:.3g}."
        + (f" Rows skipped as unusable: {unusable}." if unusable else ""),
        "heads": [[layer + 1, head + 1] for layer, head in heads],
        "leans": [lean for _, lean in chosen],  # not the sentences, which may be a user's
        "losses": losses,
    }
    return Outcome(Patch.of(changes), report)


@torch.enable_grad()
def _guide(subject: Subject, chosen: list[Chosen], settings: Settings) -> tuple[dict[str, Change], Heads, list[float]]:
    source = subject.source
    # Updates of 5e-6 vanish in 16 bits, and only eager attention returns its matrices, which dropout would blur.
    steady = {key: 0.0 for key in source.config.to_dict() if re.search("att.*dropout", key)}
    model = source.load(torch.float32, attn_implementation="eager", **steady).to(subject.job.device).eval()

    def current(name: str) -> Tensor:
        return subject.patch.merged(name, source.tensor(name)).float()

    trained = {name: model.get_parameter(name) for name in tensors(source, settings)}
    for name in {*trained, *subject.patch.without(source.head).changes}:
        model.get_parameter(name).data = current(name).to(model.device, copy=True)
    model.get_output_embeddings().weight = torch.nn.Parameter(current(source.head).to(model.device))
    heads = allowed_heads(source, settings)
    if settings.heads == "auto":
        effects = head_effects(model, chosen, subject.job.model.encoder)
        heads = sorted(sorted(heads, key=lambda head: -effects[head].item())[: max(1, effects.numel() // AUTO_SHARE)])
    model.requires_grad_(False)
    with torch.no_grad():
        means = [(_attention(model, p.male, heads) + _attention(model, p.female, heads)) / 2 for p, _ in chosen]
    optimiser = torch.optim.AdamW([p.requires_grad_() for p in trained.values()], settings.rate, fused=True)

    rng, losses = random.Random(subject.job.seed), []
    model.train()
    with torch.random.fork_rng(), progress("Guiding attention", settings.epochs * len(chosen)) as advance:
        torch.manual_seed(subject.job.seed)
        for _ in range(settings.epochs):
            total = 0.0
            for i in rng.sample(range(len(chosen)), len(chosen)):
                pair, lean = chosen[i]
                ids = pair.male if (lean > 0) == (settings.side == "stereotyped") else pair.female
                error = loss(_attention(model, ids, heads), pair, settings.teacher, means[i])
                optimiser.zero_grad()
                error.backward()
                optimiser.step()
                total += error.item()
                advance(1)
            losses.append(total / len(chosen))
    moved = {name: parameter for name, parameter in trained.items() if parameter.grad is not None}
    return {name: Change(p.detach().cpu() - current(name)) for name, p in moved.items()}, heads, losses
