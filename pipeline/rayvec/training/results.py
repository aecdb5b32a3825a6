"""Writing a run's vectors. The trainers do it, a range of ids each."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayvec.cluster.actors import Actors
from rayvec.store.prepared import Corpus, read_vocabulary
from rayvec.store.runs import TABLE_FOLDERS
from rayvec.vectors.formats.parquet import write_parquet
from rayvec_workers.errors import DivergedError
from rayvec_workers.records import INPUT, TABLES, Array
from rayvec_workers.rows import blocks
from rayvec_workers.shard_client import ShardClient
from rayvec_workers.storage.location import Location

_PART_BYTES = 128 * 2**20


@dataclass(frozen=True)
class _VectorFile:
    path: Location
    table: int
    ids: slice
    corpus: Location  # the folder that has its tokens and counts


def _write_part(shards: ShardClient, part: _VectorFile) -> None:
    def rows(block: slice) -> Array:
        ids = slice(part.ids.start + block.start, part.ids.start + block.stop)
        if not np.isfinite(values := shards.read(part.table, ids)).all():
            raise DivergedError
        return values

    def column(name: str) -> pa.ChunkedArray:
        return pa.chunked_array(read_vocabulary(part.corpus, name, part.ids, list))

    dim, words = shards.model.dim, None
    if part.table == INPUT:
        words = pa.table({name: column(name) for name in ("token", "count")})
    ranges = list(blocks(part.ids.stop - part.ids.start, dim))
    part.path.write_with(lambda file: write_parquet(file, words, dim, map(rows, ranges)))


def write_tables(corpus: Corpus, actors: Actors, folder: Location) -> list[list[str]]:
    """Writes both tables as Parquet, and returns each one's file names."""
    model = actors.model
    # A trainer holds a part's tokens at once, so their text is kept to a quarter of that size.
    width = max(model.dim, corpus.text_bytes // corpus.words)
    parts = []
    for table in TABLES:
        table_folder = (folder / TABLE_FOLDERS[table]).make_folder()
        for number, ids in enumerate(blocks(model.rows(table), width, _PART_BYTES)):
            path = table_folder / f"part-{number:05}.parquet"
            parts.append(_VectorFile(path, table, ids, corpus.folder))
    actors.run(_write_part, parts)
    for part in parts:
        part.path.confirm()
    return [[part.path.name for part in parts if part.table == table] for table in TABLES]
