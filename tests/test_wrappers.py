"""The language model inside a vision or audio wrapper is edited, and the rest stays as it was."""

import pytest
import tiny
import torch
import transformers
from test_patching import rewrite, shifts, state, written

from embedsurgeon.api import in_memory
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.model.encoder import Read

VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PICTURE = {**VIT, "image_size": 16, "patch_size": 8}
QWEN = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
ROPE = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
WRAPPERS = {  # the text config's settings, and the wrapper's
    "qwen2_5_vl": ({"rope_parameters": ROPE}, {"vision_config": QWEN}),
    "qwen3_5": (
        {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], **LINEAR},
        {"vision_config": QWEN},
    ),
    "llava": ({"model_type": "llama"}, {"vision_config": PICTURE}),
    "mistral3": ({"model_type": "mistral"}, {"vision_config": PICTURE}),
    "gemma3": ({"head_dim": 8}, {"vision_config": PICTURE, "mm_tokens_per_image": 4}),
    "gemma4": (
        {"head_dim": 8, "global_head_dim": 8, "vocab_size_per_layer_input": 1024, "hidden_size_per_layer_input": 8},
        {"vision_config": {**VIT, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}},
    ),
    "llama4": (
        {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2},
        {"vision_config": {**PICTURE, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}},
    ),
    "mllama": (
        {"cross_attention_layers": [0]},
        {"vision_config": {**PICTURE, "attention_heads": 2, "num_global_layers": 1, "vision_output_dim": 16}},
    ),
    "qwen2_audio": (
        {"model_type": "qwen2"},
        {"audio_config": {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}},
    ),
}
AUTOS = (transformers.AutoModelForMultimodalLM, transformers.AutoModelForCausalLM)
TIES = [(family, tied, tied) for family in WRAPPERS for tied in (False, True) if (family, tied) != ("mllama", True)]


def save(folder, family, tied=False, text_tied=False):
    text, rest = WRAPPERS[family]
    ids = {"vocab_size": 1024, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    text = {**tiny.GATED, **ids, **text, "tie_word_embeddings": text_tied}
    config = transformers.AutoConfig.for_model(family, text_config=text, tie_word_embeddings=tied, **rest)
    torch.manual_seed(0)
    AUTOS[0].from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def loads(folder):
    """The model under each auto class that finds all of its tensors."""
    config = transformers.AutoConfig.from_pretrained(folder)
    autos = AUTOS if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else AUTOS[:1]
    found = {auto: auto.from_pretrained(folder, output_loading_info=True) for auto in autos}
    return {auto: model for auto, (model, report) in found.items() if not report["missing_keys"]}


def last_mlp(model):
    return [name for name, _ in model.named_parameters() if "layers.1." in name and "down_proj.weight" in name][-1]


def edit_of(source):
    return shifts(source, [source.head, last_mlp(source.skeleton)])


@pytest.mark.parametrize(("family", "tied", "text_tied"), [*TIES, ("qwen3_5", True, False), ("qwen3_5", False, True)])
def test_every_class_that_loads_the_source_gets_the_edit_and_nothing_else(tmp_path, family, tied, text_tied):
    source = Source(save(tmp_path / "source", family, tied, text_tied))
    after = loads(written(source, edit_of(source), tmp_path / "out"))
    for auto, model in loads(source.folder).items():
        expected = state(model)
        expected[next(name for name in expected if name.endswith("lm_head.weight"))] += 1
        expected[last_mlp(model)] += 2
        torch.testing.assert_close(after[auto].state_dict(), expected, atol=0, rtol=0)
        with in_memory.as_source(model, source.tokenizer, False) as scratch:
            in_memory.edit(model, scratch, edit_of(scratch))
        model.tie_weights()
        torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("family", WRAPPERS)
def test_the_network_gives_the_wrappers_own_logits_on_text(tmp_path, family):
    network = tiny.opened(save(tmp_path, family)).network
    texts = [(5, 6, 7, 8), (5, 6, 9)]
    plain = AUTOS[0].from_pretrained(tmp_path)
    with torch.no_grad():
        expected = torch.cat([plain(input_ids=torch.tensor([ids]), use_cache=False).logits[0] for ids in texts])
        found = network.head.logits(network.read([Read(ids, range(len(ids))) for ids in texts]))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_wrapper_without_its_vision_tensors_still_loads(tmp_path):
    rewrite(save(tmp_path, "qwen3_5"), lambda found: {k: v for k, v in found.items() if "visual" not in k})
    assert Source(tmp_path).load()
