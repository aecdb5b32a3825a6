"""A model in one safetensors file: its input vectors, or all that it answers with.

docs/formats.md lists the tensors.
"""

from __future__ import annotations

import dataclasses
import io
import json
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from rayvec.corpus.user_items import UserItems
from rayvec.model.composed import SubwordRows
from rayvec.model.formats.tensors import PRECISIONS, Tensor, TensorStream, write_tensors
from rayvec.model.rows import CachedRows, Rows, ScratchRows, check_finite, check_tokens
from rayvec.model.subwords import Subwords
from rayvec.model.trained import RunDetails, TrainedModel
from rayvec_workers.errors import DamagedFileError, RayvecError
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location

_VERSION_KEY, _VERSION = "rayvec_format_version", 2
_TABLES = ("vectors", "output_vectors", "nodes", "subwords")
_LISTS = {
    **dict.fromkeys(["counts", "tokens", "token_offsets", "buckets", "user_items"], "int64"),
    **dict.fromkeys(["token_bytes", "details"], "uint8"),
    **dict.fromkeys([f"{table}_scales" for table in _TABLES], "float32"),
}


def write_safetensors(file: BinaryIO, model: TrainedModel, precision: str = "float32") -> None:
    """Writes all that the model has."""
    lists, tables = _token_lists(model.tokens), dict(zip(_TABLES, model.tables, strict=False))
    details = dict[str, object](listed=model.listed) if model.listed else {}
    if model.counts is not None:
        lists["counts"] = model.counts.astype(np.int64, copy=False)
    if held := model.subwords:
        lists["buckets"], tables["subwords"] = held.buckets.astype(np.int64), held.rows
        details["subwords"] = vars(held.subwords)
    if model.run:
        details |= model.run.to_json()
        tables |= {"nodes": model.run.nodes} if model.run.nodes else {}
        lists |= {"user_items": model.edges.pairs} if model.edges else {}
    if details:
        lists["details"] = np.frombuffer(json.dumps(details).encode(), np.uint8)
    tensors = {name: Tensor.of(values) for name, values in lists.items()}
    for name, rows in tables.items():
        tensors |= _table_tensors(name, rows, precision)
    version = _VERSION if details or precision != "float32" else 1
    write_tensors(file, tensors, {"format": "pt", _VERSION_KEY: str(version)})


def _token_lists(tokens: pa.Array) -> dict[str, Array]:
    if tokens.type == pa.int64():
        return {"tokens": tokens.to_numpy()}
    _, offsets, data = pa.concat_arrays([tokens.cast(pa.large_string())]).buffers()
    offsets = np.frombuffer(offsets, np.int64, len(tokens) + 1)
    return {"token_offsets": offsets, "token_bytes": np.frombuffer(data, np.uint8, offsets[-1])}


def _table_tensors(name: str, rows: Rows, precision: str) -> dict[str, Tensor]:
    """In int8, a row is its codes times a scale of its own."""
    shape = (rows.count, rows.dim)
    if precision != "int8":
        return {name: Tensor(precision, shape, rows.blocks())}

    def scales(block: Array) -> Array:
        return (np.abs(block).max(axis=1) / 127).clip(np.finfo(np.float32).tiny)

    codes = (np.rint(block / scales(block)[:, None]) for block in rows.blocks())
    return {
        name: Tensor("int8", shape, codes),
        f"{name}_scales": Tensor("float32", shape[:1], map(scales, rows.blocks())),
    }


def read_safetensors(path: Location, stream: io.BufferedReader, label: str) -> TrainedModel:
    try:
        tensors = TensorStream(stream)
        if "vectors" not in tensors.header or not {"tokens", "token_bytes"} & set(tensors.header):
            raise RayvecError(
                f"{label} is a safetensors file without the tensors `vectors` and `tokens` or "
                "`token_bytes`. Only those that rayvec exported as one file can be read."
            )
        if int(tensors.metadata.get(_VERSION_KEY, 1)) > _VERSION:
            raise RayvecError(f"{label} was exported by a newer rayvec. Upgrade this one.")
        lists, tables = dict[str, Array](), dict[str, Rows]()
        for name, tensor in tensors:
            if name in _TABLES and tensor.dtype in PRECISIONS:
                tables[name] = _rows(tensor, lists.get(f"{name}_scales"), label)
            elif tensor.dtype == _LISTS[name] and len(tensor.shape) == 1:
                lists[name] = np.concatenate([np.empty(0, tensor.dtype), *tensor.parts])
            else:
                raise ValueError(f"tensor {name!r} is of the wrong type")
        model = _model(path, lists, tables)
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
    check_tokens(model.tokens, label)
    return model


def _rows(tensor: Tensor, scales: Array | None, label: str) -> Rows:
    count, dim = tensor.shape
    if (tensor.dtype == "int8") != (scales is not None and len(scales) == count):
        raise ValueError("its scales do not fit its vectors")
    rows = ScratchRows(dim)
    for block in tensor.parts:
        if scales is not None:
            block = block * scales[rows.count : rows.count + len(block), None]
        rows.append(check_finite(block, rows.count, label))
    return rows


def _model(path: Location, lists: Mapping[str, Array], tables: Mapping[str, Rows]) -> TrainedModel:
    if "tokens" in lists:
        tokens = pa.array(lists["tokens"])
    else:
        offsets, data = (pa.py_buffer(lists[name]) for name in ("token_offsets", "token_bytes"))
        tokens = pa.LargeStringArray.from_buffers(len(lists["token_offsets"]) - 1, offsets, data)
        tokens.validate(full=True)
    own = [tables[name] for name in _TABLES[:2] if name in tables]
    details = json.loads(lists["details"].tobytes()) if "details" in lists else {}
    model = TrainedModel(path, tokens, lists.get("counts"), own, listed=details.get("listed", 0))
    lengths = {len(tokens), len(lists.get("counts", tokens)), *(rows.count for rows in own)}
    if "nodes" in tables:
        lengths.add(tables["nodes"].count + 1 + model.listed)
    if len(lengths) > 1 or len({rows.dim for rows in tables.values()}) > 1:
        raise ValueError("its tensors differ in length")
    if "subwords" in details:
        held = lists["buckets"], CachedRows(tables["subwords"])
        subwords = SubwordRows(Subwords(**details["subwords"]), lambda: held)
        model = dataclasses.replace(model, subwords=subwords)
    if "spec" in details:
        edges = UserItems(lists["user_items"]) if "user_items" in lists else None
        model = dataclasses.replace(model, run=RunDetails.of(details, tables.get("nodes"), edges))
    return model
