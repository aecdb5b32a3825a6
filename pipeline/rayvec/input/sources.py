"""What a user gave as input: which files it names, or which data in memory it is."""

from __future__ import annotations

import glob
import hashlib
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from rayvec.input.meaning.text import SENTENCES_HINT
from rayvec.input.paths import files_of
from rayvec.input.reader import meaning_of
from rayvec.input.tables.memory import (
    batches_of_column,
    batches_of_series,
    batches_of_stream,
    from_pandas,
)
from rayvec.options.sections import InputOptions
from rayvec.store import written
from rayvec.store.manifests import is_manifest
from rayvec.store.prepared import MANIFEST, Corpus
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.storage.location import Entry, Location

# Input that Python reads row by row counts so many times, as only processes can share that work.
_ROW_BY_ROW = 16
_TOKEN_BYTES = 6  # in text, with its space
_PATHS = (str, os.PathLike, Location)


class Source:
    """An input, of one of the kinds below. The defaults are those of one that is read once, in the
    driver, and of which nothing is known before."""

    corpus: Corpus | None = None  # if it is prepared already
    entries: Sequence[Entry] = ()  # its files
    from_folders = False

    @property
    def has_columns(self) -> bool:
        """Whether it may be a table of several columns."""
        return True

    def identity(self) -> dict[str, Any]:
        """Returns what tells this input from another. It is empty if only the content can tell."""
        return {}

    def files(self) -> list[Location]:
        """Returns the files that workers will read."""
        return [entry.path for entry in self.entries]

    def work_bytes(self, options: InputOptions) -> float:
        """Returns its size, as the bytes of plain text that would take as long to read."""
        return 0


@dataclass
class Files(Source):
    entries: Sequence[Entry] = ()
    from_folders: bool = False

    def identity(self) -> dict[str, Any]:
        listed = [[entry.path.uri, entry.size, entry.modified_ns] for entry in self.entries]
        digest = hashlib.sha256(json.dumps(listed).encode()).hexdigest()
        return {"digest": digest, "files": len(listed), "first_files": listed[:1000]}

    def work_bytes(self, options: InputOptions) -> float:
        size = sum(entry.size for entry in self.entries)
        return size * _ROW_BY_ROW if callable(options.tokenizer) else size


@dataclass
class Prepared(Source):
    """The folder of `rayvec prepare`."""

    corpus: Corpus = field()

    def identity(self) -> dict[str, Any]:
        return {"digest": self.corpus.digest}

    def files(self) -> list[Location]:
        return self.corpus.unchecked_files

    def work_bytes(self, options: InputOptions) -> float:
        return _TOKEN_BYTES * self.corpus.account.tokens_read


@dataclass
class MemoryTable(Source):
    batches: Iterable[pa.RecordBatch]

    @property
    def has_columns(self) -> bool:
        return not isinstance(self.batches, list) or all(b.num_columns > 1 for b in self.batches)

    def work_bytes(self, options: InputOptions) -> float:
        return sum(batch.nbytes for batch in self.batches) if isinstance(self.batches, list) else 0

    def check_columns(self, options: InputOptions) -> None:
        """Refuses a table that lacks the columns, before anything slow is started for it."""
        for batch in self.batches[:1] if isinstance(self.batches, list) else ():
            meaning_of(options).choose(batch.schema, "the table")


@dataclass
class PythonLists(Source):
    """An iterable of token lists, or of edges."""

    rows: Iterator[Any]
    has_columns = False


@dataclass
class RayDataset(Source):
    dataset: Any

    def work_bytes(self, options: InputOptions) -> float:
        return math.inf


class StandardInput(Source):
    pass


class NoInput(Source):
    """That of --epochs 0."""

    def identity(self) -> dict[str, Any]:
        return {"digest": "no input"}


def source_of(given: Any, ours: Sequence[Location] = ()) -> Source:
    """Finds out what the input is. Files in `ours` are left out, so a run may lie in its input."""
    if isinstance(given, _PATHS):
        return _paths([given], ours)
    if _is(given, "ray.data", "Dataset"):
        return RayDataset(given)
    if _is(given, "pandas", "DataFrame"):
        given = from_pandas(given)
    if _is(given, "pandas", "Series"):
        if isinstance(next(iter(given.dropna()), None), str) and not _lists_files(given):
            return MemoryTable(batches_of_series(given))
        given = given.astype(object).where(given.notna(), None).tolist()
    if _is(given, "polars", "Series") and _lists_files(given):
        given = given.to_list()
    if isinstance(given, pa.Array | pa.ChunkedArray):
        return MemoryTable(batches_of_column(given, None))
    if isinstance(given, pa.Table | pa.RecordBatch):
        return MemoryTable(pa.table(given).to_batches())
    if hasattr(given, "__arrow_c_stream__"):
        return MemoryTable(batches_of_stream(given))
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise RayvecError(
            f"Cannot train on a {type(given).__name__}. Pass paths, a Ray Dataset, a table or "
            "column (Arrow, pandas or Polars), or lists of tokens."
        )
    rows = iter(given)
    first = list(itertools.islice(rows, 1))
    rows = itertools.chain(first, rows)
    return _paths(rows, ours) if first and isinstance(first[0], _PATHS) else PythonLists(rows)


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


def _paths(paths: Iterable[Any], ours: Sequence[Location]) -> Source:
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
        found = [entry for entry in files_of(location, text) if not is_ours(entry.path)]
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
    return Prepared(corpus)


def _is_prepared(folder: Location) -> bool:
    return folder.is_folder() and is_manifest(folder / MANIFEST, "corpus")
