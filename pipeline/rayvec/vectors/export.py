"""Exports. They stream, and appear whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayvec.progress import SILENT, Progress
from rayvec.store.token_columns import stored_type
from rayvec.vectors.formats.parquet import write_parquet
from rayvec.vectors.formats.safetensors import write_safetensors
from rayvec.vectors.formats.word2vec import writable_tokens, write_word2vec
from rayvec.vectors.search import Queries, nearest
from rayvec.vectors.stored import Rows, Stored
from rayvec.vectors.targets import write_target
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import INPUT, OUTPUT, Array
from rayvec_workers.storage.location import Location

_MOST_NEIGHBORS, _FEW_PAIRS = 10_000, 10**7  # a tiny model may list all its pairs
_PAIRS_AT_ONCE, _TEXT_AT_ONCE = 2**21, 2**28
_QUERIES_AT_ONCE = 2**13  # enough to repay a scan of the rows, and few enough to show progress
_EXTENSIONS = (".bin", ".txt", ".vec", ".parquet", ".safetensors")


@dataclass(frozen=True)
class _MeanRows:
    """The mean of a run's two tables, which are cut into the same blocks."""

    inputs: Rows
    outputs: Rows
    count: int
    dim: int

    def blocks(self) -> Iterator[Array]:
        return (
            (a + b) / 2 for a, b in zip(self.inputs.blocks(), self.outputs.blocks(), strict=True)
        )

    def take(self, ids: Array) -> Array:
        return (self.inputs.take(ids) + self.outputs.take(ids)) / 2


def chosen_rows(model: Stored, which: str) -> Rows:
    if which not in ("input", "output", "mean"):
        raise RayvecError(f"--vectors must be input, output or mean, not {shown(which)}.")
    if which == "input":
        return model.tables[INPUT]
    if len(model.tables) < 2:
        reason = (
            "under hierarchical softmax, output rows belong to the Huffman tree's inner "
            "nodes, not to words"
            if model.spec and model.spec.model.loss == "hs"
            else "it holds the input vectors only"
        )
        raise RayvecError(f"{model.path} has no {which} vectors: {reason}. Use --vectors input.")
    inputs, outputs = model.tables[INPUT], model.tables[OUTPUT]
    return outputs if which == "output" else _MeanRows(inputs, outputs, inputs.count, inputs.dim)


def export(model: Stored, path: Location, which: str = "input", escape: bool = False) -> None:
    extension, rows = os.path.splitext(path.name)[1].lower(), chosen_rows(model, which)
    if extension not in _EXTENSIONS:
        raise RayvecError(
            f"Cannot tell a format from the name {path}. End it with {', '.join(_EXTENSIONS)}."
        )
    is_word2vec = extension in _EXTENSIONS[:3]
    tokens = writable_tokens(model.tokens, escape) if is_word2vec else model.tokens

    def fill(file: BinaryIO) -> None:
        if is_word2vec:
            write_word2vec(file, tokens, rows.dim, rows.blocks(), binary=extension == ".bin")
        elif extension == ".safetensors":
            write_safetensors(file, tokens, model.counts, rows.dim, rows.blocks())
        else:
            counts = {} if model.counts is None else {"count": model.counts}
            write_parquet(file, pa.table({"token": tokens, **counts}), rows.dim, rows.blocks())

    write_target(path, model, fill)


def export_neighbors(
    model: Stored, rows: Rows, path: Location, count: int, progress: Progress = SILENT
) -> None:
    """Every token's neighbours, as Parquet: `token`, and the lists `neighbors` and `cosines`."""
    if not path.name.lower().endswith(".parquet"):
        raise RayvecError(f"All the neighbours are written as Parquet. End {path} with .parquet.")
    if count > _MOST_NEIGHBORS and rows.count * min(count, rows.count) > _FEW_PAIRS:
        raise RayvecError(
            f"--topn {count:,} is too many for each of {rows.count:,} tokens. "
            f"With --all, ask for {_MOST_NEIGHBORS:,} or fewer."
        )
    tokens, count = model.tokens, min(count, rows.count - 1)
    kind = stored_type(tokens.type)
    schema = pa.schema(
        {"token": kind, "neighbors": pa.list_(kind), "cosines": pa.list_(pa.float32())}
    )
    longest = 8 if kind == pa.int64() else max(1, pc.max(pc.binary_length(tokens)).as_py())
    step = max(1, min(_PAIRS_AT_ONCE, _TEXT_AT_ONCE // longest) // max(1, count))
    step = min(step, _QUERIES_AT_ONCE)

    def neighbors(own: Array, vectors: Array) -> pa.Table:
        ids, cosines = nearest(rows, Queries.barring(vectors, own), max(1, count))
        offsets = np.arange(len(own) + 1, dtype=np.int32) * count
        flat = (tokens.take(ids[:, :count].reshape(-1)).cast(kind), cosines[:, :count].reshape(-1))
        lists = [pa.ListArray.from_arrays(offsets, values) for values in flat]
        return pa.table([tokens.take(own).cast(kind), *lists], schema=schema)

    def fill(file: BinaryIO) -> None:
        with pq.ParquetWriter(file, schema) as writer:
            start = 0
            for block in rows.blocks():
                own = np.arange(start, start := start + len(block))
                for at in range(0, len(block), step):
                    writer.write_table(neighbors(own[at : at + step], block[at : at + step]))
                    progress.count(int(own[at : at + step][-1]) + 1, rows.count, "token")

    write_target(path, model, fill)
