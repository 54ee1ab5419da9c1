"""A trainable low-rank change to a linear layer, scaled so that one learning rate suits every layer of every model."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..checkpoint.patch import Change
from ..model.encoder import Read
from ..model.network import Network

DAMPED = 32  # input directions
# `left` starts at zero and only has to grow. `right` starts as a random direction and has to be turned to a useful
# one, which takes larger steps: it is stored this much smaller than it is used.
RIGHT_GAIN = 10.0
REACH = 1000.0  # of one aimed layer: the log-odds by which a lean could move if each weight moved by 1
EVEN = 0.2  # an aimed direction's size is its singular value to this power, so that weak ones learn too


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
        inputs = args[0] if torch.is_autocast_enabled("cpu") else args[0].float()
        return output + (inputs @ right.T @ left.T).to(output.dtype)

    def change(self, layer: nn.Module) -> Change:
        left, right = (matrix.detach().cpu() for matrix in self.matrices())
        return Change(right.T, left.T) if isinstance(layer, Conv1D) else Change(left, right)


@torch.no_grad()
def scaled_to(
    network: Network, modules: Sequence[str], reads: Sequence[Read], rank: int, seed: int
) -> tuple[dict[str, Factors], Tensor]:
    """Factors for each module, from its activations on these reads; and the reads' final states."""
    seen: dict[str, list[list[Tensor]]] = {name: [] for name in modules}
    hooks = {
        name: lambda _, args, output, kept=kept: kept.append([t.flatten(0, -2)[::3].float() for t in (args[0], output)])
        for name, kept in seen.items()
    }
    with network.hooked(hooks):
        states = network.read(reads)
    generator = torch.Generator().manual_seed(seed)
    factors = {
        name: Factors(torch.cat([s[0] for s in kept]), torch.cat([s[1] for s in kept]), rank, generator)
        for name, kept in seen.items()
        if kept
    }
    return factors, states


def aim(network: Network, factors: Mapping[str, Factors], lean: Callable[[], Tensor], seed: int) -> None:
    """Fixes each `left` to the output directions that move `lean` [places] most, and leaves only `right` to learn.

    A `left` that learns also gathers the noise of its gradients, and that noise is most of what a fit costs.
    """
    probes: dict[str, list[Tensor]] = {name: [] for name in factors}

    def probed(kept: list[Tensor]) -> Callable[..., Tensor]:
        def hook(_: nn.Module, args: object, output: Tensor) -> Tensor:
            kept.append(torch.zeros_like(output, requires_grad=True))
            return output + kept[-1]

        return hook

    with torch.enable_grad(), network.hooked({name: probed(kept) for name, kept in probes.items()}):
        leans = lean()
        leans.sum().backward()
    reach = 1e-12
    for name, factor in factors.items():
        slopes = torch.cat([probe.grad.flatten(0, -2) for probe in probes.pop(name) if probe.grad is not None])
        slopes, rank = slopes.float().cpu(), min(len(factor.right), *slopes.shape)
        tempered = slopes / slopes.norm(dim=1, keepdim=True).clamp(min=1e-12).sqrt()  # a few tokens would decide
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            _, sizes, axes = torch.svd_lowrank(tempered, min(2 * rank, *slopes.shape), niter=4)
        left = (axes * (sizes / sizes[0].clamp(min=1e-30)) ** EVEN)[:, :rank]
        factor.left = nn.Parameter(left.to(factor.left), requires_grad=False)
        factor.right = nn.Parameter(torch.zeros_like(factor.right[:rank]))
        # Adam moves every weight alike, so a step adds up over a layer's inputs.
        slope = float((slopes @ left[:, 0]).abs().sum()) / len(leans)
        reach += slope * factor.output_scale * RIGHT_GAIN * factor.right.shape[1] ** 0.5
    for factor in factors.values():  # the layers' noise adds up as a root
        factor.left.mul_(REACH * len(factors) ** 0.5 / reach)
