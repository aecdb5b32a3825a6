"""The lowest layer of input: an open file, whose bytes are unpacked and decoded on request."""

from __future__ import annotations

import abc
import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from rayvec.input.bytes.compression import Member, members
from rayvec.input.bytes.decoding import Cut, Text, range_chunk, stream_chunks
from rayvec.options.sections import InputOptions
from rayvec.store.account import Account


@dataclass
class OpenFile(abc.ABC):
    """A file, or the part of one that this task reads."""

    label: str  # what messages call it
    head: bytes  # its first bytes
    options: InputOptions
    account: Account
    share_read: float = field(default=0.0, init=False)  # set by a reader that seeks

    @abc.abstractmethod
    def chunks(self, cut: Cut) -> Iterator[Text]:
        """Returns the text as UTF-8, in chunks that end where `cut` allows."""

    @abc.abstractmethod
    def seekable(self) -> AbstractContextManager[tuple[Any, range]]:
        """Opens the whole file for a reader that seeks, and says which bytes are this task's."""

    @abc.abstractmethod
    def bytes_done(self) -> int:
        """Says how far into the file on storage the reading has come."""

    def beginning(self, cut: Cut) -> Iterator[Text] | None:
        """Returns the text from the file's start, apart from `chunks`; None if it is streamed."""
        return None


@dataclass
class StreamedFile(OpenFile):
    """A file that is read once from start to end, as a compressed one must be."""

    member: Member
    chunk_bytes: int

    def chunks(self, cut: Cut) -> Iterator[Text]:
        stream, size = self.member.stream, self.chunk_bytes
        return stream_chunks(stream, self.label, cut, size, self.options, self.account)

    @contextlib.contextmanager
    def seekable(self) -> Iterator[tuple[Any, range]]:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(self.member.stream, copy)
            yield copy, range(copy.tell())

    def bytes_done(self) -> int:
        return self.member.bytes_done()


@dataclass
class FileRange(OpenFile):
    """Some bytes of a plain file, whose other bytes other tasks may read."""

    file: pa.NativeFile
    span: range

    def chunks(self, cut: Cut) -> Iterator[Text]:
        return range_chunk(self.file, self.label, cut, self.span, self.options, self.account)

    def seekable(self) -> AbstractContextManager[tuple[Any, range]]:
        return contextlib.nullcontext((self.file, self.span))

    def bytes_done(self) -> int:
        return int(self.file.size() * self.share_read)

    def beginning(self, cut: Cut) -> Iterator[Text]:
        self._member = next(members(self.file, self.label))  # it closes the file when it goes
        return stream_chunks(self._member.stream, self.label, cut, 2**16, self.options, Account())
