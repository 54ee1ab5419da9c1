"""Writes a checkpoint with random weights and a real model's shape.

python benchmarks/shapes.py 1.8B FOLDER [TOKENIZER]
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {"1.8B": (24, 2048, 5504, 16, 16, 151_936), "7B": (28, 3584, 18_944, 28, 4, 152_064)}
TOKENS = 151_646  # as in Qwen's tokenizer; the other rows are padding
SHARD = 2 * 10**9  # bytes


def write_tokenizer(folder, name):
    """A real tokenizer, filled up to Qwen's size with tokens that no text produces."""
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    content = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary |= {f"filler{i}": i for i in range(len(vocabulary), TOKENS)}
    (folder / "tokenizer.json").write_text(json.dumps(content))


def write(shape, folder, tokenizer="openai-community/gpt2"):
    config = transformers.Qwen2Config(
        **dict(zip(KEYS, SHAPES[shape], strict=True)), tie_word_embeddings=False, dtype="bfloat16"
    )
    config.save_pretrained(folder)
    write_tokenizer(folder, tokenizer)
    with torch.device("meta"):
        sizes = {name: p.shape for name, p in transformers.Qwen2ForCausalLM(config).named_parameters()}
    shards = [[]]
    for name, size in sizes.items():
        if shards[-1] and 2 * (size.numel() + sum(sizes[n].numel() for n in shards[-1])) > SHARD:
            shards.append([])
        shards[-1].append(name)

    torch.manual_seed(0)
    pool = torch.empty(2**27).normal_(0, 0.02).bfloat16()  # drawing every weight afresh would take minutes

    def tensor(name):
        size = sizes[name]
        if len(size) == 1:
            return torch.full(size, float("norm" in name), dtype=torch.bfloat16)
        starts = torch.randint(2**26, (-(-size.numel() // 2**26),))
        return torch.cat([pool[start : start + 2**26] for start in starts])[: size.numel()].view(size).clone()

    places = {}
    for i, names in enumerate(shards, 1):
        file = f"model-{i:05}-of-{len(shards):05}.safetensors"
        save_file({name: tensor(name) for name in names}, folder / file, {"format": "pt"})
        places |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": 2 * sum(size.numel() for size in sizes.values())}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
