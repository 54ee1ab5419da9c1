"""Text that a causal model writes itself."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import Cache

from ..progress import progress
from .network import Network
from .packing import Ids

CACHE_BYTES = 2**31  # of keys and values in one batch


@torch.no_grad()
def continue_texts(
    network: Network, openings: Sequence[Ids], length: int, seed: int, allowed: Tensor, label: str
) -> list[Ids]:
    """Each opening, continued to `length` tokens by plain sampling among the `allowed` token ids."""
    config = network.model.config.get_text_config()
    groups = getattr(config, "num_attention_heads", 1) / (getattr(config, "num_key_value_heads", None) or 1)
    width = config.hidden_size / (groups if getattr(config, "num_key_value_heads", None) else 1)
    size = int(min(256, max(1, CACHE_BYTES // (8 * config.num_hidden_layers * width * length))))
    draws = torch.rand(len(openings), length, generator=torch.Generator().manual_seed(seed)).to(network.device)
    allowed = allowed.to(network.device)
    head = network.head.select(allowed)
    head = head.with_weight(head.weight.float())
    blocks = [head.select(rows) for rows in head.blocks()]
    accepted = inspect.signature(network.model.forward).parameters
    keyword = next((name for name in ("cache", "cache_params", "past_key_values") if name in accepted), None)
    texts: list[Ids] = []
    with progress(label, len(openings)) as advance:
        for first in range(0, len(openings), size):
            batch = [opening[:length] for opening in openings[first : first + size]]
            ids = torch.tensor([opening + (-1,) * (length - len(opening)) for opening in batch], device=network.device)
            seen = 0
            memory: dict[str, Cache] = {}
            steps = range(min(map(len, batch)), length)
            # Longer openings are fed token by token while the shorter ones are sampled, so nothing is padded.
            for step in steps:
                states, output = network.forward(input_ids=ids[:, seen:step], use_cache=True, **memory)
                cache = next((value for value in output.values() if isinstance(value, Cache)), None)
                if keyword and cache is not None:
                    seen, memory = step, {keyword: cache}
                last = states[:, -1].to(network.device, torch.float32)
                choice = _draw([block.logits(last) for block in blocks], draws[first : first + size, step])
                ids[:, step] = torch.where(ids[:, step] < 0, allowed[choice], ids[:, step])
                advance(len(batch) / len(steps))
            texts += map(tuple, ids.tolist())
    return texts


def _draw(blocks: list[Tensor], uniform: Tensor) -> Tensor:
    """Inverts the distribution function, by block and then within it: far quicker than `multinomial`."""
    peak = torch.stack([block.amax(1) for block in blocks]).amax(0)[:, None]
    masses = torch.stack([block.sub_(peak).clamp_(min=-60).exp_().sum(1) for block in blocks], 1)  # [texts, blocks]
    ends = masses.cumsum(1)
    target = uniform[:, None] * ends[:, -1:]
    which = (ends[:, :-1] < target).sum(1, keepdim=True)
    rest = target - (ends - masses).gather(1, which)
    choice = torch.zeros_like(which[:, 0])
    for i, block in enumerate(blocks):
        rows = which[:, 0] == i
        choice[rows] = i * blocks[0].shape[1] + (block[rows].cumsum(1)[:, :-1] < rest[rows]).sum(1)
    return choice
