"""What a user gave as input: which files it names, or which data in memory it is."""

from __future__ import annotations

import fnmatch
import glob
import hashlib
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyarrow as pa

from rayvec.options import Config
from rayvec.readers.lakes import delta_log_in, live_files
from rayvec.readers.memory import (
    SENTENCES_HINT,
    InMemory,
    from_arrow_stream,
    from_column,
    from_pandas,
    from_sentences,
    from_series,
)
from rayvec.store import written
from rayvec.store.manifests import is_manifest
from rayvec.store.prepared import MANIFEST, Corpus
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.storage.location import Entry, Location

_PATHS = (str, os.PathLike, Location)
_MARKER = re.compile(r".*_\$folder\$|Thumbs\.db|desktop\.ini|~\$.*")
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Files:
    entries: list[Entry]
    from_folders: bool = False

    def identity(self) -> dict[str, Any]:
        """What tells this input from another: its files' names, sizes and times."""
        listed = [[entry.path.uri, entry.size, entry.modified_ns] for entry in self.entries]
        digest = hashlib.sha256(json.dumps(listed).encode()).hexdigest()
        return {"digest": digest, "files": len(listed), "first_files": listed[:1000]}


@dataclass(frozen=True)
class RayDataset:
    dataset: Any


@dataclass(frozen=True)
class StandardInput:
    """The driver reads it, once."""

    nbytes: int = 0  # its size shows only as it is read


Source: TypeAlias = Files | InMemory | RayDataset | StandardInput


def written_by(config: Config) -> list[Location]:
    """What rayvec has written to this command's --output and --work-dir."""
    places = written.in_output(Location.of(config.run.output)) if config.run.output else []
    return places + (
        written.in_work_dir(Location.of(config.run.work_dir)) if config.run.work_dir else []
    )


def resolve(given: Any, ours: Sequence[Location] = ()) -> Source | Corpus:
    """Finds out what the input is. `ours` is left out, so that a run may lie inside it."""
    if isinstance(given, _PATHS):
        return _paths([given], ours)
    if _is(given, "ray.data", "Dataset"):
        return RayDataset(given)
    if _is(given, "pandas", "DataFrame"):
        given = from_pandas(given)
    if _is(given, "pandas", "Series"):
        if isinstance(next(iter(given.dropna()), None), str) and not _lists_files(given):
            return from_series(given)
        given = given.astype(object).where(given.notna(), None).tolist()
    if _is(given, "polars", "Series") and _lists_files(given):
        given = given.to_list()
    if isinstance(given, pa.Array | pa.ChunkedArray):
        return from_column(given)
    if isinstance(given, pa.Table | pa.RecordBatch):
        return InMemory(pa.table(given).to_batches())
    if hasattr(given, "__arrow_c_stream__"):
        return from_arrow_stream(given)
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise RayvecError(
            f"Cannot train on a {type(given).__name__}. Pass paths, a Ray Dataset, a table or "
            "column (Arrow, pandas or Polars), or lists of tokens."
        )
    rows = iter(given)
    first = list(itertools.islice(rows, 1))
    rows = itertools.chain(first, rows)
    return _paths(rows, ours) if first and isinstance(first[0], _PATHS) else from_sentences(rows)


def _lists_files(series: Iterable[Any]) -> bool:
    """Whether a Series holds paths, and not text. A plain word may name a folder by chance."""

    def is_path(value: Any) -> bool:
        return isinstance(value, str) and bool(
            re.fullmatch(r"(s3|gs|gcs|abfss?|file)://\S+", value)
            or os.path.exists(value)
            or (re.search("[./]", value) and glob.glob(value))
        )

    first = next(iter(series), None)
    return is_path(first) and bool(
        re.search(r"\w[./]|[./]\w", str(first)) or all(map(is_path, series))
    )


def _is(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _paths(paths: Iterable[Any], ours: Sequence[Location]) -> Files | Corpus | StandardInput:
    paths = list(paths)
    if any(isinstance(path, str) and path == "-" for path in paths) and not os.path.exists("-"):
        if paths[1:]:
            raise RayvecError("Standard input (-) must be the only input. Pipe the files in too.")
        return StandardInput()
    from_folders = False
    entries: dict[Location, Entry] = {}  # a file that two arguments name is read once
    prepared, is_ours = [], written.among(ours)
    for path in paths:
        if not isinstance(path, _PATHS):
            raise RayvecError(f"The input mixes paths with {shown(path)}. {SENTENCES_HINT}")
        text = str(path) if isinstance(path, Location) else os.fspath(path)
        if not text or "\n" in text or "\0" in text or max(map(len, text.split("/"))) > 255:
            raise RayvecError(f"The input {shown(text)} is not a path. {SENTENCES_HINT}")
        location = Location.of(text)
        if is_ours(location.real):
            raise RayvecError(
                f"The input {location} is part of what this command would replace or remove. "
                "Copy it elsewhere, or choose another --output."
            )
        if _is_prepared(location):
            prepared.append(location)
            continue
        found = [entry for entry in _expand(location, text) if not is_ours(entry.path)]
        if not found:
            raise RayvecError(
                f"The input {shown(text, 200)} holds no files, apart from hidden ones and markers "
                "(names that start with . or _). Check the path."
            )
        from_folders = from_folders or (found[1:] != [] and location.is_folder())
        entries.update((entry.path, entry) for entry in found)
    if prepared and (entries or len(prepared) > 1):
        raise RayvecError(
            f"{prepared[0]} is a prepared corpus, which must be the only input. "
            "To combine inputs, prepare them together."
        )
    if not prepared:
        return Files(list(entries.values()), from_folders)
    (corpus := Corpus.open(prepared[0])).check()
    return corpus


def _is_prepared(folder: Location) -> bool:
    return folder.is_folder() and is_manifest(folder / MANIFEST, "corpus")


def _expand(location: Location, text: str) -> list[Entry]:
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
    return live_files(entries, delta_log_in(root), must=False)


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
    return live_files([e for e in files if is_visible(e.path.uri[len(location.uri) :])], files)


def is_visible(relative_path: str) -> bool:
    return not any(map(_hidden, relative_path.split("/")))


def _hidden(name: str) -> bool:
    """Whether a name is skipped. As in Spark, _key=value is a partition, and so is data."""
    return (
        bool(_MARKER.fullmatch(name))
        or name.startswith(".")
        or (name.startswith("_") and "=" not in name)
    )
