"""Opening a run or a vector file. A file's format is known by its content."""

from __future__ import annotations

import functools
import re
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from rayvec.corpus.phrase_table import Phrase, read_phrases
from rayvec.corpus.user_items import UserItems
from rayvec.input.bytes.compression import Member, members
from rayvec.model.composed import SubwordRows
from rayvec.model.formats import fasttext
from rayvec.model.formats.parquet import ParquetRows, read_parquet
from rayvec.model.formats.safetensors import read_safetensors
from rayvec.model.formats.word2vec import read_word2vec
from rayvec.model.rows import CachedRows, ChosenRows, Rows
from rayvec.model.subwords import Subwords
from rayvec.model.trained import RunDetails, TrainedModel
from rayvec.store import runs
from rayvec.store.manifests import check_files
from rayvec.store.runs import Run
from rayvec_workers.errors import DamagedFileError, RayvecError, shown, warn
from rayvec_workers.records import INPUT, OUTPUT, Array
from rayvec_workers.storage.location import Location

_FOREIGN = {
    rb"\x80[\x02-\x05]": "a pickle, such as gensim's `save` writes, and rayvec never loads one. "
    "Save it with gensim's `save_word2vec_format`",
    rb"\x93NUMPY": "a NumPy array, which has no tokens. Save it in word2vec's format",
    rb"FiFu": "a finalfusion file. Convert it to word2vec's format",
    rb"\x89HDF": "an HDF5 file. Convert it to word2vec's format",
    rb"PAR1\x15": "a compressed Parquet file. Unpack it",
    rb"\Z": "empty. Export or copy it again",
}


def open_model(path: Location) -> TrainedModel:
    if path.entry():
        return replace(_without_repeats(_open_file(path)), files=[path])
    if not path.exists():
        raise RayvecError(f"The model {path} does not exist. Name a run's folder or a vector file.")
    parts = [child for child in path.children() if re.fullmatch(r"[^._].*\.parquet", child.name)]
    if parts and not any(
        (path / name).exists() for name in (runs.MANIFEST, runs.WORK, "corpus.json")
    ):
        return _without_repeats(read_parquet(path, parts))
    if not (path / runs.MANIFEST).exists():
        from rayvec.model.unfinished import open_unfinished  # it loads the readers of input

        if model := open_unfinished(path):
            return model
    (run := Run.open(path)).check()
    return open_run(run)


def check_whole(run: Run) -> None:
    """Reads all of a run, and refuses it if any part is damaged."""
    run.check()
    check_files(run.folder, [runs.REPORT], None)
    model = open_run(run)
    run.report(), model.phrases()
    for table in range(len(run.parts)):
        for _ in ParquetRows(run.files(table), model.dim).blocks():
            pass


def open_run(run: Run) -> TrainedModel:
    """Opens a run's tables. Its subwords, phrases and report are read when they are needed."""
    options, dim = run.spec.model, run.spec.model.dim
    model, outputs = (
        read_parquet(run.folder, run.files(INPUT), dim),
        ParquetRows(run.files(OUTPUT), dim),
    )
    nodes = outputs if options.loss == "hs" else None
    tables = [*model.tables] if nodes else [*model.tables, outputs]
    for rows in tables:
        if rows.count != (tokens := run.words + run.listed):
            raise DamagedFileError.at(run.folder, f"it has {rows.count:,} of {tokens:,} vectors")
    if nodes and nodes.count != run.words - 1:
        raise DamagedFileError.at(run.folder, f"it has {nodes.count:,} of {run.words - 1:,} nodes")

    def buckets() -> tuple[Array, Rows]:
        run.check_unchanged()
        held = read_parquet(run.folder, run.files(runs.SUBWORDS), dim)
        return held.tokens.to_numpy(), CachedRows(held.tables[0])

    def phrases() -> list[Phrase]:
        return read_phrases(file) if (file := run.extra(runs.PHRASES)) else []

    @functools.cache
    def edges() -> UserItems | None:
        return UserItems.read(file) if (file := run.extra(runs.USER_ITEMS)) else None

    return replace(
        model,
        tables=tables,
        files=[file for table in range(len(run.parts)) for file in run.files(table)],
        listed=run.listed,
        subwords=SubwordRows(subwords, buckets) if (subwords := Subwords.of(options)) else None,
        run=RunDetails(run.spec, nodes, lambda: run.ranking, phrases, run.report, edges=edges),
    )


def _without_repeats(model: TrainedModel) -> TrainedModel:
    """Keeps the first vector of a token that a file has twice, as GloVe's files have."""
    firsts = np.from_dlpack(pc.index_in(model.tokens, value_set=model.tokens))
    is_first = firsts == np.arange(len(firsts))
    if is_first.all():
        return model
    kept, again = np.flatnonzero(is_first), int(is_first.argmin())
    warn(
        f"{model.path} repeats tokens ({len(firsts) - len(kept)}), such as "
        f"{shown(model.tokens[again].as_py())} in vectors {firsts[again] + 1} and {again + 1}; "
        "the first of each is kept."
    )
    return replace(
        model,
        tokens=model.tokens.take(kept),
        counts=None if model.counts is None else model.counts[kept],
        tables=[ChosenRows(rows, kept) for rows in model.tables],
    )


def _open_file(path: Location) -> TrainedModel:
    with path.open() as file:
        if file.size() and file.read_at(5, 0) == b"PAR1\x15":
            return read_parquet(path, [path])
        first = next(found := members(file, str(path)), None)
        count = 1 if first and first.label == str(path) else bool(first) + sum(1 for _ in found)
    if count != 1:
        raise RayvecError(f"{path} is an archive of {count} files. Unpack it, and name one.")
    with path.open() as file:
        return _read_member(path, next(found := members(file, str(path))))


def _read_member(path: Location, member: Member) -> TrainedModel:
    stream, label, head = member.stream, member.label, member.head
    if re.match(rb'(?s).{4}\x00{4}\{\s*"', head):
        return read_safetensors(path, stream, label)
    if fasttext.HEAD.match(head):
        return fasttext.read_fasttext(path, stream, label)
    for magic, what in _FOREIGN.items():
        if re.match(magic, head):
            raise RayvecError(f"{label} is {what}.")
    tokens, rows = read_word2vec(stream, label)
    return TrainedModel(path, tokens, None, [rows])
