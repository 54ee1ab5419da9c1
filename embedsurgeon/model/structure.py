"""Finds a model's layers and matrices from their shapes and what they are called, with no table of architectures.

Nothing here runs the model, so a skeleton on the meta device will do.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from .kernels import matrix_shape

# Matched against module names and class names alike.
ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
RECURRENCE = re.compile(r"mamba|ssm|conv|temporal|lstm|mixer$", re.IGNORECASE)
MLP = re.compile(r"mlp|ffn|feed_?forward", re.IGNORECASE)
OUTPUT = re.compile(r"(^|[._])(w?o|out|output|dense|c)(_proj|_lin)?(\.dense)?$")
INPUT = re.compile(r"(gate|up_proj|router)\w*$|intermediate\.dense$")  # these can have an output's shape by chance
NOT_ALWAYS_RUN = re.compile(r"(^|\.)experts\.|cross_?att|encoder_att", re.IGNORECASE)
FEW = 1 / 3  # MLPs for each mixer, below which they are too small a part of the model to fit


class _Matrix(NamedTuple):
    name: str
    outputs: int
    inputs: int
    owners: list[str]  # name and role of each module between the block and the matrix, outermost first

    def inside(self, kind: re.Pattern[str]) -> bool:
        return any(map(kind.search, self.owners))

    @property
    def mixes(self) -> bool:
        """Whether it belongs to a part that passes information between tokens."""
        return self.inside(ATTENTION) or self.inside(RECURRENCE)


def layers(model: Any) -> list[str]:
    """The module names of the layers, in order; none where they are not separate modules, as in ALBERT."""
    blocks = _blocks(model)
    return blocks if len(blocks) == model.config.get_text_config().num_hidden_layers else []


def _blocks(model: Any) -> list[str]:
    """The module names of the language model's blocks, in order. A block that runs several times is named once."""
    embedding = model.get_input_embeddings()
    home = next((name for name, m in model.named_modules() if m is embedding), "").split(".")
    stacks = {
        name: m
        for name, m in model.named_modules()
        if isinstance(m, nn.ModuleList) and any(matrix_shape(part) for block in m for part in [*block.modules()][1:])
    }

    def rank(name: str) -> tuple[int, int, int]:
        """A vision or audio tower may be larger, but lies further from the token embedding."""
        path = name.split(".")
        shared = sum(path[:depth] == home[:depth] for depth in range(len(path)))
        return shared, -len(path), sum(p.numel() for p in stacks[name].parameters())

    if not stacks:
        return []
    name = max(stacks, key=rank)
    return [f"{name}.{i}" for i in range(len(stacks[name]))]


def _matrices(model: Any, block: str) -> list[_Matrix]:
    """Those that every text passes through, and that can change without changing another."""
    modules = dict(model.get_submodule(block).named_modules())
    if NOT_ALWAYS_RUN.search(type(modules[""]).__name__):
        return []
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    tied = {*ties, *ties.values()}
    found = []
    for name, module in modules.items():
        shape = matrix_shape(module)
        if not shape or NOT_ALWAYS_RUN.search(name) or f"{block}.{name}.weight" in tied:
            continue
        paths = [name[:i] for i, character in enumerate(name) if character == "."]
        owners = [f"{path.rpartition('.')[2]} {_role(modules[path])}" for path in paths]
        found.append(_Matrix(f"{block}.{name}", *shape, owners))
    return found


def _role(module: nn.Module) -> str:
    """The last word of its class's name. The first ones name the family, as in ConvBertOutput."""
    return re.split(r"(?<=[a-z\d])(?=[A-Z])", type(module).__name__)[-1]


def _mlp_output(matrices: list[_Matrix], width: int) -> _Matrix | None:
    """Leads back to the model's width from another matrix's output, which a gate may halve.

    Side paths, such as per-layer inputs and low-rank residuals, do so too, but lie in no MLP or are narrower.
    """
    own = [m for m in matrices if not m.mixes]

    def fed(matrix: _Matrix) -> bool:
        return any(m is not matrix and m.outputs in (matrix.inputs, 2 * matrix.inputs) for m in own)

    def rank(matrix: _Matrix) -> tuple[bool, int]:
        return bool(matrix.owners and MLP.search(matrix.owners[-1])), matrix.inputs

    found = (m for m in reversed(own) if m.outputs == width and fed(m) and not INPUT.search(m.name))
    return max(found, key=rank, default=None)


def _mixer_output(matrices: list[_Matrix], width: int) -> _Matrix | None:
    """Queries and gates can have the same shape, so the name decides; failing that, the last one."""
    found = (m for m in reversed(matrices) if m.mixes and m.outputs == width)
    return max(found, key=lambda m: bool(OUTPUT.search(m.name)), default=None)


def _widest(matrices: list[_Matrix], width: int) -> _Matrix | None:
    return max(matrices, key=lambda m: m.outputs * m.inputs, default=None)


def _in_each_block(model: Any, choose: Callable[[list[_Matrix], int], _Matrix | None]) -> list[_Matrix]:
    width = getattr(model.config.get_text_config(), "hidden_size", 0)
    return [matrix for block in _blocks(model) if (matrix := choose(_matrices(model, block), width))]


def mlp_outputs(model: Any) -> list[str]:
    """The output matrix of each block's dense MLP or shared expert, where it has one."""
    return [matrix.name for matrix in _in_each_block(model, _mlp_output)]


def fitted_matrices(model: Any) -> tuple[list[str], str]:
    """The modules that a fit changes, in layer order, and what to call them."""
    mlps, mixers = mlp_outputs(model), _in_each_block(model, _mixer_output)
    if mlps and len(mlps) >= FEW * len(mixers):
        return mlps, "MLP output matrices"
    if mixers:
        kind = "attention" if all(matrix.inside(ATTENTION) for matrix in mixers) else "mixer"
        return [matrix.name for matrix in mixers], f"{kind} output matrices"
    if widest := _in_each_block(model, _widest):
        return [matrix.name for matrix in widest], "layer matrices"
    # The blocks hold no linear layer, as in SqueezeBERT, which is built from convolutions.
    head = model.get_output_embeddings()
    others = [name for name, m in model.named_modules() if matrix_shape(m) and m is not head]
    return others[-1:], "matrices before the head"


def trunk_size(model: Any) -> int:
    """Parameters outside the embedding and the head."""
    tables = {id(m.weight) for m in (model.get_input_embeddings(), model.get_output_embeddings())}
    return sum(p.numel() for p in model.parameters() if id(p) not in tables)
