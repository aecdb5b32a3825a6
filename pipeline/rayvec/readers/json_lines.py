"""Python values as Arrow arrays: lists of tokens in memory, and the objects of JSON Lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from rayvec.corpus.spool import Spooler
from rayvec.options import InputOptions
from rayvec.readers.columns import choose_columns
from rayvec.readers.decoding import Text
from rayvec.readers.sources import SENTENCES_HINT
from rayvec_workers.errors import RayvecError, shown

_BATCH_TOKENS = 2**18
_SURROGATE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)
_ESCAPE = re.compile(r"\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)|\\.", re.IGNORECASE)
_UNCONVERTIBLE = (pa.ArrowException, OverflowError, UnicodeError)


def lists_to_arrow(rows: Sequence[Any], where: str) -> pa.Array:
    try:
        return pa.array(rows)
    except _UNCONVERTIBLE as error:
        raise RayvecError(
            f"Cannot read {where}: {error}. Its values must be of one kind, "
            "and tokens all strings or all integers of 64 bits."
        ) from error


def sentence_batches(rows: Iterator[Any]) -> Iterator[pa.RecordBatch]:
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


def read_json_lines(text: Text, spooler: Spooler) -> Iterator[pa.RecordBatch]:
    """Each line is an object, or by itself a list of tokens or a string of text."""
    options, account, rows, offset = spooler.options, spooler.account, [], text.offset
    for number, line in enumerate(text.data.splitlines(keepends=True)):
        content = line.decode().removeprefix("\ufeff").strip()
        if content:
            if _SURROGATE.search(content):
                content = _whole_characters(content, f"{text.label}, byte {offset:,}", spooler)
            rows.append(_json_row(content, text.label, offset, options))
        elif number or not text.offset:  # a later chunk starts with the end of the line before
            account.empty_lines += 1
        offset += len(line)

    where = f"{text.label} (from byte {text.offset:,})" if text.offset else text.label
    examples: dict[str, Any] = {}
    for row in rows:
        for name, value in row.items():
            if examples.get(name) in (None, []):
                examples[name] = value
    named = set(options.columns)
    if all(value is None for value in examples.values()) and (not rows or named <= set(examples)):
        account.null_rows += len(rows)
        return
    try:
        schema = pa.schema((name, _type_of(value)) for name, value in examples.items())
        names = choose_columns(schema, where, spooler)
    except RayvecError as error:
        if named <= set(examples):
            raise
        account.null_rows += len(rows)  # as they would be, beside rows that have the key
        spooler.spooled.lacking = str(error)
        return
    columns = [
        lists_to_arrow([row.get(n) for row in rows], f"column {shown(n)} of {where}") for n in names
    ]
    yield pa.record_batch(columns, names)


def _whole_characters(line: str, where: str, spooler: Spooler) -> str:
    """JSON can spell half of a character, such as a cut emoji. That is a decoding error."""
    errors = spooler.options.encoding_errors

    def mend(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        if errors == "strict":
            raise RayvecError(
                f"The line at {where} has {match[1]}, which is half of a character. "
                "Pass --encoding-errors replace."
            )
        spooler.account.decoding_errors += 1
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
    return value if isinstance(value, dict) else {options.column or "tokens": value}


def _type_of(value: Any) -> pa.DataType:
    try:
        return pa.scalar(value).type
    except _UNCONVERTIBLE:  # reading the column tells why, should it be chosen
        return pa.list_(pa.string()) if isinstance(value, list) else pa.string()
