"""Which checkpoints open, and the cause that is named for those that do not."""

import json
import sys

import pytest
import sentencepiece
import tiny
import torch
import transformers
from test_patching import rewrite, shifts, written

import embedsurgeon
from embedsurgeon import EmbedsurgeonError
from embedsurgeon.checkpoint import naming, shard
from embedsurgeon.checkpoint.source import Source


def configure(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return folder


def test_a_sentencepiece_file_is_tokenizer_enough(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(tiny.passages()), model_writer=file, vocab_size=300, model_type="bpe", minloglevel=2
        )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode("she said that")
    assert Source(tmp_path).tokenizer.encode("she said that", add_special_tokens=False) == expected


@pytest.mark.parametrize(
    "wish",
    [
        {"attn_implementation": "flash_attention_2"},
        {"_attn_implementation": "flash_attention_3"},
        {"attn_implementation": {"": "flash_attention_2"}},
        {"experts_implementation": "sonicmoe"},
    ],
    ids=str,
)
def test_a_wish_for_a_missing_kernel_is_passed_over_and_passed_on(tmp_path, wish):
    source = Source(configure(tiny.save(tmp_path / "source", "qwen2_moe"), **wish))
    assert source.load()(torch.tensor([[5, 6]])).logits.isfinite().all()
    out = written(source, shifts(source, [source.head]), tmp_path / "out")
    assert json.loads((out / "config.json").read_text()).items() >= wish.items()


@pytest.mark.parametrize("form", ["_orig_mod.model.", "module.model.", "model._orig_mod."])
def test_keys_from_a_wrapped_model_are_named_as_the_cause(tmp_path, form):
    rewrite(tiny.save(tmp_path), lambda found: {key.replace("model.", form): value for key, value in found.items()})
    with pytest.raises(EmbedsurgeonError, match=r"compiled or distributed.*'(_orig_mod|module)\.'"):
        Source(tmp_path).load()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("key", ["model.embed_tokens.weight", "model.layers.1.mlp.experts.3.up_proj.weight"])
def test_one_value_that_is_not_finite_is_found(tmp_path, monkeypatch, key, value):
    def spoil(found):
        found[key][-1, -1] = value
        return found

    monkeypatch.setattr(shard, "WINDOW", 5000)
    rewrite(tiny.save(tmp_path, "qwen2_moe", dtype=torch.bfloat16), spoil)
    with pytest.raises(EmbedsurgeonError, match=f"{key}.*finite"):
        Source(tmp_path).require_finite()


def test_masks_and_large_weights_are_finite_enough(tmp_path):
    more = {"h.0.attn.masked_bias": torch.tensor(-torch.inf), "transformer.ln_f.bias": torch.full([32], 3e38)}
    Source(rewrite(tiny.save(tmp_path, "gpt2"), lambda found: found | more)).require_finite()


@pytest.mark.parametrize("family", ["bert", "qwen3"])
@pytest.mark.parametrize(
    ("auto", "cause"), [("AutoModel", "embedding model"), ("AutoModelForSequenceClassification", "classifier")]
)
def test_models_for_other_tasks_are_refused_from_their_config(tmp_path, family, auto, cause):
    model = getattr(transformers, auto).from_config(tiny.model(family).config)
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_text("never read")
    with pytest.raises(EmbedsurgeonError, match=cause):
        Source(tmp_path)
    with pytest.raises(EmbedsurgeonError, match=cause):
        embedsurgeon.apply(model, "concept", tokenizer=tiny.tokenizer())


def test_a_sentence_transformer_is_refused_whatever_its_class(tmp_path):
    (tiny.save(tmp_path, "qwen3") / "modules.json").write_text("[]")
    with pytest.raises(EmbedsurgeonError, match="embedding model"):
        Source(tmp_path)


def test_a_bare_gpt2_is_a_language_model(tmp_path):
    tiny.model("gpt2").transformer.save_pretrained(tmp_path)
    assert Source(tmp_path).load()


def test_plain_names_serve_without_the_private_mapping(tmp_path, monkeypatch):
    tiny.model("gpt2").transformer.save_pretrained(tmp_path / "source")
    usual, plain = Source(tmp_path / "source"), Source(tmp_path / "source")
    expected = usual.keys
    for module in ("conversion_mapping", "core_model_loading"):
        monkeypatch.setitem(sys.modules, f"transformers.{module}", None)
    assert plain.keys == expected
    assert naming.own_key(plain.skeleton, plain.head) == "lm_head.weight"
