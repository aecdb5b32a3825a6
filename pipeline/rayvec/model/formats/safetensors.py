"""Vectors in safetensors, written and read as a stream, which that format's library cannot do.

Tensors: `vectors` (F32); `counts` (I64) if known; and either `tokens` (I64), or `token_offsets`
(I64, one more than there are tokens) into `token_bytes` (U8, UTF-8).
"""

from __future__ import annotations

import io
import json
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from rayvec.model.rows import ScratchRows, check_finite, check_tokens
from rayvec_workers.errors import DamagedFileError, RayvecError
from rayvec_workers.records import Array
from rayvec_workers.rows import blocks

_TYPES = {
    "vectors": "F32",
    "counts": "I64",
    "tokens": "I64",
    "token_offsets": "I64",
    "token_bytes": "U8",
}
_DTYPES: dict[str, np.dtype] = {
    "F32": np.dtype("<f4"),
    "I64": np.dtype("<i8"),
    "U8": np.dtype("u1"),
}
_MAX_HEADER, _MAX_DIM = 100_000_000, 2**16


def write_safetensors(
    file: BinaryIO, tokens: pa.Array, counts: Array | None, dim: int, values: Iterable[Array]
) -> None:
    small = {} if counts is None else {"counts": counts}
    text = {}
    if tokens.type == pa.int64():
        small["tokens"] = tokens.to_numpy()
    else:
        _, offsets, data = pa.concat_arrays([tokens.cast(pa.large_string())]).buffers()
        small["token_offsets"] = np.frombuffer(offsets, np.int64, len(tokens) + 1)
        text["token_bytes"] = np.frombuffer(data, np.uint8, small["token_offsets"][-1])
    # The widest types come first, so that every tensor is aligned.
    shapes = {k: v.shape for k, v in small.items()} | {"vectors": (len(tokens), dim)}
    shapes |= {k: v.shape for k, v in text.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt", "rayvec_format_version": "1"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + int(np.prod(shape)) * _DTYPES[_TYPES[name]].itemsize
        header[name] = {"dtype": _TYPES[name], "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    for name in shapes:
        for part in values if name == "vectors" else [(small | text)[name]]:
            file.write(part.astype(_DTYPES[_TYPES[name]], copy=False).tobytes())


def _exactly(stream: io.BufferedReader, size: int) -> Iterator[bytes]:
    while size > 0:  # in steps, so that a header's claim never decides an allocation
        if not (data := stream.read(min(size, 2**24))):
            raise ValueError("it is truncated")
        size -= len(data)
        yield data


def read_safetensors(
    stream: io.BufferedReader, label: str
) -> tuple[pa.Array, Array | None, ScratchRows]:
    try:
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(b"".join(_exactly(stream, min(size, _MAX_HEADER))))
        header.pop("__metadata__", None)
        if "vectors" not in header or not {"tokens", "token_bytes"} & set(header):
            raise RayvecError(
                f"{label} is a safetensors file without the tensors `vectors` and `tokens` or "
                "`token_bytes`. Only those that rayvec exported can be read."
            )
        count, dim = header["vectors"]["shape"]
        if not (isinstance(dim, int) and 0 < dim <= _MAX_DIM):
            raise ValueError(f"it claims {dim} dimensions")
        rows, small, position = ScratchRows(dim), {}, 0
        for name, tensor in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, end = tensor["data_offsets"]
            if start != position or tensor["dtype"] != _TYPES[name]:
                raise ValueError(f"tensor {name!r} is out of place")
            position = end
            if name != "vectors":
                small[name] = np.frombuffer(
                    b"".join(_exactly(stream, end - start)), _DTYPES[_TYPES[name]]
                )
                continue
            if end - start != 4 * count * dim:
                raise ValueError("the vectors' size and shape disagree")
            for block in blocks(count, dim):
                data = b"".join(_exactly(stream, 4 * dim * (block.stop - block.start)))
                rows.append(
                    check_finite(np.frombuffer(data, "<f4").reshape(-1, dim), rows.count, label)
                )
        if "tokens" in small:
            tokens = pa.array(small["tokens"])
        else:
            offsets, data = (pa.py_buffer(small[name]) for name in ("token_offsets", "token_bytes"))
            tokens = pa.LargeStringArray.from_buffers(
                len(small["token_offsets"]) - 1, offsets, data
            )
            tokens.validate(full=True)
        if {len(tokens), len(small.get("counts", tokens))} != {rows.count}:
            raise ValueError("its tensors differ in length")
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
        pa.ArrowException,
    ) as error:
        raise DamagedFileError.at(label, repr(error)) from error
    return check_tokens(tokens, label), small.get("counts"), rows
