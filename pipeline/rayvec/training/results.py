"""Writing a run's result: its vectors, a range of ids on each trainer, and its report."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from rayvec import __version__
from rayvec.cluster.actors import Actors
from rayvec.model.composed import ComposedRows
from rayvec.model.formats.parquet import write_parquet
from rayvec.model.loading import open_run
from rayvec.model.rows import Rows
from rayvec.recommend.recommender import with_listed_offset
from rayvec.report.record import EpochReport, HistoryPoint, Report
from rayvec.store.prepared import Corpus, read_vocabulary
from rayvec.store.runs import ATTRIBUTES, OUTPUT_ATTRIBUTES, SUBWORDS, TABLE_FOLDERS, Run
from rayvec.store.specs import RunSpec
from rayvec.store.state import Epoch
from rayvec.training.recovery import Recovery
from rayvec.training.tables import ShardRows
from rayvec_workers.errors import DivergedError
from rayvec_workers.records import INPUT, OUTPUT, TABLES, Array, Features
from rayvec_workers.rows import blocks
from rayvec_workers.shard_client import ShardClient
from rayvec_workers.storage.location import Location

VECTOR_FILE_BYTES = 128 * 2**20


@dataclass(frozen=True)
class _VectorFile:
    path: Location
    table: int
    ids: slice  # of the table's rows; or, with `features`, of the tokens
    features: Features | None = None  # of those tokens
    corpus: Location | None = None  # the folder that has the words' tokens and counts
    names: pa.Table | None = None  # for any other rows: the columns before the vectors


def write_part(shards: ShardClient, part: _VectorFile) -> None:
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
            name: read_vocabulary(part.corpus, name, part.ids, list) for name in ("token", "count")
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
        for part in list(blocks(len(rows), width, VECTOR_FILE_BYTES)) or [slice(0, 0)]:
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
    actors.run(write_part, files := [part for table in parts for part in table])
    for part in files:
        part.path.confirm()
    return [[part.path.name for part in table] for table in parts]


def save_run(run: Run) -> None:
    """Writes the manifest, once the tables are there."""
    if run.listed and run.spec.model.loss == "ns":
        run = replace(run, ranking=with_listed_offset(open_run(run)))
    run.save()


def epoch_report(epoch: Epoch, corpus: Corpus, held_out: int) -> EpochReport:
    return EpochReport(
        tokens_trained=epoch.tokens_trained,
        tokens_subsampled=corpus.account.tokens_kept - held_out - epoch.tokens_trained,
        tokens_held_out=held_out or None,
        pairs=epoch.pairs,
        loss=epoch.summed_loss / max(1, epoch.pairs),
        **epoch.scores,
    )


def report_of(corpus: Corpus, held_out: int, recovery: Recovery, spec: RunSpec) -> Report:
    """Returns the report of the training so far."""
    state, plan, cluster = recovery.state, recovery.actors.plan, recovery.actors.options
    account, pieces = corpus.account, plan.schedule.pieces
    words = account.tokens_read * state.cursor / pieces
    seconds = dataclasses.asdict(state.seconds)
    seconds["other"] = max(0.0, state.train_seconds - math.fsum(seconds.values()))
    history = [
        HistoryPoint(
            words=round(account.tokens_read * point.cursor / pieces),
            seconds=round(point.seconds, 3),
            loss=point.loss,
            lr=spec.model.learning_rate(point.cursor / plan.schedule.end),
        )
        for point in state.history
    ]
    return Report(
        rayvec_version=__version__,
        tokens_read=account.tokens_read,
        vocabulary_size=corpus.words,
        words_per_second=words / state.train_seconds if words else 0.0,
        train_seconds=state.train_seconds,
        total_seconds=recovery.total_seconds,
        resumed_from_round=recovery.found.round,
        rounds=state.round,
        failures=recovery.failures,
        preemptions=len(recovery.actors.preempted),
        runtime=recovery.actors.runtime.name,
        trainers=len(plan.trainers),
        threads=max(place.threads for place in plan.trainers),
        shards=len(plan.shards),
        shares=state.shares or None,
        backend=cluster.backend_name,
        device=cluster.device,
        bytes_per_word=(state.pulled_bytes + state.pushed_bytes) / words if words else 0.0,
        pulled_bytes=state.pulled_bytes,
        pushed_bytes=state.pushed_bytes,
        seconds=seconds,
        settings=spec.stored_settings,
        origins=spec.origins,
        input=account,
        epochs=[epoch_report(epoch, corpus, held_out) for epoch in state.epochs],
        history=history,
        features=recovery.actors.features.account,
        share_trained=state.cursor / plan.schedule.end if corpus.files else 1.0,
    )
