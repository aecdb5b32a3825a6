"""Input in memory: Arrow batches, a Ray Dataset's blocks, pandas, and lists of tokens."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from rayvec.options import InputOptions
from rayvec.readers.columns import read_rows, wanted_columns
from rayvec.readers.places import UNCONVERTIBLE, Place, first_failure, rows_after
from rayvec.readers.reading import InputBatch, Reading
from rayvec_workers.errors import RayvecError, shown

_BATCH_TOKENS = 2**18
SENTENCES_HINT = (
    "A string is always a path; pass sentences as lists of tokens, "
    "as in [line.split() for line in lines]."
)


@dataclasses.dataclass(frozen=True)
class InMemory:
    batches: Iterable[pa.RecordBatch]
    label: str = "the table"
    column: str | None = None  # of the tokens, whatever --column says
    rows: Iterator[Any] | None = None  # from which the batches are made, unless these are edges

    @property
    def nbytes(self) -> int:
        """Its size, or 0 if that shows only as it is read."""
        return sum(it.nbytes for it in self.batches) if isinstance(self.batches, list) else 0

    def check_columns(self, options: InputOptions) -> None:
        """Refuses a table that lacks the columns, before anything slow is started for it."""
        for batch in self.batches[:1] if isinstance(self.batches, list) else ():
            named = dataclasses.replace(options, column=self.column or options.column)
            wanted_columns(batch.schema, named, self.label)


def read_memory(source: InMemory, reading: Reading) -> Iterator[InputBatch]:
    batches, column, passed = source.batches, source.column, 0
    if reading.options.edges and source.rows is not None:
        batches, column = _edge_batches(source.rows), None
    for batch in batches:
        yield from read_rows(batch, source.label, reading, column, rows_after(passed))
        passed += len(batch)


def read_block(block: pa.Table, reading: Reading) -> Iterator[InputBatch]:
    label = "a block of the dataset" if reading.options.edges else "the dataset"
    return read_memory(InMemory(block.to_batches(), label), reading)


def from_sentences(rows: Iterator[Any]) -> InMemory:
    return InMemory(_sentence_batches(rows), "the input", "tokens", rows)


def from_column(values: pa.Array | pa.ChunkedArray, name: object = None) -> InMemory:
    return InMemory(pa.table({str(name or "text"): values}).to_batches())


def from_arrow_stream(given: Any) -> InMemory:
    """Anything with Arrow's stream interface: a table, which is read as it comes, or a column."""
    try:
        return InMemory(pa.RecordBatchReader.from_stream(given))
    except pa.ArrowInvalid:  # its rows are not records
        return from_column(pa.chunked_array(given), getattr(given, "name", None))


def from_series(series: Any) -> InMemory:
    """A pandas Series of text."""
    try:
        return from_column(pa.array(series), series.name)
    except UNCONVERTIBLE as error:
        at = first_failure(len(series), lambda part: pa.array(series.iloc[part]))
        raise RayvecError(
            f"Cannot read the Series: row {at + 1:,} holds {shown(series.iloc[at])}. "
            "Its values must be all text, or all lists of tokens."
        ) from error


def from_pandas(frame: Any) -> pa.Table:
    """Converts a frame. A column of mixed values gets a type that cannot hold the tokens."""
    columns = []
    for _, column in frame.items():
        try:
            columns.append(pa.array(column))
        except UNCONVERTIBLE:
            columns.append(pa.array([{"mixed": True}] * len(column)))
    return pa.table(columns, list(map(str, frame.columns)))


def lists_to_arrow(rows: Sequence[Any], place: Place) -> pa.Array:
    for kind in (None, pa.uint64(), pa.list_(pa.uint64())):  # Arrow takes an integer for an int64
        try:
            return pa.array(rows, kind)
        except UNCONVERTIBLE as error:
            if kind is None and not isinstance(error, OverflowError):
                break
    at = min(first_failure(len(rows), lambda part: pa.array(rows[part])), len(rows) - 1)
    raise RayvecError(
        f"{place.cell(at)} holds {shown(str(rows[at]))}. Its values must be of one kind, "
        "and tokens all strings or all integers of 64 bits."
    )


def _edge_batches(rows: Iterator[Any]) -> Iterator[pa.RecordBatch]:
    """Gathers pairs and triples into batches, whose columns are named by position."""

    def fields(number: int, row: Any) -> tuple[Any, ...]:
        is_row = hasattr(row, "__iter__") and not isinstance(row, str | bytes | Mapping)
        values = tuple(row.tolist() if hasattr(row, "tolist") else row) if is_row else ()
        if len(values) not in (2, 3):
            raise RayvecError(
                f"Edge {number:,} is {shown(row)}. Give two nodes, and perhaps a weight; "
                "or, if the rows are walks, pass --no-edges."
            )
        return values

    edges = itertools.starmap(fields, enumerate(rows, 1))
    passed = 0
    while some := list(itertools.islice(edges, _BATCH_TOKENS)):
        row, passed = rows_after(passed), passed + len(some)
        columns = enumerate(itertools.zip_longest(*some), 1)
        yield pa.record_batch(
            {str(at): lists_to_arrow(it, Place(str(at), "the edges", row)) for at, it in columns}
        )


def _sentence_batches(rows: Iterator[Any]) -> Iterator[pa.RecordBatch]:
    """Gathers token lists into batches. It walks them once, so a generator will do."""
    held: list[Any] = []
    size = number = 0

    def batch() -> pa.RecordBatch:
        lists = lists_to_arrow(held, Place(None, "the input", rows_after(number - len(held))))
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
