"""A loaded model, split into a trunk that gives final states and a head that scores them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from ..checkpoint.source import Source
from ..errors import EmbedsurgeonError
from . import attention, devices, kernels
from .encoder import Encoder, Read
from .head import Head
from .packing import Row, batches, pack
from .variant import Variant

STREAM_FROM = 500_000_000  # parameters; smaller models are simply held in float32
QUICK_ERROR = 0.04  # of the states' spread; a model that bfloat16 moves by more stays in float32
WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size")
QUICK_TRIAL = (
    "The old bridge was closed in March, after engineers found cracks in two of its piers. Buses now take the ring "
    "road, which adds ten minutes to the trip, and the council hopes to open a new crossing by the end of next year."
)


def agree(expected: Tensor, found: Tensor, tolerance: float) -> bool:
    """Whether states [places, width] differ by no more than that share of their spread."""
    return bool((expected - found).norm() <= tolerance * (expected - expected.mean(0)).norm())


class _Tap(nn.Module):
    """Stands in for the head: keeps its input, and answers with one logit or with `reply`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(1, dtype=dtype))  # models ask their head for its dtype and device
        self.states: Tensor | None = None
        self.reply: Tensor | None = None

    def forward(self, states: Tensor) -> Tensor:
        self.states = states
        return states.new_zeros(*states.shape[:-1], 1) if self.reply is None else self.reply.to(states.device)


