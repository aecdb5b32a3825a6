"""Reading files: cutting them into parts, unpacking them, and finding each one's reader."""

import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import pyarrow as pa

from rayvec.options import InputOptions
from rayvec.readers import decoding
from rayvec.readers.compression import Member, compression_of, is_packed, members, piped_members
from rayvec.readers.delimited import read_delimited
from rayvec.readers.findings import Findings
from rayvec.readers.json_lines import cut_for, read_json_lines
from rayvec.readers.parquet import read_parquet
from rayvec.readers.reading import InputBatch, Reading
from rayvec.readers.sources import is_visible
from rayvec.readers.text import read_text
from rayvec.readers.tokens import Words, is_present
from rayvec.store.account import Account
from rayvec_workers.errors import RayvecError
from rayvec_workers.storage.location import Entry

PART_BYTES = 12 * 2**20
_FILES_IN_A_TASK = 256
STANDARD_INPUT = "standard input"

# A format needs a reader and its suffixes. Parquet's reader takes the file itself, and not text.
_READERS: dict[str, Callable[[Iterable[decoding.Text], str, Reading], Iterator[InputBatch]]] = {
    "text": read_text,
    "jsonl": read_json_lines,
    **{kind: functools.partial(read_delimited, kind) for kind in ("csv", "tsv", "tsv-unquoted")},
}
_SUFFIXES = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
}
_TABLES = ("csv", "tsv", "tsv-unquoted")
_SPLIT_AT_LINES = ("text", "jsonl")  # so that several tasks can read one file
_HEAD_BYTES = 512
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Part:
    """A byte range of a file. A file that cannot be split is read whole by its first part."""

    file: Entry
    span: range
    splits_tables: bool = False


class UnsplittableError(Exception):
    """A part of a table failed. It may have been cut inside a quoted cell, so the file must be
    read in one piece, which also finds the line of any real fault."""


def plan_parts(
    entries: Sequence[Entry], size: int, splits_tables: bool = False
) -> list[list[Part]]:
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
            tasks[-1].append(Part(entry, span, splits_tables and count > 1))
            held += len(span)
    return tasks


def read_parts(parts: Iterable[Part], reading: Reading, size: int) -> Iterator[InputBatch]:
    for part in parts:
        with part.file.path.open() as file:
            yield from read_part(file, part, reading, size)


def _head(file: pa.NativeFile) -> bytes:
    return file.read_at(_HEAD_BYTES, 0) if file.size() else b""


def _plain_format(head: bytes, name: str, reading: Reading) -> str | None:
    """The file's format, if parts of it can be read on their own."""
    kind = None if is_packed(head) else _format(name, head, reading)
    return (
        kind
        if kind == "parquet" or decoding.encoding_of(head, reading.options) == "utf-8"
        else None
    )


def is_read_by_range(file: pa.NativeFile, name: str, options: InputOptions) -> bool:
    return _plain_format(_head(file), name, Reading(options)) in _SPLIT_AT_LINES


def read_part(file: pa.NativeFile, part: Part, reading: Reading, size: int) -> Iterator[InputBatch]:
    label, options, account = str(part.file.path), reading.options, reading.account
    account.files += part.span.start == 0
    if file.size() != part.file.size:
        raise RayvecError(f"{label} changed while it was being read. Wait until it is whole.")
    kind = _plain_format(head := _head(file), part.file.path.name, reading)
    if kind is None or (kind in _TABLES and not part.splits_tables):
        if part.span.start == 0:
            yield from read_members(members(file, label), label, reading, size)
        return
    reading.partition, is_split = _partition_of(label, reading), len(part.span) < part.file.size
    if kind == "parquet":
        batches = read_parquet(file, label, part.span, reading)
    else:
        reading.lines_before = functools.partial(decoding.lines_before, file)
        cut = _cut(kind, head, label, options)
        chunks = decoding.range_chunk(file, label, cut, part.span, options, account)
        batches = _READERS[kind](chunks, label, reading)
    if kind not in _TABLES:
        yield from _noted(batches, label, kind, is_split, reading)
        return
    reading.is_later_part, stream = part.span.start > 0, next(members(file, label))
    reading.head = decoding.stream_chunks(stream.stream, label, cut, 2**16, options, Account())
    try:
        yield from _noted(batches, label, kind, is_split, reading)
    except RayvecError as error:
        raise UnsplittableError(part.file) from error
    finally:
        reading.head, reading.is_later_part = None, False


