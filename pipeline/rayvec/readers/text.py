"""Plain text, with a sentence or a session on each line."""

import dataclasses
from collections.abc import Iterable, Iterator

from rayvec.readers.decoding import Text, lines_of
from rayvec.readers.edge_lines import read_edge_lines
from rayvec.readers.reading import InputBatch, Reading
from rayvec.readers.tokens import split_text
from rayvec_workers.errors import RayvecError


def read_text(chunks: Iterable[Text], label: str, reading: Reading) -> Iterator[InputBatch]:
    if reading.takes_whole_tables:
        raise RayvecError(
            f"{label} is read as plain text, and --attributes takes a table with a header. "
            "End its name with .csv, .tsv or .jsonl, or give it as Parquet."
        )
    if reading.options.columns:
        raise RayvecError(
            f"{label} is read as plain text, which has no columns. "
            "Name its format with --input-format, or leave it out."
        )
    if reading.options.edges:
        yield from read_edge_lines(chunks, label, reading)
        return
    for chunk in chunks:
        words = split_text(lines_of(chunk), reading.options, chunk.place, reading.account)
        yield dataclasses.replace(words, breaks=words.breaks[:-1])  # the last line goes on
