"""The vocabulary: exact counts, reduced across the cluster. Rare tokens never reach the driver."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.corpus.buckets import Segment, partitions, sum_counts
from rayvec.corpus.encode import Placed
from rayvec.runtime import Runtime

_ORDER = [("count", "descending"), ("token", "ascending")]


def count_vocabulary(
    placed: Sequence[Placed], min_count: int, cap: int | None, runtime: Runtime
) -> pa.Table:
    """Counts the tokens, into columns `token` (int64 only if all of them are) and `count`."""
    chunks = [it.chunk for it in placed]
    kind = pa.int64() if all(chunk.holds_integers for chunk in chunks) else pa.string()
    parts = partitions([chunk.dictionary for chunk in chunks])
    frequent = runtime.map(_reduce, parts, pa.field("token", kind), min_count, cap)
    return most_frequent(pa.concat_tables(frequent), min_count, cap)


def _reduce(
    segments: Sequence[Segment], token: pa.Field, min_count: int, cap: int | None
) -> pa.Table:
    counts = sum_counts(segments, token)
    counts = counts.filter(pc.greater_equal(counts["count"], min_count))
    return counts if cap is None else most_frequent(counts, min_count, cap)


def most_frequent(counts: pa.Table, min_count: int, cap: int | None) -> pa.Table:
    """Keeps the most frequent tokens, by falling count. Ties go by token order."""
    counts = counts.filter(pc.greater_equal(counts["count"], min_count))
    return counts.take(pc.sort_indices(counts, _ORDER)[:cap]).combine_chunks()
