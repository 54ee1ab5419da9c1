"""A newly loaded model's first run: whether its output is finite, and which token it needs before a text."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..checkpoint.source import Source
from ..errors import EmbedsurgeonError
from .encoder import Starts
from .network import Network
from .packing import Ids

TEXTS = (
    "The river rises in the hills to the north of the town and flows into the sea.",
    "Water boils at a lower temperature in the mountains, because the air is thinner there.",
    "We went to the market on Saturday morning to buy some bread and a bottle of milk.",
    "The company was founded in 1952 and is now one of the largest in the country.",
)
# How far the loss must fall for another token to replace the usual one. Most models gain a few tenths of a nat from
# some token or other, and are run without it all the same; one that needs its start token gains several nats.
NEEDED_NATS = 1.0
NEEDED_SHARE = 0.1


def _finite(values: Tensor) -> bool:
    return not values.numel() or all(end.isfinite() for end in values.aminmax())  # unlike isfinite, makes no copy


def _tables(source: Source, network: Network) -> Iterator[tuple[str, Tensor]]:
    """The weights of which a short text meets only a part: embeddings, the head and stacks of experts."""
    names = [f"{name}.weight" for name, m in source.skeleton.named_modules() if isinstance(m, nn.Embedding)]
    by_key = {source.keys[name]: name for name in [*names, source.head] if name in source.keys}
    yield from ((key, source.tensor(name)) for key, name in by_key.items())
    if network.head.bias is not None:
        yield "its head's bias", network.head.bias
    yield from ((name, p) for name, p in network.model.named_parameters() if p.ndim > 2)


def _damaged(source: Source, place: str) -> EmbedsurgeonError:
    return EmbedsurgeonError(
        f"The output of {source.label} is not finite: there is a NaN or an infinity in {place}; "
        "download the model again, or give a checkpoint from before the damage."
    )


def _losses(network: Network, start: Ids) -> Tensor:
    """Of each token of the texts but their first, so that every start is judged on the same tokens."""
    encoder = network.encoder
    texts = [encoder.encode(text)[: encoder.room - 1] for text in TEXTS]
    reads = [encoder.predict(ids, range(1, len(ids)), start) for ids in texts]
    targets = torch.tensor([token for read in reads for token in read.targets], dtype=torch.long)
    return -network.head.log_probs(*network.states(reads), targets)


@torch.no_grad()
def check_finite(source: Source, network: Network) -> None:
    for name, table in _tables(source, network):
        if not _finite(table):
            raise _damaged(source, name)
    if _finite(_losses(network, network.encoder.usual_starts.text)):
        return
    for name, _ in source.skeleton.named_parameters():
        if name in source.keys and not _finite(source.tensor(name)):
            raise _damaged(source, source.keys[name])
    if network.dtype == torch.float16:
        raise EmbedsurgeonError(
            f"The output of {source.label} is not finite: it overflows float16 on this device; "
            "use --device cpu, which computes in float32, or a bfloat16 copy of the model."
        )
    raise _damaged(source, "what its layers compute")


@torch.no_grad()
def best_starts(network: Network) -> Starts:
    """The usual ones, unless the model reads plain text far better after another special token, or after none."""
    encoder = network.encoder
    usual = encoder.usual_starts
    if encoder.masked:
        return usual
    markers: list[Ids] = [(token,) for token in encoder.markers if token < len(network.head.weight)]
    loss = {start: float(_losses(network, start).mean()) for start in dict.fromkeys([*usual, (), *markers])}

    def choose(default: Ids, candidates: list[Ids], nats: float) -> Ids:
        best = min([default, *candidates], key=loss.__getitem__)
        return best if loss[default] - loss[best] > max(nats, NEEDED_SHARE * loss[default]) else default

    text = choose(usual.text, [(), *markers], NEEDED_NATS)
    return Starts(text, text or choose(usual.document, markers, 0))
