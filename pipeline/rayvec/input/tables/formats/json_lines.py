"""JSON Lines. Each line is an object, or else a bare list or string.

Arrow parses a chunk whose rows keep to the types of its first ones, and Python's parser any other.
"""

from __future__ import annotations

import ast
import codecs
import functools
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from rayvec.input.bytes import OpenFile
from rayvec.input.bytes.decoding import BETWEEN_ROWS, Text, lines_of
from rayvec.input.tables import Format, TableConsumer, TableRows
from rayvec.input.tables.cells import MOST_PYTHON, check_depth
from rayvec.input.tables.labels import UNCONVERTIBLE, ColumnLabel, find_column
from rayvec.input.tables.memory import lists_to_arrow
from rayvec.input.tables.nested import STEP, fields_in, find_path, starts_of
from rayvec_workers.errors import RayvecError, shown

_SURROGATE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)
_CURE = "Write one whole JSON object on each line, as `jq -c '.[]'` does."
# A file that starts with [ may be one large array. That shows before its line is read whole.
MAX_ARRAY_BYTES = 2**26
_SAMPLE_LINES, _MOST_COLUMNS = 100, 64

Record: TypeAlias = dict[str, Any]


def read_json_lines(file: OpenFile, consumer: TableConsumer) -> Iterator[TableRows]:
    start, cut = file.head.removeprefix(codecs.BOM_UTF8).lstrip(), replace(BETWEEN_ROWS, cure=_CURE)
    if re.match(rb"\[\s*[{[]|\[[ \t]*[\r\n]", start):
        raise RayvecError(f"{file.label} is not JSON Lines, but one array of rows. {_CURE}")
    if start.startswith(b"["):
        cut = replace(cut, reach=MAX_ARRAY_BYTES)
    for text in file.chunks(cut):
        row_name = functools.partial(_line_of_record, text)
        if consumer.takes_all_cells:
            yield TableRows(_as_maps(_records(text, file, consumer)), text.label, row_name)
        elif (table := _regular(text, consumer)) is not None:
            chosen = table.select(consumer.choose(table.schema, text.where))
            yield TableRows(chosen, text.label, row_name)
        elif rows := _as_table(list(_records(text, file, consumer)), text, consumer):
            yield TableRows(rows, text.label, row_name)


def _regular(text: Text, consumer: TableConsumer) -> pa.RecordBatch | None:
    """Parses a chunk with Arrow, if each line is an object with the types of the first ones."""
    data, named = text.data.removeprefix(codecs.BOM_UTF8), consumer.named
    try:
        lines = [line.decode() for line in itertools.islice(io.BytesIO(data), _SAMPLE_LINES)]
        for line in lines:
            check_depth(line, str)
        sample = [json.loads(line) for line in lines if line.strip()]
        if not sample or not all(isinstance(record, dict) for record in sample):
            return None
        names = list(dict.fromkeys(itertools.chain(*sample)))
        paths = _paths(names, named)
        names = [name for name in names if name in paths or not consumer.reads_only_named]
        schema = pa.schema(
            (name, pa.array(_column(sample, name, paths)).type) for name in names[:_MOST_COLUMNS]
        )
        has_records = any(fields_in(field.type) for field in schema if not paths.get(field.name))
        if has_records or not _has_all(schema, named) or set(schema.types) <= {pa.null()}:
            return None
        others = "ignore" if consumer.reads_only_named else "error"
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data)),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
        )
        table.validate(full=True)
    except (ValueError, RayvecError, *UNCONVERTIBLE):
        return None
    count = data.count(b"\n") + (not text.is_last) - bool(text.offset)
    if len(table) != count:
        filled = pc.utf8_length(pc.utf8_trim_whitespace(lines_of(text)))
        if len(table) != np.count_nonzero(filled):  # an object takes up two lines, or shares one
            return None
        consumer.findings.account.empty_lines += len(filled) - 1 - len(table)
    return table.combine_chunks().to_batches()[0]


def _paths(names: Sequence[str], named: Sequence[str]) -> dict[str, list[list[str]]]:
    """Returns the columns that the user named, each with the fields that they named within it."""
    paths: dict[str, list[list[str]]] = {}
    for name in named:
        if (column := find_column(names, name)) is not None:
            paths.setdefault(column, [])
            continue
        for start, steps in starts_of(names, name):
            paths.setdefault(start, []).append([step.casefold() for step in steps])
    return paths


def _has_all(schema: pa.Schema, named: Sequence[str]) -> bool:
    return all(find_column(schema.names, name) or find_path(schema, name) for name in named)


def _column(records: Sequence[Record], name: str, paths: Mapping[str, Any]) -> list[Any]:
    values = [record.get(name) for record in records]
    return _pruned(values, paths[name]) if paths.get(name) else values


def _pruned(value: Any, paths: Sequence[list[str]]) -> Any:
    """Drops the fields that lie on none of the paths. Their types then need not agree."""
    if isinstance(value, list):
        return [_pruned(item, paths) for item in value]
    if not isinstance(value, dict) or [] in paths:
        return value
    return {
        key: _pruned(item, further)
        for key, item in value.items()
        if (further := [steps[1:] for steps in paths if steps[0] == key.casefold()])
    }


