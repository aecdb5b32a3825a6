"""How a run's later input is read: that of a refresh, and the files that it is scored on."""

from __future__ import annotations

from typing import Any

from rayvec.input.bytes.compression import members, suffix_of
from rayvec.input.sources import PythonLists, Source
from rayvec.input.tables.formats import format_of
from rayvec.options.given import Given
from rayvec.options.sections import COLUMN_OPTIONS, FILE_OPTIONS, TABLE_OPTIONS
from rayvec.store.specs import RunSpec
from rayvec_workers.storage.location import Location

_PHRASE_OPTIONS = ("phrases", "phrase_threshold", "phrase_min_count")  # its table is used instead


def lent_reading(trained: RunSpec, source: Source, given: Given) -> dict[str, Any]:
    """Returns the run's input options, without those that cannot be meant for this input."""
    dropped, asked = {*_PHRASE_OPTIONS}, given.values
    if source.entries and _form_of(source.entries[0].path.name) != _first_form(trained):
        dropped |= {*FILE_OPTIONS}
        if not (asked.keys() & {*TABLE_OPTIONS} or _is_table(source.entries[0].path)):
            dropped |= {*COLUMN_OPTIONS}
    if isinstance(source, PythonLists) or asked.get("edges"):
        dropped |= {*COLUMN_OPTIONS}
    if asked.get("input_format") == "text":
        dropped |= {*TABLE_OPTIONS}
    if asked.get("column") or asked.get("group_by"):
        dropped.add("edges")
    return {name: value for name, value in vars(trained.input).items() if name not in dropped}


def _form_of(name: str) -> str:
    """Returns what a file's name says of its format, if anything."""
    format = format_of(name)
    return format.name if format else "text" if suffix_of(name) == ".txt" else ""


def _first_form(trained: RunSpec) -> str | None:
    """Returns the form of the run's first file. A prepared corpus's files are in `also_read`."""
    inputs = (trained.source, *trained.also_read[:1])
    files = (file for identity in inputs for file in identity.get("first_files", []))
    return next((_form_of(uri) for uri, *_ in files), None)


def _is_table(path: Location) -> bool:
    with path.open() as file:
        member = next(members(file, str(path)), None)
        return bool(member and format_of(member.name, member.head))
