"""Edges: each row or line is two nodes, and perhaps a weight."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes import OpenFile
from rayvec.input.bytes.compression import suffix_of
from rayvec.input.findings import TwoKinds
from rayvec.input.meaning.base import (
    NUMBER,
    Column,
    InputBatch,
    Meaning,
    exploded,
    has_numbers,
    is_numbered,
    is_repeated_below,
    start_as_text,
)
from rayvec.input.meaning.graphs.adjacency import adjacent_nodes
from rayvec.input.meaning.graphs.ends import EdgeTable
from rayvec.input.meaning.graphs.layout import LineLayout, is_matrix_market
from rayvec.input.meaning.graphs.lines import filled_lines, first_lines
from rayvec.input.meaning.graphs.names import (
    are_positions,
    is_usual_header,
    names_in_comment,
    telling_pair,
)
from rayvec.input.meaning.ids import as_tokens
from rayvec.input.meaning.numbers import plain_numbers
from rayvec.input.meaning.tokens import Words, is_present
from rayvec.input.tables import Format, TableRows
from rayvec.input.tables.arrow_types import is_list, is_text
from rayvec.input.tables.cells import LISTS
from rayvec.input.tables.dialect import Dialect
from rayvec.input.tables.labels import ColumnLabel, find_column, first_failure, rows_after
from rayvec.input.tables.memory import lists_to_arrow
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array

_BATCH_EDGES, _SAMPLE_EDGES = 2**18, 200


class Edges(Meaning):
    """Reads rows as edges, into `Words` that go source, target, source, target and so on."""

    skips_comments = True
    disagreement = ("each edge's first node", "Name the ends with --edge-columns")
    _sample: Sequence[Sequence[str]] = ()  # the file's first rows, if it is text
    _comments: Sequence[str] = ()  # those above them
    _layout: LineLayout | None = None  # of plain text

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
        has_quotes = "\t" in start and re.search(r'(?m)(^|\t)"[^"]*"(\t|\r?$)', start)
        separator = self.options.separator
        return bool(has_commas or has_quotes) or bool(
            separator and (separator in start or not start.strip())
        )

    def format_of(self, name: str, head: bytes = b"") -> Format | None:
        is_plain = is_matrix_market(head) or self._is_adjacency(name)
        return None if is_plain else super().format_of(name, head)

    def _is_adjacency(self, name: str) -> bool:
        given = self.options.input_format
        return given == "adjacency" or (given == "auto" and suffix_of(name) == ".adjlist")

    def read_file(self, file: OpenFile, format: Format | None) -> Iterator[InputBatch]:
        lines = start_as_text(file.head, self.options).splitlines()
        self._comments = [*itertools.takewhile(lambda line: line[:1] in "#%", filter(None, lines))]
        return super().read_file(file, format)

    def choose(self, schema: pa.Schema, where: str) -> list[int]:
        """Takes names from a comment where the columns have none, and tells repeated ones apart."""
        names, seen = schema.names, Counter[str]()
        if self._comments and are_positions(names):
            names = names_in_comment(self._comments[-1], len(names)) or names
        for at, name in enumerate(names):
            names[at] = f"{name} ({at + 1})" if seen[name] and name else name
            seen[name] += 1
        numbers = super().choose(pa.schema(zip(names, schema.types, strict=True)), where)
        self._names = [names[number] for number in numbers]
        return numbers

    def read_table(self, rows: TableRows) -> Iterator[InputBatch]:
        return super().read_table(replace(rows, batch=rows.batch.rename_columns(self._names)))

    def pick_columns(self, schema: pa.Schema, where: str) -> list[str]:
        options, layout = self.options, self._layout
        table = EdgeTable(schema, where, self._sample, is_plain_text=bool(layout))
        konect = self._comments and re.match(r"% ?(sym|asym|bip)\b", self._comments[0])
        sizes = layout and layout.sizes
        if (konect or sizes) and not options.edge_columns:  # these formats put the ends first
            options = replace(options, edge_columns="1,2")
        picked = table.columns(replace(options, weight=None) if layout and layout.data else options)
        sign = None if konect or sizes else table.two_kinds(picked[:2])
        if konect and konect[1] == "bip":
            sign = TwoKinds(f"{where} says that its graph is bipartite", is_sure=True)
        elif sizes and sizes[0] != sizes[1]:
            sign = TwoKinds(f"{where} is a matrix of {sizes[0]:,} by {sizes[1]:,}", is_sure=True)
        self.findings.two_kinds = self.findings.two_kinds or sign
        self.findings.ends = self.findings.ends or tuple(picked[:2])
        self.findings.kinds.update(dict.fromkeys(picked[:2] if options.bipartite else (), where))
        for name in schema.names if options.weight is None else ():
            is_usual = name.lower() in ("weight", "weights", "3")
            if is_usual and name not in picked and table.may_be_weights(name):
                self._warn_of_unused(name)
        return picked

    def check_parts_agree(self) -> None:
        super().check_parts_agree()
        for (a, here), (b, there) in itertools.combinations(self.findings.kinds.items(), 2):
            if a.casefold() == b.casefold() or a.isdecimal() != b.isdecimal():
                raise RayvecError(
                    f"Under --bipartite a column's name is part of its nodes' names, and {here} "
                    "has "
                    f"{shown(a)} where {there} has {shown(b)}. Give all files the same header."
                )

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
        is_data = (NUMBER.fullmatch(cell) or cell.startswith("{") for cell in first[:3])
        if any(is_data) or is_repeated_below(first, dialect.rows):
            self._sample = [first, *dialect.rows]
            return False
        if not (has_numbers(dialect.rows) or is_usual_header(first[:2]) or telling_pair(first)):
            self.findings.warn(
                f"{label}: took {', '.join(map(shown, first[:3]))} for a header. "
                "If that is an edge, pass --no-header."
            )
        return True

    def fields_of(self, value: Any, where: str) -> dict[str, Any]:
        if not isinstance(value, list):
            return super().fields_of(value, where)
        fields = self._fields(value, f"The line at {where}")
        return dict(zip(self._names_of(value), fields, strict=False))

    def _fields(self, row: Any, where: str) -> tuple[Any, ...]:
        """Returns the fields of an edge without names. Of NetworkX's data, the weight is kept."""
        is_row = hasattr(row, "__iter__") and not isinstance(row, str | bytes | Mapping)
        values = tuple(row.tolist() if hasattr(row, "tolist") else row) if is_row else ()
        is_long = values[3:] and not (self.options.edge_columns or hasattr(row, "_fields"))
        if len(values) < 2 or is_long:
            raise RayvecError(
                f"{where} is not an edge: {shown(str(row), 40)}. Give two nodes, and perhaps a "
                "weight. If it has more fields, name the --edge-columns; if the rows are walks, "
                "pass --no-edges."
            )
        if len(values) == 3 and isinstance(values[2], Mapping):
            return (*values[:2], *[values[2].get(self._weight_key)] * bool(self.options.weight))
        return values

    def _names_of(self, row: Any) -> Iterable[str]:
        """Returns the names of such fields: a named tuple's own, or else their positions."""
        if isinstance(row, tuple | list) and len(row) == 3 and isinstance(row[2], Mapping):
            return ["1", "2", self.options.weight or "3"]
        return getattr(row, "_fields", None) or map(str, itertools.count(1))

    @property
    def _weight_key(self) -> str:
        """Where NetworkX's data has the weight."""
        return "weight" if (name := self.options.weight or "3").isdecimal() else name

    def read_lists(self, rows: Iterator[Any]) -> Iterator[InputBatch]:
        passed = 0
        while some := list(itertools.islice(rows, _BATCH_EDGES)):
            names = self._names_of(some[0])
            if all(isinstance(row, Mapping) for row in some):
                names = list(dict.fromkeys(itertools.chain(*some)))
                edges = [tuple(map(row.get, names)) for row in some]
            else:
                edges = [self._fields(row, f"Edge {n:,}") for n, row in enumerate(some, passed + 1)]
            self._sample = self._sample or [list(map(str, edge)) for edge in edges[:_SAMPLE_EDGES]]
            row_name, passed = rows_after(passed), passed + len(some)
            columns = {
                str(name): lists_to_arrow(values, ColumnLabel(str(name), "the edges", row_name))
                for values, name in zip(itertools.zip_longest(*edges), names, strict=False)
            }
            batch = pa.record_batch(columns)
            batch = batch.select(self.choose(batch.schema, "the input"))
            yield from self.read_table(TableRows(batch, "the input", row_name))

    def read_text(self, file: OpenFile) -> Iterator[InputBatch]:
        return (self._read_adjacency if self._is_adjacency(file.label) else self._read_lines)(file)

    def _read_lines(self, file: OpenFile) -> Iterator[Words]:
        options, (lines, chunks) = self.options, first_lines(file)
        self._comments = [
            line.text for line in itertools.takewhile(lambda line: line.is_comment, lines)
        ]
        if len(self._comments) == len(lines):
            for chunk in chunks:
                filled_lines(chunk, file.account)  # it refuses comments that may be edges
            return
        self._layout = layout = LineLayout.of(lines, file)
        layout.check_rows(lines)
        if layout.above and layout.entries is None:
            self.findings.warn(f"{file.label}: took {shown(layout.above.text)} for a header.")
        if "'weight'" in layout.data.replace('"', "'") and not options.weight:
            self._warn_of_unused("3")
        self._sample = layout.rows
        numbers = self.choose(layout.schema, file.label)
        for chunk in chunks:
            fields = layout.fields_of(chunk, file.account, numbers[2:])
            if layout.entries is not None:
                declared = layout.entries * (not chunk.offset)
                self.findings.unread[file.label] += declared - len(fields.lines)
            label, weights = fields.label, fields.column(numbers[2]) if numbers[2:] else None
            if layout.data and options.weight:
                weights = _in_dictionaries(fields.lines, self._weight_key)
            ends = [self.ids_from_text(fields.column(at), label, at, False) for at in numbers[:2]]
            del fields
            yield from self._edges(ends, weights, label, self._names)
            if layout.is_symmetric and (options.directed or options.bipartite):  # the other half
                differ = pc.not_equal(*ends)
                ends, weights = (
                    [end.filter(differ) for end in ends[::-1]],
                    weights and weights.filter(differ),
                )
                yield from self._edges(ends, weights, label, self._names)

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
            if pc.starts_with(weights[:1], "{").true_count:
                weights = _in_dictionaries(weights, self._weight_key)
            weights = plain_numbers(weights, label, self.findings)
        numbers = None if weights is None else _weights(weights.filter(has_both), refuse)
        ends = [self._of_kind(end, name) for end, name in zip(ends, names, strict=False)]
        nodes = pa.concat_arrays(ends).take(np.stack([rows, rows + len(has_both)], 1).reshape(-1))
        yield Words(nodes, np.array([len(nodes)]), from_text=False, weights=numbers)


class Links(Edges):
    """Reads edges whose weights play no part, so that a file may lack their column."""

    def pick_columns(self, schema: pa.Schema, where: str) -> list[str]:
        try:
            return super().pick_columns(schema, where)
        except RayvecError:
            self.options = replace(self.options, weight=None)
            return super().pick_columns(schema, where)


def _in_dictionaries(texts: pa.Array, key: str) -> pa.Array:
    """Returns a value from the dictionary that each text ends with, or null where that has none."""
    flat = pc.replace_substring_regex(texts, r":\s*\{[^{}]*\}", ": 0")  # without inner ones
    value = r"""(?:np\.\w+\()?(?P<value>'[^']*'|"[^"]*"|[^,)}]*)"""
    found = pc.extract_regex(flat, rf"""[{{,]\s*['"]{re.escape(key)}['"]:\s*{value}""")
    return pc.utf8_trim(pc.struct_field(found, [0]), "'\" ")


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
