"""Finding the files that a path, a folder or a pattern stands for."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from rayvec.input.meaning.text import SENTENCES_HINT
from rayvec_workers.errors import RayvecError, needed, shown
from rayvec_workers.storage.location import Entry, Location

_MARKER = re.compile(r".*_\$folder\$|Thumbs\.db|desktop\.ini|~\$.*")
_WILDCARD = re.compile(r"[*?\[]")
# Tables that keep replaced and deleted rows in old files, by the hidden files that mark them.
_LAKES = {
    "a Delta": re.compile(r"(.*)/_delta_log/"),
    "an Iceberg": re.compile(r"(.*)/metadata/[^/]*\.metadata\.json(\.gz)?$"),
    "a Hudi": re.compile(r"(.*)/\.hoodie/"),
}


def files_of(location: Location, text: str) -> list[Entry]:
    """Lists the visible files at a path, below a folder, or under a pattern, in name order."""
    if location.exists():
        return _files_at(location)
    if not _WILDCARD.search(text):
        hint = SENTENCES_HINT if " " in text or not re.search(r"[./]", text) else ""
        raise RayvecError(
            f"The input {shown(text, 200)} does not exist. Check the path. {hint}".strip()
        )
    root, parts = location, list[str]()
    while _WILDCARD.search(root.uri) and not root.exists():
        root, parts = root.parent, [root.name, *parts]
    matches = sorted(set(_glob(root, parts)))
    if not matches:
        raise RayvecError(f"The pattern {shown(text, 200)} matches no file. Check the path.")
    entries = [entry for match in matches for entry in _files_at(match)]
    live = _live_in_delta(root) if (root / "_delta_log").is_folder() else None
    return [entry for entry in entries if live is None or entry.path in live]


def _glob(folder: Location, parts: Sequence[str]) -> Iterator[Location]:
    if not parts:
        yield folder
    elif folder.is_folder():
        if parts[0] == "**":
            yield from _glob(folder, parts[1:])
        for child in folder.children():
            if _hidden(child.name) and not _hidden(parts[0]):
                continue
            if parts[0] == "**":
                yield from _glob(child, parts)
            elif fnmatch.fnmatchcase(child.name, parts[0]):
                yield from _glob(child, parts[1:])


def _files_at(location: Location) -> list[Entry]:
    if entry := location.entry():
        return [entry]
    for link in location.broken_links() if location.exists() else [location]:
        if is_visible(link.uri[len(location.uri) :]):
            raise RayvecError(f"The input {link} is a link to nothing. Mend it or remove it.")
    if not location.is_folder():
        raise RayvecError(
            f"The input {location} is a pipe or a device, which workers cannot open. "
            "Save it to a file first, or pipe it in and give - as the input."
        )
    files = location.files()
    entries = [entry for entry in files if is_visible(entry.path.uri[len(location.uri) :])]
    for kind, mark in _LAKES.items():
        for table in sorted({found[1] for entry in files if (found := mark.match(entry.path.uri))}):
            if kind != "a Delta" or (live := _live_in_delta(Location(table))) is None:
                raise RayvecError(
                    f"{table} is {kind} table, whose files may hold rows that were replaced or "
                    "deleted. Export it as plain Parquet; or, in Python, pass the Dataset of "
                    f"ray.data.read_{kind.split()[1].lower()}. If it was only ever appended to, "
                    "name its Parquet files by a pattern."
                )
            entries = [
                e for e in entries if e.path in live or not e.path.uri.startswith(f"{table}/")
            ]
    return entries


def _live_in_delta(table: Location) -> set[Location] | None:
    """Returns a Delta table's live files, or None if those alone do not give its rows."""
    deltalake = needed("deltalake", f"Reading the Delta table {table}")
    try:
        opened = deltalake.DeltaTable(table.uri)
        paths = opened.get_add_actions().column("path").to_pylist()
    except deltalake.exceptions.DeltaError:
        return None
    mapping = opened.metadata().configuration.get("delta.columnMapping.mode", "none")
    is_plain = "deletionVectors" not in (opened.protocol().reader_features or ())
    if not is_plain or mapping != "none" or any("://" in path for path in paths):
        return None
    return {table / unquote(path) for path in paths}


def is_visible(relative_path: str) -> bool:
    return not any(map(_hidden, relative_path.split("/")))


def _hidden(name: str) -> bool:
    """Whether a name is skipped. As in Spark, _key=value is a partition, and so is data."""
    return (
        bool(_MARKER.fullmatch(name))
        or name.startswith(".")
        or (name.startswith("_") and "=" not in name)
    )
