"""Fits a low-rank change to each MLP output matrix, so that the model treats the two genders alike.

No head edit can tell a guessed gender from a stated one: they share a direction in the last state.
"""

import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ... import cache
from ...checkpoint.patch import Change, Patch
from ...checkpoint.source import Source
from ...errors import EmbedsurgeonError
from ...files import replacing
from ...model import parallel, structure
from ...model.network import Network
from ...model.statistics import log_sum_probability
from ...progress import note, progress
from .. import budget, lessons, protected
from ..subject import Job, Outcome, Subject
from ..teacher import Teacher, Weights, token_groups

NEEDS = {"model", "corpus", "training"}
CREDIT = "embedsurgeon's symmetry edit"
STRENGTHS = (1.0, 0.85, 0.7, 0.5, 0.3, 0.15)
DAMPED = 32
SAVE_EVERY = 20  # seconds
RIGHT_GAIN = 10.0  # the right factor starts at random and must turn, so it learns this much faster


@dataclass(frozen=True)
class Settings:
    rank: int = 16
    steps: int = 160
    batch: int = 6  # twin pairs a step
    rate: float = 0.003
    ratio_weight: float = 10.0
    twin_weight: float = 0.02
    anchor_weight: float = 4.0
    budget_share: float = 0.7  # the rest is left for a head edit that follows


