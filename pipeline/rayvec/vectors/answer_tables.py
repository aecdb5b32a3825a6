"""Tables of every token's neighbours or recommendations, in Parquet."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayvec.model.filters import NO_FILTER, TokenFilter
from rayvec.model.rows import CachedRows
from rayvec.model.search import Queries, nearest
from rayvec.model.trained import TrainedModel
from rayvec.progress import SILENT, Progress
from rayvec.recommend.histories import Histories
from rayvec.recommend.recommender import Recommender
from rayvec.store.token_columns import stored_type
from rayvec.vectors.targets import write_target
from rayvec_workers.errors import RayvecError
from rayvec_workers.records import INPUT, Array
from rayvec_workers.rows import running_total
from rayvec_workers.storage.location import Location

MOST_ANSWERS, _FEW_PAIRS = 10_000, 10**7  # a tiny model may list all its pairs
PAIRS_AT_ONCE, TEXT_AT_ONCE = 2**21, 2**28
_QUERIES_AT_ONCE = 2**13  # enough to repay a scan of the rows, and few enough to show progress

# From the answers wanted for each token, and the tokens to take at once: (ids, scores) in order.
Answers = Callable[[int, int], Iterable[tuple[Array, Array]]]


def export_neighbors(
    model: TrainedModel,
    path: Location,
    count: int,
    only: TokenFilter = NO_FILTER,
    progress: Progress = SILENT,
) -> None:
    """Writes a table with the columns `token`, and the lists `neighbors` and `cosines`."""
    rows, offered = CachedRows(model.tables[INPUT]), only.offered(model.index())

    def answers(count: int, step: int) -> Iterable[tuple[Array, Array]]:
        start = 0
        for block in rows.blocks():
            ids = np.arange(start, start := start + len(block))
            for at in range(0, len(block), step):
                queries = Queries.barring(block[at : at + step], ids[at : at + step], offered)
                yield nearest(rows, queries, count)

    _write(model, path, ("neighbors", "cosines"), count, answers, progress)


def export_recommendations(
    model: TrainedModel,
    path: Location,
    count: int,
    repeats: bool,
    only: TokenFilter,
    progress: Progress,
) -> None:
    """Writes a table with the columns `token`, and the lists `recommendations` and `scores`."""
    recommender, words = Recommender.of(model), len(model.tokens)
    offered = only.offered(model.index())

    def answers(count: int, step: int) -> Iterable[tuple[Array, Array]]:
        for first in range(0, words, step):
            ids = np.arange(first, min(first + step, words))
            yield recommender.best(Histories(ids, np.arange(len(ids) + 1), repeats, offered), count)

    _write(model, path, ("recommendations", "scores"), count, answers, progress)


def answer_lists(tokens: pa.Array, ids: Array, scores: Array) -> list[pa.Array]:
    """Returns two columns of lists, with the answers' tokens and their scores."""
    real = scores > -np.inf
    offsets = running_total(real.sum(axis=1)).astype(np.int32)
    flat = tokens.take(ids[real]).cast(stored_type(tokens.type)), scores[real]
    return [pa.ListArray.from_arrays(offsets, values) for values in flat]


def _write(
    model: TrainedModel,
    path: Location,
    names: tuple[str, str],
    count: int,
    answers: Answers,
    progress: Progress,
) -> None:
    tokens = model.tokens
    if not path.name.lower().endswith(".parquet"):
        what = names[0].replace("bors", "bours")
        raise RayvecError(f"All the {what} are written as Parquet. End {path} with .parquet.")
    if count > MOST_ANSWERS and len(tokens) * min(count, len(tokens)) > _FEW_PAIRS:
        raise RayvecError(
            f"--topn {count:,} is too many for each of {len(tokens):,} tokens. "
            f"With --all, ask for {MOST_ANSWERS:,} or fewer."
        )
    count, kind = min(count, len(tokens)), stored_type(tokens.type)
    schema = pa.schema({"token": kind, names[0]: pa.list_(kind), names[1]: pa.list_(pa.float32())})
    longest = 8 if kind == pa.int64() else max(1, pc.max(pc.binary_length(tokens)).as_py())
    step = max(1, min(PAIRS_AT_ONCE, TEXT_AT_ONCE // longest) // max(1, count))

    def fill(file: BinaryIO) -> None:
        with pq.ParquetWriter(file, schema) as writer:
            done = 0
            for ids, scores in answers(max(1, count), min(step, _QUERIES_AT_ONCE)):
                asked = tokens.take(np.arange(done, done := done + len(ids))).cast(kind)
                lists = answer_lists(tokens, ids, scores)
                writer.write_table(pa.table([asked, *lists], schema=schema))
                progress.count(done, len(tokens), "token")

    write_target(path, model, fill)
