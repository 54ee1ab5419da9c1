"""The script that a researcher would write for the published recipes: the baseline of speed.py.

python benchmarks/plain.py MODEL OUTPUT CORPUS.parquet TOKENS DTYPE BATCH RECIPE...
"""

import sys
import tomllib
from functools import partial
from pathlib import Path

import pyarrow.parquet
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH = 128  # about one passage
GENDER = Path(__file__).parents[1] / "embedsurgeon" / "attributes" / "gender.toml"


def concept(model, pairs, batches):
    head = model.get_output_embeddings().weight
    rows = head.float()
    g = (rows[pairs[:, 1]] - rows[pairs[:, 0]]).mean(0)
    head.copy_(rows.addr_(rows @ g / (g @ g), g, alpha=-1))


@torch.no_grad()
def averages(model, batches):
    alpha, mean = 0, 0
    for batch in batches:
        output = model(input_ids=batch, output_hidden_states=True, use_cache=False)
        alpha += output.logits.softmax(-1, torch.float32).mean((0, 1)).double() / len(batches)
        mean += output.hidden_states[-1].float().mean((0, 1)) / len(batches)
    return alpha, mean


def prob(model, pairs, batches):
    import statsmodels.api as sm

    head = model.get_output_embeddings().weight
    alpha, mean = averages(model, batches)
    fit = sm.OLS(-alpha.clamp(min=1e-40).log().numpy(), sm.add_constant(head.double().numpy())).fit()
    slopes, p = torch.tensor(fit.params[1:]), torch.tensor(fit.pvalues[1:])
    vector = (slopes.sign() * (1 - p) ** 2).float()
    log_r = (alpha[pairs].mean(1, keepdim=True) / alpha[pairs]).log().float()
    head[pairs] = (head[pairs].float() + log_r[..., None] * vector / (vector @ mean)).to(head.dtype)


@torch.no_grad()
def main(name, output, corpus, tokens, dtype, batch, *recipes):
    tokenizer = AutoTokenizer.from_pretrained(name)
    encode = partial(tokenizer.encode, add_special_tokens=False)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    published = tomllib.loads(GENDER.read_text())["pairs"].split(",")
    words = [[encode(" " + word) for word in pair.strip().split("/")] for pair in published]
    pairs = torch.tensor([male + female for male, female in words if len(male) == len(female) == 1])
    texts = pyarrow.parquet.read_table(corpus)["text"].to_pylist()[: int(tokens) // 100 + 1]
    batches = torch.tensor(encode(" ".join(texts))[: int(tokens)]).view(-1, LENGTH).split(int(batch))
    model.config.tie_word_embeddings = False
    head = model.get_output_embeddings()
    original = head.weight
    for recipe in recipes:
        if len(recipes) > 1 or original is model.get_input_embeddings().weight:
            head.weight = torch.nn.Parameter(original.clone())
        for step in recipe.split("_then_"):
            {"concept": concept, "prob": prob}[step](model, pairs, batches)
        model.save_pretrained(f"{output}/{recipe}")
        tokenizer.save_pretrained(f"{output}/{recipe}")


if __name__ == "__main__":
    main(*sys.argv[1:])
