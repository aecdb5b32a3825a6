"""Opening a run or a vector file. A file's format is known by its content."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rayvec.corpus.subwords import Subwords
from rayvec.keywords import speaking_of_keywords
from rayvec.readers.compression import Member, members
from rayvec.store import runs
from rayvec.store.runs import Run
from rayvec.store.seals import check_files
from rayvec.vectors.cached import CachedRows
from rayvec.vectors.composed import AttributeRows, SubwordRows
from rayvec.vectors.formats import fasttext
from rayvec.vectors.formats.parquet import ParquetRows, read_parquet
from rayvec.vectors.formats.safetensors import read_safetensors
from rayvec.vectors.formats.word2vec import read_word2vec
from rayvec.vectors.model import Vectors
from rayvec.vectors.repeats import without_repeats
from rayvec.vectors.stored import ChosenRows, Stored
from rayvec_workers.errors import DamagedFileError, RayvecError
from rayvec_workers.records import INPUT, OUTPUT
from rayvec_workers.storage.location import Location

if TYPE_CHECKING:
    from rayvec.corpus.phrase_table import Phrase

_FOREIGN = {
    rb"\x80[\x02-\x05]": "a pickle, such as gensim's `save` writes, and rayvec never loads one. "
    "Save it with gensim's `save_word2vec_format`",
    rb"\x93NUMPY": "a NumPy array, which has no tokens. Save it in word2vec's format",
    rb"FiFu": "a finalfusion file. Convert it to word2vec's format",
    rb"\x89HDF": "an HDF5 file. Convert it to word2vec's format",
    rb"PAR1\x15": "a compressed Parquet file. Unpack it",
    rb"\Z": "empty. Export or copy it again",
}


@speaking_of_keywords()
def load(path: str | os.PathLike[str]) -> Vectors:
    """Loads a run's folder, or a word2vec, fastText, Parquet or safetensors file."""
    return Vectors(open_model(Location.of(path)))


def open_model(path: Location) -> Stored:
    if entry := path.entry():
        identity = f"{entry.size} {entry.modified_ns}"
        return dataclasses.replace(
            without_repeats(_open_file(path)), files=[path], identity=identity
        )
    if not path.exists():
        raise RayvecError(f"The model {path} does not exist. Name a run's folder or a vector file.")
    parts = [child for child in path.children() if re.fullmatch(r"[^._].*\.parquet", child.name)]
    if parts and not any(
        (path / name).exists() for name in (runs.MANIFEST, runs.WORK, "corpus.json")
    ):
        return without_repeats(read_parquet(path, parts))
    (run := Run.open(path)).check()
    return open_run(run)


def check_whole(run: Run) -> None:
    """Reads all of a run, and refuses it if any part is damaged."""
    run.check()
    check_files(run.folder, [runs.REPORT], None)
    model = open_run(run)
    model.report(), model.phrases(), model.nodes()
    for table in range(len(run.parts)):
        for _ in ParquetRows(run.files(table), model.dim).blocks():
            pass


def open_run(run: Run) -> Stored:
    model = run.spec.model
    stored = read_parquet(run.folder, run.files(INPUT), model.dim)
    tables = list(stored.tables)
    if model.loss == "ns":
        tables.append(ParquetRows(run.files(OUTPUT), model.dim))
    for rows in tables:
        if rows.count != (tokens := run.words + run.listed):
            raise DamagedFileError.at(run.folder, f"it has {rows.count:,} of {tokens:,} vectors")
    return dataclasses.replace(
        stored,
        tables=tables,
        files=[file for table in range(len(run.parts)) for file in run.files(table)],
        identity=run.id,
        spec=run.spec,
        phrases=functools.partial(_phrases, run),
        report=functools.partial(_report, run),
        nodes=functools.partial(_nodes, run),
        ranking=lambda: run.ranking,
        listed=run.listed,
        extra=functools.partial(_extra, run),
        subwords=functools.cache(functools.partial(_subwords, run)),
        attributes=functools.partial(_attributes, run),
    )


def _subwords(run: Run) -> SubwordRows | None:
    if (subwords := Subwords.of(run.spec.model)) is None:
        return None
    _check_unchanged(run)
    held = read_parquet(run.folder, run.files(runs.SUBWORDS), run.spec.model.dim)
    order = np.argsort(buckets := held.tokens.to_numpy())
    return SubwordRows(subwords, buckets[order], ChosenRows(CachedRows(held.tables[0]), order))


def _attributes(run: Run) -> AttributeRows | None:
    if not run.spec.model.attributes:
        return None
    _check_unchanged(run)
    held = read_parquet(run.folder, run.files(runs.ATTRIBUTES), dim := run.spec.model.dim)
    outputs = run.files(runs.OUTPUT_ATTRIBUTES)
    return AttributeRows(held.tokens, [*held.tables, *[ParquetRows(outputs, dim)] * bool(outputs)])


def _phrases(run: Run) -> list[Phrase]:
    from rayvec.corpus.phrase_table import read_phrases

    if runs.PHRASES not in run.extras:
        return []
    _check_unchanged(run)
    return read_phrases(run.folder / runs.PHRASES)


def _extra(run: Run, name: str) -> pa.Buffer | None:
    if name not in run.extras:
        return None
    _check_unchanged(run)
    return (run.folder / name).read()


def _nodes(run: Run) -> ParquetRows | None:
    if run.spec.model.loss != "hs":
        return None
    nodes = ParquetRows(run.files(OUTPUT), run.spec.model.dim)
    _check_unchanged(run)
    if nodes.count != run.words - 1:
        raise DamagedFileError.at(run.folder, f"it has {nodes.count:,} of {run.words - 1:,} nodes")
    return nodes


def _check_unchanged(run: Run) -> None:
    if Run.open(run.folder).id != run.id:
        raise RayvecError(f"{run.folder} has changed since it was loaded. Load it again.")


def _report(run: Run) -> dict[str, Any] | None:
    report = file.read_json() if (file := run.folder / runs.REPORT).exists() else None
    _check_unchanged(run)
    return report


def _open_file(path: Location) -> Stored:
    with path.open() as file:
        if file.size() and file.read_at(5, 0) == b"PAR1\x15":
            return read_parquet(path, [path])
        first = next(found := members(file, str(path)), None)
        count = 1 if first and first.label == str(path) else bool(first) + sum(1 for _ in found)
    if count != 1:
        raise RayvecError(f"{path} is an archive of {count} files. Unpack it, and name one.")
    with path.open() as file:
        return _read_member(path, next(found := members(file, str(path))))


def _read_member(path: Location, member: Member) -> Stored:
    stream, label, head = member.stream, member.label, member.head
    if re.match(rb'(?s).{4}\x00{4}\{\s*"', head):
        tokens, counts, rows = read_safetensors(stream, label)
        return Stored(path, tokens, counts, [rows])
    if fasttext.HEAD.match(head):
        return fasttext.read_fasttext(path, stream, label)
    for magic, what in _FOREIGN.items():
        if re.match(magic, head):
            raise RayvecError(f"{label} is {what}.")
    tokens, rows = read_word2vec(stream, label)
    return Stored(path, tokens, None, [rows])
