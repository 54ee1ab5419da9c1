"""The generator against `model.generate` and against the model's own distribution."""

import pytest
import tiny
import torch

from embedsurgeon.model import decoders, generation, kernels
from embedsurgeon.model import network as network_module
from embedsurgeon.model.generation import Sampling, generate

PROMPTS = [(5, 6, 7), (5, 6, 9, 10, 11), (5, 6, 9), (5, 6, *range(20, 50))]


def opened(folder, family, stops=(), **changes):
    tiny.save(folder, family, **changes)
    network = tiny.opened(folder).network
    network.encoder.stops = frozenset(stops)
    return network, tiny.auto(family).from_pretrained(folder)


@pytest.mark.parametrize("family", [*tiny.CAUSAL, *tiny.UNUSUAL])
def test_greedy_text_is_that_of_transformers(tmp_path, family):
    stops = list(range(100, 160))  # many, so that replies end at different steps
    network, model = opened(tmp_path, family, stops)
    padding = list(range(len(network.encoder.tokenizer), model.config.vocab_size))
    found = generate(network, PROMPTS, Sampling(12, 0), replies=2)
    for prompt, replies in zip(PROMPTS, found, strict=True):
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": stops, "suppress_tokens": padding}
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()
        assert replies == [tuple(token for token in expected if token not in stops)] * 2
    assert decoders.grows_trees(network) == (family not in ("mistral", "bloom", "mamba"))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "mamba"])
@pytest.mark.parametrize(("temperature", "top_k"), [(1.0, None), (0.8, 5)])
def test_each_token_is_drawn_from_the_models_distribution(tmp_path, monkeypatch, family, temperature, top_k):
    monkeypatch.setattr(generation, "MOST_LIVE", 12)  # several batches
    monkeypatch.setattr(generation, "MOST_IN_A_TREE", 3)
    stops = range(100, 200)
    network, model = opened(tmp_path, family, stops)
    found = generate(network, PROMPTS, Sampling(10, temperature, top_k, seed=3, exact=True), replies=5)
    draws = torch.rand(len(PROMPTS), 5, 10, generator=torch.Generator().manual_seed(3))
    assert len({len(reply) for replies in found for reply in replies}) > 3
    for prompt, replies, rows in zip(PROMPTS, found, draws, strict=True):
        for reply, uniform in zip(replies, rows, strict=True):
            with torch.no_grad():
                logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 :, : -tiny.PADDING]
            if top_k:
                logits[logits < logits.topk(top_k).values[:, -1:]] = -torch.inf
            ends = (logits / temperature).softmax(1).cumsum(1)[:10]
            expected = torch.searchsorted(ends, uniform[: len(ends), None].contiguous())[:, 0].tolist()
            assert list(reply) == expected[: len(reply)]
            assert len(reply) == 10 or expected[-1] in stops


def test_it_writes_with_the_head_that_it_is_given_and_only_what_is_allowed(llama):
    network = tiny.opened(llama).network
    weight = network.head.weight
    flipped = network.head.with_weight(weight[: -tiny.PADDING].flip(0))
    ((first,),), ((other,),) = (generate(network, [(5, 6)], Sampling(1, 0), head=h) for h in (None, flipped))
    assert other[0] == len(flipped.weight) - 1 - first[0]
    texts = generate(network, PROMPTS, Sampling(20, 1.0, None, length=20, allowed=torch.tensor([40, 41])))
    assert [len(reply) for (reply,) in texts] == [17, 15, 17, 0]
    assert {token for (reply,) in texts for token in reply} == {40, 41}


def test_drawing_inverts_the_distribution_function():
    logits = torch.randn(1, 50, generator=torch.Generator().manual_seed(0)).repeat(999, 1)
    uniform = torch.linspace(0.0005, 0.9995, 999)
    expected = torch.searchsorted(logits[0].softmax(0).cumsum(0), uniform)
    assert torch.equal(generation._draw([block.clone() for block in logits.split(16, 1)], uniform), expected)


def test_the_search_by_groups_finds_the_top_k():
    logits = torch.randn(7, 5000, generator=torch.Generator().manual_seed(0))
    values, places = generation._largest(list(logits.split(2048, 1)), 50)
    assert torch.equal(places, logits.topk(50).indices.sort().values) and torch.equal(values, logits.gather(1, places))


def test_replies_grow_as_trees_even_if_the_first_are_sampled_in_bfloat16(llama, monkeypatch):
    monkeypatch.setattr(network_module.Network, "_bears_bfloat16", True)
    monkeypatch.setattr(kernels, "ONEDNN", kernels.ONEDNN and kernels.NATIVE_BFLOAT16)  # it does not emulate
    monkeypatch.setattr(decoders.Plain, "start", lambda _: pytest.fail("a row for each reply"))
    network = tiny.opened(llama).network
    with network.quick():
        assert len(generate(network, PROMPTS, Sampling(2), replies=2)) == len(PROMPTS)
