"""Plain text with an edge on each line: `a b`, perhaps more fields, and comments after # or %."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.readers.decoding import Text, lines_of
from rayvec.readers.edges import edges_of, is_usual_header, note_unused
from rayvec.readers.places import Place
from rayvec.readers.reading import Reading
from rayvec.readers.tokens import Words
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array, list_offsets

_MOST_FIELDS = 5  # longer lines are walks or lists of neighbours
_LIKE_AN_EDGE = r"^[#%][\pL\d_][^\s:]*\s+\S+(\s+[\d.]+)?$"
_COMMENT = r"^[#%].*|^(\S+\s+\S+.*?)\s+#.*"


def read_edge_lines(chunks: Iterable[Text], label: str, reading: Reading) -> Iterator[Words]:
    weight, first, passed = reading.options.weight, None, 0
    for chunk in chunks:
        first = chunk.offset if first is None else first
        lines = _without_comments(chunk)
        numbers = np.flatnonzero(pc.binary_length(lines).to_numpy()) + passed + 1
        passed += len(lines) - 1
        reading.account.empty_lines += len(lines) - 1 - len(numbers)  # the last line is open
        fields = pc.utf8_split_whitespace(lines.filter(pc.not_equal(lines, "")))
        if not chunk.offset and _has_header(fields) and not reading.options.no_header:
            names, fields, numbers = fields[0].as_py(), fields[1:], numbers[1:]
            reading.account.warn(f"{label}: took {shown(' '.join(names))} for a header.")
            weight = str(names.index(weight) + 1) if weight in names else weight
        if weight is not None and not (weight.isdecimal() and 3 <= int(weight) <= _MOST_FIELDS):
            raise RayvecError(
                f"{label} is plain text, whose fields go by number, and the first two are the "
                f"nodes. Pass --weight 3, not {shown(weight)}."
            )

        def row(at: int, numbers: Array = numbers, first: int = first) -> str:
            return f"line {reading.lines_before(first) + numbers[at]:,}"

        if len(fields):
            yield from _edges(fields, weight and int(weight) - 1, label, row, reading)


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


def _edges(
    fields: pa.Array, weight: object, label: str, row: Callable[[int], str], reading: Reading
) -> Iterator[Words]:
    offsets, values = list_offsets(fields), fields.flatten()
    widths = np.diff(offsets)

    def field(number: int) -> pa.Array:
        return values.take(pa.array(offsets[:-1] + number, mask=widths <= number))

    def refuse(wrong: Array, problem: str) -> None:
        for at in np.flatnonzero(wrong)[:1].tolist():
            line = shown(" ".join(fields[at].as_py()[:20]))
            raise RayvecError(f"In {label}, {row(at)} is not an edge: {line}. {problem}")

    sources = field(0)
    has_comma = pc.or_(pc.ends_with(sources, ","), pc.ends_with(sources, ";"))
    refuse(
        (widths < 2) | (has_comma.true_count == len(sources)),
        "Write two nodes with a space between them; or, if commas part them, "
        "pass --input-format csv; or name another --separator.",
    )
    ends = [
        reading.ids(it, Place(None, label, row), n, False)
        for n, it in enumerate((sources, field(1)))
    ]
    columns = [*ends, *([field(weight)] if isinstance(weight, int) else [])]
    edges = list(edges_of(columns, label, row, reading))
    if widths.max() > 2:
        # NetworkX ends a line with a dictionary, which has spaces in it.
        is_plain = ~pc.starts_with(field(2), "{").fill_null(False).to_numpy(zero_copy_only=False)
        refuse(
            is_plain & ((widths != widths[is_plain.argmax()]) | (widths > _MOST_FIELDS)),
            f"Every line needs the same number of fields, and at most {_MOST_FIELDS}. If names "
            "have spaces in them, pass --input-format tsv; if lines are walks, pass --no-edges.",
        )
        if pc.not_equal(field(2), "{}").true_count:
            note_unused(["3"], [], reading)
    yield from edges