class Factors(nn.Module):
    """Adds `left @ right @ x` to a layer's output. Both are in units of that layer's activations."""

    def __init__(self, inputs: Tensor, outputs: Tensor, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        # The first token's activations can be hundreds of times the others'.
        energy = inputs.square().mean(1)
        usual = energy <= 9 * energy.median()
        self.output_scale = float(outputs[usual].var(0).mean().sqrt())
        self.input_scale = ((inputs[usual].square().mean(0) + 0.1 * energy.median() + 1e-12) * inputs.shape[1]).rsqrt()
        # A few input directions are active on every token, so a step along them disturbs everything. Damp them.
        scaled = inputs * self.input_scale
        energies, mixes = torch.linalg.eigh((scaled @ scaled.T).cpu())
        energies, mixes = energies[-DAMPED:].clamp(min=1e-12).to(inputs), mixes[:, -DAMPED:].to(inputs)
        self.common = mixes.T @ scaled / energies.sqrt()[:, None]  # [directions, inputs]
        self.damping = 1 - (energies[0].clamp(min=1e-6 * energies[-1]) / energies).sqrt().clamp(max=1)
        self.right = nn.Parameter(torch.randn(rank, inputs.shape[1], generator=generator).to(inputs) / RIGHT_GAIN)
        self.left = nn.Parameter(outputs.new_zeros(outputs.shape[1], rank))

    def matrices(self) -> tuple[Tensor, Tensor]:
        right = self.right - (self.right @ self.common.T * self.damping) @ self.common
        return self.left * self.output_scale, right * (RIGHT_GAIN * self.input_scale)

    def hook(self, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        left, right = self.matrices()
        return output + (args[0].float() @ right.T @ left.T).to(output.dtype)


def check(job: Job, settings: Settings) -> None:
    budget.check(job)
    remedy = "use --recipe counterfactual."
    if job.pairs.custom:
        raise EmbedsurgeonError(f"The symmetry edit has its own English words and cannot take --pairs; {remedy}")
    if not structure.mlp_outputs(job.source.skeleton):
        raise EmbedsurgeonError(f"Found no MLP output matrices in {type(job.source.skeleton).__name__}; {remedy}")
    if not token_groups(job.model.encoder):
        raise EmbedsurgeonError(f'This model has no single tokens for pairs such as "he" and "she"; {remedy}')


def _modules(source: Source) -> list[str]:
    """The lowest quarter of the layers adds time to the backward pass and little to the result."""
    names = structure.mlp_outputs(source.skeleton)
    return names[len(names) // 4 :]


def tensors(source: Source, settings: Settings) -> list[str]:
    return [f"{name}.weight" for name in _modules(source)]


def run(subject: Subject, settings: Settings) -> Outcome:
    job = subject.job
    protected.find(job)  # asks the unedited model, and all processes take part
    changes = parallel.on_first(lambda: _fit(subject, settings))
    for strength in STRENGTHS:
        patch = Patch.of({name: change.scaled(strength) for name, change in changes.items()})
        cost = budget.cost(subject.after(patch))
        if cost.bound <= settings.budget_share * job.budget:
            summary = (
                f"Fitted rank {settings.rank} changes to {len(changes)} MLP matrices, at strength {strength:g}. "
                f"Validation perplexity {cost.mean:+.2f}% (standard error {cost.stderr:.2f})."
            )
            break
    else:
        strength, patch, cost = 0.0, Patch(), budget.cost(subject)
        summary = f"Changed nothing: no strength fits within {job.budget:g}% of perplexity."
    report = {"summary": summary, "strength": strength, "validation_perplexity_increase": cost._asdict()}
    return Outcome(patch, report)


@torch.no_grad()
def _start(subject: Subject, network: Network, plan: list[lessons.Lesson], settings: Settings) -> tuple[Any, Teacher]:
    """Factors scaled to each layer's activations, and a teacher that knows the commonest tokens of these texts."""
    names = _modules(subject.source)
    seen: dict[str, list[list[Tensor]]] = {name: [] for name in names}
    hooks = {
        name: lambda _, args, output, kept=kept: kept.append([t.flatten(0, -2)[::3].float() for t in (args[0], output)])
        for name, kept in seen.items()
    }
    with network.hooked(hooks):
        states = network.read([read for lesson in plan[:6] for read in lesson.reads])
    generator = torch.Generator().manual_seed(subject.job.seed)
    factors = {
        name: Factors(torch.cat([s[0] for s in kept]), torch.cat([s[1] for s in kept]), settings.rank, generator)
        for name, kept in seen.items()
        if kept
    }
    head = subject.head()
    weights = Weights(settings.ratio_weight, settings.twin_weight, settings.anchor_weight)
    frequency = log_sum_probability(head, [states[:: max(1, len(states) // 1024)]])[0]
    return factors, Teacher(head, network.encoder, protected.find(subject.job), frequency, weights)


def _fit(subject: Subject, settings: Settings) -> dict[str, Change]:
    job = subject.job
    with subject.trunk() as network:
        plan = lessons.plan(job, network, settings.steps, settings.batch)
        if not plan:
            raise EmbedsurgeonError("This tokenizer splits gender words unevenly; use --recipe counterfactual.")
        factors, teacher = _start(subject, network, plan, settings)
        key = (job.model.fingerprint, subject.patch.digest(), asdict(settings), job.seed, plan)
        _train(network, factors, teacher, plan, settings, cache.entry("symmetry", *key))
    changes = {}
    for name, factor in factors.items():
        left, right = (matrix.detach().cpu() for matrix in factor.matrices())
        transposed = isinstance(subject.source.skeleton.get_submodule(name), Conv1D)
        changes[f"{name}.weight"] = Change(right.T, left.T) if transposed else Change(left, right)
    return changes


def _train(
    network: Network,
    factors: dict[str, Factors],
    teacher: Teacher,
    plan: list[lessons.Lesson],
    settings: Settings,
    saved: Path,
) -> None:
    """One pass over the plan. Progress is saved as it goes, and a later run with the same inputs takes it up."""
    modules = nn.ModuleList(factors.values())
    optimiser = torch.optim.Adam(modules.parameters(), settings.rate, betas=(0.9, 0.98), foreach=True)
    scaler = torch.amp.GradScaler(network.device.type, 1024, enabled=network.dtype == torch.float16)
    parts: list[Any] = [modules, optimiser, scaler]
    done = 0
    if saved.exists():
        done, *states = torch.load(saved, "cpu", weights_only=True)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        note(f"Resuming the fit after step {done} of {len(plan)}.")
    last_saved = time.monotonic()
    with progress("Fitting the symmetry edit", len(plan) - done) as advance, torch.enable_grad():
        for step, lesson in enumerate(plan[done:], done + 1):
            with torch.no_grad():
                original = network.read(lesson.reads)
            with network.hooked({name: factor.hook for name, factor in factors.items()}):
                student = network.read(lesson.reads)
            targets = torch.tensor([token for read in lesson.reads for token in read.targets], device=network.device)
            loss = teacher.loss(student, original, sum(len(read.at) for read in lesson.texts), targets)
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimiser)
            nn.utils.clip_grad_norm_(modules.parameters(), 1.0)
            rise, fall = 10 * step / len(plan), (len(plan) - step + 1) / (0.9 * len(plan))
            optimiser.param_groups[0]["lr"] = settings.rate * min(rise, fall, 1)
            scaler.step(optimiser)
            scaler.update()
            if step == len(plan) or time.monotonic() - last_saved >= SAVE_EVERY:
                with replacing(saved) as scratch:
                    torch.save([step, *(part.state_dict() for part in parts)], scratch)
                last_saved = time.monotonic()
            advance(1)
