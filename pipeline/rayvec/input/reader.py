"""Reading input: cutting files into parts, and taking each through the three layers."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from rayvec.input.bytes import FileRange, OpenFile, StreamedFile
from rayvec.input.bytes.compression import Member, compression_of, is_packed, members, piped_members
from rayvec.input.bytes.decoding import TooLongError, encoding_of
from rayvec.input.findings import Findings
from rayvec.input.meaning.base import InputBatch, Meaning
from rayvec.input.meaning.events import Events
from rayvec.input.meaning.graphs.edges import Edges
from rayvec.input.meaning.text import Sentences
from rayvec.input.meaning.tokens import Words, is_present
from rayvec.input.paths import is_visible
from rayvec.input.tables import Format, TableRows
from rayvec.input.tables.labels import rows_after
from rayvec.options.sections import InputOptions
from rayvec_workers.errors import RayvecError
from rayvec_workers.storage.location import Entry

PART_BYTES = 12 * 2**20
_FILES_IN_A_TASK = 256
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
    """Returns each task's parts: large files are split, and small ones are read together."""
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


def meaning_of(options: InputOptions) -> Meaning:
    return (Edges if options.edges else Events if options.group_by else Sentences)(options)


@dataclass
class Reader:
    """One task's reading. Each `read_` method yields batches, and adds to the findings."""

    meaning: Meaning
    part_bytes: int = PART_BYTES
    root: str = ""  # only folders below this one name partitions
    open_file: OpenFile | None = None

    @property
    def findings(self) -> Findings:
        return self.meaning.findings

    def read_files(self, entries: Sequence[Entry]) -> Iterator[InputBatch]:
        return self.read_parts(itertools.chain(*plan_parts(entries, self.part_bytes)))

    def read_parts(self, parts: Iterable[Part]) -> Iterator[InputBatch]:
        for part in parts:
            with part.file.path.open() as file:
                yield from self.read_part(file, part)

    def read_lists(self, rows: Iterator[Any]) -> Iterator[InputBatch]:
        return self.meaning.read_lists(rows)

    def read_batches(
        self, batches: Iterable[pa.RecordBatch], label: str = "the table"
    ) -> Iterator[InputBatch]:
        passed = 0
        for batch in filter(len, batches):
            chosen = batch.select(self.meaning.choose(batch.schema, label))
            yield from self.meaning.read_table(TableRows(chosen, label, rows_after(passed)))
            passed += len(batch)

    def read_block(self, block: pa.Table) -> Iterator[InputBatch]:
        return self.read_batches(block.to_batches(), "a block of the dataset")

    def read_standard_input(self, _: None) -> Iterator[InputBatch]:
        self.findings.account.files += 1
        return self._read_members(
            piped_members(sys.stdin.buffer, "standard input"), "standard input"
        )

    def splits_at_any_line(self, file: pa.NativeFile, name: str) -> bool:
        """Whether any range of the file's bytes can be read by itself, and gives its share."""
        format = self.meaning.format_of(name, head := _head(file))
        return self._is_plain(head, format) and not (
            format and (format.magic or format.rows_span_lines)
        )

    def _is_plain(self, head: bytes, format: Format | None) -> bool:
        """Whether a file's bytes can be read where they lie, with no unpacking or recoding."""
        is_utf8 = encoding_of(head, self.meaning.options) == "utf-8"
        return not is_packed(head) and bool(is_utf8 or (format and format.magic))

    def read_part(self, file: pa.NativeFile, part: Part) -> Iterator[InputBatch]:
        label, account = str(part.file.path), self.findings.account
        account.files += part.span.start == 0
        if file.size() != part.file.size:
            raise RayvecError(f"{label} changed while it was being read. Wait until it is whole.")
        format = self.meaning.format_of(part.file.path.name, head := _head(file))
        is_doubtful = bool(format and format.rows_span_lines)
        if not self._is_plain(head, format) or (is_doubtful and not part.splits_tables):
            if part.span.start == 0:
                yield from self._read_members(members(file, label), label)
            return
        opened = FileRange(label, head, self.meaning.options, account, file, part.span)
        try:
            yield from self._read(opened, format, label, len(part.span) < part.file.size)
        except RayvecError as error:
            if is_doubtful and not isinstance(error, TooLongError):
                raise UnsplittableError(part.file) from error
            raise

    def _read_members(self, found: Iterable[Member], label: str) -> Iterator[InputBatch]:
        """Reads a file, or each file of an archive, from its start to its end."""
        options, account, read = self.meaning.options, self.findings.account, 0
        for member in found:
            if member.label == label or is_visible(member.name):
                if compression_of(head := member.head):
                    raise RayvecError(
                        f"{member.label} is compressed twice. Unpack the outer layer first."
                    )
                opened = StreamedFile(member.label, head, options, account, member, self.part_bytes)
                path = label if member.label == label else f"{label}/{member.name}"
                yield from self._read(
                    opened, self.meaning.format_of(member.name, head), path, False
                )
                read += 1
        if not read:
            self.findings.warn(f"{label} holds no files, apart from hidden ones and markers.")

    def _read(
        self, file: OpenFile, format: Format | None, path: str, is_split: bool
    ) -> Iterator[InputBatch]:
        """Reads an open file, and notes its format and whether it gave a token."""
        self.open_file, has_tokens = file, False
        meaning = replace(self.meaning, partition=_partition_of(path.removeprefix(self.root)))
        for batch in meaning.read_file(file, format):
            is_words = isinstance(batch, Words)
            has_tokens = has_tokens or not is_words or is_present(batch.values).true_count > 0
            yield batch
        if has_tokens:
            self.findings.formats.setdefault(format.title if format else "plain text", file.label)
        if is_split or not has_tokens:
            self.findings.add(Findings(has_tokens={file.label: has_tokens}))


def _head(file: pa.NativeFile) -> bytes:
    return file.read_at(_HEAD_BYTES, 0) if file.size() else b""


def _partition_of(path: str) -> dict[str, str]:
    """Returns the key=value folders that a file lies in, as Hive and Spark write them."""
    pairs = (name.partition("=") for name in path.split("/")[:-1])
    return {
        unquote(key): unquote(value).replace(_NO_PARTITION, "")
        for key, sign, value in pairs
        if sign
    }
