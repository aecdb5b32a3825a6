"""The safetensors container, written and read as a stream, which its library cannot do."""

from __future__ import annotations

import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import BinaryIO, NamedTuple

import numpy as np

from rayvec_workers.errors import RayvecError
from rayvec_workers.records import Array
from rayvec_workers.rows import blocks

PRECISIONS = ("float32", "float16", "int8")
_CODES = {"int64": "I64", "float32": "F32", "float16": "F16", "int8": "I8", "uint8": "U8"}
_MAX_HEADER, _MAX_DIM = 100_000_000, 2**16


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    parts: Iterable[Array]  # consecutive rows

    @classmethod
    def of(cls, values: Array) -> Tensor:
        return cls(values.dtype.name, values.shape, [values])


def narrowed(values: Array, dtype: str) -> Array:
    """Casts values, and refuses those that float16 cannot hold."""
    if dtype == "float16" and np.abs(values).max(initial=0) > np.finfo(np.float16).max:
        raise RayvecError("Some values are too large for float16. Pass --precision float32.")
    return values.astype(dtype, copy=False)


def write_tensors(file: BinaryIO, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """The widest types come first, so that every tensor is aligned."""
    ordered = sorted(tensors.items(), key=lambda item: -np.dtype(item[1].dtype).itemsize)
    header, end = dict[str, object](__metadata__=metadata), 0
    for name, (dtype, shape, _) in ordered:
        start, end = end, end + math.prod(shape) * np.dtype(dtype).itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    for _, (dtype, _, parts) in ordered:
        for part in parts:
            file.write(narrowed(part, dtype).tobytes())


def _exactly(stream: io.BufferedReader, size: int) -> bytes:
    parts = []
    while size > 0:  # in steps, so that a header's claim never decides an allocation
        if not (data := stream.read(min(size, 2**24))):
            raise ValueError("it is truncated")
        size -= len(data)
        parts.append(data)
    return b"".join(parts)


class TensorStream:
    """A file's header. Iterating gives its tensors, each of which must be read before the next."""

    def __init__(self, stream: io.BufferedReader) -> None:
        size = int.from_bytes(stream.read(8), "little")
        self._stream, self.header = stream, json.loads(_exactly(stream, min(size, _MAX_HEADER)))
        self.metadata = self.header.pop("__metadata__", None) or {}

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        dtypes, position = {code: name for name, code in _CODES.items()}, 0
        for name, entry in sorted(self.header.items(), key=lambda item: item[1]["data_offsets"]):
            (start, end), dtype = entry["data_offsets"], dtypes[entry["dtype"]]
            count, *rest = shape = tuple(entry["shape"])
            if not all(isinstance(dim, int) and 0 < dim <= _MAX_DIM for dim in rest):
                raise ValueError(f"it claims {rest} dimensions")
            if start != position or end - start != math.prod(shape) * np.dtype(dtype).itemsize:
                raise ValueError(f"the place, size and shape of tensor {name!r} disagree")
            position = end
            yield name, Tensor(dtype, shape, self._parts(dtype, count, rest))

    def _parts(self, dtype: str, count: int, rest: list[int]) -> Iterator[Array]:
        for block in blocks(count, width := math.prod(rest)):
            size = (block.stop - block.start) * width * np.dtype(dtype).itemsize
            yield np.frombuffer(_exactly(self._stream, size), dtype).reshape(-1, *rest)
