"""The first stage: reads any source, tokenises it and counts it, into the spool."""

from __future__ import annotations

import dataclasses
import functools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from rayvec.corpus.buckets import partitions
from rayvec.corpus.sessions import spool_sessions
from rayvec.corpus.spool import Spooled, Spooler
from rayvec.options import InputOptions
from rayvec.readers import decoding
from rayvec.readers.columns import check_choices, choose_columns, spool_rows
from rayvec.readers.compression import Member, compression_of, members
from rayvec.readers.delimited import read_delimited
from rayvec.readers.json_lines import read_json_lines, sentence_batches
from rayvec.readers.sources import Batches, Files, RayDataset, Source, is_visible
from rayvec.readers.tokens import split_text
from rayvec.runtime import Runtime
from rayvec_workers.errors import RayvecError
from rayvec_workers.storage.location import Entry, Location

PART_BYTES = 12 * 2**20
_FILES_IN_A_TASK = 256
_FORMATS = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
}


@dataclass(frozen=True)
class Part:
    """A byte range of a file. A file that cannot be split is read whole by its first part."""

    file: Entry
    span: range


def plan_parts(entries: Sequence[Entry], size: int) -> list[list[Part]]:
    """Each task's parts: large files are split, and small ones read together."""
    tasks: list[list[Part]] = [[]]
    held = 0
    for entry in entries:
        count = max(1, -(-entry.size // size))
        for k in range(count):
            span = range(entry.size * k // count, entry.size * (k + 1) // count)
            if tasks[-1] and (held + len(span) > size or len(tasks[-1]) == _FILES_IN_A_TASK):
                tasks.append([])
                held = 0
            tasks[-1].append(Part(entry, span))
            held += len(span)
    return tasks


def spool_source(
    source: Source,
    folder: Location,
    options: InputOptions,
    runtime: Runtime,
    size: int = PART_BYTES,
) -> Spooled:
    results: Iterable[Spooled]
    folder.make_folder()
    if isinstance(source, Files):
        results = runtime.map(read_parts, plan_parts(source.entries, size), folder, options, size)
    elif isinstance(source, RayDataset):
        task = functools.partial(_spool_block, folder=folder, options=options)
        results = runtime.map_dataset(task, source.dataset)
    elif isinstance(source, Batches):
        results = [_spool_batches(source.batches, "the table", folder, options)]
    else:
        results = [
            _spool_batches(
                sentence_batches(source.rows),
                "the input",
                folder,
                dataclasses.replace(options, column="tokens"),
            )
        ]
    spooled = Spooled()
    for result in results:
        spooled.add(result)
    check_choices(spooled)
    if spooled.events:
        for result in runtime.map(spool_sessions, partitions(spooled.events), folder, options):
            spooled.add(result)
    return spooled


def _spool_block(block: pa.Table, folder: Location, options: InputOptions) -> Spooled:
    return _spool_batches(block.to_batches(), "the dataset", folder, options)


def _spool_batches(
    batches: Iterable[pa.RecordBatch], where: str, folder: Location, options: InputOptions
) -> Spooled:
    spooler = Spooler(folder, options)
    for batch in batches:
        spool_rows(batch, where, spooler)
    return spooler.finish()


def read_parts(
    parts: Sequence[Part], folder: Location, options: InputOptions, size: int
) -> Spooled:
    spooler = Spooler(folder, options)
    for part in parts:
        with part.file.path.open() as file:
            read_part(file, part, spooler, size)
    return spooler.finish()


def _plain_format(file: pa.NativeFile, name: str, options: InputOptions) -> str | None:
    """The file's format, if parts of it can be read on their own."""
    head = file.read_at(16, 0) if file.size() else b""
    kind = None if compression_of(head) else format_of(name, head, options)
    is_lines = kind in ("text", "jsonl") and decoding.encoding_of(head, options) == "utf-8"
    return kind if is_lines or kind == "parquet" else None


def is_read_by_range(file: pa.NativeFile, name: str, options: InputOptions) -> bool:
    return _plain_format(file, name, options) in ("text", "jsonl")


def read_part(file: pa.NativeFile, part: Part, spooler: Spooler, size: int) -> None:
    label, options = str(part.file.path), spooler.options
    spooler.account.files += part.span.start == 0
    if file.size() != part.file.size:
        raise RayvecError(f"{label} changed while it was being read. Wait until it is whole.")
    kind = _plain_format(file, part.file.path.name, options)
    if kind == "parquet":
        _read_parquet(file, label, part.span, spooler)
    elif kind:
        chunks = decoding.range_chunk(
            file, label, _cut(kind, options), part.span, options, spooler.account
        )
        _read_text(chunks, kind, label, spooler)
    elif part.span.start == 0:
        read = 0
        for member in members(file, label):
            if member.label == label or is_visible(member.name):
                spooler.bytes_done, read = member.bytes_done, read + 1
                _read_member(member, spooler, size)
        if not read:
            spooler.account.warn(f"{label} holds no files, apart from hidden ones and markers.")


def format_of(name: str, head: bytes, options: InputOptions) -> str:
    if options.input_format != "auto":
        return options.input_format
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    return _FORMATS.get(os.path.splitext(name)[1].lower(), "text")


def _cut(kind: str, options: InputOptions) -> decoding.Cut:
    whole_lines = kind != "text" or callable(options.tokenizer)
    return decoding.BETWEEN_LINES if whole_lines else decoding.BETWEEN_TOKENS


def _read_member(member: Member, spooler: Spooler, size: int) -> None:
    options, head = spooler.options, member.stream.peek(16)[:16]
    kind = format_of(member.name, head, options)
    if compression_of(head):
        raise RayvecError(f"{member.label} is compressed twice. Unpack the outer layer first.")
    if kind == "parquet":
        with tempfile.TemporaryFile() as copy:  # Parquet is read from its end
            shutil.copyfileobj(member.stream, copy)
            _read_parquet(copy, member.label, range(2**62), spooler)
        return
    cut = _cut(kind, options)
    chunks = decoding.stream_chunks(
        member.stream, member.label, cut, size, options, spooler.account
    )
    _read_text(chunks, kind, member.label, spooler)


def _read_text(chunks: Iterator[decoding.Text], kind: str, label: str, spooler: Spooler) -> None:
    options, account = spooler.options, spooler.account
    if kind in ("csv", "tsv", "tsv-unquoted"):
        for rows in read_delimited(chunks, label, kind, spooler):
            spool_rows(rows, label, spooler, rows.schema.names[0])
    elif kind == "jsonl":
        for chunk in chunks:
            for rows in read_json_lines(chunk, spooler):
                spool_rows(rows, label, spooler, rows.schema.names[0])
    elif options.column or options.group_by:
        raise RayvecError(
            f"{label} is read as plain text, which has no columns. "
            "Name its format with --input-format, or leave it out."
        )
    else:
        for chunk in chunks:
            where = f"{label} (from byte {chunk.offset:,})" if chunk.offset else label
            words = split_text(decoding.lines_of(chunk), options, where, account)
            spooler.add_words(dataclasses.replace(words, breaks=words.breaks[:-1]))


def _read_parquet(file: pa.NativeFile, label: str, span: range, spooler: Spooler) -> None:
    """Reads the row groups that start within the span."""
    try:
        parquet = pq.ParquetFile(file, buffer_size=2**22, pre_buffer=False)
        names = choose_columns(parquet.schema_arrow, label, spooler)
        done = 0
        if isinstance(file, pa.NativeFile):
            spooler.bytes_done = lambda: file.size() * done // parquet.metadata.num_rows
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            if group.num_rows and group.column(0).data_page_offset in span:
                values = max(group.column(k).num_values for k in range(group.num_columns))
                size = max(group.total_byte_size, 8 * values)
                count = min(2**18, max(1, group.num_rows * 2**22 // size))
                for rows in parquet.iter_batches(count, [number], names, use_threads=False):
                    done += len(rows)
                    spool_rows(rows, label, spooler)
    except (pa.ArrowException, OSError) as error:
        raise RayvecError(
            f"{label} is a truncated or damaged Parquet file ({error}). Copy it again."
        ) from error
