"""A table's rows as edges: two nodes, and perhaps a weight."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.options import InputOptions
from rayvec.readers.arrow_types import is_text
from rayvec.readers.reading import Reading
from rayvec.readers.tokens import Words, as_tokens, is_present
from rayvec.store.account import Account
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array

_INDEX = re.compile(r"|Unnamed: 0|__index_level_0__")  # as pandas and R save their row numbers
_NUMBER = re.compile(r"-?\d+(\.\d*)?([eE][-+]?\d+)?")
_ENDS = (("source", "target"), ("src", "dst"), ("from", "to"))
_USUAL_NAME = re.compile(
    r"(source|target|src|dst|dest|destination|from|to|start|end|head|tail|left|right|node|vertex|"
    r"id|user|item|[ _-])+[12ab]?",
    re.IGNORECASE,
)


def is_usual_header(names: Sequence[str]) -> bool:
    """Whether these are the names that people give the two ends of an edge."""
    return all(_USUAL_NAME.fullmatch(name) for name in names)


def is_an_edge(first: Sequence[str], rows: Sequence[Sequence[str]], where: str) -> bool:
    """Whether a CSV's first row is surely no header: it has a number, or a node of other rows."""
    if first[1:] and list(first) == [str(number) for number in range(len(first))]:
        raise RayvecError(
            f"The first row of {where}, {','.join(first)}, may be an edge or pandas's header. "
            "For an edge, pass --no-header; otherwise give the columns names."
        )
    nodes = {cell for row in rows for cell in row[:2] if cell}
    return any(cell in nodes for cell in first[:2]) or any(map(_NUMBER.fullmatch, first[:3]))


def warn_of_header(
    names: Sequence[str], rows: Sequence[Sequence[str]], where: str, account: Account
) -> None:
    """Warns of a header with unusual names, unless numbers below it show that it is one."""
    columns = zip(*rows, strict=False)
    if not any(all(map(_NUMBER.fullmatch, column)) for column in columns):
        account.warn(
            f"{where}: took {', '.join(map(shown, names))} for a header. "
            "If that is an edge, pass --no-header."
        )


def edge_columns(names: Sequence[str], options: InputOptions, where: str) -> list[str]:
    """The columns of the two nodes, and then that of --weight."""
    listing, weight = ", ".join(map(shown, names[:20])), options.weight
    if weight is not None and weight not in names:
        if not (weight.isdecimal() and 1 <= int(weight) <= len(names)):
            raise RayvecError(
                f"{where} has no column {shown(weight)}. Give --weight one of: {listing}."
            )
        weight = names[int(weight) - 1]
    others = [name for name in names if name != weight and not _INDEX.fullmatch(name)]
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
    columns: Sequence[pa.Array], where: str, row: Callable[[int], str], reading: Reading
) -> Iterator[Words]:
    """Each edge's two nodes in turn. `row` names a row of the columns, as "line 7"."""
    ends = [as_tokens(column, where) for column in columns[:2]]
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

    def fails(count: int) -> bool:
        try:
            column[:count].cast(pa.float64(), safe=False)
        except pa.ArrowException:
            return True
        return False

    # Arrow does not say which value it could not read.
    good = len(column)
    if fails(good):
        good = max(0, bisect.bisect(range(good), False, key=fails) - 1)
    values = np.full(len(column), np.nan)
    if good:
        values[:good] = column[:good].cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    for at in np.flatnonzero(~(np.isfinite(values) & (values >= 0)))[:1].tolist():
        raise refuse(at, column[at].as_py())
    return values
