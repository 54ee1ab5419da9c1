"""A checkpoint on a device. Its weights are loaded when something first has to run."""

import gc
from dataclasses import dataclass
from functools import cached_property

import torch
import transformers

from ..checkpoint.source import Source
from ..files import value_hash
from . import kernels, trial
from .encoder import Encoder
from .network import Network


@dataclass(eq=False)
class Model:
    source: Source
    device: torch.device
    training: bool = False  # whether to leave room for a backward pass

    @cached_property
    def encoder(self) -> Encoder:
        source = self.source
        return Encoder(source.tokenizer, source.config, source.masked, source.folder, lambda: self.network)

    @property
    def in_bfloat16(self) -> bool:
        """Whether to read text in it. A model that is stored so loses nothing that its users have."""
        return self.source.dtype == torch.bfloat16 and kernels.NATIVE_BFLOAT16

    @cached_property
    def network(self) -> Network:
        network = Network(self.source, self.encoder, self.device, self.training)
        # Now, before any edit or hook can be in place.
        with network.quick(self.in_bfloat16):
            trial.check_finite(self.source, network)
            self.encoder.adopt(trial.best_starts(network))
        return network

    def unload(self) -> None:
        """Frees the weights until they are next asked for."""
        if vars(self).pop("network", None):
            gc.collect()

    @cached_property
    def fingerprint(self) -> str:
        """Stands for everything, besides its input, that decides the unedited trunk's output."""
        return value_hash(self.source.digest, self.device.type, torch.__version__, transformers.__version__)
