"""What the text of a CSV's cells stands for: a missing value, an id, or a list."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.readers.arrow_types import characters_of
from rayvec.readers.memory import lists_to_arrow
from rayvec.readers.missing import MARKERS, OF_DATABASES, without_markers
from rayvec.readers.places import Place, RowName
from rayvec.readers.reading import Reading
from rayvec_workers.errors import RayvecError, shown

_LISTS = pa.list_(pa.string())
_LIST = re.compile(r"""\[\s*((['"\d-]|null|None|nan|np\.|.*,).*)?\]""", re.DOTALL)
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_GROUPED = r"^\d{1,3}([,\x{a0}]\d{3})+$"
_VALUE = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+\.?\d*(?:[eE][-+]?\d+)?|None|nan|<NA>"""
_ITEM = re.compile(rf"\s*(?:np\.\w+\(({_VALUE})\)|({_VALUE}))(?:\s*,|\s|$)")


def column_type(cells: Sequence[str]) -> pa.DataType:
    """From a sample. It only serves to choose a column, and to know one of lists."""
    filled = [cell for cell in cells if cell and cell not in OF_DATABASES]
    if not (cells := [cell for cell in filled if cell not in MARKERS]):
        return pa.string() if filled else pa.null()
    if all(_NUMBER.fullmatch(cell) for cell in cells):
        return pa.int64()
    return (
        _LISTS if sum(bool(_LIST.fullmatch(it)) for it in cells) >= len(cells) / 2 else pa.string()
    )


def typed(
    cells: pa.Array,
    field: pa.Field,
    chosen: Sequence[str],
    label: str,
    row: RowName,
    reading: Reading,
) -> pa.Array:
    options, place, number = (
        reading.options,
        Place(field.name, label, row),
        chosen.index(field.name),
    )
    if field.type == _LISTS and not (options.group_by or options.edges):
        lists = [_list(cell.strip(), place, at) for at, cell in enumerate(cells.to_pylist())]
        return lists_to_arrow(lists, place)
    if not (options.group_by or options.edges or reading.takes_whole_tables):
        return cells
    if options.edges and number == 2:  # a weight's message shows it as it is written
        return cells
    cells = without_markers(cells, field.name, reading, is_csv=True)
    if number == 2 or (reading.takes_whole_tables and number):
        return cells
    if b"," in (text := characters_of(cells)) or "\xa0".encode() in text:
        for grouped in cells.filter(pc.match_substring_regex(cells, _GROUPED))[:1].to_pylist():
            reading.account.warn(
                f"The {place} has ids with thousands separators, such as {shown(grouped)}. They "
                "are other tokens than the plain numbers: export the column without formatting."
            )
    return reading.ids(cells, place, number, as_integers=not (options.group_by and number))


def _list(cell: str, place: Place, at: int) -> list[Any] | None:
    """A list as JSON, Python or NumPy writes it."""
    if not cell or cell in MARKERS:
        return None
    if cell.startswith("[") and cell.endswith("]"):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            items, start, inside = [], 0, cell[1:-1].rstrip()
        while match := _ITEM.match(inside, start):
            items.append(match[1] or match[2])
            start = match.end()
        if start == len(inside):
            return [_item(item, cell, place, at) for item in items]
    shortened = "NumPy shortened it with ..., so items are lost. " * bool(
        re.search(r"\s\.\.\.", cell)
    )
    raise RayvecError(
        f"{place.cell(at)} holds {shown(cell)} among lists. {shortened}"
        'Write it as JSON: ["a", "b"].'
    )


def _item(text: str, cell: str, place: Place, at: int) -> Any:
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
            f"{place.cell(at)} holds {shown(cell)}, where {shown(text)} is rounded or misspelled. "
            'Write the list as JSON: ["a", "b"].'
        ) from error
