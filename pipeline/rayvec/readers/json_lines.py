"""JSON Lines. Each line is an object, or by itself a list of tokens or a string of text."""

import codecs
import functools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from rayvec.options import InputOptions
from rayvec.readers.columns import choose_columns, read_rows
from rayvec.readers.decoding import BETWEEN_LINES, Cut, Text, line_ends
from rayvec.readers.memory import lists_to_arrow
from rayvec.readers.places import UNCONVERTIBLE, Place, RowName, find_column
from rayvec.readers.reading import InputBatch, Reading
from rayvec_workers.errors import RayvecError, shown

_SURROGATE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)
_ESCAPE = re.compile(r"\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)|\\.", re.IGNORECASE)
_CURE = "Write one whole JSON object on each line, as `jq -c '.[]'` does."
# A file that starts so may be one large array. That shows before its line has been read whole.
_ARRAY_LINES = replace(BETWEEN_LINES, reach=2**26, cure=_CURE)


def cut_for(head: bytes, label: str) -> Cut:
    start = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if re.match(rb"\[\s*[{[]|\[[ \t]*[\r\n]", start):
        raise RayvecError(f"{label} is not JSON Lines, but one array of rows. {_CURE}")
    return _ARRAY_LINES if start.startswith(b"[") else BETWEEN_LINES


def read_json_lines(chunks: Iterable[Text], label: str, reading: Reading) -> Iterator[InputBatch]:
    first, passed = None, 0
    for text in chunks:
        first = text.offset if first is None else first
        row = functools.partial(_line, text, first, passed, reading)
        if found := _read_chunk(text, row, reading):
            yield from read_rows(found[0], label, reading, found[1], row)
        passed += line_ends(text.data)


def _line(text: Text, first: int, passed: int, reading: Reading, at: int) -> str:
    """Names a chunk's row. `passed` lines lie between it and byte `first`, where reading began."""
    lines = enumerate(text.data.splitlines(), reading.lines_before(first) + passed + 1)
    filled = [number for number, line in lines if line.decode().removeprefix("\ufeff").strip()]
    return f"line {filled[at]:,}"


def _read_chunk(
    text: Text, row_name: RowName, reading: Reading
) -> tuple[pa.RecordBatch, str] | None:
    """The chosen columns, and the name of the first."""
    options, account, rows, offset = reading.options, reading.account, [], text.offset
    for number, line in enumerate(text.data.splitlines(keepends=True)):
        content = line.decode().removeprefix("\ufeff").strip()
        if content:
            if _SURROGATE.search(content):
                content = _whole_characters(content, f"{text.label}, byte {offset:,}", reading)
            rows.append(_json_row(content, text.label, offset, options))
        elif number or not text.offset:  # a later chunk starts with the end of the line before
            account.empty_lines += 1
        offset += len(line)

    examples: dict[str, Any] = {}
    for row in rows:
        for name, value in row.items():
            if examples.get(name) in (None, []):
                examples[name] = value
    keys = [*examples, *reading.partition]
    has_named = all(find_column(keys, name) is not None for name in options.columns)
    if all(value is None for value in examples.values()) and (not rows or has_named):
        account.null_rows += len(rows)
        return None
    try:
        schema = pa.schema((name, _type_of(value)) for name, value in examples.items())
        names = choose_columns(schema, text.place, reading)
    except RayvecError as error:
        if has_named:
            raise
        account.null_rows += len(rows)  # as they would be, beside rows that have the key
        reading.columns.lacking = str(error)
        return None
    own = [name for name in names if name in examples]
    columns = [
        lists_to_arrow([row.get(name) for row in rows], Place(name, text.label, row_name))
        for name in own
    ]
    return pa.record_batch(columns, own), names[0]


def _whole_characters(line: str, where: str, reading: Reading) -> str:
    """Treats half of a character, which JSON can spell, as a decoding error."""
    errors = reading.options.encoding_errors

    def mend(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        if errors == "strict":
            raise RayvecError(
                f"The line at {where} has {match[1]}, which is half of a character. "
                "Pass --encoding-errors replace."
            )
        reading.account.decoding_errors += 1
        return "\ufffd" if errors == "replace" else ""

    return _ESCAPE.sub(mend, line)


def _json_row(line: str, label: str, offset: int, options: InputOptions) -> dict[str, Any]:
    try:
        value = json.loads(line)
        if isinstance(value, list) and value and isinstance(value[0], dict | list):
            raise ValueError("it is an array of rows")
    except (ValueError, RecursionError) as error:
        raise RayvecError(
            f"{label} is not JSON Lines: see the line at byte {offset:,}, {shown(line, 40)} "
            f"({error}). Write one whole JSON object on each line."
        ) from error
    if options.edges and isinstance(value, list):
        if len(value) > 3:
            raise RayvecError(
                f"The line at byte {offset:,} of {label} is not an edge: {shown(line, 40)}. "
                "If the lines are walks, pass --no-edges."
            )
        return {str(number): field for number, field in enumerate(value, 1)}
    return value if isinstance(value, dict) else {options.column or "tokens": value}


def _type_of(value: Any) -> pa.DataType:
    try:
        return pa.scalar(value).type
    except UNCONVERTIBLE:  # reading the column tells why, should it be chosen
        return pa.list_(pa.string()) if isinstance(value, list) else pa.string()
