"""Columns of tokens, of any size.

Arrow's `string` holds 2 GiB of text at most. So in memory a vocabulary is `large_string` (or
int64), and files, whose columns are `string`, are written from it a block at a time.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec_workers.records import Array

TEXT = pa.large_string()
BLOCK_BYTES = 16 * 2**20
_WORD_BYTES = 16  # an offset and a count


def memory_type(kind: pa.DataType) -> pa.DataType:
    return pa.int64() if pa.types.is_integer(kind) else TEXT


def stored_type(kind: pa.DataType) -> pa.DataType:
    return pa.string() if kind == TEXT else kind


def text_bytes(tokens: pa.Array | pa.ChunkedArray) -> int:
    """Returns the tokens' total length. An integer counts as its 8 bytes."""
    if pa.types.is_integer(tokens.type):
        return 8 * len(tokens)
    return pc.sum(pc.binary_length(tokens)).as_py() or 0


def stored_blocks(words: pa.Table) -> Iterator[pa.RecordBatch]:
    """Copies of consecutive rows, of about BLOCK_BYTES each, in the types that files hold."""
    schema = pa.schema((field.name, stored_type(field.type)) for field in words.schema)
    for batch in words.to_batches(max_chunksize=BLOCK_BYTES // _WORD_BYTES):
        tokens, starts = batch["token"], [0]
        if not pa.types.is_integer(tokens.type):
            ends = np.cumsum(pc.binary_length(tokens).to_numpy(), dtype=np.int64)
            starts = np.flatnonzero(np.diff(ends // BLOCK_BYTES, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(batch)], strict=False):
            # A slice keeps its offsets into the whole text, which a cast would refuse.
            yield pa.concat_batches([batch[start:stop]]).cast(schema)


def stored_table(words: pa.Table) -> pa.Table:
    """Returns the same rows in the types that files hold, in as many chunks as that takes."""
    schema = pa.schema((field.name, stored_type(field.type)) for field in words.schema)
    return words if schema == words.schema else pa.Table.from_batches(stored_blocks(words), schema)


def positions(tokens: pa.Array, among: pa.Array) -> Array:
    """Returns each token's row in `among`, or −1. It builds a hash table of the shorter column."""
    if tokens.type != among.type:  # an id and its digits are the same token
        tokens, among = tokens.cast(TEXT), among.cast(TEXT)
    if len(among) <= 2 * len(tokens):
        return pc.index_in(tokens, value_set=among).fill_null(-1).to_numpy()
    rows = pc.indices_nonzero(pc.is_in(among, value_set=tokens))
    found = pc.index_in(tokens, value_set=among.take(rows))
    return rows.cast(pa.int32()).take(found).fill_null(-1).to_numpy()


def joined_text(tokens: pa.Array) -> pa.Buffer:
    """Returns the tokens' text with a zero byte between them, to be hashed."""
    as_one_list = pa.LargeListArray.from_arrays([0, len(tokens)], tokens.cast(TEXT))
    return pc.binary_join(as_one_list, pa.scalar("\0", TEXT))[0].as_buffer()