def _records(text: Text, file: OpenFile, consumer: TableConsumer) -> Iterator[Record]:
    offset = text.offset
    for number, line in enumerate(text.data.splitlines(keepends=True)):
        if content := line.decode().removeprefix("\ufeff").strip():
            value = _parsed(content, offset, file)
            is_record = isinstance(value, dict)
            yield (
                value
                if is_record
                else consumer.fields_of(value, f"byte {offset:,} of {file.label}")
            )
        elif number or not text.offset:  # a later chunk starts with the end of the line before
            file.account.empty_lines += 1
        offset += len(line)


def _parsed(line: str, offset: int, file: OpenFile) -> Any:
    check_depth(line, lambda: f"The line at byte {offset:,} of {file.label}")
    try:
        if line.startswith("{'") and len(line) <= MOST_PYTHON:  # a dictionary, as Python prints it
            line = json.dumps(ast.literal_eval(line))
        value = json.loads(line)
        if isinstance(value, list) and value and isinstance(value[0], dict | list):
            raise ValueError("it is an array of rows")
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise RayvecError(
            f"{file.label} is not JSON Lines: see the line at byte {offset:,}, {shown(line, 40)} "
            f"({error}). Write one whole JSON object on each line."
        ) from error
    if not _SURROGATE.search(line):
        return value
    # JSON can spell half of a character, which counts as a decoding error.
    line, errors = json.dumps(value, ensure_ascii=False), file.options.encoding_errors
    if (halves := re.findall("[\ud800-\udfff]", line)) and errors == "strict":
        raise RayvecError(
            f"The line at {file.label}, byte {offset:,} has {halves[0]}, which is half of a "
            "character. Pass --encoding-errors replace."
        )
    file.account.decoding_errors += len(halves)
    return json.loads(line.encode("utf-16", "surrogatepass").decode("utf-16", errors))


def _as_table(records: list[Record], text: Text, consumer: TableConsumer) -> pa.RecordBatch | None:
    """Returns the wanted columns of a chunk's records, unless they have only nulls there."""
    findings, examples = consumer.findings, dict[str, Any]()
    for record in records:
        for name, value in record.items():
            if examples.get(name) in (None, []):
                examples[name] = value
    paths = _paths(list(examples), consumer.named)

    @functools.cache
    def column(name: str) -> pa.Array:
        label = ColumnLabel(name, text.label, functools.partial(_line_of_record, text))
        return lists_to_arrow(_ids_alike(_column(records, name, paths)), label)

    types = {name: _type_of(value) for name, value in examples.items()}
    reached = {name: column(name).type for name, steps in paths.items() if steps}
    has_named = _has_all(schema := pa.schema(types | reached), consumer.named)
    if all(value is None for value in examples.values()) and (not records or has_named):
        findings.account.null_rows += len(records)
        return None
    try:  # a message lists all the fields of the first rows, and not only those on a path
        numbers = consumer.choose(schema if has_named else pa.schema(types), text.where)
    except RayvecError as error:
        if has_named:
            raise
        findings.account.null_rows += len(records)  # as they would be beside rows with the key
        findings.lacking = str(error)
        return None
    names = [schema.field(number).name for number in numbers]
    return pa.record_batch(list(map(column, names)), names)


def _ids_alike(values: list[Any]) -> list[Any]:
    """Makes text of integers that stand among text, as 7 and "7" are one id."""
    if {int, str} <= set(map(type, values)):
        return [str(value) if type(value) is int else value for value in values]
    return values


def _as_maps(records: Iterable[Record]) -> pa.RecordBatch:
    """Returns each record's cells as text, by their paths. A key that it lacks costs nothing."""
    paths, cells, offsets = list[str](), list[str](), [0]

    def add(path: str, value: Any) -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                add(f"{path}{STEP}{key}", item)
        elif isinstance(value, list):
            for item in value:
                add(path, item)
        elif value is not None and value == value:  # NaN is not equal to itself
            paths.append(path)
            cells.append(value if isinstance(value, str) else _as_text(value))

    for record in records:
        for name, value in record.items():
            add(name, value)
        offsets.append(len(cells))
    texts = (pa.array(part, pa.string()) for part in (paths, cells))
    return pa.record_batch([pa.MapArray.from_arrays(offsets, *texts)], [STEP])


def _as_text(value: float) -> str:
    """Spells a number or a truth as Arrow does, so that Parquet gives the same text."""
    if isinstance(value, float) and not 1e-4 <= abs(value) < 1e9:
        return str(pa.scalar(value).cast(pa.string()))
    return str(value).lower().removesuffix(".0")


def _line_of_record(text: Text, at: int) -> str:
    lines = enumerate(text.data.splitlines(), text.lines_before() + 1)
    filled = [number for number, line in lines if line.decode().removeprefix("\ufeff").strip()]
    return f"line {filled[at]:,}"


def _type_of(value: Any) -> pa.DataType:
    """Returns the type of a value, with a list's first item standing for all."""
    if isinstance(value, dict):
        return pa.struct((key, _type_of(item)) for key, item in value.items())
    if isinstance(value, list):
        return pa.list_(_type_of(next((item for item in value if item is not None), None)))
    return pa.string() if isinstance(value, int) and abs(value) >= 2**63 else pa.scalar(value).type


FORMATS = [Format("jsonl", "JSON Lines", read_json_lines, (".jsonl", ".ndjson", ".json"))]
