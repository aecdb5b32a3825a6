"""Which two columns are an edge's ends, and whether those are one kind of thing.

The columns are named by the user, or have telling names, or are the first two where no other could
hold nodes. Otherwise the user is asked.
"""

from __future__ import annotations

import functools
import itertools
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from rayvec.input.findings import TwoKinds
from rayvec.input.meaning.base import INDEX
from rayvec.input.meaning.columns import column_at
from rayvec.input.meaning.graphs.names import (
    ITEMS,
    are_positions,
    are_two_kinds,
    is_an_id,
    is_property,
    telling_pair,
    words_of,
)
from rayvec.input.tables.arrow_types import is_text
from rayvec.input.tables.cells import MARKERS
from rayvec.input.tables.labels import find_column, listed
from rayvec.input.tables.nested import fields_in, with_types
from rayvec.options.sections import InputOptions
from rayvec_workers.errors import RayvecError, shown

_TIME = re.compile(r"\d{1,4}[-/]\d\d?[-/]\d{1,4}([ T].*)?|\d\d?:\d\d(:[\d.]+)?")
_TIMESTAMP_DIGITS = 9
_STARS = {str(half / 2) for half in range(1, 11)} | set("12345")


def other_forms(rows: Sequence[Sequence[str]]) -> str:
    """Says what else these lines may be, if they are no edges."""
    repeats_nodes = any(len(set(row[1:])) < len(row[1:]) for row in rows)
    may_be_lists = len({row[0] for row in rows}) == len(rows) and not repeats_nodes
    may_be_walks = not may_be_lists or len(set(map(len, rows))) == 1
    return (
        " If each line is a node and then its neighbours, pass --input-format adjacency."
        * may_be_lists
        + " If the lines are walks, pass --no-edges." * may_be_walks
    )


