"""Sentences: each line, cell or list is a sequence of tokens. Sessions and walks may be too."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes import OpenFile
from rayvec.input.bytes.decoding import BETWEEN_LINES, BETWEEN_TOKENS, lines_of
from rayvec.input.meaning.base import NUMBER, Column, InputBatch, Meaning
from rayvec.input.meaning.columns import BASKETS, wanted_columns
from rayvec.input.meaning.ids import as_text
from rayvec.input.meaning.mistaken import check_plain
from rayvec.input.meaning.tokens import list_items, split_text
from rayvec.input.tables.arrow_types import is_list, is_text
from rayvec.input.tables.dialect import Dialect
from rayvec.input.tables.labels import ColumnLabel, rows_after
from rayvec.input.tables.memory import lists_to_arrow
from rayvec_workers.errors import RayvecError, shown

SENTENCES_HINT = (
    "A string is always a path; pass sentences as lists of tokens, "
    "as in [line.split() for line in lines]."
)
_USUAL_COLUMN = re.compile(
    r"(?i).*(text|token|sent|line|body|content|doc|item|word|session|walk|seq|\d$)|.?$"
)
_BATCH_TOKENS = 2**18


class Sentences(Meaning):
    """Reads lines, cells of text, or lists as sequences of tokens."""

    def takes_for_a_table(self, start: str) -> bool:
        return self.options.no_header or super().takes_for_a_table(start)

    def pick_columns(self, schema: pa.Schema, where: str) -> list[str]:
        return wanted_columns(schema, self.options, where)

    def has_header(self, dialect: Dialect, label: str) -> bool:
        """Refuses a header that looks like data, as the file may be baskets and no table."""
        names = dialect.names
        if self.options.columns:
            return dialect.has_header
        if dialect.regularity < 0.6 and (dialect.rows or dialect.title):
            raise RayvecError(f"The rows of {label} have different numbers of fields. {BASKETS}")
        if not dialect.has_header:
            return False
        most = 3 if names[1:] else 1  # words in a name
        for name in names:
            if len(name.split()) > most or NUMBER.fullmatch(name):
                raise RayvecError(
                    f"{label} seems to have no header: {shown(name)} stands where a column's name "
                    f"should. Name the column with --column, or pass --no-header. {BASKETS}"
                )
        if dialect.rows and not names[1:] and not _USUAL_COLUMN.match(names[0]):
            self.findings.warn(
                f"{label}: took {shown(names[0])} for a header. If that is data, pass --no-header."
            )
        return True

    def read_text(self, file: OpenFile) -> Iterator[InputBatch]:
        options, separator = self.options, self.options.token_separator
        check_has_no_columns(file, options.columns)
        needs_lines = callable(options.tokenizer) or separator
        for chunk in file.chunks(BETWEEN_LINES if needs_lines else BETWEEN_TOKENS):
            lines = lines_of(chunk)
            if not chunk.offset:
                if separator and lines[0].as_py().strip('\ufeff" ') == f"sep={separator}":
                    lines = lines[1:]  # Excel's first line
                check_plain(lines, file.label, options, self.findings, is_file=True)
            words = split_text(lines, options, chunk.where, file.account)
            yield replace(words, breaks=words.breaks[:-1])  # the last line goes on

    def read_columns(self, columns: list[Column]) -> Iterator[InputBatch]:
        (values, label, _), account = columns[0].parsed(), self.findings.account
        account.null_rows += values.null_count
        if values.null_count == len(values):
            return
        label = label.by(lambda at: pc.indices_nonzero(values.is_valid())[at].as_py())
        if is_list(values.type):
            yield list_items(values.drop_null(), label, account)
        elif is_text(values.type):
            lines = as_text(values.drop_null(), label)
            check_plain(lines, label, self.options, self.findings, is_file=False)
            yield split_text(lines, self.options, str(label), account)
        else:
            raise RayvecError(
                f"The {label} has type {values.type}, not text or lists of tokens. Choose another "
                "with --column; or, if each row is one event, pass --group-by and --order-by."
            )

    def read_lists(self, rows: Iterator[Any]) -> Iterator[InputBatch]:
        numbered, passed = enumerate(rows, 1), 0
        while some := _next_sentences(numbered):
            label, passed = ColumnLabel(None, "the input", rows_after(passed)), passed + len(some)
            yield from self.read_columns([Column(lists_to_arrow(some, label), label)])


def check_has_no_columns(file: OpenFile, named: list[str]) -> None:
    if named:
        raise RayvecError(
            f"{file.label} is read as plain text, which has no columns. If it is a table, pass "
            "--separator, --no-header or --input-format; if it is no input, leave it out by a "
            "pattern such as 'folder/**/*.parquet'."
        )


def _next_sentences(numbered: Iterator[tuple[int, Any]]) -> list[list[Any] | None]:
    """Takes a batch of them. Each is copied, as a generator may fill the same list again."""
    taken, size = list[list[Any] | None](), 0
    for number, row in numbered:
        if isinstance(row, str | bytes | Mapping) or not (row is None or hasattr(row, "__iter__")):
            raise RayvecError(f"Sentence {number:,} is {shown(row)}, not a list. {SENTENCES_HINT}")
        taken.append(None if row is None else row.tolist() if hasattr(row, "tolist") else list(row))
        if (size := size + 1 + len(taken[-1] or ())) >= _BATCH_TOKENS:
            break
    return taken
