"""Input in memory: Arrow batches, and Python lists of tokens."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from rayvec.readers.columns import read_rows
from rayvec.readers.reading import InputBatch, Reading
from rayvec.readers.sources import SENTENCES_HINT, Batches, Sentences
from rayvec_workers.errors import RayvecError, shown

_BATCH_TOKENS = 2**18
UNCONVERTIBLE = (pa.ArrowException, OverflowError, UnicodeError)


def read_memory(source: Batches | Sentences | pa.Table, reading: Reading) -> Iterator[InputBatch]:
    """A table is one block of a Ray Dataset."""
    if isinstance(source, Sentences):
        where, batches = "the input", _sentence_batches(source.rows)
        reading = Reading(dataclasses.replace(reading.options, column="tokens"), reading.account)
    elif isinstance(source, Batches):
        where, batches = "the table", iter(source.batches)
    else:
        where, batches = "the dataset", source.to_batches()
    for batch in batches:
        yield from read_rows(batch, where, reading)


def lists_to_arrow(rows: Sequence[Any], where: str) -> pa.Array:
    try:
        return pa.array(rows)
    except UNCONVERTIBLE as error:
        raise RayvecError(
            f"Cannot read {where}: {error}. Its values must be of one kind, "
            "and tokens all strings or all integers of 64 bits."
        ) from error


def _sentence_batches(rows: Iterator[Any]) -> Iterator[pa.RecordBatch]:
    """Walks the rows once, so a generator will do."""
    held: list[Any] = []
    size = number = 0

    def batch() -> pa.RecordBatch:
        where = f"sentences {number - len(held) + 1:,} to {number:,}"
        lists = lists_to_arrow(held, where)
        if pa.types.is_null(lists.type):
            lists = lists.cast(pa.list_(pa.string()))
        return pa.record_batch({"tokens": lists})

    for row in rows:
        number += 1
        if isinstance(row, str | bytes | Mapping) or not (row is None or hasattr(row, "__iter__")):
            raise RayvecError(f"Sentence {number:,} is {shown(row)}, not a list. {SENTENCES_HINT}")
        # A copy, as a generator may fill the same list again.
        held.append(None if row is None else row.tolist() if hasattr(row, "tolist") else list(row))
        size += 1 + len(held[-1] or ())
        if size >= _BATCH_TOKENS:
            yield batch()
            held, size = [], 0
    if held:
        yield batch()
