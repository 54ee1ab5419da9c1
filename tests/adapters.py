"""What the tests of adapters share: hand-made edits, users' adapters, and logits as users get them."""

import peft
import tiny
import torch

from embedsurgeon.checkpoint.patch import Change, Patch
from embedsurgeon.model import structure

IDS = torch.arange(5, 400, 23)[None]
PEFT_WARNINGS = "ignore::UserWarning:peft"


def plain(folder, family="llama"):
    return tiny.auto(family).from_pretrained(folder)


def adapted(base, adapter, family="llama"):
    return peft.PeftModel.from_pretrained(plain(base, family), str(adapter))


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits.float()


def agree(first, second, tolerance=1e-4):
    first, second = (each if isinstance(each, torch.Tensor) else logits(each) for each in (first, second))
    return (first - second).norm() <= tolerance * second.norm()


def edit_of(source, embedding=True):
    """Shaped as the default recipe's: the input embedding, the last matrix of each layer, and the head thrice."""
    generator = torch.Generator().manual_seed(0)
    shapes = {name: p.shape for name, p in source.skeleton.named_parameters(remove_duplicate=False) if p.ndim == 2}

    def change(name, rank):
        rows, columns = shapes[name]
        left, right = torch.randn(rows, rank, generator=generator), torch.randn(rank, columns, generator=generator)
        if name == source.embedding:
            left *= (torch.arange(rows) % 23 == 5)[:, None]  # a few words, and IDS among them
        return Change(left * 1e5, right * 2e-7)  # each beyond what float16 holds well

    trunk = [[n for n in shapes if n.startswith(f"{layer}.")][-1] for layer in structure.layers(source.skeleton)]
    ranks = {source.head: (1, 5, 64), **dict.fromkeys(trunk, (16,)), **({source.embedding: (1,)} if embedding else {})}
    return Patch({name: tuple(change(name, rank) for rank in each) for name, each in ranks.items()})


def trained(model, config=None, **settings):
    """A user's adapter, with every trainable tensor moved from where it began."""
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "down_proj"], **settings}
    model = peft.get_peft_model(model, config or peft.LoraConfig(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model.eval()
