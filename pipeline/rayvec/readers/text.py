"""Plain text, with a sentence or a session on each line."""

import dataclasses
from collections.abc import Iterable, Iterator

from rayvec.readers.decoding import Text, lines_of
from rayvec.readers.edge_lines import read_edge_lines
from rayvec.readers.mistaken import check_plain
from rayvec.readers.reading import InputBatch, Reading
from rayvec.readers.tokens import split_text
from rayvec_workers.errors import RayvecError


def read_text(chunks: Iterable[Text], label: str, reading: Reading) -> Iterator[InputBatch]:
    if reading.options.columns:
        raise RayvecError(
            f"{label} is read as plain text, which has no columns. If it is a table, pass "
            "--separator, --no-header or --input-format; if it is no input, leave it out by a "
            "pattern such as 'folder/**/*.parquet'."
        )
    if reading.options.edges:
        yield from read_edge_lines(chunks, label, reading)
        return
    for chunk in chunks:
        lines = lines_of(chunk)
        if not chunk.offset:
            separator = reading.options.token_separator
            if separator and lines[0].as_py().strip('\ufeff" ') == f"sep={separator}":
                lines = lines[1:]  # Excel's first line
            check_plain(lines, label, reading, is_file=True)
        words = split_text(lines, reading.options, chunk.place, reading.account)
        yield dataclasses.replace(words, breaks=words.breaks[:-1])  # the last line goes on
