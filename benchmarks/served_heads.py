"""Whether llama.cpp keeps, drops or refuses an untied head, on a tiny random model of each family.

python benchmarks/served_heads.py LLAMA_CPP_SOURCE [FAMILY ...] [--recipe balanced]

Each model is written tied, and then by our writer with a very different head. What llama.cpp predicts from the second
is compared with what transformers predicts from both. The tied model is the control: it must convert and agree.
With --recipe, the second model is what `apply` writes.
"""

import argparse
import random
import shutil
import string
import tempfile
from pathlib import Path

import llamacpp
import numpy as np
import sentencepiece
import torch
import transformers
from huggingface_hub import hf_hub_download

import embedsurgeon
from embedsurgeon.checkpoint import writer
from embedsurgeon.checkpoint.patch import Change, Patch
from embedsurgeon.checkpoint.source import Source, quiet

PIECES = 512
PROMPT, CANDIDATES = [2, 300, 310, 320, 330, 340], list(range(300, 400))
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
    "tie_word_embeddings": True,
}
GEMMA = {"query_pre_attn_scalar": 32}
LFM = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
PER_LAYER = {"vocab_size_per_layer_input": PIECES, "hidden_size_per_layer_input": 32}
GEMMA3 = {**GEMMA, "num_hidden_layers": 6}  # llama.cpp needs a layer with full attention, and that is every sixth
GEMMA4 = {**PER_LAYER, "global_head_dim": 64, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
FAMILIES = {
    "llama": {},
    "gemma": {},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA3,
    "gemma3": {"text_config": {**GEMMA3, "vocab_size": PIECES + 16}, "vision_config": VISION, "mm_tokens_per_image": 4},
    "gemma3n_text": {  # llama.cpp takes the real model's per-layer width and its first 20 layers for granted
        **PER_LAYER,
        "hidden_size_per_layer_input": 256,
        "num_hidden_layers": 20,
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 10,
    },
    "gemma4_text": GEMMA4,
    "gemma4": {"text_config": GEMMA4},
    "cohere": {"logit_scale": 1.0},
    "cohere2": {"logit_scale": 1.0, "rotary_pct": 1.0, "num_hidden_layers": 4},
    "lfm2": LFM,
    "lfm2_moe": {**LFM, "num_dense_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def write_tokenizer(family, folder):
    """The converter wants SentencePiece for a Gemma, and otherwise a tokenizer that it knows. Returns the size."""
    if not family.startswith("gemma"):
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), folder / name)
        return len(transformers.AutoTokenizer.from_pretrained(folder))
    rng = random.Random(0)
    lines = ("".join(rng.choices(string.ascii_lowercase + "    ", k=60)) for _ in range(200))
    with (folder / "tokenizer.model").open("wb") as file:
        ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
        settings = {"model_type": "bpe", "vocab_size": PIECES, "byte_fallback": True, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **ids, **settings)
    transformers.GemmaTokenizer.from_pretrained(folder, mask_token="<unk>").save_pretrained(folder)
    return PIECES


def write_models(family, tied, edited, recipe):
    common, own = {**SMALL, "vocab_size": write_tokenizer(family, tied)}, FAMILIES[family]
    sizes = {**own, "text_config": common | own["text_config"]} if "text_config" in own else common | own
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    model.save_pretrained(tied)
    if recipe:
        embedsurgeon.apply(tied, recipe, edited, corpus="self", tokens=2048, check=False)
        return
    source = Source(tied)
    rows, width = source.head_shape
    writer.write(source, Patch.of({source.head: Change(torch.randn(rows, 8), 0.05 * torch.randn(8, width))}), edited)


@torch.no_grad()
def expected(folder):
    return Source(folder).load()(torch.tensor([PROMPT])).logits[0, -1, CANDIDATES].log_softmax(0).numpy()


def served(tree, folder):
    with llamacpp.serving(llamacpp.convert(tree, folder, folder.with_suffix(".gguf"), "f32")) as server:
        return server.log_probs(PROMPT, CANDIDATES)


def verdict(tree, family, recipe, work):
    tied, edited = work / "tied", work / "edited"
    for folder in (tied, edited):
        folder.mkdir()
    write_models(family, tied, edited, recipe)
    old, new = expected(tied), expected(edited)
    try:
        control = np.abs(served(tree, tied) - old).max()
    except llamacpp.Refused as error:
        return f"not tested, since the tied model fails: {error}"
    try:
        found = served(tree, edited)
    except llamacpp.Refused as error:
        return f"refuses: {error} (control {control:.3f})"
    to_old, to_new = np.abs(found - old).max(), np.abs(found - new).max()
    errors = f"{to_new:.3f} from the edited model, {to_old:.3f} from its source (control {control:.3f})"
    return f"{'keeps' if to_new < to_old else 'drops'}: log-probabilities are up to {errors}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tree", type=Path, help="llama.cpp's source, which holds the converter")
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument("--recipe")
    arguments = parser.parse_args()
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as work, quiet():
            print(family, verdict(arguments.tree, family, arguments.recipe, Path(work)), flush=True)


if __name__ == "__main__":
    main()
