"""JSON Lines. Each line is an object, or else a bare list or string."""

from __future__ import annotations

import codecs
import functools
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from rayvec.input.bytes import OpenFile
from rayvec.input.bytes.decoding import BETWEEN_LINES, Text
from rayvec.input.tables import Format, TableConsumer, TableRows
from rayvec.input.tables.labels import UNCONVERTIBLE, ColumnLabel, find_column
from rayvec.input.tables.memory import lists_to_arrow
from rayvec_workers.errors import RayvecError, shown

_SURROGATE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)
_CURE = "Write one whole JSON object on each line, as `jq -c '.[]'` does."
# A file that starts with [ may be one large array. That shows before its line is read whole.
MAX_ARRAY_BYTES = 2**26


def read_json_lines(file: OpenFile, consumer: TableConsumer) -> Iterator[TableRows]:
    start, cut = file.head.removeprefix(codecs.BOM_UTF8).lstrip(), BETWEEN_LINES
    if re.match(rb"\[\s*[{[]|\[[ \t]*[\r\n]", start):
        raise RayvecError(f"{file.label} is not JSON Lines, but one array of rows. {_CURE}")
    if start.startswith(b"["):
        cut = replace(cut, reach=MAX_ARRAY_BYTES, cure=_CURE)
    for text in file.chunks(cut):
        yield from _as_table(list(_records(text, file, consumer)), text, consumer)


def _records(text: Text, file: OpenFile, consumer: TableConsumer) -> Iterator[dict[str, Any]]:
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
    try:
        value = json.loads(line)
        if isinstance(value, list) and value and isinstance(value[0], dict | list):
            raise ValueError("it is an array of rows")
    except (ValueError, RecursionError) as error:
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


def _as_table(
    records: list[dict[str, Any]], text: Text, consumer: TableConsumer
) -> Iterator[TableRows]:
    """Yields the wanted columns of a chunk's records, unless they have only nulls there."""
    findings, examples = consumer.findings, dict[str, Any]()
    for record in records:
        for name, value in record.items():
            if examples.get(name) in (None, []):
                examples[name] = value
    has_named = all(find_column(list(examples), name) is not None for name in consumer.named)
    if all(value is None for value in examples.values()) and (not records or has_named):
        findings.account.null_rows += len(records)
        return
    schema = pa.schema((name, _type_of(value)) for name, value in examples.items())
    try:
        names = [schema.names[number] for number in consumer.choose(schema, text.where)]
    except RayvecError as error:
        if has_named:
            raise
        findings.account.null_rows += len(records)  # as they would be beside rows with the key
        findings.lacking = str(error)
        return
    row_name = functools.partial(_line_of_record, text)
    columns = [
        lists_to_arrow([row.get(name) for row in records], ColumnLabel(name, text.label, row_name))
        for name in names
    ]
    yield TableRows(pa.record_batch(columns, names), text.label, row_name)


def _line_of_record(text: Text, at: int) -> str:
    lines = enumerate(text.data.splitlines(), text.lines_before() + 1)
    filled = [number for number, line in lines if line.decode().removeprefix("\ufeff").strip()]
    return f"line {filled[at]:,}"


def _type_of(value: Any) -> pa.DataType:
    try:
        return pa.scalar(value).type
    except UNCONVERTIBLE:  # reading the column tells why, should it be chosen
        return pa.list_(pa.string()) if isinstance(value, list) else pa.string()


FORMATS = [Format("jsonl", "JSON Lines", read_json_lines, (".jsonl", ".ndjson", ".json"))]
