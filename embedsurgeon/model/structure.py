"""Finds a model's layers and matrices from its shape, with no table of architectures."""

from typing import Any

from torch import nn

from .kernels import matrix_shape


def layers(model: Any) -> list[str]:
    """The module names of the blocks, in order."""
    count = model.config.get_text_config().num_hidden_layers
    lists = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.ModuleList) and len(m) == count]
    if not lists:
        return []
    name, _ = max(lists, key=lambda entry: sum(p.numel() for p in entry[1].parameters()))
    return [f"{name}.{i}" for i in range(count)]


def mlp_outputs(model: Any) -> list[str]:
    """In each block, the last matrix outside attention that leads from another matrix's output to the model's width."""
    width = model.config.get_text_config().hidden_size
    found = []
    for block in layers(model):
        modules = model.get_submodule(block).named_modules()
        shapes = {name: shape for name, m in modules if (shape := matrix_shape(m)) and "att" not in name.lower()}
        found += [
            f"{block}.{name}"
            for name, (outputs, inputs) in shapes.items()
            if outputs == width
            and any(
                other != name and shape in ((inputs, width), (2 * inputs, width)) for other, shape in shapes.items()
            )
        ][-1:]
    return found
