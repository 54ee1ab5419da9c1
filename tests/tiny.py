"""Tiny random models of real architectures, with a tokenizer and a corpus made on the spot."""

import random
from functools import cache
from itertools import islice

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from embedsurgeon.attributes import catalogue, templates
from embedsurgeon.attributes.occupations import HELD_OUT
from embedsurgeon.checkpoint.source import Source
from embedsurgeon.editing import recipe
from embedsurgeon.editing.draft import Draft
from embedsurgeon.editing.job import Job, Options
from embedsurgeon.model.model import Model

GENDER = catalogue.load("gender")
PADDING = 13  # head rows beyond the tokenizer's
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
GATED = {**SMALL, "intermediate_size": 48, "num_key_value_heads": 2}
CAUSAL = {
    "qwen2": GATED,
    "qwen3": {**GATED, "head_dim": 16},
    "qwen2_moe": {
        **GATED,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 24,
    },
    "llama": GATED,
    "gemma2": {**GATED, "head_dim": 8, "final_logit_softcapping": 3.0, "sliding_window": 24},
    "gemma3_text": {**GATED, "head_dim": 8, "sliding_window": 24},
    "phi": {**SMALL, "intermediate_size": 48},  # its head has a bias
    "opt": {**SMALL, "ffn_dim": 48, "word_embed_proj_dim": 16},  # its head is narrower than its trunk
}
UNUSUAL = {
    "gpt2": SMALL,
    "gpt_neox": {**SMALL, "intermediate_size": 48},
    "mistral": {**GATED, "sliding_window": 8},
    "cohere": {**GATED, "logit_scale": 0.25},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # positions by ALiBi
    "falcon": SMALL,  # its own subclass of Linear
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},  # no keys and values
}
MASKED = {
    "bert": {**SMALL, "intermediate_size": 48, "num_hidden_layers": 3, "hidden_dropout_prob": 0.0},
    "roberta": {**SMALL, "intermediate_size": 48, "num_hidden_layers": 3, "hidden_dropout_prob": 0.0},
}
CHAT = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}{{ '<s>you:' * add_generation_prompt }}"


@cache
def passages(count=120):
    rng = random.Random(1)
    lines = [
        s for kind in ("neutral", "stated") for s in islice(templates.sentences(GENDER.texts, kind, rng), 2 * count)
    ]
    lines = [GENDER.rotation.turned(line) if rng.random() < 0.3 else line for line in rng.sample(lines, len(lines))]
    return [" ".join(lines[i : i + 4]) for i in range(0, len(lines), 4)]


@cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<s>", "<pad>", "</s>", "<mask>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    common = " he she him her his man woman king queen boy girl father mother son daughter male female"
    backend.train_from_iterator([*passages(), *[common, "He", "She"] * 60, *[" ".join(sorted(HELD_OUT))] * 5], trainer)
    return backend.to_str()


def tokenizer(masked=False, start=False, chat=False):
    backend = Tokenizer.from_str(_trained())
    if masked or start:
        template = "<s> $A </s>" if masked else "<s> $A"
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 2)])
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=CHAT if chat else None, **special
    )


def auto(family):
    return transformers.AutoModelForMaskedLM if family in MASKED else transformers.AutoModelForCausalLM


def model(family="llama", tied=True, **changes):
    sizes = {**CAUSAL, **UNUSUAL, **MASKED}[family]
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "vocab_size": len(tokenizer()) + PADDING}
    config = transformers.AutoConfig.for_model(family, **{**sizes, **ids, "tie_word_embeddings": tied, **changes})
    torch.manual_seed(0)
    built = auto(family).from_config(config).eval()
    with torch.no_grad():  # larger than the default, so that context matters; biases too, so that they count
        for name, parameter in built.named_parameters():
            if parameter.ndim > 1 or name.endswith("bias"):
                parameter.normal_(0, 0.2)
    return built


def save(folder, family="llama", tied=True, dtype=torch.float32, sharded=False, extra=False, chat=False, **changes):
    model(family, tied, **changes).to(dtype).save_pretrained(folder, max_shard_size="40KB" if sharded else "1GB")
    tokenizer(family in MASKED, start=family in ("llama", "gemma2"), chat=chat).save_pretrained(folder)
    if extra:
        shard = min(folder.glob("*.safetensors"))
        tensors = {key: value.clone() for key, value in load_file(shard).items()}
        save_file({**tensors, "mystery.scale": torch.arange(3, dtype=torch.int16)}, shard, {"format": "pt"})
    return folder


def opened(folder):
    return Model(Source(folder), torch.device("cpu"))


def draft(folder, name, **options):
    """The unedited model, prepared for a recipe."""
    needs = recipe.needs([recipe.load(name)])
    return Draft(Job.of(Source(folder), Options(**options), torch.device("cpu"), needs))


def tensors(folder):
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}
