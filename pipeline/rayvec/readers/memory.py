"""Input in memory: Arrow batches, a Ray Dataset's blocks, pandas, and lists of tokens."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from rayvec.readers.columns import read_rows
from rayvec.readers.reading import InputBatch, Reading
from rayvec_workers.errors import RayvecError, shown

_BATCH_TOKENS = 2**18
UNCONVERTIBLE = (pa.ArrowException, OverflowError, UnicodeError)
SENTENCES_HINT = (
    "A string is always a path; pass sentences as lists of tokens, "
    "as in [line.split() for line in lines]."
)


@dataclasses.dataclass(frozen=True)
class InMemory:
    batches: Iterable[pa.RecordBatch]
    label: str = "the table"
    column: str | None = None  # of the tokens, whatever --column says


def read_memory(source: InMemory, reading: Reading) -> Iterator[InputBatch]:
    for batch in source.batches:
        yield from read_rows(batch, source.label, reading, source.column)


def read_block(block: pa.Table, reading: Reading) -> Iterator[InputBatch]:
    return read_memory(InMemory(block.to_batches(), "the dataset"), reading)


def from_sentences(rows: Iterator[Any]) -> InMemory:
    return InMemory(_sentence_batches(rows), "the input", "tokens")


def from_pandas(frame: Any) -> pa.Table:
    """Converts a frame. A column of mixed values gets a type that cannot hold the tokens."""
    columns = []
    for _, column in frame.items():
        try:
            columns.append(pa.array(column))
        except UNCONVERTIBLE:
            columns.append(pa.array([{"mixed": True}] * len(column)))
    return pa.table(columns, list(map(str, frame.columns)))


def lists_to_arrow(rows: Sequence[Any], where: str) -> pa.Array:
    try:
        return pa.array(rows)
    except UNCONVERTIBLE as error:
        raise RayvecError(
            f"Cannot read {where}: {error}. Its values must be of one kind, "
            "and tokens all strings or all integers of 64 bits."
        ) from error


def _sentence_batches(rows: Iterator[Any]) -> Iterator[pa.RecordBatch]:
    """Gathers token lists into batches. It walks them once, so a generator will do."""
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
