"""Which two columns are an edge's ends, and whether those are one kind of thing.

The columns are named by the user, or have telling names, or are the first two where no other could
hold nodes. Otherwise the user is asked.
"""

from __future__ import annotations

import itertools
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from rayvec.input.findings import TwoKinds
from rayvec.input.meaning.base import INDEX
from rayvec.input.meaning.columns import column_at
from rayvec.input.tables.arrow_types import is_text
from rayvec.input.tables.cells import MARKERS
from rayvec.input.tables.labels import listed
from rayvec.input.tables.nested import with_types
from rayvec.options.sections import InputOptions
from rayvec_workers.errors import RayvecError, shown

# A first end's name, with the names that its second end may have.
_DIRECTED = {
    **dict.fromkeys(["source", "src", "origin"], "target tgt trg dst dest destination"),
    **{"from": "to", "start": "end", "subject": "object", "sender": "receiver recipient"},
}
# These pairs are taken in the table's order, as people disagree on their direction.
_UNDIRECTED = {
    **{"head": "tail", "u": "v", "left": "right", "parent": "child", "citing": "cited"},
    **{"follower": "followed followee following", "user": "item movie product"},
    **{"1": "2", "0": "1", "a": "b"},
}
_PAIRS = _DIRECTED | _UNDIRECTED
_SIBLINGS = {"0": "2", "1": "03", "a": "c"}  # beside these, a pair is part of a series
_ANY_NODE = {"id", "ids", "node", "nodes", "vertex", "entity", "key", "index", "idx", "name"}
_ITEMS = re.compile(
    "(item|product|movie|film|book|song|track|artist|album|game|video|article|tag)(s|id)?"
)
# Words that name an end's part in the edge, and not its kind.
_ROLES = {
    *" ".join([*_PAIRS, *_PAIRS.values()]).split(),
    *("friend", "neighbor", "neighbour", "manager", "boss", "follows", "knows", "winner", "loser"),
    *("other", "related", "similar", "next", "previous", "referrer"),
} - {"user", "item", "movie", "product"}
_PROPERTIES = re.compile(
    r"(weight|score|rating|value|count|cost|amount|distance|length|duration|capacity|sign|label|"
    r"type|kind|relation|relationship|rel|predicate|interaction|edge|time|timestamp|ts|date|"
    r"datetime|year|month|day|since)s?"
)
_USUAL_NAME = re.compile(
    r"(source|target|src|dst|dest|destination|from|to|start|end|head|tail|left|right|node|vertex|"
    r"id|user|item|[ _-])+[12ab]?",
    re.IGNORECASE,
)
_TIME = re.compile(r"\d{1,4}[-/]\d\d?[-/]\d{1,4}([ T].*)?|\d\d?:\d\d(:[\d.]+)?")
_TIMESTAMP_DIGITS = 9
_STARS = {str(half / 2) for half in range(1, 11)} | set("12345")


def _words(name: str) -> list[str]:
    """Splits `FromNodeId`, `:START_ID` or `user_id:token` into words, without a type."""
    name = re.sub(r"(?<=\w):[\w\[\]]+$", "", name)
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+", name)]


def _is_property(name: str) -> bool:
    return any(map(_PROPERTIES.fullmatch, _words(name)))


def telling_pair(names: Sequence[str]) -> list[str] | None:
    """Finds a pair such as `source_id` and `target_id`, whose names differ in a role alone.

    Of several pairs the most telling is taken, unless another is as telling.
    """
    by_words = {tuple(_words(name.partition("(")[0])): name for name in names}
    pairs = defaultdict[int | None, list[list[str]]](list)
    for words, name in by_words.items():
        for at, role in enumerate(words):
            before, after = words[:at], words[at + 1 :]
            if any((*before, other, *after) in by_words for other in _SIBLINGS.get(role, "")):
                continue
            for other in _PAIRS.get(role, "").split():
                if partner := by_words.get((*before, other, *after)):
                    pair = (
                        [name, partner]
                        if role in _DIRECTED
                        else sorted([name, partner], key=names.index)
                    )
                    are_first = set(pair) == set(names[:2])
                    pairs[_rank(name, role, {*before, *after}, are_first)].append(pair)
    best = pairs[min((rank for rank in pairs if rank is not None), default=-1)]
    return best[0] if len(best) == 1 else None