def read_members(
    found: Iterable[Member], label: str, reading: Reading, size: int
) -> Iterator[InputBatch]:
    """Reads a file or an archive's files, each from its start to its end."""
    read = 0
    for member in found:
        if member.label == label or is_visible(member.name):
            reading.bytes_done, read = member.bytes_done, read + 1
            inside = label if member.label == label else f"{label}/{member.name}"
            reading.partition, head = _partition_of(inside, reading), member.head
            if compression_of(head):
                raise RayvecError(
                    f"{member.label} is compressed twice. Unpack the outer layer first."
                )
            kind = _format(member.name, head, reading)
            yield from _noted(
                _read_member(member, kind, reading, size), member.label, kind, False, reading
            )
    if not read:
        reading.account.warn(f"{label} holds no files, apart from hidden ones and markers.")


def _noted(
    batches: Iterable[InputBatch], label: str, kind: str, is_split: bool, reading: Reading
) -> Iterator[InputBatch]:
    """Notes the file's format, and whether it gives a token."""
    has_tokens = False
    for batch in batches:
        has_tokens = (
            has_tokens or not isinstance(batch, Words) or is_present(batch.values).true_count > 0
        )
        yield batch
    if has_tokens:
        reading.findings.formats.setdefault(kind, label)
    if is_split or not has_tokens:
        reading.findings.add(Findings({label: has_tokens}))


def _partition_of(path: str, reading: Reading) -> dict[str, str]:
    """The key=value folders that a file lies in, as Hive and Spark write them."""
    pairs = (name.partition("=") for name in path.removeprefix(reading.root).split("/")[:-1])
    return {unquote(key): unquote(it).replace(_NO_PARTITION, "") for key, sign, it in pairs if sign}


def format_of(name: str, head: bytes, options: InputOptions) -> str:
    if options.input_format != "auto":
        return options.input_format
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    is_table = options.separator or (options.no_header and not options.edges)
    return _SUFFIXES.get(os.path.splitext(name)[1].lower(), "csv" if is_table else "text")


def _format(name: str, head: bytes, reading: Reading) -> str:
    kind = format_of(name, head, reading.options)
    return "csv" if kind == "text" and reading.takes_whole_tables else kind


def _cut(kind: str, head: bytes, label: str, options: InputOptions) -> decoding.Cut:
    if kind == "jsonl":
        return cut_for(head, label)
    by_lines = options.edges or callable(options.tokenizer) or options.token_separator
    return decoding.BETWEEN_LINES if by_lines or kind != "text" else decoding.BETWEEN_TOKENS


def _read_member(member: Member, kind: str, reading: Reading, size: int) -> Iterator[InputBatch]:
    label, options = member.label, reading.options
    if kind == "parquet":
        with tempfile.TemporaryFile() as copy:  # Parquet is read from its end
            shutil.copyfileobj(member.stream, copy)
            yield from read_parquet(copy, label, range(2**62), reading)
        return
    cut = _cut(kind, member.head, label, options)
    chunks = decoding.stream_chunks(member.stream, label, cut, size, options, reading.account)
    yield from _READERS[kind](chunks, label, reading)


def read_standard_input(_: object, reading: Reading, size: int) -> Iterator[InputBatch]:
    reading.account.files += 1
    return read_members(
        piped_members(sys.stdin.buffer, STANDARD_INPUT), STANDARD_INPUT, reading, size
    )
