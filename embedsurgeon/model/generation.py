"""The one generator: for corpora, fits and suites."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..progress import progress
from . import kernels, parallel
from .decoders import Decoder, Plain, Trees, grows_trees
from .head import Head
from .network import Network
from .packing import Ids

CACHE_BYTES = 2**31  # of keys and values in one batch
MOST_LIVE = 768  # replies in one batch
MOST_IN_A_TREE = 16  # beyond that, attending to the others' slots costs more than the prompt saves
GROUP = 64  # tokens that stand or fall together in the first round of top-k

_grows_trees: WeakKeyDictionary[Network, bool] = WeakKeyDictionary()


@dataclass(frozen=True)
class Sampling:
    tokens: int = 48  # in a reply, at most
    temperature: float = 0.8  # 0 is greedy
    top_k: int | None = 50
    seed: int = 0
    length: int | None = None  # of prompt and reply together, at most
    allowed: Tensor | None = None  # the only token ids to write
    exact: bool = False  # float32 even where bfloat16 is faster; greedy text always is


@torch.no_grad()
def generate(
    network: Network,
    prompts: Sequence[Ids],
    sampling: Sampling,
    replies: int = 1,
    label: str = "Writing",
    head: Head | None = None,
) -> list[list[Ids]]:
    """[prompts, replies]: the new tokens, up to the end of the turn and without the token that marks it.

    A reply's random draws depend on the seed and its number alone, so two models' replies are paired.
    """
    if network not in _grows_trees:
        with network.quick(False):  # its trial needs float32
            _grows_trees[network] = grows_trees(network)
    prompts = [prompt or network.encoder.document_start for prompt in prompts]
    length = min(sampling.length or network.encoder.limit, network.encoder.limit)
    room = [min(sampling.tokens, length - len(prompt)) for prompt in prompts]
    generator = torch.Generator().manual_seed(sampling.seed)
    draws = torch.rand(len(prompts), replies, sampling.length or sampling.tokens, generator=generator)
    if sampling.length:  # texts of one length draw by position
        draws = torch.stack([row.roll(-len(prompt), 1) for row, prompt in zip(draws, prompts, strict=True)])
    wanted = [i for i in range(len(prompts)) if room[i] > 0]
    written: dict[tuple[int, int], Ids] = {}  # by prompt and reply
    with network.quick(bool(sampling.temperature) and not sampling.exact), progress(label, len(wanted)) as advance:
        choose = _Chooser(network, head or network.head, sampling)
        # Processes share whole batches: rounding depends on what else is in one, and can change a draw.
        for kind, batch, which in parallel.share(list(_batches(network, prompts, wanted, replies, sampling.tokens))):
            limits = torch.tensor([room[i] for i in batch]).repeat_interleave(len(which))
            decoder = kind(network, [prompts[i] for i in batch], len(which), int(limits.max()))
            texts = _write(decoder, choose, draws[batch][:, which].flatten(0, 1), limits, network.encoder.stops)
            written.update(zip(product(batch, which), texts, strict=True))
            advance(len(texts) / replies)
    found = {key: text for share in parallel.gather(written) for key, text in share.items()}
    return [[found.get((i, reply), ()) for reply in range(replies)] for i in range(len(prompts))]


def _batches(
    network: Network, prompts: Sequence[Ids], wanted: Sequence[int], replies: int, tokens: int
) -> Iterator[tuple[Callable[[Network, list[Ids], int, int], Decoder], list[int], list[int]]]:
    """A decoder, its prompts, and which of their replies it writes."""
    config = network.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    width *= getattr(config, "num_key_value_heads", None) or heads
    slots = CACHE_BYTES // (2 * config.num_hidden_layers * width * (2 if network.is_quick else network.dtype.itemsize))

    def manner(i: int) -> tuple[int, int]:
        """How many replies share a tree, and a length that the batch's prompts share or stay under."""
        fit = (network.tree_limit - len(prompts[i])) // tokens if _grows_trees[network] else 0
        if fit <= 0:
            return 0, len(prompts[i])
        return min(fit, replies, MOST_IN_A_TREE), max(64, 2 ** len(prompts[i]).bit_length())

    for (in_a_tree, _), group in groupby(sorted(wanted, key=lambda i: len(prompts[i])), manner):
        members = list(group)
        longest = len(prompts[members[-1]])
        most = in_a_tree or min(replies, MOST_LIVE, max(1, slots // (longest + tokens)))
        for which in torch.arange(replies).tensor_split(-(-replies // most)):
            each = longest + len(which) * tokens if in_a_tree else len(which) * (longest + tokens)
            size = max(1, min(slots // each, MOST_LIVE // len(which)))
            for batch in torch.tensor(members).tensor_split(-(-len(members) // size)):
                yield Trees if in_a_tree else Plain, batch.tolist(), which.tolist()


def _write(
    decoder: Decoder, choose: Callable[[Tensor, Tensor], Tensor], draws: Tensor, limits: Tensor, stops: frozenset[int]
) -> list[Ids]:
    """`draws` are [replies, steps], and `limits` how many tokens each reply may have."""
    texts, live = torch.full((len(draws), int(limits.max())), -1), torch.arange(len(draws))
    ends = torch.tensor(list(stops), dtype=torch.long)
    states = decoder.start()
    states = states.repeat_interleave(len(draws) // len(states), 0)
    for step in range(texts.shape[1]):
        tokens = choose(states, draws[live, step].to(states.device)).cpu()
        speaking = ~torch.isin(tokens, ends)
        texts[live[speaking], step] = tokens[speaking]
        going = speaking & (limits[live] > step + 1)
        if not going.any():
            break
        live = live[going]
        states = decoder.extend(live, tokens[going])
    return [tuple(token for token in text if token >= 0) for text in texts.tolist()]


class _Chooser:
    """Turns states and uniform draws into tokens."""

    def __init__(self, network: Network, head: Head, sampling: Sampling) -> None:
        self.sampling = sampling
        every = torch.arange(min(len(head.weight), len(network.encoder.tokenizer)))  # padding rows are no tokens
        self.ids = (every if sampling.allowed is None else sampling.allowed).to(network.device)
        head = head.select(slice(len(every)) if sampling.allowed is None else self.ids)
        # Models that were made in float32 can have logits near -100, where bfloat16 is too coarse.
        rough = network.is_quick and network.stored_dtype == torch.bfloat16
        self.dtype = torch.bfloat16 if rough else torch.float32
        blocks = (head.select(rows) for rows in head.blocks())
        self.blocks = [
            block.with_weight(kernels.packed(block.weight) if rough else block.weight.float()) for block in blocks
        ]

    def __call__(self, states: Tensor, uniform: Tensor) -> Tensor:
        states, top_k, temperature = states.to(self.dtype), self.sampling.top_k, self.sampling.temperature
        blocks = [block.logits(states) for block in self.blocks]
        if temperature and not top_k:
            return self.ids[_draw([block.float().div_(temperature) for block in blocks], uniform)]
        logits, places = _largest(blocks, min(top_k, len(self.ids)) if temperature and top_k else 1)
        choice = _draw([logits.float() / (temperature or 1)], uniform)
        return self.ids[places.gather(1, choice[:, None])[:, 0]]


def _largest(blocks: list[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """`topk` in the order of the vocabulary. Only the groups with the largest peaks can hold a winner."""
    spare = -sum(block.shape[1] for block in blocks) % GROUP
    groups = torch.cat([*blocks, blocks[0].new_full((len(blocks[0]), spare), -torch.inf)], 1).unflatten(1, (-1, GROUP))
    best = groups.amax(2).topk(min(count, groups.shape[1]), sorted=False).indices.sort().values
    candidates = groups[torch.arange(len(best), device=best.device)[:, None], best].flatten(1)
    places = candidates.topk(count, sorted=False).indices.sort().values
    return candidates.gather(1, places), best.gather(1, places // GROUP) * GROUP + places % GROUP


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