class Network:
    """On a CPU it computes in float32 unless it is told to be `quick`, on an accelerator in the model's own dtype."""

    def __init__(self, source: Source, encoder: Encoder, device: torch.device, training: bool = False) -> None:
        stream = source.skeleton.num_parameters() > STREAM_FROM
        held = device.type == "cpu" and not stream
        model = source.load(torch.float32 if held else None)
        self.model, self.encoder, self.device = model.eval().requires_grad_(False), encoder, device
        if device.type == "cpu" and stream:  # tensors stored in another dtype than most were rounded to theirs
            for name, parameter in model.named_parameters():
                if name in source.keys and source.spec(name).dtype != parameter.dtype:
                    parameter.data = source.tensor(name)
        output = model.get_output_embeddings()
        weight = output.weight.data if held else source.tensor(source.head)
        bias = None if output.bias is None else output.bias.data
        self._tap = _Tap(model.dtype)
        model.set_submodule(next(name for name, m in model.named_modules() if m is output), self._tap)
        self._parameters = dict(model.named_parameters())
        self.dtype: torch.dtype = torch.float32 if device.type == "cpu" else model.dtype
        if device.type == "cpu":
            kernels.rewire(model, stream)
            attention.install(model)
            # Small batches waste least on padding, but weights that outgrow memory are read from disk for each.
            from_disk = sum(p.nbytes for p in self._parameters.values()) > psutil.virtual_memory().total
            self.batch_tokens = 4096 if from_disk else 1024
        else:
            devices.move(model, device, devices.gpu_room(source, device, training))
            self._parameters = dict(model.named_parameters())
            self.batch_tokens = 32768
        self.head_name, self.stored_dtype, self.is_quick = source.head, source.dtype, False
        self.head = self._find_head(weight.to(device), bias)

    def forward(self, **inputs: Any) -> tuple[Tensor, Any]:
        """The head's input [batch, tokens, width], and the model's own output."""
        with torch.autocast("cpu", torch.bfloat16, enabled=self.is_quick):
            output = self.model(**inputs)
        states, self._tap.states = self._tap.states, None
        if states is None:
            raise self._bypasses()
        return states, output

    @contextmanager
    def quick(self, wanted: bool = True) -> Iterator[None]:
        """Takes the trunk's products in bfloat16, where that is faster and safe. Not for a figure that is reported.

        The residual stream, the norms and the final states stay in float32.
        """
        was, self.is_quick = self.is_quick, wanted and self._bears_bfloat16
        try:
            yield
        finally:
            self.is_quick = was

    @cached_property
    def _bears_bfloat16(self) -> bool:
        if self.device.type != "cpu" or not kernels.NATIVE_BFLOAT16:
            return False
        ids = self.encoder.usual_starts.text + self.encoder.encode(QUICK_TRIAL)[: self.encoder.room] + self.encoder.end
        trial = [Read(ids, range(len(ids) // 2, len(ids)))]
        with torch.no_grad():
            exact = self.read(trial)
            self.is_quick = True
            try:
                return agree(exact, self.read(trial), QUICK_ERROR)
            except RuntimeError:  # the model mixes dtypes in a way that autocast does not cover
                return False
            finally:
                self.is_quick = False

    def _bypasses(self) -> EmbedsurgeonError:
        return EmbedsurgeonError(f"{type(self.model).__name__} bypasses its output layer; it cannot be edited.")

    def _find_head(self, weight: Tensor, bias: Tensor | None) -> Head:
        """Learns what the model does after its head by answering with known logits, then checks the formula."""
        raw = torch.zeros(4, len(weight), device=self.device)
        raw[1], raw[2], raw[3] = 2.0**-7, 2.0**40, torch.linspace(-60, 60, len(weight))
        self._tap.reply = raw[:, None].clone()
        try:
            output = self.forward(**self._inputs([Row([0], [0])] * 4))[1]
        except RuntimeError as error:  # it computes with the head's weight, which the tap lacks
            raise error if devices.is_out_of_memory(error) else self._bypasses() from None
        offset, small, huge, ramp = output.logits[:, 0].float()
        self._tap.reply = None
        scale = float(f"{(small - offset).median() * 2**7:.5g}")
        cap = float(huge.median()) if huge.median() < 2.0**20 else None
        if bias is not None or offset.any():
            bias = offset / scale + (0 if bias is None else bias.to(offset))
        head = Head(weight, bias, scale, cap)
        if not torch.allclose(head.finish(raw[3]) + offset, ramp, atol=1e-3, rtol=1e-4):
            raise EmbedsurgeonError(
                f"{type(self.model).__name__} changes its logits by more than a scale and a cap; it cannot be scored."
            )
        return head

    @cached_property
    def tree_limit(self) -> int:
        """Tokens that a row with branches may hold: 0 unless the model gives such rows their plain states."""
        if self.encoder.masked:
            return 0
        config = self.model.config.get_text_config()
        windows = [w for name in WINDOWS if isinstance(w := getattr(config, name, None), int) and w > 0]
        limit = min([self.encoder.limit, *windows])
        a, b, c, d, e = (len(self.head.weight) * i // 7 for i in range(1, 6))
        trial = [Read(ids, range(len(ids))) for ids in [(a, b, c, d), (a, d, e), (e, c, b, a)]]
        with torch.no_grad(), self.quick(False):
            plain = self._states(trial, 0)
            try:
                tree = self._states(trial, limit)
            except RuntimeError, ValueError, TypeError, IndexError:  # it takes no 4D mask or no positions
                return 0
        return limit if agree(plain[0][plain[1]], tree[0][tree[1]], self.rounding) else 0

    @property
    def rounding(self) -> float:
        """How far two ways to compute the same states may differ, for `agree`."""
        return 1e-3 if self.dtype == torch.float32 else 5e-2

    def mask(self, visible: Tensor) -> Tensor:
        """The attention mask that transformers takes as it is, from booleans [batch, queries, keys]."""
        dtype = torch.bfloat16 if self.is_quick else self.dtype
        mask = torch.zeros(visible.shape, dtype=dtype, device=self.device)
        return mask.masked_fill_(~visible.to(self.device), torch.finfo(dtype).min)[:, None]

    def states(
        self, reads: Sequence[Read], advance: Callable[[float], None] | None = None, amount: int = 1
    ) -> tuple[Tensor, Tensor]:
        """The distinct float32 states that the reads ask for, and for each of their places in turn, which it is.

        `advance` is called after each batch, with parts that add up to `amount`.
        """
        limit = self.tree_limit
        while True:
            try:
                return self._states(reads, limit, advance and (lambda part: advance(part * amount)))
            except RuntimeError as error:
                if not devices.is_out_of_memory(error) or self.batch_tokens <= 64:
                    raise
                self.batch_tokens //= 2

    def read(self, reads: Sequence[Read]) -> Tensor:
        states, index = self.states(reads)
        return states.index_select(0, index)  # [places, width]

    def _states(
        self, reads: Sequence[Read], tree_limit: int, advance: Callable[[float], None] | None = None
    ) -> tuple[Tensor, Tensor]:
        wanted: dict[tuple[int, ...], set[int]] = {}
        for read in reads:
            wanted.setdefault(read.ids, set()).update(read.at)
        rows = pack(wanted, tree_limit, causal=not self.encoder.masked)
        work = sum(len(row.tokens) for row in rows)
        # One allocation, since pieces that outlive their batch would fragment the heap.
        most = min(work, sum(map(len, wanted.values())))
        kept = torch.empty(most, self.head.weight.shape[1], device=self.device)
        found: dict[tuple[int, ...], dict[int, int]] = {}
        count = 0
        for batch in batches(rows, self.batch_tokens, tree_limit):
            states = self.forward(**self._inputs(batch))[0]
            slots: dict[int, int] = {}  # place in the flattened batch -> place in the result
            for i, row in enumerate(batch):
                first = i * states.shape[1]
                for ids, path in row.paths.items():
                    found[ids] = {p: slots.setdefault(first + path[p], count + len(slots)) for p in sorted(wanted[ids])}
            kept[count : count + len(slots)] = states.flatten(0, 1)[list(slots)].to(kept)
            count += len(slots)
            if advance:
                advance(sum(len(row.tokens) for row in batch) / work)
        index = [found[read.ids][p] for read in reads for p in read.at]
        return kept[:count], torch.tensor(index, dtype=torch.long, device=self.device)

    def _inputs(self, batch: list[Row]) -> dict[str, Any]:
        length = len(batch[0].tokens)

        def padded(lists: Iterable[list[int]], filler: int = 0) -> Tensor:
            return torch.tensor([values + [filler] * (length - len(values)) for values in lists], device=self.device)

        inputs: dict[str, Any] = {"input_ids": padded((row.tokens for row in batch), self.encoder.padding)}
        if any(row.branches for row in batch):
            inputs["attention_mask"] = self.mask(torch.from_numpy(np.stack([row.visible(length) for row in batch])))
            inputs["position_ids"] = padded(row.positions for row in batch)
        elif self.encoder.masked:
            inputs["attention_mask"] = padded([1] * len(row.tokens) for row in batch)
        else:  # padding on the right is never attended to
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        return inputs if self.encoder.masked else {**inputs, "use_cache": False}

    @contextmanager
    def hooked(self, hooks: Mapping[str, Any]) -> Iterator[None]:
        """Runs the trunk with a forward hook on each named module."""
        _ = self.tree_limit  # its trial runs are not for the hooks to see
        with ExitStack() as stack:
            for name, hook in hooks.items():
                stack.enter_context(self.model.get_submodule(name).register_forward_hook(hook))
            yield

    def as_loaded(self, names: Iterable[str]) -> Variant:
        """The variant that brings back these tensors as they are now."""
        tensors = {n: self.head.weight if n == self.head_name else self._parameters[n].data.cpu() for n in names}
        return {name: tensor.detach for name, tensor in tensors.items()}

    @contextmanager
    def using(self, variant: Variant) -> Iterator[Network]:
        """Runs with a variant's tensors, its head among them."""
        originals, head = {}, self.head
        try:
            for name, make in variant.items():
                if name == self.head_name:
                    self.head = head.with_weight(make())
                    continue
                parameter = self._parameters[name]
                originals[name] = parameter.data.cpu()  # a GPU has no room for both
                parameter.data = make().to(parameter.data)
            yield self
        finally:
            self.head = head
            for name, original in originals.items():
                self._parameters[name].data = original.to(self._parameters[name].device)
