"""Edges: each row or line is two nodes, and perhaps a weight."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes import OpenFile
from rayvec.input.bytes.compression import suffix_of
from rayvec.input.meaning.adjacency import adjacent_nodes
from rayvec.input.meaning.base import (
    NUMBER,
    Column,
    InputBatch,
    Meaning,
    exploded,
    is_numbered,
    is_repeated_below,
)
from rayvec.input.meaning.edge_ends import EdgeTable, is_usual_header, telling_pair
from rayvec.input.meaning.edge_lines import LineLayout, filled_lines, first_lines, is_matrix_market
from rayvec.input.meaning.ids import as_tokens
from rayvec.input.meaning.numbers import plain_numbers
from rayvec.input.meaning.tokens import Words, is_present
from rayvec.input.tables import Format, TableRows
from rayvec.input.tables.arrow_types import is_list, is_text
from rayvec.input.tables.cells import LISTS, column_type
from rayvec.input.tables.dialect import Dialect
from rayvec.input.tables.labels import ColumnLabel, find_column, first_failure, rows_after
from rayvec.input.tables.memory import lists_to_arrow
from rayvec.options.sections import InputOptions
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array

_BATCH_EDGES, _SAMPLE_EDGES = 2**18, 200


class Edges(Meaning):
    """Reads rows as edges, into `Words` that go source, target, source, target and so on."""

    skips_comments = True
    disagreement = ("each edge's first node", "Name the ends with --edge-columns")
    _sample: Sequence[Sequence[str]] = ()  # the file's first rows, if it is text

    @property
    def asked_for(self) -> list[str]:
        names = [*(self.options.edge_columns or "").split(","), self.options.weight]
        return [name for name in names if name]

    @property
    def named(self) -> list[str]:
        names = (self.options.edge_columns or "").split(",")
        return [name for name in names if name and (name == "0" or not name.isdecimal())]

    @property
    def needs_columns(self) -> bool:
        return True

    def takes_for_a_table(self, start: str) -> bool:
        has_commas = bool(
            re.match(r'\s*("[^"]*"|[^\s,;{[]+)([,;] ?("[^"]*"|[^\s,;]+))+\r?\n', start)
        )
        separator = self.options.separator
        return has_commas or bool(separator and (separator in start or not start.strip()))

    def format_of(self, name: str, head: bytes = b"") -> Format | None:
        is_plain = is_matrix_market(head) or self._is_adjacency(name)
        return None if is_plain else super().format_of(name, head)

    def _is_adjacency(self, name: str) -> bool:
        given = self.options.input_format
        return given == "adjacency" or (given == "auto" and suffix_of(name) == ".adjlist")

    def pick_columns(self, schema: pa.Schema, where: str) -> list[str]:
        return self._columns_of(EdgeTable(schema, where, self._sample), self.options)

    def _columns_of(self, table: EdgeTable, options: InputOptions) -> list[str]:
        picked = table.columns(options)
        self.findings.two_kinds = self.findings.two_kinds or table.two_kinds(picked[:2])
        for name in table.schema.names if self.options.weight is None else ():
            is_usual = name.lower() in ("weight", "weights", "3")
            if is_usual and name not in picked and table.may_be_weights(name):
                self._warn_of_unused(name)
        return picked

    def _warn_of_unused(self, name: str) -> None:
        self.findings.warn(
            f"The edges' column {shown(name)} is not used. If it holds weights, "
            f"pass --weight {name}."
        )

    def has_header(self, dialect: Dialect, label: str) -> bool:
        """Treats the first row as data if it has a number, or a node that other rows have."""
        first, self._sample = dialect.names, dialect.rows
        if not dialect.has_header or any(find_column(first, name) for name in self.named):
            return dialect.has_header
        if is_numbered(first):
            raise RayvecError(
                f"The first row of {label}, {','.join(first)}, may be an edge or pandas's header. "
                "For an edge, pass --no-header; for a header, pass --edge-columns 0,1."
            )
        if is_repeated_below(first, dialect.rows) or any(map(NUMBER.fullmatch, first[:3])):
            self._sample = [first, *dialect.rows]
            return False
        columns = zip(*(row[:20] for row in dialect.rows), strict=False)
        has_numbers = any(all(map(NUMBER.fullmatch, column)) for column in columns)
        if not (has_numbers or is_usual_header(first[:2]) or telling_pair(first)):
            self.findings.warn(
                f"{label}: took {', '.join(map(shown, first[:3]))} for a header. "
                "If that is an edge, pass --no-header."
            )
        return True

    def fields_of(self, value: Any, where: str) -> dict[str, Any]:
        if not isinstance(value, list):
            return super().fields_of(value, where)
        return {
            str(number): field
            for number, field in enumerate(self._fields(value, f"The line at {where}"), 1)
        }

    def _fields(self, row: Any, where: str) -> tuple[Any, ...]:
        """Returns the fields of an edge without names. Of NetworkX's data, the weight is kept."""
        is_row = hasattr(row, "__iter__") and not isinstance(row, str | bytes | Mapping)
        values = tuple(row.tolist() if hasattr(row, "tolist") else row) if is_row else ()
        if len(values) < 2 or (values[3:] and not self.options.edge_columns):
            raise RayvecError(
                f"{where} is not an edge: {shown(str(row), 40)}. Give two nodes, and perhaps a "
                "weight, or name the --edge-columns. If the rows are walks, pass --no-edges."
            )
        if values[2:] and isinstance(values[-1], Mapping):
            return (*values[:-1], *[values[-1].get("weight")] * bool(self.options.weight))
        return values

    def read_lists(self, rows: Iterator[Any]) -> Iterator[InputBatch]:
        edges = (self._fields(row, f"Edge {number:,}") for number, row in enumerate(rows, 1))
        passed = 0
        while some := list(itertools.islice(edges, _BATCH_EDGES)):
            self._sample = self._sample or [list(map(str, edge)) for edge in some[:_SAMPLE_EDGES]]
            row_name, passed = rows_after(passed), passed + len(some)
            columns = {
                str(number): lists_to_arrow(values, ColumnLabel(str(number), "the edges", row_name))
                for number, values in enumerate(itertools.zip_longest(*some), 1)
            }
            batch = pa.record_batch(columns)
            batch = batch.select(self.choose(batch.schema, "the input"))
            yield from self.read_table(TableRows(batch, "the input", row_name))

    def read_text(self, file: OpenFile) -> Iterator[InputBatch]:
        return (
            self._read_adjacency(file) if self._is_adjacency(file.label) else self._read_lines(file)
        )

    def _read_lines(self, file: OpenFile) -> Iterator[Words]:
        options, (lines, chunks) = self.options, first_lines(file)
        if all(line.text[0] in "#%" for line in lines):
            for chunk in chunks:
                filled_lines(chunk, file.account)  # it refuses comments that may be edges
            return
        (layout := LineLayout.of(lines, file)).check_rows(lines)
        if layout.above and layout.entries is None:
            self.findings.warn(f"{file.label}: took {shown(' '.join(layout.names))} for a header.")
        key = (
            layout.data
            and options.weight
            and ("weight" if options.weight == "3" else options.weight)
        )
        if "'weight'" in layout.data.replace('"', "'") and not options.weight:
            self._warn_of_unused("3")
        options = replace(
            options,
            edge_columns=options.edge_columns or ("1,2" if layout.has_ends_first else None),
            weight=None if key else options.weight,
        )
        columns = itertools.zip_longest(*layout.rows, [""] * len(layout.names), fillvalue="")
        schema = pa.schema(zip(layout.names, map(column_type, columns), strict=False))
        picked = self._columns_of(EdgeTable(schema, file.label, layout.rows), options)
        if layout.has_ends_first:
            self.findings.two_kinds = layout.two_kinds or self.findings.two_kinds
        mirrors = layout.is_symmetric and (options.directed or options.bipartite)
        for chunk in chunks:
            fields = layout.fields_of(chunk, file.account, picked[2:])
            if layout.entries is not None:
                declared = layout.entries * (not chunk.offset)
                self.findings.unread[file.label] += declared - len(fields.lines)
            first, second, *weights = (fields.column(layout.names.index(name)) for name in picked)
            ends = [
                self.ids_from_text(end, fields.label, at, False)
                for at, end in enumerate((first, second))
            ]
            weight = fields.data(key) if key else weights[0] if weights else None
            yield from self._edges(ends, weight, fields.label, picked)
            if mirrors:
                differ = pc.not_equal(*ends)
                weight = None if weight is None else weight.filter(differ)
                yield from self._edges(
                    [end.filter(differ) for end in ends[::-1]], weight, fields.label, picked
                )

    def _read_adjacency(self, file: OpenFile) -> Iterator[Words]:
        if self.options.weight or self.options.edge_columns:
            raise RayvecError(
                f"{file.label} is an adjacency list, which has no columns. Drop --weight and "
                "--edge-columns; or, if each line is one edge, pass --input-format text."
            )
        self.findings.has_adjacency_lists = True
        for nodes, starts, label in adjacent_nodes(file):
            nodes, sizes = (
                self.ids_from_text(nodes, label, 0, False),
                np.diff(starts, append=len(nodes)),
            )
            others = np.delete(np.arange(len(nodes)), starts)
            ends = [nodes.take(starts.repeat(sizes - 1)), nodes.take(others)]
            yield from self._edges(ends, None, label.by(others.__getitem__), ["1", "2"])
            lone = self._of_kind(as_tokens(nodes.take(starts[sizes == 1]), label), "1")
            if len(lone := lone.filter(pc.invert(pc.is_in(lone, ends[1].unique())))):
                yield Words(lone, np.array([len(lone)]), from_text=False, are_lone_nodes=True)

    def read_columns(self, columns: list[Column]) -> Iterator[InputBatch]:
        names, label = [str(column.label.column) for column in columns], columns[0].label
        if label.column in self._paths or not (
            is_list(columns[0].values.type) or columns[0].looks_like == LISTS
        ):
            # A node may have a list of neighbours.
            columns = [*exploded([column.parsed() for column in columns], self.findings.account)]
        ends = [self.ids_in(column) for column in columns[:2]]
        weights = columns[2].values if columns[2:] else None
        return self._edges(ends, weights, replace(columns[0].label, column=None), names)

    def _of_kind(self, nodes: pa.Array, column: str) -> pa.Array:
        if not self.options.bipartite:
            return nodes
        return pc.binary_join_element_wise(column, nodes.cast(pa.string()), ":")

    def _edges(
        self, ends: list[pa.Array], weights: pa.Array | None, label: ColumnLabel, names: list[str]
    ) -> Iterator[Words]:
        """Yields the edges as one run of words, without those that lack a node.

        `names` are those of the columns.
        """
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

        if weights is not None and is_text(weights.type):
            weights = pc.utf8_trim_whitespace(weights.cast(pa.string(), safe=False))
            weights = plain_numbers(weights, label, self.findings)
        numbers = None if weights is None else _weights(weights.filter(has_both), refuse)
        ends = [self._of_kind(end, name) for end, name in zip(ends, names, strict=False)]
        nodes = pa.concat_arrays(ends).take((rows[:, None] + [0, len(has_both)]).reshape(-1))
        yield Words(nodes, np.array([len(nodes)]), from_text=False, weights=numbers)


def _weights(column: pa.Array, refuse: Callable[[int, object], RayvecError]) -> Array:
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
