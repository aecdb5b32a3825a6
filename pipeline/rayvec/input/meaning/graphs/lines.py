"""The lines of a graph's file: its first ones as a sample, and all of them without comments."""

from __future__ import annotations

import functools
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes import OpenFile
from rayvec.input.bytes.compression import suffix_of
from rayvec.input.bytes.decoding import BETWEEN_ROWS, Text, lines_of
from rayvec.input.meaning.graphs.names import is_usual_header
from rayvec.input.tables.labels import ColumnLabel
from rayvec.store.account import Account
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 2**20
# A comment may end a line. Where names may hold spaces, as in `Flat #5`, a space follows its sign.
REMARK, SPACED_REMARK = r"^(\S+\s+\S+.*?)\s+#.*", r"^(\S+\s+\S+.*?)\s+#\s.*"
_LIKE_AN_EDGE = r"^[#%][\pL\d_][^\s:]*\s+\S+(\s+[\d.]+)?$"
_OTHER_FORMATS = {
    "XML, such as GraphML or GEXF": r"<(\?xml|graphml|gexf)\b",
    "GML": r'graph( ?\[|$)|Creator "',
    "DOT": r"(strict )?(di)?graph\b.*\{",
    "Pajek's format": r"(?i:\*(vertices|network)\b)",
    "the DIMACS format": r"p (edge|sp|col|max|min) \d+ \d+$",
}


class SampleLine(NamedTuple):
    number: int
    text: str
    end: int  # an offset in the file that it ends before

    @property
    def is_comment(self) -> bool:
        return self.text[0] in "#%"


def first_lines(file: OpenFile) -> tuple[list[SampleLine], Iterator[Text]]:
    """Returns the file's first lines that are not blank, and then this task's chunks."""
    chunks = file.chunks(BETWEEN_ROWS)
    if (start := file.beginning(BETWEEN_ROWS)) is None:
        start, chunks = itertools.tee(chunks)
    lines, count, size = list[SampleLine](), 0, 0
    for chunk in start:
        texts = io.StringIO(chunk.data.decode(), newline=None)
        for number, line in enumerate(texts, chunk.lines_before() + 1):
            if text := line.strip().lstrip("\ufeff").strip():
                lines.append(SampleLine(number, text, chunk.offset + len(chunk.data)))
                count, size = count + (text[0] not in "#%"), size + len(text)
            if count == _SAMPLE_LINES or (size > _SAMPLE_CHARACTERS and count > 1):
                return _of_a_known_format(lines, file.label), chunks
    return _of_a_known_format(lines, file.label), chunks


def _of_a_known_format(lines: list[SampleLine], label: str) -> list[SampleLine]:
    if lines and re.match(r'\{\s*"|\["|\[\d+,', lines[0].text):
        raise RayvecError(
            f"{label} is JSON, and its name does not say so. Pass --input-format jsonl."
        )
    titles = [t for t, p in _OTHER_FORMATS.items() if any(re.match(p, line.text) for line in lines)]
    for title in titles + ["the LGL format"] * (suffix_of(label) == ".lgl"):
        raise RayvecError(
            f"{label} is in {title}, which rayvec does not read. Save it as a list of edges, "
            "as `networkx.write_edgelist` does."
        )
    return lines


def filled_lines(
    chunk: Text,
    account: Account,
    above: SampleLine | None = None,
    remark: str = REMARK,
    may_have_signs: bool = True,
) -> tuple[pa.Array, ColumnLabel]:
    """Returns the chunk's lines that are neither blank nor comments, and come after `above`.

    With `may_have_signs`, a node may begin as a comment does.
    """
    lines, skipped = pc.ascii_trim_whitespace(lines_of(chunk)), 0
    if not chunk.data.isascii():
        lines = pc.utf8_trim_whitespace(pc.utf8_ltrim(lines, "\ufeff"))
    if above and chunk.offset < above.end:
        skipped = max(0, above.number - chunk.lines_before())
    if b"#" in chunk.data or b"%" in chunk.data:
        if may_have_signs:
            _check_comments(lines[skipped:], chunk.label)
        lines = pc.replace_substring_regex(lines, rf"^[#%].*|{remark}", r"\1")
    is_filled = pc.binary_length(lines).to_numpy() > 0
    account.empty_lines += len(lines) - 1 - int(is_filled.sum())  # the last line is open
    is_filled[:skipped] = False
    row_name = functools.partial(_line_name, chunk, np.flatnonzero(is_filled) + 1)
    return lines.filter(is_filled), ColumnLabel(None, chunk.label, row_name)


def _line_name(chunk: Text, numbers: Array, at: int) -> str:
    return f"line {chunk.lines_before() + numbers[at]:,}"


def _check_comments(lines: pa.Array, label: str) -> None:
    for line in lines.filter(pc.match_substring_regex(lines, _LIKE_AN_EDGE)).to_pylist():
        names = line[1:].split()[:2]
        if all(map(str.isdecimal, names)) or is_usual_header(names):  # these were put aside
            continue
        separator = "tab" if "\t" in line else "' '"
        raise RayvecError(
            f"In {label}, {shown(line)} may be a comment or an edge. If it is a comment, put "
            f"a space after its {line[0]}. If nodes begin with that sign, pass --separator "
            f"{separator}, and --no-header if there is none."
        )
