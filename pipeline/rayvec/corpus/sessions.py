"""Event rows become sessions. Each task sorts the sessions of some hash buckets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.corpus.buckets import Segment, bucket_of_tokens
from rayvec.options import InputOptions
from rayvec.readers.findings import Findings
from rayvec.readers.reading import Reading
from rayvec.readers.tokens import Words
from rayvec_workers.errors import RayvecError, shown


def read_sessions(segments: Sequence[Segment], reading: Reading) -> Iterator[Words]:
    return group_sessions([segment.read() for segment in segments], reading)


def group_sessions(tables: list[pa.Table], reading: Reading) -> Iterator[Words]:
    """Groups events into sessions, in the order of (bucket, key). Ties keep their order."""
    options = reading.options
    if not tables or not len(events := _joined(tables, options)):
        return
    keys = pc.dictionary_encode(events["session"].combine_chunks())
    sessions = pa.table({"bucket": bucket_of_tokens(keys.dictionary), "key": keys.dictionary})
    rank = np.empty(len(sessions), np.int64)
    by_key = pc.sort_indices(sessions, [("bucket", "ascending"), ("key", "ascending")])
    rank[by_key.to_numpy()] = np.arange(len(sessions))
    session = rank.take(keys.indices.to_numpy())
    order = np.lexsort([events["order"].to_numpy(), session] if options.order_by else [session])
    items = events["item"].combine_chunks().take(order)
    sizes = np.bincount(session)
    largest = (int(sizes.max()), keys.dictionary[by_key[sizes.argmax()].as_py()].as_py())
    reading.findings.add(Findings(sessions=len(sizes), events=len(items), largest=largest))
    yield Words(items, np.cumsum(sizes), from_text=False)


def _joined(tables: list[pa.Table], options: InputOptions) -> pa.Table:
    if len({table["item"].type for table in tables}) > 1:
        tables = [t.set_column(0, "item", t["item"].cast(pa.string())) for t in tables]
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise RayvecError(
            f"Column {shown(options.order_by)} is not of one kind throughout the input. "
            "Write it as whole numbers everywhere, as fractions everywhere, or as times everywhere."
        ) from error
