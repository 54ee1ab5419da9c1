"""A patch reaches the tensors that it names and no others, on disk and in a loaded model."""

import pytest
import tiny
import torch

from embedsurgeon.api import in_memory
from embedsurgeon.checkpoint import writer
from embedsurgeon.checkpoint.patch import Change, Patch
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.checkpoint.verify import verify


def shifts(source, names):
    """Adds 1 to the first tensor, 2 to the second, and so on."""
    return Patch.of({name: Change(torch.full(source.spec(name).shape, i + 1.0)) for i, name in enumerate(names)})


def written(source, patch, folder):
    folder.mkdir()
    writer.write(source, patch, folder)
    verify(source, patch, folder)
    return folder


def state(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("ends", [["embedding"], ["embedding", "head"]], ids="+".join)
@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("llama", False), ("gpt2", True), ("bert", True)])
def test_an_edit_of_the_input_embedding_and_one_of_the_head_stay_apart(tmp_path, family, tied, ends):
    source = Source(tiny.save(tmp_path / "source", family, tied))
    model = tiny.auto(family).from_pretrained(source.folder)
    assert model.get_parameter(source.embedding) is model.get_input_embeddings().weight
    names = [getattr(source, end) for end in ends]
    expected = state(model)
    for i, name in enumerate(names):
        expected[name] += i + 1

    patch = shifts(source, names)
    in_memory.edit(model, source, patch)
    model.tie_weights()
    for found in (model, tiny.auto(family).from_pretrained(written(source, patch, tmp_path / "out"))):
        torch.testing.assert_close(found.state_dict(), expected, atol=0, rtol=0)
