"""Writing a run's result. The trainers write the vectors, a range of ids each."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rayvec import __version__
from rayvec.store.runs import TABLE_FOLDERS
from rayvec.training.rounds import Training
from rayvec.vectors.formats.parquet import write_parquet
from rayvec_workers.errors import DivergedError
from rayvec_workers.records import INPUT, TABLES, Array, Group
from rayvec_workers.rows import blocks
from rayvec_workers.shard import read_range
from rayvec_workers.storage.location import Location

_PART_BYTES = 128 * 2**20


@dataclass(frozen=True)
class _Part:
    path: Location
    table: int
    ids: slice
    dim: int
    words: pa.Table | None  # its tokens and counts


def _write_part(shards: Group, part: _Part) -> None:
    def rows(block: slice) -> Array:
        values = np.empty((block.stop - block.start, part.dim), np.float32)
        ids = slice(part.ids.start + block.start, part.ids.start + block.stop)
        read_range(shards, part.table, ids, values)
        if not np.isfinite(values).all():
            raise DivergedError
        return values

    ranges = list(blocks(part.ids.stop - part.ids.start, part.dim))
    part.path.write_with(lambda file: write_parquet(file, part.words, part.dim, map(rows, ranges)))


def write_tables(training: Training, folder: Location) -> list[list[str]]:
    """Returns each table's file names."""
    corpus, model = training.corpus, training.crew.workload.model
    words = pa.table({"token": corpus.tokens(), "count": corpus.counts})
    parts = [
        _Part(
            path=folder / TABLE_FOLDERS[table] / f"part-{number:05}.parquet",
            table=table,
            ids=ids,
            dim=model.dim,
            words=words[ids] if table == INPUT else None,
        )
        for table in TABLES
        for number, ids in enumerate(blocks(model.rows(table), model.dim, _PART_BYTES))
    ]
    for name in TABLE_FOLDERS:
        (folder / name).make_folder()
    training.crew.run(_write_part, parts)
    for part in parts:
        part.path.confirm()
    return [[part.path.name for part in parts if part.table == table] for table in TABLES]


def report_of(training: Training, settings: dict[str, Any]) -> dict[str, Any]:
    """The content of report.json."""
    state, corpus, plan = training.state, training.corpus, training.crew.plan
    account, words = corpus.account, corpus.account.tokens_read * training.course.epochs
    seconds = dataclasses.asdict(state.seconds)
    seconds["other"] = max(0.0, state.train_seconds - math.fsum(seconds.values()))
    epochs = [
        {
            "tokens_trained": epoch.tokens_trained,
            "tokens_subsampled": account.tokens_kept - epoch.tokens_trained,
            "pairs": epoch.pairs,
            "loss": epoch.summed_loss / max(1, epoch.pairs),
            **epoch.scores,
        }
        for epoch in state.epochs
    ]
    history = [
        {
            "words": round(words * point.cursor / plan.schedule.end),
            "seconds": round(point.seconds, 3),
            "loss": point.loss,
            "lr": training.course.learning_rate(point.cursor / plan.schedule.end),
        }
        for point in state.history
    ]
    return {
        "rayvec_version": __version__,
        "tokens_read": account.tokens_read,
        "vocabulary_size": corpus.words,
        "words_per_second": words / state.train_seconds,
        "train_seconds": state.train_seconds,
        "total_seconds": training.total_seconds,
        "resumed_from_round": training.resumed_from_round,
        "rounds": state.round,
        "failures": training.failures,
        "trainers": len(plan.trainers),
        "threads": max(seat.threads for seat in plan.trainers),
        "shards": len(plan.shards),
        "backend": training.crew.backend.name,
        "device": training.crew.backend.device,
        "bytes_per_word": (state.pulled_bytes + state.pushed_bytes) / words,
        "pulled_bytes": state.pulled_bytes,
        "pushed_bytes": state.pushed_bytes,
        "seconds": seconds,
        "settings": settings,
        "input": dataclasses.asdict(account),
        "epochs": epochs,
        "history": history,
    }
