"""What the text of a CSV's cells stands for: a missing value, an id, or a list."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.tables.labels import ColumnLabel
from rayvec.input.tables.memory import lists_to_arrow
from rayvec.input.tables.nested import owners_of
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import list_offsets
from rayvec_workers.rows import running_total

OF_DATABASES = ("NULL", "null", "\\N")  # no id is spelled so
MARKERS: tuple[str, ...] = (
    *OF_DATABASES,
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "<NA>",
    "nan",
    "NaN",
    "NaT",
    "None",
)
MARKERS += ("#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!")  # a spreadsheet's errors
LISTS = pa.list_(pa.string())
_FIRST_ITEM = re.compile(r"""\[\s*(['"[{]|\]$|(?:[\d-]|null|None|nan|np\.|[^],]*+,)[^]]*+\]$)""")
_STRING = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\"""")
MOST_DEPTH = 64
MOST_PYTHON = 2**20  # characters for Python's own parser, which takes far more memory
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_VALUE = rf"{_STRING.pattern}|-?\d++\.?\d*+(?:[eE][-+]?\d+)?|None|nan|<NA>"
_ITEM = re.compile(rf"\s*(?:np\.\w+\(({_VALUE})\)|({_VALUE}))(?:\s*,|\s|$)")


def column_type(cells: Sequence[str]) -> pa.DataType:
    """Guesses a column's type from some cells, to choose among columns and to know one of lists."""
    filled = [cell for cell in cells if cell and cell not in OF_DATABASES]
    if not (cells := [cell for cell in filled if cell not in MARKERS]):
        return pa.string() if filled else pa.null()
    if all(_NUMBER.fullmatch(cell) for cell in cells):
        return pa.int64()
    lists = sum(cell.endswith("]") and bool(_FIRST_ITEM.match(cell)) for cell in cells)
    return LISTS if lists >= len(cells) / 2 else pa.string()


def check_depth(text: str, where: Callable[[], str]) -> None:
    """Refuses brackets that are nested too deeply, as Arrow's types grow with the depth's
    square."""
    if len(text) > MOST_DEPTH and text.count("[") + text.count("{") > MOST_DEPTH:
        signs = np.frombuffer(_STRING.sub("", text).encode(), np.uint8) | 0x20  # [ becomes {
        signs = signs[(signs == ord("{")) | (signs == ord("}"))]
        if np.cumsum(np.where(signs == ord("{"), 1, -1)).max(initial=0) > MOST_DEPTH:
            raise RayvecError(
                f"{where()} nests lists or objects over {MOST_DEPTH} deep, the limit. Flatten it."
            )


def parse_lists(cells: pa.Array, label: ColumnLabel) -> pa.Array:
    """Turns a column of printed lists into one of lists."""
    if (regular := _regular_lists(cells)) is not None:
        return regular
    lists = [_list(cell.strip(), label, at) for at, cell in enumerate(cells.to_pylist())]
    return lists_to_arrow(lists, label)


def _regular_lists(cells: pa.Array) -> pa.Array | None:
    """Splits them with Arrow, if all hold integers, or text in one kind of quotes and no
    escapes."""
    for quote in ("", "'", '"'):
        item = rf"{quote}[^{quote}\\]*{quote}" if quote else r"-?(0|[1-9]\d{0,17})"
        if pc.match_substring_regex(cells, rf"^\[({item}(, ?{item})*)?\]$").true_count == len(
            cells
        ):
            break
    else:
        return None
    parts = pc.split_pattern(cells if quote else pc.utf8_trim(cells, "[]"), quote or ",")
    if quote:  # every second part is an item
        is_item = (np.arange(len(parts.values)) - list_offsets(parts)[owners_of(parts)]) % 2 == 1
    else:
        is_item = pc.binary_length(parts.values).to_numpy() > 0
    items = parts.values.filter(is_item)
    items = items if quote else pc.utf8_ltrim(items, " ").cast(pa.int64())
    return pa.LargeListArray.from_arrays(running_total(is_item)[list_offsets(parts)], items)


def _list(cell: str, label: ColumnLabel, at: int) -> list[Any] | None:
    """Parses a list as JSON, Python or NumPy prints it."""
    if not cell or cell in MARKERS:
        return None
    if cell.startswith("[") and cell.endswith("]"):
        check_depth(cell, lambda: label.cell(at))
        try:
            is_pythons = cell.startswith(("[{'", "[[")) and "'" in cell and len(cell) <= MOST_PYTHON
            return ast.literal_eval(cell) if is_pythons else json.loads(cell)
        except (ValueError, SyntaxError, TypeError):
            items, start, inside = [], 0, cell[1:-1].rstrip()
        while match := _ITEM.match(inside, start):
            items.append(match[1] or match[2])
            start = match.end()
        if start == len(inside):
            return [_item(item, cell, label, at) for item in items]
    shortened = "NumPy shortened it with ..., so items are lost. " * bool(
        re.search(r"\s\.\.\.", cell)
    )
    raise RayvecError(
        f"{label.cell(at)} holds {shown(cell)} among lists. {shortened}"
        'Write it as JSON: ["a", "b"].'
    )


def _item(text: str, cell: str, label: ColumnLabel, at: int) -> Any:
    if text in ("None", "nan", "<NA>"):
        return None
    try:
        if text[0] in "'\"":
            return ast.literal_eval(text) if "\\" in text else text[1:-1]
        if "e" in text.lower() and abs(float(text)) >= 1e9:  # NumPy prints nine digits
            raise ValueError
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    except (ValueError, SyntaxError) as error:
        raise RayvecError(
            f"{label.cell(at)} holds {shown(cell)}, where {shown(text)} is rounded or misspelled. "
            'Write the list as JSON: ["a", "b"].'
        ) from error
