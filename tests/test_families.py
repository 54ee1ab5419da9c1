"""What differs between model families: chat templates, the matrices to fit, start tokens and devices."""

import gc
import json
import weakref

import families
import pytest
import tiny
import torch
import transformers

from embedsurgeon.checkpoint.source import Source
from embedsurgeon.errors import EmbedsurgeonError
from embedsurgeon.model import devices, structure, trial
from embedsurgeon.model import network as networks
from embedsurgeon.model.chat import turn
from embedsurgeon.model.encoder import Encoder, Read


def template(answer="", prompt="", end="<end>", before=""):
    """A template whose assistant turns have `answer` before their text, and whose prompt ends in `prompt`."""
    turns = "{% for m in messages %}<s>{{ m.role }}\n{% if m.role == 'assistant' %}" + answer + "{% endif %}"
    ending = "{% endfor %}{% if add_generation_prompt %}<s>assistant\n" + prompt + "{% endif %}"
    return before + turns + "{{ m.content }}" + end + ending


def encoder_with(chat_template, folder=None, **config):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<end>"])
    tokenizer.chat_template = chat_template
    return Encoder(tokenizer, transformers.LlamaConfig(**config), False, folder)


def opening(chat_template, request="Hi"):
    encoder = encoder_with(chat_template)
    return encoder.tokenizer.decode(encoder.chat(request))


ASKED = "<s>user\nHi<end><s>assistant\n"
EMPTY = "<think>\n\n</think>\n\n"
REPLIES = {
    "plain": (template(), ASKED),
    "open reasoning": (template(prompt="<think>\n"), ASKED),
    "open reasoning of any name": (template(prompt="<|ponder|>"), ASKED),
    "empty reasoning": (template(EMPTY, "{% if not enable_thinking %}" + EMPTY + "{% endif %}"), ASKED + EMPTY),
    "reasoning that cannot be turned off": (template(EMPTY, "<think>\n"), ASKED + EMPTY),
    "turned off in the prompt alone": (template("", "{{ '' if enable_thinking else '<no>' }}"), ASKED + "<no>"),
    "channel": (template("<|channel|>final<|message|>"), ASKED + "<|channel|>final<|message|>"),
    "space before the answer": (template("{{ ' ' }}"), ASKED),
    "always opens": ("{{ messages[0].content }} me: <think>{{ '\n' }}", "Hi me: " + EMPTY),
    "always opens, in brackets": ("{{ messages[0].content }} me: [THINK]", "Hi me: [THINK][/THINK]"),
    "always opens the answer": ("{{ messages[0].content }} me: <reply>", "Hi me: <reply>"),
    "date": (
        template(before="{{ strftime_now('%d %b %Y, %B %-d, %Y-%m-%d') if strftime_now is defined }}"),
        "01 Jan 2025, January 1, 2025-01-01" + ASKED,
    ),
}


@pytest.mark.parametrize("kind", REPLIES)
def test_a_chat_ends_where_the_answers_text_begins(kind):
    assert opening(REPLIES[kind][0]) == REPLIES[kind][1]


@pytest.mark.parametrize(
    ("before", "first"),
    [
        ("", "<s>system\nBe brief.<end><s>user\nA"),
        ("{{ raise_exception('no') if messages[0].role == 'system' }}", "<s>user\nBe brief.\n\nA"),
        ("{% set messages = messages | rejectattr('role', 'eq', 'system') %}", "<s>user\nBe brief.\n\nA"),
    ],
    ids=["taken", "refused", "dropped"],
)
def test_a_conversation_keeps_its_system_message(before, first):
    conversation = [turn("system", "Be brief."), turn("user", "A"), turn("assistant", "B"), turn("user", "Hi")]
    assert opening(template(before=before), conversation) == first + "<end><s>assistant\nB<end>" + ASKED


@pytest.mark.parametrize(
    "broken",
    ["{% if", "{{ 1 / 0 }}", "{{ messages + 1 }}", "{{ raise_exception('no') }}", "no text", {"tools": "only"},
     template(before="{{ 1 / 0 if messages[0].content == 'Hi' }}")],
)  # fmt: skip
def test_a_template_that_fails_gives_no_chat_and_one_note(broken, caplog):
    encoder = encoder_with(broken)
    assert encoder.chat("Hi") is None and encoder.chat("Hi") is None and 2 in encoder.stops
    assert caplog.text.count("chat template fails") == 1


def test_stops_come_from_every_place_that_names_one(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 8]}))
    encoder = encoder_with(template(end=" <end>\n"), tmp_path, eos_token_id=[5, 6])
    assert encoder.stops == {2, 5, 6, 7, 8, *encoder.encode("<end>")}
    assert encoder_with(template(end="\nUser:")).stops == {2}  # ordinary text ends nothing


@pytest.mark.parametrize("family", families.FAMILIES)
def test_the_matrices_to_fit(family):
    with torch.device("meta"):
        skeleton = families.auto(family).from_config(families.config(family))
    assert structure.fitted_matrices(skeleton) == families.FAMILIES[family][1:]


