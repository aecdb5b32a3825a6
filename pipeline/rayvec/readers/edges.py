"""A table's rows as edges: two nodes, and perhaps a weight."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.options import InputOptions
from rayvec.readers.arrow_types import is_text
from rayvec.readers.ids import as_tokens
from rayvec.readers.places import Place, RowName, find_column, first_failure
from rayvec.readers.reading import Reading
from rayvec.readers.tokens import Words, is_present
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array

INDEX = re.compile(r"|Unnamed: 0|__index_level_0__")  # as pandas and R save their row numbers
NUMBER = re.compile(r"[-+]?[\d.,]*\d\.?([eE][-+]?\d+)?")
_USUAL_COLUMN = re.compile(
    r"(?i).*(text|token|sent|line|body|content|doc|item|word|session|walk|seq|\d$)|.?$"
)
_ENDS = (("source", "target"), ("src", "dst"), ("from", "to"))
_USUAL_NAME = re.compile(
    r"(source|target|src|dst|dest|destination|from|to|start|end|head|tail|left|right|node|vertex|"
    r"id|user|item|[ _-])+[12ab]?",
    re.IGNORECASE,
)


def is_usual_header(names: Sequence[str]) -> bool:
    """Whether these are the names that people give the two ends of an edge."""
    return all(_USUAL_NAME.fullmatch(name) for name in names)


def is_data(
    first: Sequence[str], rows: Sequence[Sequence[str]], where: str, options: InputOptions
) -> bool:
    """Whether the first row of edges or attributes is surely no header: it has a number, or a
    value of other rows."""
    if first[1:] and list(first) == [str(number) for number in range(len(first))]:
        if options.edges:
            raise RayvecError(
                f"The first row of {where}, {','.join(first)}, may be an edge or pandas's header. "
                "For an edge, pass --no-header; otherwise give the columns names."
            )
        return False
    width = 2 if options.edges else len(first)
    values = {cell for row in rows for cell in row[:width] if cell}
    numbers = first[:3] if options.edges else first[:1]
    return any(cell in values for cell in first[:width]) or any(map(NUMBER.fullmatch, numbers))


def warn_of_header(
    chosen: Sequence[str],
    names: Sequence[str],
    rows: Sequence[Sequence[str]],
    where: str,
    reading: Reading,
) -> None:
    """Warns of a header with unusual names, unless numbers below it show that it is one."""
    if reading.options.edges:
        columns = zip(*(row[:3] for row in rows), strict=False)
        is_sure = is_usual_header(chosen[:2]) or any(
            all(map(NUMBER.fullmatch, it)) for it in columns
        )
    else:
        is_sure = bool(names[1:] or reading.options.columns or _USUAL_COLUMN.match(names[0]))
    if not is_sure:
        reading.account.warn(
            f"{where}: took {', '.join(map(shown, chosen[:2]))} for a header. "
            f"If that is {'an edge' if reading.options.edges else 'data'}, pass --no-header."
        )


def edge_columns(names: Sequence[str], options: InputOptions, where: str) -> list[str]:
    """The columns of the two nodes, and then that of --weight."""
    listing, weight = ", ".join(map(shown, names[:20])), options.weight
    weight = weight and (find_column(names, weight) or weight)
    if weight is not None and weight not in names:
        if not (weight.isdecimal() and 1 <= int(weight) <= len(names)):
            raise RayvecError(
                f"{where} has no column {shown(weight)}. Give --weight one of: {listing}."
            )
        weight = names[int(weight) - 1]
    others = [name for name in names if name != weight and not INDEX.fullmatch(name)]
    folded = {name.lower(): name for name in others}
    ends = next(([folded[a], folded[b]] for a, b in _ENDS if {a, b} <= set(folded)), others[:2])
    if len(ends) < 2:
        raise RayvecError(
            f"An edge needs two columns for its nodes, and {where} has only {listing}. If spaces "
            "part its nodes, pass --input-format text; if its rows are walks, pass --no-edges."
        )
    chosen = [*ends, *([] if weight is None else [weight])]
    for name in chosen:
        if names.count(name) > 1:
            raise RayvecError(f"{where} has several columns named {shown(name)}. Rename one.")
    return chosen


def note_unused(names: Sequence[str], chosen: Sequence[str], reading: Reading) -> None:
    for name in names if reading.options.weight is None else ():
        if name not in chosen and name.lower() in ("weight", "weights", "3"):
            reading.account.warn(
                f"The edges' column {shown(name)} is not used. If it holds weights, "
                f"pass --weight {name}."
            )


def edges_of(
    columns: Sequence[pa.Array], where: str, row: RowName, reading: Reading
) -> Iterator[Words]:
    """Each edge's two nodes in turn. `row` names a row of the columns, as "line 7"."""
    ends = [as_tokens(column, Place(None, where, row)) for column in columns[:2]]
    if ends[0].type != ends[1].type:
        ends = [end.cast(pa.string()) for end in ends]
    whole = pc.and_(*map(is_present, ends))
    numbers = np.flatnonzero(whole.to_numpy(zero_copy_only=False))
    reading.account.null_rows += len(whole) - len(numbers)
    if len(numbers) < pc.or_(*map(is_present, ends)).true_count:
        reading.account.warn(f"{where} has rows that lack a node. They were skipped.")
    if not len(numbers):
        return

    def refuse(at: int, value: object) -> RayvecError:
        source, target = (shown(end[numbers[at]].as_py()) for end in ends)
        has = "has no weight" if value in (None, "") else f"has the weight {shown(value)}"
        return RayvecError(
            f"In {row(int(numbers[at]))} of {where}, the edge from {source} to {target} {has}. "
            "Write a finite number that is not negative, such as 2.5, or remove the edge."
        )

    weights = _weights(columns[2].filter(whole), refuse) if columns[2:] else None
    nodes = pa.concat_arrays(ends).take((numbers[:, None] + [0, len(whole)]).reshape(-1))
    yield Words(nodes, np.array([len(nodes)]), from_text=False, weights=weights)


def _weights(column: pa.Array, refuse: Callable[[int, object], RayvecError]) -> Array:
    if is_text(column.type):
        column = pc.utf8_trim_whitespace(column.cast(pa.string(), safe=False))

    good = len(column)
    try:
        column.cast(pa.float64(), safe=False)
    except pa.ArrowException:
        good = first_failure(good, lambda part: column[part].cast(pa.float64(), safe=False))
    values = np.full(len(column), np.nan)
    if good:
        values[:good] = column[:good].cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    for at in np.flatnonzero(~(np.isfinite(values) & (values >= 0)))[:1].tolist():
        raise refuse(at, column[at].as_py())
    return values
