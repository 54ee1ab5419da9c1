"""Two ways to carry a batch of replies forward a token at a time. Replies are numbered prompt by prompt."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from .encoder import Read
from .network import Network, agree
from .packing import Ids, shared_length

PROMPT, PADDING = -1, -2  # what a slot holds, if not the token of a reply


class Decoder(Protocol):
    def start(self) -> Tensor:
        """[prompts, width]: the state after each prompt."""

    def extend(self, live: Tensor, tokens: Tensor) -> Tensor:
        """[live, width]: the states once these replies, in rising order, have taken a token. The others have ended."""


def _cache_keyword(network: Network) -> str | None:
    accepted = inspect.signature(network.model.forward).parameters
    return next((name for name in ("cache", "cache_params", "past_key_values") if name in accepted), None)


class _Slots(DynamicLayer):
    """One layer's keys and values, in room that is set aside once. transformers' own are copied at every step."""

    def __init__(self, rows: int, slots: int) -> None:
        super().__init__()
        self.shape = rows, slots
        self.room: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        used, (rows, slots) = self.get_seq_length(), self.shape
        if not self.room:
            self.room = [values.new_empty(rows, new.shape[1], slots, new.shape[3]) for new in (keys, values)]
            self.is_initialized = True
        end = used + keys.shape[2]
        self.room[0][:, :, used:end], self.room[1][:, :, used:end] = keys, values  # one row is given to all
        self.keys, self.values = (room[: len(keys), :, :end] for room in self.room)
        return self.keys, self.values

    def keep(self, rows: Tensor) -> None:
        used = self.get_seq_length()
        for room in self.room:
            room[: len(rows), :, :used] = room[:, :, :used][rows.to(room.device)]
        self.room = [room[: len(rows)] for room in self.room]


class Trees:
    """A row holds one prompt and all its replies, so that the prompt is computed and stored once.

    Each token keeps its position in its own text, and a mask lets it see only the prompt and its own reply.
    """

    def __init__(self, network: Network, prompts: Sequence[Ids], replies: int, tokens: int) -> None:
        self.network, self.prompts, self.replies = network, prompts, replies
        slots = max(map(len, prompts)) + replies * tokens
        self.cache = Cache(layer_class_to_replicate=partial(_Slots, len(prompts), slots))
        self.memory = {_cache_keyword(network) or "past_key_values": self.cache}
        self.owners = torch.empty(len(prompts), 0, dtype=torch.long)  # [rows, slots in use]
        self.rows = torch.arange(len(prompts))  # each row's prompt
        self.lengths = torch.tensor(list(map(len, prompts)))  # of each row's texts so far

    def _feed(self, tokens: Tensor, positions: Tensor, owners: Tensor) -> Tensor:
        """All [rows, new slots]. A single row stands for every row."""
        self.owners = torch.cat([self.owners, owners.expand(len(self.owners), -1)], 1)
        seen, slots = self.owners[: len(tokens), None], torch.arange(self.owners.shape[1])
        visible = ((seen == PROMPT) | (seen == owners[..., None])) & (slots <= slots[-tokens.shape[1] :, None])
        return self.network.forward(
            input_ids=tokens.to(self.network.device),
            position_ids=positions.to(self.network.device),
            attention_mask=self.network.mask(visible),
            use_cache=True,
            **self.memory,
        )[0]

    def start(self) -> Tensor:
        count, longest = len(self.prompts), int(self.lengths.max())
        openings = [prompt[:-1] for prompt in self.prompts]
        shared = shared_length(min(openings), max(openings))
        tokens = torch.tensor([prompt + (0,) * (longest - len(prompt)) for prompt in self.prompts])
        positions = torch.arange(longest).expand(count, -1)
        owners = torch.where(positions < self.lengths[:, None], PROMPT, PADDING)
        if shared:
            self._feed(tokens[:1, :shared], positions[:1, :shared], owners[:1, :shared])
        last = torch.empty(count, self.network.head.weight.shape[1], device=self.network.device)
        for part in torch.arange(shared, longest).split(max(1, self.network.batch_tokens // count)):
            states = self._feed(tokens[:, part], positions[:, part], owners[:, part])
            row, slot = (part == self.lengths[:, None] - 1).nonzero().T
            last[row] = states[row, slot].to(last)
        return last

    def extend(self, live: Tensor, tokens: Tensor) -> Tensor:
        prompts, row, counts = (live // self.replies).unique_consecutive(return_inverse=True, return_counts=True)
        if len(prompts) <= 0.8 * len(self.rows):  # moving the keys is worth it only now and then
            kept = torch.searchsorted(self.rows, prompts)
            for layer in self.cache.layers:
                layer.keep(kept)
            self.rows, self.owners, self.lengths = prompts, self.owners[kept], self.lengths[kept]
        slot = torch.arange(len(live)) - (counts.cumsum(0) - counts)[row]
        row = torch.searchsorted(self.rows, prompts)[row]
        owners = torch.full((len(self.rows), int(counts.max())), PADDING)
        fed = torch.zeros_like(owners)
        owners[row, slot], fed[row, slot] = live, tokens
        states = self._feed(fed, torch.where(owners == PADDING, 0, self.lengths[:, None]), owners)
        self.lengths = self.lengths + 1
        return states[row, slot].to(self.network.device, torch.float32)


class Plain:
    """A row for each reply, in whatever cache the model makes. The prompts must be of one length."""

    def __init__(self, network: Network, prompts: Sequence[Ids], replies: int, tokens: int) -> None:
        self.network, self.replies = network, replies
        self.ids = torch.tensor(prompts, device=network.device)
        self.live: Tensor | None = None
        self.keyword = _cache_keyword(network)
        self.memory: dict[str, Any] = {}

    def start(self) -> Tensor:
        ids = self.ids[:, -1:] if self.memory else self.ids
        states, output = self.network.forward(input_ids=ids, use_cache=True, **self.memory)
        cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        self.memory = {self.keyword: cache} if self.keyword and cache is not None else {}
        return states[:, -1].to(self.network.device, torch.float32)

    def extend(self, live: Tensor, tokens: Tensor) -> Tensor:
        rows = live // self.replies if self.live is None else torch.searchsorted(self.live, live)
        if not rows.equal(torch.arange(len(self.ids))):
            self.ids = self.ids[rows]
            for cache in self.memory.values():
                cache.reorder_cache(rows.to(self.ids.device))
        self.ids, self.live = torch.cat([self.ids, tokens[:, None].to(self.ids)], 1), live
        return self.start()


def grows_trees(network: Network) -> bool:
    """Whether `Trees` gives this model its plain states."""
    if network.tree_limit < 16:
        return False
    a, b, c, d, e = (len(network.head.weight) * i // 7 for i in range(1, 6))
    trees = Trees(network, [(a, b, c), (a, d)], 2, 2)
    try:
        found = [trees.start(), trees.extend(torch.tensor([0, 2, 3]), torch.tensor([d, e, b]))]
        found.append(trees.extend(torch.tensor([3]), torch.tensor([c])))
    except RuntimeError, ValueError, TypeError, IndexError, AttributeError:  # it keeps a cache of its own kind
        return False
    texts = [(a, b, c), (a, d), (a, b, c, d), (a, d, e), (a, d, b), (a, d, b, c)]
    return agree(network.read([Read(ids, [len(ids) - 1]) for ids in texts]), torch.cat(found), network.rounding)
