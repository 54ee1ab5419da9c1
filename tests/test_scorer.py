"""The fast paths against the model's own forward pass, one sequence at a time."""

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from embedsurgeon.evaluation.scorer import Scorer
from embedsurgeon.evaluation.suites import perplexity
from embedsurgeon.model import network as networks
from embedsurgeon.model import packing
from embedsurgeon.model.encoder import Read

CANDIDATES = ["he", "a software engineer", "a surgeon", "an interior designer"]


def open_network(folder):
    return tiny.opened(folder).network


def plain(model, read):
    with torch.no_grad():
        log_p = model(input_ids=torch.tensor([read.ids])).logits[0].log_softmax(-1)
    return sum(log_p[place, token].item() for place, token in zip(read.at, read.targets, strict=True))


@pytest.mark.parametrize("stream", [False, True], ids=["held", "streamed"])
@pytest.mark.parametrize("family", [*tiny.CAUSAL, *tiny.UNUSUAL, *tiny.MASKED])
def test_scores_equal_a_plain_loop(tmp_path, monkeypatch, family, stream):
    if stream:
        monkeypatch.setattr(networks, "STREAM_FROM", 0)
    folder = tiny.save(tmp_path, family, dtype=torch.bfloat16)
    network = open_network(folder)
    texts = ["The", "The king", "The king said that", *(text[:n] for text in tiny.passages()[:3] for n in (30, 200))]
    found = Scorer(network, [network.head]).choices([(text, " again.") for text in texts], CANDIDATES, "")[0]
    model = tiny.auto(family).from_pretrained(folder, dtype=torch.float32)
    expected = [[plain(model, r) for r in network.encoder.choices(text, CANDIDATES, " again.")] for text in texts]
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2"])  # GPT-2 stores its matrices transposed
def test_gradients_through_streamed_layers_equal_torchs_own(tmp_path, monkeypatch, family):
    monkeypatch.setattr(networks, "STREAM_FROM", 0)
    folder = tiny.save(tmp_path, family, dtype=torch.bfloat16)
    model = tiny.auto(family).from_pretrained(folder, dtype=torch.float32)
    inputs = model.get_input_embeddings()(torch.arange(5, 25)[None]).detach().requires_grad_()
    found, expected = (
        torch.autograd.grad(trunk.base_model(inputs_embeds=inputs)[0][..., 0].sum(), inputs)[0]
        for trunk in (open_network(folder).model, model)
    )
    assert expected.any()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["llama", "falcon"])
def test_streaming_copies_no_matrix_and_rounds_none(tmp_path, monkeypatch, family):
    monkeypatch.setattr(networks, "STREAM_FROM", 0)
    model = tiny.model(family)
    odd = next(p for p in model.base_model.parameters() if p.ndim == 2 and len(p) < 500)  # stays in float32
    for parameter in model.parameters():
        parameter.data = parameter.data if parameter is odd else parameter.data.bfloat16()
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    wide = [p for p in open_network(tmp_path).model.parameters() if p.ndim == 2 and p.dtype != torch.bfloat16]
    assert len(wide) == 1 and torch.equal(wide[0], odd)


def tokens_run(network, work):
    seen = []
    with network.model.get_input_embeddings().register_forward_hook(lambda _, args, __: seen.append(args[0].numel())):
        work()
    return sum(seen)


def test_a_context_runs_once_for_all_candidates_and_heads(llama):
    network = open_network(llama)
    assert network.tree_limit
    other = network.head.with_weight(network.head.weight * 2)
    context = tiny.passages()[0]
    count = tokens_run(network, lambda: Scorer(network, [network.head, other]).choices([(context, "")], CANDIDATES, ""))
    assert count <= 1 + len(network.encoder.encode(" ".join([context, *CANDIDATES])))


def test_a_long_text_loses_its_start_and_keeps_the_question(llama):
    encoder = tiny.opened(llama).encoder
    for read in encoder.choices(" ".join(tiny.passages()) + " The person is", CANDIDATES):
        assert len(read.ids) <= 256
        assert read.ids[0] == encoder.tokenizer.bos_token_id
        assert encoder.decode(read.ids[: read.at[0] + 1]).endswith("The person is")


def test_batches_shrink_when_memory_runs_out(llama):
    network = open_network(llama)
    reads = [Read(ids, range(len(ids))) for ids in map(network.encoder.encode, tiny.passages()[:12])]
    expected = network.read(reads)

    def limit(_, args):
        if args[0].numel() > 200:
            raise torch.OutOfMemoryError

    network.model.get_input_embeddings().register_forward_pre_hook(limit)
    torch.testing.assert_close(network.read(reads), expected, atol=1e-4, rtol=1e-4)


def test_perplexity_equals_the_models_own_loss(llama):
    network, text = open_network(llama), tiny.passages()[0]
    ids = torch.tensor([network.encoder.tokenizer(text).input_ids])
    loss = tiny.auto("llama").from_pretrained(llama)(input_ids=ids, labels=ids).loss.item()
    (measure,) = perplexity.measures(Scorer(network, [network.head]), [text] * 5, 5, perplexity.PERPLEXITY)
    assert measure.value == pytest.approx(np.exp(loss), rel=1e-4)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=40).map(tuple), min_size=1, max_size=30),
    st.integers(0, 60),
)
def test_each_packed_token_sees_its_own_sequence_alone(sequences, limit):
    rows = packing.pack(sequences, limit, causal=True)
    assert sorted(ids for row in rows for ids in row.paths) == sorted(set(sequences))
    for row in rows:
        assert not row.branches or len(row.tokens) <= limit
        visible = row.visible(len(row.tokens))
        for ids, path in row.paths.items():
            assert [(row.positions[p], row.tokens[p]) for p in path] == list(enumerate(ids))
            assert visible[path[-1]].nonzero()[0].tolist() == path
