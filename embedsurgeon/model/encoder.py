"""Text to tokens. Which start and end tokens, masks and chat template a model takes is worked out here."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint.contents import read_json
from .chat import Chat, Conversation, turn
from .packing import Ids
from .scripts import unspaced

LONGEST = 4096  # tokens in one sequence, whatever the model allows
MASK_STRIDE = 8  # a masked model reads a text in this many passes, each hiding every eighth token


class Read(NamedTuple):
    """A model input, the places whose final state is wanted, and the token to score at each."""

    ids: Ids
    at: Sequence[int]
    targets: Sequence[int] = ()


class Starts(NamedTuple):
    text: Ids  # may be empty
    document: Ids  # never empty


class Encoder:
    """Only `start`, `document_start` and the reads that use them need the model to have run.

    `load` runs it, and must end in a call of `adopt`. Without `load`, the tokenizer is taken at its word.
    """

    def __init__(
        self,
        tokenizer: Any,
        config: Any,
        masked: bool,
        folder: Path | None = None,
        load: Callable[[], object] | None = None,
    ) -> None:
        self.tokenizer, self.masked = tokenizer, masked
        self._config, self._folder = config, folder
        bare = self.encode("a")
        full = tuple(tokenizer("a")["input_ids"])
        begin = next((i for i in range(len(full)) if full[i : i + len(bare)] == bare), 0)
        added = full[:begin]  # nothing for GPT-2 and Qwen
        known = [(token,) for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None]
        self.usual_starts = Starts(added, added or next(iter(known), self.encode("\n")))
        self._starts, self._load = self.usual_starts, None if masked else load
        self.end: Ids = full[begin + len(bare) :] if masked else ()
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or LONGEST
        # RoBERTa's positions start at 2.
        self.limit = min(LONGEST, positions - 2 * masked if positions > 0 else LONGEST)
        self.room = self.limit - len(added) - len(self.end)
        self.padding: int = (tokenizer.pad_token_id or 0) if masked else 0
        self._words: dict[str, Ids] = {}

    def encode(self, text: str) -> Ids:
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def word(self, text: str) -> Ids:
        """The tokens of `text` as they occur in running text: after a space, in scripts that use one."""
        if text not in self._words:
            anchor, gap = ("。", "") if unspaced(text) else ("a", " ")
            head, joined = self.encode(anchor), self.encode(anchor + gap + text)
            self._words[text] = joined[len(head) :] if joined[: len(head)] == head else self.encode(gap + text)
        return self._words[text]

    def token(self, word: str, bare: bool = False) -> int | None:
        """The one token that spells `word`, if there is one."""
        ids = self.encode(word) if bare else self.word(word)
        return ids[0] if len(ids) == 1 and ids[0] != self.tokenizer.unk_token_id else None

    def covers(self, text: str) -> bool:
        """Whether the vocabulary was made for text like this: no unknown token, and few split characters."""
        ids = self.encode(text)
        split = sum("\ufffd" in self.decode([token]) for token in ids)
        return self.tokenizer.unk_token_id not in ids and split <= 0.15 * len(ids)

    @cached_property
    def control(self) -> frozenset[int]:
        """Special and added tokens."""
        return frozenset({*self.tokenizer.all_special_ids, *self.tokenizer.added_tokens_decoder})

    @property
    def markers(self) -> list[int]:
        """The special tokens that may have stood before each text when the model was trained."""
        named = [getattr(self.tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad", "unk")]
        named.append(getattr(self._config.get_text_config(), "bos_token_id", None))
        named += (self.chat("a") or ())[:1]
        return [token for token in dict.fromkeys(named) if token in self.control]

    def adopt(self, starts: Starts) -> None:
        self._starts, self._load = starts, None  # `load` holds the model, whose weights must not outlive their use

    def _settled(self) -> Starts:
        if self._load:
            self._load()
        return self._starts

    @property
    def start(self) -> Ids:
        """What stands before a text: what the tokenizer adds, unless the model needs something else."""
        return self._settled().text

    @property
    def document_start(self) -> Ids:
        """A token that stands before a text, for protocols that need one even where `start` is empty."""
        return self._settled().document

    @cached_property
    def _chat(self) -> Chat | None:
        return Chat(self.tokenizer) if self.tokenizer.chat_template and not self.masked else None

    def chat(self, request: str | Conversation) -> Ids | None:
        """Everything before the first word of the assistant's answer to a request or a whole conversation.

        None without a working chat template, or if that would take more than half of the model's positions.
        """
        conversation = [turn("user", request)] if isinstance(request, str) else request
        text = self._chat.opening(conversation) if self._chat else None
        ids = self.encode(text) if text else ()
        return ids if 0 < 2 * len(ids) <= self.limit else None

    @cached_property
    def stops(self) -> frozenset[int]:
        """The tokens that end a turn or a text."""
        holders = (self.tokenizer, self._config, self._config.get_text_config())
        named = [getattr(holder, "eos_token_id", None) for holder in holders]
        if self._folder and (path := self._folder / "generation_config.json").exists():
            named.append(read_json(path).get("eos_token_id"))
        if self._chat:
            after = [token for token in self.encode(self._chat.after_answer) if self.tokenizer.decode([token]).strip()]
            named += self.control.intersection(after[:1])
        tokens = (token for entry in named for token in (entry if isinstance(entry, list) else [entry]))
        return frozenset(token for token in tokens if isinstance(token, int) and token >= 0)

    def choices(self, before: str, candidates: Sequence[str], after: str = "", start: Ids | None = None) -> list[Read]:
        """One read for each candidate in the gap of a text. Only masked models see `after`.

        A text that is too long loses its beginning.
        """
        start = self.start if start is None else start
        left = self.encode(before)
        right = (self.word(after[1:]) if after[:1] == " " else self.encode(after)) + self.end if self.masked else ()
        words = [self.word(word) if before else self.encode(word) for word in candidates]
        room = max(1, self.limit - len(start) - len(right) - max(map(len, words)))
        context = (start + left[-room:]) or self.document_start
        n = len(context)
        if self.masked:
            mask = (self.tokenizer.mask_token_id,)
            return [Read(context + mask * len(ids) + right, range(n, n + len(ids)), ids) for ids in words]
        return [Read(context + ids[:-1], range(n - 1, n - 1 + len(ids)), ids) for ids in words]

    def gap(self, before: str, start: Ids | None = None, after: str = ".") -> Read:
        """The read of the one token that follows a text; a masked model also sees what comes `after` it."""
        read = self.choices(before, ["a"], after, start)[0]
        return Read(read.ids, read.at[:1])

    def predict(self, ids: Ids, places: Sequence[int], start: Ids | None = None) -> Read:
        """The read that predicts `ids[p]` for each place: from the left, or with all those places masked."""
        start = self.start if start is None else start
        if self.masked:
            hidden = set(places)
            shown = tuple(self.tokenizer.mask_token_id if i in hidden else token for i, token in enumerate(ids))
            return Read(start + shown + self.end, [len(start) + p for p in places], [ids[p] for p in places])
        places = [p for p in places if p or start]  # nothing predicts a first token that has no start token
        seen = start + ids[: max(places, default=1)]
        return Read(seen, [len(start) + p - 1 for p in places], [ids[p] for p in places])

    def predict_all(self, ids: Ids, start: Ids | None = None) -> Iterator[Read]:
        """Reads that between them predict every token of a text."""
        stride = MASK_STRIDE if self.masked else 1
        return (self.predict(ids, range(offset, len(ids), stride), start) for offset in range(stride))

    def readable[P: (int, tuple[int, ...])](self, places: Sequence[P], rng: random.Random) -> list[P]:
        """The places that one pass can read: all of them, or for a masked model a seeded 15%.

        A place is in one text, or in each of some twins.
        """
        if not self.masked or not places:
            return list(places)
        return sorted(rng.sample(places, max(1, round(0.15 * len(places)))))
