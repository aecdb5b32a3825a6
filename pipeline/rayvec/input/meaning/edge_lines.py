"""Plain text with an edge on each line: `a b`, perhaps more fields, and comments after # or %."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes import OpenFile
from rayvec.input.bytes.decoding import BETWEEN_LINES, Text, lines_of
from rayvec.input.findings import Findings
from rayvec.input.tables.labels import ColumnLabel
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array, list_offsets

_MOST_FIELDS = 5  # longer lines are walks or lists of neighbours
_LIKE_AN_EDGE = r"^[#%][\pL\d_][^\s:]*\s+\S+(\s+[\d.]+)?$"
_COMMENT = r"^[#%].*|^(\S+\s+\S+.*?)\s+#.*"
_USUAL_NAME = re.compile(
    r"(source|target|src|dst|dest|destination|from|to|start|end|head|tail|left|right|node|vertex|"
    r"id|user|item|[ _-])+[12ab]?",
    re.IGNORECASE,
)


def is_usual_header(names: Sequence[str]) -> bool:
    """Whether these are the names that people give the two ends of an edge."""
    return all(_USUAL_NAME.fullmatch(name) for name in names)


class EdgeLines:
    """Some lines, split into fields. `weight` is the index of the field of --weight."""

    def __init__(self, lines: pa.Array, label: ColumnLabel, weight: int | None) -> None:
        self.label, self.weight, self._lines = label, weight, lines
        self._starts, self._fields = list_offsets(lines), lines.flatten()
        self._widths = np.diff(self._starts)
        sources = self.field(0)
        has_comma = pc.or_(pc.ends_with(sources, ","), pc.ends_with(sources, ";"))
        self._refuse(
            (self._widths < 2) | (has_comma.true_count == len(sources)),
            "Write two nodes with a space between them; or, if commas separate them, "
            "pass --input-format csv; or name another --separator.",
        )

    def field(self, index: int) -> pa.Array:
        """Returns that field of each line, or null where a line has none."""
        return self._fields.take(pa.array(self._starts[:-1] + index, mask=self._widths <= index))

    def has_further_fields(self) -> bool:
        """Whether anything follows the nodes. Lines that differ in their fields are refused."""
        if (widths := self._widths).max() <= 2:
            return False
        # NetworkX ends a line with a dictionary, which has spaces in it.
        third = self.field(2)
        is_plain = ~pc.starts_with(third, "{").fill_null(False).to_numpy(zero_copy_only=False)
        self._refuse(
            is_plain & ((widths != widths[is_plain.argmax()]) | (widths > _MOST_FIELDS)),
            f"Every line needs the same number of fields, and at most {_MOST_FIELDS}. If names "
            "have spaces in them, pass --input-format tsv; if lines are walks, pass --no-edges.",
        )
        return bool(pc.not_equal(third, "{}").true_count)

    def _refuse(self, is_wrong: Array, cure: str) -> None:
        for at in np.flatnonzero(is_wrong)[:1].tolist():
            line = shown(" ".join(self._lines[at].as_py()[:20]))
            raise RayvecError(
                f"In {self.label}, {self.label.row(at)} is not an edge: {line}. {cure}"
            )


def edge_lines(file: OpenFile, findings: Findings) -> Iterator[EdgeLines]:
    """Yields the file's lines a chunk at a time, without its header and comments."""
    weight = file.options.weight
    for chunk in file.chunks(BETWEEN_LINES):
        lines = _without_comments(chunk)
        numbers = np.flatnonzero(pc.binary_length(lines).to_numpy()) + 1
        file.account.empty_lines += len(lines) - 1 - len(numbers)  # the last line is open
        fields = pc.utf8_split_whitespace(lines.filter(pc.not_equal(lines, "")))
        if not chunk.offset and _has_header(fields) and not file.options.no_header:
            names, fields, numbers = fields[0].as_py(), fields[1:], numbers[1:]
            findings.warn(f"{file.label}: took {shown(' '.join(names))} for a header.")
            weight = str(names.index(weight) + 1) if weight in names else weight
        if weight is not None and not (weight.isdecimal() and 3 <= int(weight) <= _MOST_FIELDS):
            raise RayvecError(
                f"{file.label} is plain text, whose fields go by number, and the first two are the "
                f"nodes. Pass --weight 3, not {shown(weight)}."
            )
        if len(fields):
            label = ColumnLabel(None, file.label, functools.partial(_line_name, chunk, numbers))
            yield EdgeLines(fields, label, int(weight) - 1 if weight else None)


def _line_name(chunk: Text, numbers: Array, at: int) -> str:
    return f"line {chunk.lines_before() + numbers[at]:,}"


def _without_comments(chunk: Text) -> pa.Array:
    lines = pc.utf8_trim_whitespace(lines_of(chunk))
    if not chunk.data.isascii():
        lines = pc.utf8_ltrim_whitespace(pc.utf8_ltrim(lines, "\ufeff"))
    if b"#" not in chunk.data and b"%" not in chunk.data:
        return lines
    for line in lines.filter(pc.match_substring_regex(lines, _LIKE_AN_EDGE)).to_pylist():
        names = line[1:].split()[:2]
        if all(map(str.isdecimal, names)) or is_usual_header(names):  # these were put aside
            continue
        raise RayvecError(
            f"In {chunk.label}, {shown(line)} may be a comment or an edge. If it is a comment, put "
            f"a space after its {line[0]}. If nodes begin with that sign, pass --separator ' ' "
            "(or tab), and --no-header if there is none."
        )
    return pc.replace_substring_regex(lines, _COMMENT, r"\1")


def _has_header(fields: pa.Array) -> bool:
    """Whether the first line has the usual names, or has names that no other line has over ids."""
    lines = [line[:2] for line in fields[:200].to_pylist()]
    below = {node for line in lines[1:] for node in line}
    if not below or below & set(lines[0]) or any(name.isdecimal() for name in lines[0]):
        return False
    is_usual = is_usual_header(lines[0]) and not any(is_usual_header([node]) for node in below)
    return len(lines[0]) == 2 and (is_usual or all(node.isdecimal() for node in below))
