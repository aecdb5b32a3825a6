"""Writing a run's vectors. The trainers do it, a range of ids each."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from rayvec.cluster.actors import Actors
from rayvec.store.prepared import Corpus, read_vocabulary
from rayvec.store.runs import ATTRIBUTES, OUTPUT_ATTRIBUTES, SUBWORDS, TABLE_FOLDERS, Run
from rayvec.training.tables import ShardRows
from rayvec.vectors.composed import ComposedRows
from rayvec.vectors.formats.parquet import write_parquet
from rayvec.vectors.loading import open_run
from rayvec.vectors.recommending import with_listed_offset
from rayvec.vectors.stored import Rows
from rayvec_workers.errors import DivergedError
from rayvec_workers.records import INPUT, OUTPUT, TABLES, Array, Features
from rayvec_workers.rows import blocks
from rayvec_workers.shard_client import ShardClient
from rayvec_workers.storage.location import Location

_PART_BYTES = 128 * 2**20


@dataclass(frozen=True)
class _VectorFile:
    path: Location
    table: int
    ids: slice  # of the table's rows; or, with `features`, of the tokens
    features: Features | None = None  # of those tokens
    corpus: Location | None = None  # the folder that has the words' tokens and counts
    names: pa.Table | None = None  # for any other rows: the columns before the vectors


def _write_part(shards: ShardClient, part: _VectorFile) -> None:
    rows: Rows = ShardRows(shards, part.table)
    if part.features:
        rows = ComposedRows(part.features, rows)

    def read(block: slice) -> Array:
        if part.features:
            values = rows.take(np.arange(block.start, block.stop))
        else:
            values = shards.read(part.table, slice(first + block.start, first + block.stop))
        if not np.isfinite(values).all():
            raise DivergedError
        return values

    dim, names, first = shards.model.dim, part.names, part.ids.start
    if part.corpus:
        columns = {
            it: read_vocabulary(part.corpus, it, part.ids, list) for it in ("token", "count")
        }
        names = pa.table({name: pa.chunked_array(chunks) for name, chunks in columns.items()})
    ranges = list(blocks(part.ids.stop - first, dim))
    part.path.write_with(lambda file: write_parquet(file, names, dim, map(read, ranges)))


def write_tables(corpus: Corpus, actors: Actors, folder: Location) -> list[list[str]]:
    """Writes the tables as Parquet, and returns each one's file names."""
    model, features, words = actors.model, actors.features, corpus.words
    # A trainer holds a part's tokens at once, so their text is kept to a quarter of that size.
    width = max(model.dim, corpus.text_bytes // words)
    parts: list[list[_VectorFile]] = [[] for _ in TABLE_FOLDERS[: None if features.account else 2]]

    def add(to: int, table: int, rows: range, names: pa.Table | None = None) -> None:
        composed = features.of_tokens[table] if to == table else None
        for part in list(blocks(len(rows), width, _PART_BYTES)) or [slice(0, 0)]:
            ids = slice(rows.start + part.start, rows.start + part.stop)
            file = _VectorFile(
                (folder / TABLE_FOLDERS[to]).make_folder() / f"part-{len(parts[to]):05}.parquet",
                table,
                ids,
                composed and composed.taken(np.arange(ids.start, ids.stop)),
                corpus.folder if to == INPUT and names is None else None,
                None if names is None else names.take(np.arange(part.start, part.stop)),
            )
            parts[to].append(file)

    listed, named = features.listed, range(words, features.first_bucket)
    for table in TABLES:
        add(table, table, range(model.rows(table) - model.feature_rows[table]))
        if len(listed) and features.of_tokens[table]:
            names = pa.table({"token": listed, "count": np.zeros(len(listed), np.int64)})
            add(table, table, range(words, words + len(listed)), names if table == INPUT else None)
    if features.buckets is not None:
        buckets = pa.table({"token": features.buckets.astype(np.int64)})
        add(SUBWORDS, INPUT, range(features.first_bucket, model.rows(INPUT)), buckets)
    if named:
        add(ATTRIBUTES, INPUT, named, pa.table({"token": features.attributes}))
    if features.of_tokens[OUTPUT]:
        add(OUTPUT_ATTRIBUTES, OUTPUT, named)
    actors.run(_write_part, files := [part for its in parts for part in its])
    for part in files:
        part.path.confirm()
    return [[part.path.name for part in its] for its in parts]


def save_run(run: Run) -> None:
    """Writes the manifest, once the tables are there."""
    replace(run, ranking=with_listed_offset(open_run(run)) if run.listed else run.ranking).save()