@pytest.mark.parametrize("stream", [False, True], ids=["held", "streamed"])
@pytest.mark.parametrize("family", families.FAMILIES)
def test_gradients_reach_the_matrices_to_fit(tmp_path, monkeypatch, family, stream):
    if stream:
        monkeypatch.setattr(networks, "STREAM_FROM", 0)
    model = tiny.opened(families.save(tmp_path, family))
    names, _ = structure.fitted_matrices(model.source.skeleton)
    assert all(f"{name}.weight" in model.source.stored for name in names)
    gains = {name: torch.ones((), requires_grad=True) for name in names}
    hooks = {name: lambda _, __, output, gain=gain: output * gain for name, gain in gains.items()}
    with model.network.hooked(hooks):
        states = model.network.read([Read(tuple(range(5, 25)), range(20)), Read((5, 6, 9), [2])])
    assert all(0 < slope.abs() < torch.inf for slope in torch.autograd.grad(states[:, 0].sum(), [*gains.values()]))


def test_shared_layers_are_not_separate_layers():
    with torch.device("meta"):
        assert not structure.layers(families.auto("albert").from_config(families.config("albert")))


def trained(folder, good, bad):
    """A model that has learnt the trial's texts after each start in `good`, and noise after each in `bad`."""
    model, tokenizer = tiny.model("qwen2", tied=False).train(), tiny.tokenizer()
    texts = [tokenizer.encode(text) for text in trial.TEXTS]
    length = min(map(len, texts))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(50):
        ids = torch.tensor([[*start, *text][:length] for start in good + bad for text in texts])
        labels = ids.clone()
        labels[len(good) * len(texts) :] = torch.randint(4, 900, (len(bad) * len(texts), length))
        optimizer.zero_grad()
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tiny.opened(folder).encoder


def test_a_model_gets_the_start_token_that_its_tokenizer_leaves_out(tmp_path):
    encoder = trained(tmp_path, good=[(0,)], bad=[(), (1,), (2,)])
    assert encoder.usual_starts.text == ()
    assert encoder.start == encoder.document_start == (0,) == encoder.gap("The river").ids[:1]


def test_a_turn_marker_does_not_start_a_document(tmp_path):
    encoder = trained(tmp_path, good=[(), (1,)], bad=[(0,), (2,)])
    assert (encoder.start, encoder.document_start) == ((), (1,))


@pytest.mark.parametrize("family", [*tiny.CAUSAL, *tiny.UNUSUAL, *tiny.MASKED])
def test_a_model_with_no_need_keeps_its_tokenizers_start(tmp_path, family):
    encoder = tiny.opened(tiny.save(tmp_path, family)).encoder
    assert encoder.start == ((0,) if family in ("llama", "gemma2", *tiny.MASKED) else ())
    assert encoder.document_start == (0,)


def test_tokens_need_no_weights(llama, bert, monkeypatch):
    monkeypatch.delattr(Source, "load")
    encoder = tiny.opened(llama).encoder
    assert encoder.token("he") and encoder.word("surgeon") and encoder.stops and encoder.room == encoder.limit - 1
    assert tiny.opened(bert).encoder.start == (0,)


def test_the_encoder_does_not_keep_the_weights_alive(llama):
    model = tiny.opened(llama)
    encoder, network = model.encoder, weakref.ref(model.network)
    del model
    gc.collect()
    assert encoder.start == (0,) and network() is None


@pytest.mark.parametrize("stream", [False, True], ids=["held", "streamed"])
@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("llama", "model.layers.1.mlp.up_proj.weight", torch.nan),
        ("llama", "model.norm.weight", torch.inf),
        ("llama", "lm_head.weight", torch.nan),
        ("llama", "model.embed_tokens.weight", -torch.inf),
        ("gpt2", "transformer.wpe.weight", torch.nan),
        ("phi", "lm_head.bias", torch.nan),
        ("qwen2_moe", "model.layers.0.mlp.experts.down_proj", torch.nan),
        ("bert", "bert.encoder.layer.0.output.dense.weight", torch.nan),
    ],
)
def test_one_bad_weight_is_refused_by_name(tmp_path, monkeypatch, family, name, value, stream):
    if stream:
        monkeypatch.setattr(networks, "STREAM_FROM", 0)
    model = tiny.model(family, tied=False)
    model.get_parameter(name).data.view(-1)[-1] = value
    model.save_pretrained(tmp_path)
    tiny.tokenizer(family in tiny.MASKED).save_pretrained(tmp_path)
    with pytest.raises(EmbedsurgeonError, match=f"not finite.*{name.removesuffix('.weight').split('.')[-1]}"):
        _ = tiny.opened(tmp_path).network


def test_an_overflow_of_float16_is_told_from_damage(tmp_path):
    built = tiny.model()
    built.model.norm.weight.data.fill_(60_000)
    built.half().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    model = tiny.opened(tmp_path)
    network = model.network  # fine in float32
    network.model.half()
    network.dtype = torch.float16  # as on an accelerator
    with pytest.raises(EmbedsurgeonError, match=r"not finite.*float16.*--device cpu"):
        trial.check_finite(model.source, network)


def test_running_out_of_memory_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as cpu:
        torch.empty(2**60, dtype=torch.uint8)
    mps = RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB, max allowed: 9.07 GB).")
    assert all(map(devices.is_out_of_memory, [cpu.value, mps, torch.OutOfMemoryError(), MemoryError()]))
    assert not any(map(devices.is_out_of_memory, [RuntimeError("shapes differ"), ValueError("out of memory")]))
    assert [devices.shares_memory(torch.device(name)) for name in ("cpu", "mps", "cuda")] == [True, True, False]
