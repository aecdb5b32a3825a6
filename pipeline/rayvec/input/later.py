"""How a run's later input is read: that of a refresh, and the files that it is scored on."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rayvec.input.bytes.compression import members, suffix_of
from rayvec.input.sources import Source
from rayvec.input.tables.formats import format_of
from rayvec.options.groups import COLUMN_OPTIONS, EDGE_OPTIONS, FILE_OPTIONS, TABLE_OPTIONS
from rayvec.options.sections import Config, InputOptions, flag
from rayvec.store.specs import RunSpec
from rayvec_workers.errors import RayvecError
from rayvec_workers.storage.location import Location

if TYPE_CHECKING:  # it loads pydantic, which a task that reads has no need of
    from rayvec.options.given import Given

_PHRASE_OPTIONS = ("phrases", "phrase_threshold", "phrase_min_count")  # its table is used instead


def lent_reading(trained: RunSpec, source: Source, given: Given) -> dict[str, Any]:
    """Returns the run's input options, without those that cannot be meant for this input."""
    old, asked, dropped = trained.input, given.values, {*_PHRASE_OPTIONS}
    has_columns = source.has_columns
    if source.entries:
        name, head = start_of(first := source.entries[0].path)
        if _form_of(first.name) != _first_form(trained):
            dropped |= {*FILE_OPTIONS, *["edge_columns"] * _are_positions(old.edge_columns)}
            has_columns = bool(format_of(name, head) or asked.keys() & {*TABLE_OPTIONS})
        if old.no_header and _has_header(head):
            dropped.add("no_header")
        if is_surely_utf8(head, old.encoding):
            dropped.add("encoding")
    if asked.get("input_format") == "text":
        dropped, has_columns = dropped | {*FILE_OPTIONS}, False
    names_others = any(
        asked.get(key) not in (None, vars(old)[key]) for key in ("column", "group_by")
    )
    if names_others and old.group_by and asked.get("group_by") and has_columns:
        # These are events still, which must not lose their order.
        key = InputOptions.of(asked).session_key
        dropped |= {name for name in ("column", "order_by") if vars(old)[name] in key}
        dropped |= {"session_gap"} if key != old.session_key else set()
    elif names_others or not has_columns or asked.get("edges"):
        dropped |= {*COLUMN_OPTIONS}
    if "order_by" in dropped or asked.get("order_by", old.order_by) is None:
        dropped |= {"time_format", "session_gap"}
    if names_others:
        dropped.add("edges")
    if not has_columns:
        dropped |= {
            name for name in ("weight", "edge_columns") if not _are_positions(vars(old)[name])
        }
    if asked.get("edges") and not old.edges:
        dropped.add("token_separator")
    return {name: value for name, value in vars(old).items() if name not in dropped}


@contextlib.contextmanager
def naming_what_is_lent(config: Config) -> Iterator[None]:
    """Adds to an error in reading which options the user did not give, but the old model did."""
    usual = vars(InputOptions())
    lent = [
        flag(name)
        for name in (*TABLE_OPTIONS, "edges", *EDGE_OPTIONS, "token_separator", "encoding")
        if config.origins.get(name) == "old model" and vars(config.input)[name] != usual[name]
    ]
    try:
        yield
    except RayvecError as error:
        if lent:
            error.args = (
                f"{error} (The old model has lent {', '.join(lent)}. Where this input differs, "
                "give another value, or `none`.)",
            )
        raise


def _are_positions(columns: str | None) -> bool:
    return (columns or "").replace(",", "").isdecimal()


def _has_header(head: bytes) -> bool:
    """Whether the first line has no digit, and all the many below it have."""
    first, *rows = (bool(re.search(rb"\d", line)) for line in head.splitlines()[:100] or [b""])
    return not first and len(rows) > 1 and all(rows[:-1])


def is_surely_utf8(head: bytes, instead_of: str) -> bool:
    """Whether a file starts with UTF-8 that the other encoding would garble, and not refuse."""
    text = head.decode(errors="replace")[:-1]  # the head may end inside a character
    is_wide = instead_of.startswith(("utf-16", "utf-32"))
    return not re.search("[\0\ufffd]", text) and (is_wide or not text.isascii())


def _form_of(name: str) -> str:
    """Returns what a file's name says of its format, if anything."""
    format = format_of(name)
    return format.name if format else "text" if suffix_of(name) == ".txt" else ""


def _first_form(trained: RunSpec) -> str | None:
    """Returns the form of the run's first file."""
    return next((_form_of(uri) for uri, *_ in trained.raw_source.get("first_files", [])), None)


def start_of(path: Location) -> tuple[str, bytes]:
    """Returns a file's name and first bytes, once it is unpacked."""
    with path.open() as file:
        member = next(members(file, str(path)), None)
        return (member.name, member.stream.read(2**20)) if member else ("", b"")