@dataclass(frozen=True)
class EdgeTable:
    """What is known of a table of edges before it is read."""

    schema: pa.Schema
    where: str
    rows: Sequence[Sequence[str]] = ()  # its first ones, if it is text
    is_plain_text: bool = False

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.schema.names)}

    def _cells(self, name: str) -> list[str]:
        at = self._numbers[name]
        return [row[at] for row in self.rows if row[at:] and row[at] and row[at] not in MARKERS]

    def _is_numeric(self, name: str) -> bool:
        kind = self.schema.field(self._numbers[name]).type
        return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))

    def columns(self, options: InputOptions) -> list[str]:
        """Returns the columns of the two ends, and then that of --weight."""
        schema, where = self.schema, self.where
        weight = [column_at(schema, "--weight", options.weight, where)] if options.weight else []
        others = [name for name in schema.names if name not in weight and not INDEX.fullmatch(name)]
        ends = options.edge_columns.split(",") if options.edge_columns else self._ends(others)
        ends = [column_at(schema, "--edge-columns", name, where) for name in ends]
        if len({*ends, *weight}) < len(ends + weight):
            raise RayvecError(f"In {where}, --edge-columns and --weight name one column twice.")
        if not options.edge_columns:
            self._refuse_joined_neighbours(*ends)
        return ends + weight

    def _ends(self, names: list[str]) -> list[str]:
        if len(names) < 2:
            raise RayvecError(
                f"An edge needs two columns for its nodes, and {self.where} has only "
                f"{listed(with_types(self.schema))}. If spaces separate its nodes, pass "
                "--input-format text; if its rows are walks, pass --no-edges."
            )
        # Floats in a typed column may well be ids with gaps, so only what is seen rules a pair out.
        pair = telling_pair(names)
        if pair and self.rows and names[2:] and any(map(self._is_measure, pair)):
            pair = telling_pair([name for name in names if name not in pair])
        if pair:
            return pair
        are_plain = not any(is_property(name) or self._is_measure(name) for name in names[:2])
        if not names[2:] or (are_plain and all(self._is_no_node(n, names[:2]) for n in names[2:])):
            return names[:2]
        raise self._question(names)

    def _refuse_joined_neighbours(self, first: str, second: str) -> None:
        """Refuses a second column whose cells are several nodes each, as `2,3` or `2 3`."""
        nodes, cells = set(self._cells(first)), self._cells(second)
        joined = [cell for cell in cells if re.search("[ ,;|]", cell) and cell[0] != "["]
        parts = [part for cell in joined for part in re.split("[ ,;|]+", cell)]
        are_nodes = [part in nodes or (part.isdecimal() and len(part) != 3) for part in parts]
        if nodes.isdisjoint(joined) and not nodes.isdisjoint(parts) and all(are_nodes[:20]):
            mark = re.findall("[ ,;|]", joined[0])[0]
            cure = 'Write each as a list, as in ["a", "b"]'
            if self.schema.names == ["1", "2"] and self.is_plain_text:
                cure = "Pass --input-format adjacency" + f" --separator '{mark}'" * (mark != " ")
            raise RayvecError(
                f"In {self.where}, {shown(joined[0])} seems to be several neighbours. {cure}; or, "
                "if it is one node, pass --edge-columns 1,2."
            )

    def _is_measure(self, name: str) -> bool:
        """Whether a column holds what no node is called: fractions, times, truths or records."""
        if cells := self._cells(name):
            has_fractions = self._is_numeric(name) and any(
                re.search(r"[.,]\d*[1-9]", c) for c in cells
            )
            return has_fractions or all(cell[0] == "{" or _TIME.fullmatch(cell) for cell in cells)
        kind = self.schema.field(self._numbers[name]).type
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return not (
            is_text(kind) or pa.types.is_integer(kind) or kind in (pa.binary(16), pa.uuid())
        )

    def _is_no_node(self, name: str, ends: list[str]) -> bool:
        if is_property(name) or is_an_id(name):
            return is_property(name)
        if self._is_measure(name) or not self._is_numeric(name):
            return self._is_measure(name)
        if not any(map(self._is_numeric, ends)):
            return True
        if not (cells := set(self._cells(name))):
            return False
        # Whole numbers beside numbered nodes are timestamps if far longer, and weights if few.
        firsts, seconds = (set(self._cells(end)) for end in ends)
        longest = max(_TIMESTAMP_DIGITS - 1, *map(len, firsts | seconds))
        are_few = len(cells) < len(seconds) and len(cells) <= max(1, len(seconds) / 4)
        return are_few or min(map(len, cells)) > longest

    def _likeliest(self, names: list[str]) -> Sequence[str]:
        """Guesses the ends for a message: telling fields, or the columns that share most values."""
        for field in self.schema:
            if inner := telling_pair([child.name for child in fields_in(field.type)]):
                return [f"{field.name}.{name}" for name in inner]
        if pair := telling_pair(
            [f"{f.name}.{c.name}" for f in self.schema for c in fields_in(f.type)]
        ):
            return pair
        likely = [name for name in names[:20] if not (is_property(name) or self._is_measure(name))]
        for keep in (lambda name: name.lower() != "id", is_an_id):
            likely = kept if (kept := list(filter(keep, likely)))[1:] else likely
        values = {name: set(self._cells(name)) for name in (likely if likely[1:] else names[:2])}
        pairs = itertools.combinations(values, 2)
        return max(pairs, key=lambda pair: len(values[pair[0]] & values[pair[1]]))

    def _question(self, names: list[str]) -> RayvecError:
        pair = tuple(self._likeliest(names))
        positions = (str(self.schema.names.index(name) + 1) for name in pair)
        choice = ",".join(positions if "," in "".join(pair) else pair)
        shown_columns = (
            shown(name) + "".join(f" ({shown(cell, 20)})" for cell in self._cells(name)[:1])
            for name in names
        )
        hints = " If the ends are different kinds of thing, add --bipartite."
        if are_positions(self.schema.names):
            if names == ["1", "2", "3"] and pair == ("1", "2") and self.may_be_weights("3"):
                hints = f" If the third holds weights, pass --weight 3.{hints}"
            elif len(set(self.schema.types)) == 1 and names[3:]:
                hints += other_forms(self.rows or [[""]])
        return RayvecError(
            f"Nothing tells which two columns of {self.where} are an edge's ends: "
            f"{listed(shown_columns)}. Name them, as in --edge-columns "
            f"{shlex.quote(choice)}.{hints}"
        )

    def may_be_weights(self, name: str) -> bool:
        cells = self._cells(name)
        are_times = cells and all(len(c) >= _TIMESTAMP_DIGITS and c.isdecimal() for c in cells)
        return self._is_numeric(name) and not are_times and not any(c[0] == "-" for c in cells)

    def two_kinds(self, ends: Sequence[str]) -> TwoKinds | None:
        """Looks for a sign that the ends are different kinds of thing, as users and films are."""
        if are_positions(names := self.schema.names):
            stars = set(self._cells("3")) if len(names) == 4 else set()
            if len(stars) > 1 and stars <= _STARS:
                return TwoKinds(f"{self.where} looks like users' ratings", is_sure=False)
            return None
        types = [
            set(self._cells(name)) for end in ends if (name := find_column(names, f"{end}_type"))
        ]
        have_other_types = len(types) == 2 and all(types) and types[0].isdisjoint(types[1])
        if not (have_other_types or are_two_kinds(*ends)):
            return None
        reason = f"The ends of the edges in {self.where} are {shown(ends[0])} and {shown(ends[1])}"
        return TwoKinds(reason, any(map(ITEMS.fullmatch, words_of(" ".join(ends)))))
