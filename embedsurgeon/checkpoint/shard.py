"""One weights file, read and written a tensor at a time so that memory stays at the size of the largest."""

import hashlib
import json
import math
import os
import pickle
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import EmbedsurgeonError, first_line

WINDOW = 2**24  # values mapped at a time by a scan
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata = {"format": "pt"}
        self._unpickled: dict[str, Tensor] = {}
        try:
            if path.suffix == ".bin":
                self._unpickled = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
                self.specs = {key: Spec(t.dtype, tuple(t.shape)) for key, t in self._unpickled.items()}
            else:
                with safe_open(path, "pt") as file:
                    self.metadata |= file.metadata() or {}
                    parts = {key: file.get_slice(key) for key in file.offset_keys()}
                    self.specs = {k: Spec(DTYPES[p.get_dtype()], tuple(p.get_shape())) for k, p in parts.items()}
        except FileNotFoundError:
            raise EmbedsurgeonError(f"The weights file {path} is missing; copy or download it again.") from None
        except (SafetensorError, RuntimeError, EOFError, OSError, KeyError, pickle.UnpicklingError) as error:
            raise EmbedsurgeonError(
                f"The weights file {path} is truncated or damaged ({first_line(error)}); copy or download it again."
            ) from None

    def read(self, key: str) -> Tensor:
        if self._unpickled:
            return self._unpickled[key].detach()
        with safe_open(self.path, "pt") as file:  # a mapping of its own, whose pages go when the tensor does
            return file.get_tensor(key)

    def extremes(self, key: str) -> Iterator[Tensor]:
        """The least and greatest value of each part of a floating tensor; NaN where the part holds one."""
        dtype, shape = self.specs[key]
        if dtype.is_floating_point and dtype.itemsize > 1:
            for start in range(0, math.prod(shape), WINDOW):
                yield torch.stack(self.read(key).reshape(-1)[start : start + WINDOW].aminmax())


def write(
    path: Path, specs: Mapping[str, Spec], read: Callable[[str], Iterable[Tensor]], metadata: Mapping[str, str]
) -> str:
    """Writes a safetensors file and returns its SHA-256. `read` gives a tensor in pieces, first rows first.

    The library's writer needs all tensors at once.
    """
    names = {dtype: name for name, dtype in DTYPES.items()}
    order = sorted(specs, key=lambda key: -specs[key].dtype.itemsize)  # widest first keeps every tensor aligned
    header: dict[str, object] = {"__metadata__": dict(sorted(metadata.items()))}
    offset = 0
    for key in order:
        spec = specs[key]
        header[key] = {"dtype": names[spec.dtype], "shape": spec.shape, "data_offsets": [offset, offset + spec.nbytes]}
        offset += spec.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    opening = len(text).to_bytes(8, "little") + text
    digest = hashlib.sha256(opening)
    with path.open("wb") as file, ThreadPoolExecutor(1) as hasher:
        file.write(opening)
        for piece in (piece for key in order for piece in read(key)):
            data = piece.contiguous().reshape(-1).view(torch.uint8).numpy().data
            hashed = hasher.submit(digest.update, data)
            file.write(data)
            hashed.result()
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()
