"""Folders of Delta, Iceberg and Hudi tables, which keep replaced and deleted rows in old files."""

from __future__ import annotations

import json
import re
import urllib.parse
from collections.abc import Iterable

from rayvec_workers.errors import RayvecError
from rayvec_workers.storage.location import Entry, Location

_DELTA_LOG = "_delta_log"
_MARKS = {
    "Delta": re.compile(rf"(.*)/{_DELTA_LOG}/"),
    "Iceberg": re.compile(r"(.*)/metadata/[^/]*\.metadata\.json(\.gz)?$"),
    "Hudi": re.compile(r"(.*)/\.hoodie/"),
}


def delta_log_in(folder: Location) -> list[Entry]:
    return (folder / _DELTA_LOG).files() if (folder / _DELTA_LOG).is_folder() else []


def live_files(entries: list[Entry], hidden: Iterable[Entry], must: bool = True) -> list[Entry]:
    """Without the files that a Delta table's log has removed. `hidden` holds any such log.

    A table whose live files are not known is refused if it `must` be read as a whole.
    """
    paths = [entry.path.uri for entry in hidden]
    for kind, mark in _MARKS.items():
        for table in sorted({found[1] for found in map(mark.match, paths) if found}):
            live = _replayed(Location(table)) if kind == "Delta" else None
            if live is None and not must:
                continue
            if live is None:
                raise RayvecError(
                    f"{table} is {'an' if kind == 'Iceberg' else 'a'} {kind} table, whose files "
                    "may hold rows that were replaced or deleted. Export it as plain Parquet; or, "
                    f"in Python, pass the Dataset of ray.data.read_{kind.lower()}. "
                    "If it was only ever appended to, name its Parquet files by a pattern."
                )
            entries = [
                it
                for it in entries
                if it.path.uri in live or not it.path.uri.startswith(f"{table}/")
            ]
    return entries


def _replayed(table: Location) -> set[str] | None:
    """The live files, if the log is whole and each holds its rows as they are."""
    commits = [it.path for it in delta_log_in(table) if re.fullmatch(r"\d{20}\.json", it.path.name)]
    commits.sort(key=lambda it: it.name)
    if not commits or [int(it.name[:20]) for it in commits] != list(range(len(commits))):
        return None
    live = set[str]()
    try:
        for commit in commits:
            for action in map(json.loads, commit.read().to_pybytes().splitlines()):
                settings = action.get("metaData", {}).get("configuration", {})
                file = action.get("add") or action.get("remove") or {}
                if file.get("deletionVector") or "://" in file.get("path", ""):
                    return None
                if settings.get("delta.columnMapping.mode", "none") != "none":
                    return None
                if file:
                    path = f"{table}/{urllib.parse.unquote(file['path'])}"
                    (live.add if "add" in action else live.discard)(path)
    except (ValueError, KeyError, AttributeError):
        return None
    return live
