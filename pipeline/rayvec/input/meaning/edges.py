"""Edges: each row or line is two nodes, and perhaps a weight."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes import OpenFile
from rayvec.input.meaning.base import (
    INDEX,
    NUMBER,
    Column,
    InputBatch,
    Meaning,
    is_numbered,
    is_repeated_below,
)
from rayvec.input.meaning.edge_lines import edge_lines, is_usual_header
from rayvec.input.meaning.ids import as_tokens
from rayvec.input.meaning.tokens import Words, is_present
from rayvec.input.tables import TableRows
from rayvec.input.tables.arrow_types import is_text
from rayvec.input.tables.dialect import Dialect
from rayvec.input.tables.labels import ColumnLabel, find_column, first_failure, rows_after
from rayvec.input.tables.memory import lists_to_arrow
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array

_ENDPOINT_NAMES = (("source", "target"), ("src", "dst"), ("from", "to"))
_BATCH_EDGES = 2**18


class Edges(Meaning):
    """Reads rows as edges, into `Words` that go source, target, source, target and so on."""

    skips_comments = True
    disagreement = ("each edge's first node", "Give all files one order of columns")

    def pick_columns(self, schema: pa.Schema, where: str) -> list[str]:
        picked = _edge_columns(schema.names, self.options.weight, where)
        self._warn_of_unused(name for name in schema.names if name not in picked)
        return picked

    def _warn_of_unused(self, names: Iterable[str]) -> None:
        for name in names if self.options.weight is None else ():
            if name.lower() in ("weight", "weights", "3"):
                self.findings.warn(
                    f"The edges' column {shown(name)} is not used. If it holds weights, "
                    f"pass --weight {name}."
                )

    def has_header(self, dialect: Dialect, label: str) -> bool:
        """Treats the first row as data if it has a number, or a node that other rows have."""
        first = dialect.names
        if not dialect.has_header:
            return False
        if is_numbered(first):
            raise RayvecError(
                f"The first row of {label}, {','.join(first)}, may be an edge or pandas's header. "
                "For an edge, pass --no-header; otherwise give the columns names."
            )
        if is_repeated_below(dialect, 2) or any(map(NUMBER.fullmatch, first[:3])):
            return False
        ends = _edge_columns(first, self.options.weight, label)[:2]
        columns = zip(*(row[:3] for row in dialect.rows), strict=False)
        if not (is_usual_header(ends) or any(all(map(NUMBER.fullmatch, c)) for c in columns)):
            self.findings.warn(
                f"{label}: took {', '.join(map(shown, ends))} for a header. "
                "If that is an edge, pass --no-header."
            )
        return True

    def fields_of(self, value: Any, where: str) -> dict[str, Any]:
        if not isinstance(value, list):
            return super().fields_of(value, where)
        if len(value) > 3:
            raise RayvecError(
                f"The line at {where} is not an edge: {shown(json.dumps(value), 40)}. "
                "If the lines are walks, pass --no-edges."
            )
        return {str(number): field for number, field in enumerate(value, 1)}

    def read_lists(self, rows: Iterator[Any]) -> Iterator[InputBatch]:
        edges, passed = itertools.starmap(_fields_of_edge, enumerate(rows, 1)), 0
        while some := list(itertools.islice(edges, _BATCH_EDGES)):
            row_name, passed = rows_after(passed), passed + len(some)
            columns = {
                str(number): lists_to_arrow(values, ColumnLabel(str(number), "the edges", row_name))
                for number, values in enumerate(itertools.zip_longest(*some), 1)
            }
            batch = pa.record_batch(columns)
            batch = batch.select(self.choose(batch.schema, "the input"))
            yield from self.read_table(TableRows(batch, "the input", row_name))

    def read_text(self, file: OpenFile) -> Iterator[InputBatch]:
        for lines in edge_lines(file, self.findings):
            label, weights = lines.label, lines.field(lines.weight) if lines.weight else None
            ends = [self.ids_from_text(lines.field(end), label, end, False) for end in (0, 1)]
            edges = list(self._edges(ends, weights, label))
            if lines.has_further_fields():
                self._warn_of_unused(["3"])  # a column without a name goes by its number
            yield from edges

    def read_columns(self, columns: list[Column]) -> Iterator[InputBatch]:
        label = replace(columns[0].label, column=None)
        ends = [self.ids_in(column) for column in columns[:2]]
        return self._edges(ends, columns[2].values if columns[2:] else None, label)

    def _edges(
        self, ends: list[pa.Array], weights: pa.Array | None, label: ColumnLabel
    ) -> Iterator[Words]:
        """Yields the edges as one run of words, without those that lack a node."""
        ends = [as_tokens(end, label) for end in ends]
        if ends[0].type != ends[1].type:
            ends = [end.cast(pa.string()) for end in ends]
        has_both = pc.and_(*map(is_present, ends))
        rows = np.flatnonzero(has_both.to_numpy(zero_copy_only=False))
        self.findings.account.null_rows += len(has_both) - len(rows)
        if len(rows) < pc.or_(*map(is_present, ends)).true_count:
            self.findings.warn(f"{label} has rows that lack a node. They were skipped.")
        if not len(rows):
            return

        def refuse(at: int, value: object) -> RayvecError:
            source, target = (shown(end[rows[at]].as_py()) for end in ends)
            has = "has no weight" if value in (None, "") else f"has the weight {shown(value)}"
            return RayvecError(
                f"In {label.row(int(rows[at]))} of {label}, the edge from {source} to {target} "
                f"{has}. Write a finite number that is not negative, such as 2.5, "
                "or remove the edge."
            )

        numbers = None if weights is None else _weights(weights.filter(has_both), refuse)
        nodes = pa.concat_arrays(ends).take((rows[:, None] + [0, len(has_both)]).reshape(-1))
        yield Words(nodes, np.array([len(nodes)]), from_text=False, weights=numbers)


def _fields_of_edge(number: int, row: Any) -> tuple[Any, ...]:
    is_row = hasattr(row, "__iter__") and not isinstance(row, str | bytes | Mapping)
    values = tuple(row.tolist() if hasattr(row, "tolist") else row) if is_row else ()
    if len(values) not in (2, 3):
        raise RayvecError(
            f"Edge {number:,} is {shown(row)}. Give two nodes, and perhaps a weight; "
            "or, if the rows are walks, pass --no-edges."
        )
    return values


def _edge_columns(names: Sequence[str], weight: str | None, where: str) -> list[str]:
    """Returns the columns of the two nodes, and then that of --weight."""
    listing = ", ".join(map(shown, names[:20]))
    weight = weight and (find_column(names, weight) or weight)
    if weight is not None and weight not in names:
        if not (weight.isdecimal() and 1 <= int(weight) <= len(names)):
            raise RayvecError(
                f"{where} has no column {shown(weight)}. Give --weight one of: {listing}."
            )
        weight = names[int(weight) - 1]
    others = [name for name in names if name != weight and not INDEX.fullmatch(name)]
    folded = {name.lower(): name for name in others}
    ends = next(
        ([folded[a], folded[b]] for a, b in _ENDPOINT_NAMES if {a, b} <= set(folded)), others[:2]
    )
    if len(ends) < 2:
        raise RayvecError(
            f"An edge needs two columns for its nodes, and {where} has only {listing}. If spaces "
            "separate its nodes, pass --input-format text; if its rows are walks, pass --no-edges."
        )
    chosen = [*ends, *([] if weight is None else [weight])]
    for name in chosen:
        if names.count(name) > 1:
            raise RayvecError(f"{where} has several columns named {shown(name)}. Rename one.")
    return chosen


def _weights(column: pa.Array, refuse: Callable[[int, object], RayvecError]) -> Array:
    if is_text(column.type):
        column = pc.utf8_trim_whitespace(column.cast(pa.string(), safe=False))

    readable = len(column)
    try:
        column.cast(pa.float64(), safe=False)
    except pa.ArrowException:
        readable = first_failure(readable, lambda part: column[part].cast(pa.float64(), safe=False))
    values = np.full(len(column), np.nan)
    if readable:
        values[:readable] = (
            column[:readable].cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        )
    for at in np.flatnonzero(~(np.isfinite(values) & (values >= 0)))[:1].tolist():
        raise refuse(at, column[at].as_py())
    return values
