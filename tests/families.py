"""Tiny random models of families whose blocks are not one attention and one MLP, and the matrices to fit in each."""

from typing import NamedTuple

import tiny
import torch
import transformers

MLP, ATTENTION, MIXER = (f"{kind} output matrices" for kind in ("MLP", "attention", "mixer"))


class Family(NamedTuple):
    sizes: dict
    matrices: list
    called: str = MLP


def each(suffix, stack="model.layers", count=2):
    return [f"{stack}.{i}.{suffix}" for i in range(count)]


GATED = {**tiny.GATED, "head_dim": 8}
ROUTED = {**GATED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL = {**GATED, "num_local_experts": 4, "num_experts_per_tok": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
# The side paths are wider than the MLP, so that size alone cannot find it.
PER_LAYER = {
    **GATED,
    "vocab_size_per_layer_input": 1000,
    "hidden_size_per_layer_input": 64,
    "layer_types": ["sliding_attention", "full_attention"],
}
MASKED = ("albert", "squeezebert")
DOWN, OUT = each("mlp.down_proj"), each("self_attn.o_proj")
FAMILIES = {
    "gemma4_text": Family({**PER_LAYER, "global_head_dim": 8}, DOWN),
    "gemma3n_text": Family({**PER_LAYER, "num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]}, DOWN),
    "nemotron_h": Family(
        {
            **{key: value for key, value in GATED.items() if key != "num_hidden_layers"},
            "hybrid_override_pattern": "M-*E",
            "mamba_num_heads": 4,
            "mamba_head_dim": 16,
            "ssm_state_size": 4,
            "n_groups": 1,
            "chunk_size": 8,
            "n_routed_experts": 4,
            "moe_intermediate_size": 16,
            "moe_shared_expert_intermediate_size": 16,
            "moe_latent_size": 24,
        },
        ["model.layers.1.mixer.down_proj", "model.layers.3.mixer.shared_experts.down_proj"],
    ),
    "falcon_h1": Family({**GATED, **MAMBA, "mamba_d_ssm": 64}, each("feed_forward.down_proj")),
    "jamba": Family(
        {**ROUTED, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "use_mamba_kernels": False},
        ["model.layers.0.feed_forward.down_proj"],
    ),
    "qwen3_next": Family(
        {
            **ROUTED,
            "shared_expert_intermediate_size": 24,
            "layer_types": ["linear_attention", "full_attention"],
            **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
            **{f"linear_num_{part}_heads": 4 for part in ("key", "value")},
        },
        each("mlp.shared_expert.down_proj"),
    ),
    "lfm2": Family({**GATED, "layer_types": ["conv", "full_attention"]}, each("feed_forward.w2")),
    "lfm2_moe": Family(  # one dense layer in four
        {**ROUTED, "num_hidden_layers": 4, "num_dense_layers": 1, "layer_types": ["conv"] * 3 + ["full_attention"]},
        [*each("conv.out_proj", count=3), "model.layers.3.self_attn.out_proj"],
        MIXER,
    ),
    "granitemoehybrid": Family(
        {**LOCAL, **MAMBA, "shared_intermediate_size": 24, "layer_types": ["mamba", "attention"]},
        each("shared_mlp.output_linear"),
    ),
    "granitemoe": Family(LOCAL, OUT, ATTENTION),
    "qwen3_moe": Family(ROUTED, OUT, ATTENTION),
    "gpt_oss": Family(LOCAL, OUT, ATTENTION),
    "mixtral": Family(LOCAL, OUT, ATTENTION),
    "olmoe": Family({**ROUTED, "num_key_value_heads": 4}, OUT, ATTENTION),
    "mamba": Family(tiny.UNUSUAL["mamba"], each("mixer.out_proj", "backbone.layers"), MIXER),
    "mamba2": Family(
        {**tiny.UNUSUAL["mamba"], "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
        each("mixer.out_proj", "backbone.layers"),
        MIXER,
    ),
    "albert": Family(
        {**tiny.SMALL, "intermediate_size": 48, "embedding_size": 16},
        ["albert.encoder.albert_layer_groups.0.albert_layers.0.ffn_output"],
    ),
    "squeezebert": Family(
        {**tiny.SMALL, "intermediate_size": 48, "embedding_size": 32},
        ["cls.predictions.transform.dense"],
        "matrices before the head",
    ),
    "jetmoe": Family(  # its attention's outputs are routed experts too
        {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48, "kv_channels": 8},
        each("self_attention.kv_proj"),
        "layer matrices",
    ),
    "gemma3": Family(  # the vision tower is as deep as the language model, and larger
        {
            "text_config": GATED,
            "vision_config": {**tiny.SMALL, "intermediate_size": 256, "image_size": 16, "patch_size": 8},
            "mm_tokens_per_image": 4,
        },
        each("mlp.down_proj", "model.language_model.layers"),
    ),
}


def auto(family):
    return transformers.AutoModelForMaskedLM if family in MASKED else transformers.AutoModelForCausalLM


def config(family):
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "vocab_size": len(tiny.tokenizer())}
    sizes = FAMILIES[family].sizes
    sizes = {**sizes, "text_config": sizes["text_config"] | ids} if "text_config" in sizes else sizes | ids
    return transformers.AutoConfig.for_model(family, **sizes)


def save(folder, family):
    torch.manual_seed(0)
    auto(family).from_config(config(family)).bfloat16().save_pretrained(folder)
    tiny.tokenizer(masked=family in MASKED).save_pretrained(folder)
    return folder
