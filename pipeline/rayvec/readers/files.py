"""Reading files: cutting them into parts, unpacking them, and finding each one's reader."""

import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from rayvec.options import InputOptions
from rayvec.readers import decoding
from rayvec.readers.compression import Member, compression_of, members
from rayvec.readers.delimited import read_delimited
from rayvec.readers.json_lines import read_json_lines
from rayvec.readers.parquet import read_parquet
from rayvec.readers.reading import InputBatch, Reading
from rayvec.readers.sources import is_visible
from rayvec.readers.text import read_text
from rayvec_workers.errors import RayvecError
from rayvec_workers.storage.location import Entry

PART_BYTES = 12 * 2**20
_FILES_IN_A_TASK = 256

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
_SPLIT_AT_LINES = ("text", "jsonl")  # so that several tasks can read one file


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


def read_parts(parts: Iterable[Part], reading: Reading, size: int) -> Iterator[InputBatch]:
    for part in parts:
        with part.file.path.open() as file:
            yield from read_part(file, part, reading, size)


def _plain_format(file: pa.NativeFile, name: str, options: InputOptions) -> str | None:
    """The file's format, if parts of it can be read on their own."""
    head = file.read_at(16, 0) if file.size() else b""
    kind = None if compression_of(head) else format_of(name, head, options)
    is_lines = kind in _SPLIT_AT_LINES and decoding.encoding_of(head, options) == "utf-8"
    return kind if is_lines or kind == "parquet" else None


def is_read_by_range(file: pa.NativeFile, name: str, options: InputOptions) -> bool:
    return _plain_format(file, name, options) in _SPLIT_AT_LINES


def read_part(file: pa.NativeFile, part: Part, reading: Reading, size: int) -> Iterator[InputBatch]:
    label, options, account = str(part.file.path), reading.options, reading.account
    account.files += part.span.start == 0
    if file.size() != part.file.size:
        raise RayvecError(f"{label} changed while it was being read. Wait until it is whole.")
    kind = _plain_format(file, part.file.path.name, options)
    if kind == "parquet":
        yield from read_parquet(file, label, part.span, reading)
    elif kind:
        reading.lines_before = functools.partial(decoding.lines_before, file)
        chunks = decoding.range_chunk(file, label, _cut(kind, options), part.span, options, account)
        yield from _READERS[kind](chunks, label, reading)
    elif part.span.start == 0:
        read = 0
        for member in members(file, label):
            if member.label == label or is_visible(member.name):
                reading.bytes_done, read = member.bytes_done, read + 1
                yield from _read_member(member, reading, size)
        if not read:
            account.warn(f"{label} holds no files, apart from hidden ones and markers.")


def format_of(name: str, head: bytes, options: InputOptions) -> str:
    if options.input_format != "auto":
        return options.input_format
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    return _SUFFIXES.get(os.path.splitext(name)[1].lower(), "text")


def _cut(kind: str, options: InputOptions) -> decoding.Cut:
    whole_lines = kind != "text" or options.edges or callable(options.tokenizer)
    return decoding.BETWEEN_LINES if whole_lines else decoding.BETWEEN_TOKENS


def _read_member(member: Member, reading: Reading, size: int) -> Iterator[InputBatch]:
    label, options, head = member.label, reading.options, member.stream.peek(16)[:16]
    kind = format_of(member.name, head, options)
    if compression_of(head):
        raise RayvecError(f"{label} is compressed twice. Unpack the outer layer first.")
    if kind == "parquet":
        with tempfile.TemporaryFile() as copy:  # Parquet is read from its end
            shutil.copyfileobj(member.stream, copy)
            yield from read_parquet(copy, label, range(2**62), reading)
        return
    cut = _cut(kind, options)
    chunks = decoding.stream_chunks(member.stream, label, cut, size, options, reading.account)
    yield from _READERS[kind](chunks, label, reading)