def _rank(name: str, role: str, rest: set[str], are_first: bool) -> int | None:
    """Says how telling a pair is, from 0 for the most, by its first name's role and other words."""
    if not rest and role in ("source", "src", "from"):
        return int(role == "from")
    if are_first and role != "user" and not _is_property(name):
        return 1
    # Without a word such as `node`, these may be a span of time, or a numbering.
    is_vague = role in ("start", "left", *_SIBLINGS) and not rest and name[0] not in "_:"
    return None if is_vague or not rest <= _ANY_NODE else 4 if role == "user" else 2 + bool(rest)


def is_usual_header(names: Sequence[str]) -> bool:
    """Whether these are the names that people give the two ends of an edge."""
    return all(_USUAL_NAME.fullmatch(name) for name in names)


def are_positions(names: Sequence[str]) -> bool:
    """Whether the columns have no names, and go by 1, 2 and so on."""
    return all(name == str(number) for number, name in enumerate(names, 1))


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

    def _cells(self, name: str) -> list[str]:
        at = self.schema.names.index(name)
        return [row[at] for row in self.rows if row[at:] and row[at] and row[at] not in MARKERS]

    def _is_numeric(self, name: str) -> bool:
        kind = self.schema.types[self.schema.names.index(name)]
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
        return ends + weight

    def _ends(self, names: list[str]) -> list[str]:
        if len(names) < 2:
            raise RayvecError(
                f"An edge needs two columns for its nodes, and {self.where} has only "
                f"{listed(with_types(self.schema))}. If spaces separate its nodes, pass "
                "--input-format text; if its rows are walks, pass --no-edges."
            )
        if pair := telling_pair(names):
            return pair
        are_plain = not any(_is_property(name) or self._is_measure(name) for name in names[:2])
        if not names[2:] or (are_plain and all(self._is_no_node(n, names[:2]) for n in names[2:])):
            return names[:2]
        raise self._question(names)

    def _is_measure(self, name: str) -> bool:
        """Whether a column holds what no node is called: fractions, times, truths or records."""
        if cells := self._cells(name):
            has_fractions = self._is_numeric(name) and any(
                re.search(r"[.,]\d*[1-9]", c) for c in cells
            )
            return has_fractions or all(map(_TIME.fullmatch, cells))
        kind = self.schema.types[self.schema.names.index(name)]
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return not (
            is_text(kind) or pa.types.is_integer(kind) or kind in (pa.binary(16), pa.uuid())
        )

    def _is_no_node(self, name: str, ends: list[str]) -> bool:
        if _is_property(name) or not _ANY_NODE.isdisjoint(_words(name)):
            return _is_property(name)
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

    def _question(self, names: list[str]) -> RayvecError:
        """Lists the columns, and suggests the two that share the most values."""
        values = {name: set(self._cells(name)) for name in names[:20]}
        likely = [name for name in values if not (_is_property(name) or self._is_measure(name))]
        pairs = itertools.combinations(likely if likely[1:] else names, 2)
        pair = max(
            itertools.islice(pairs, 200),
            key=lambda pair: len(values.get(pair[0], set()) & values.get(pair[1], set())),
        )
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
            are_ratings = len(stars) > 1 and stars <= _STARS
            return (
                TwoKinds(f"{self.where} looks like users' ratings", False) if are_ratings else None
            )
        words = [set(_words(name)) for name in ends]
        first, second = (
            {word for word in some - _ANY_NODE - _ROLES if len(word) > 1 and not word.isdecimal()}
            for some in words
        )
        is_a_role = any(
            some & _ROLES and not stem for some, stem in zip(words, (first, second), strict=True)
        )
        are_alike = first == second or {word[:4] for word in first} & {word[:4] for word in second}
        if (is_a_role or are_alike) and words != [{"u"}, {"i"}]:
            return None
        reason = f"The ends of the edges in {self.where} are {shown(ends[0])} and {shown(ends[1])}"
        return TwoKinds(reason, any(map(_ITEMS.fullmatch, first | second)))
