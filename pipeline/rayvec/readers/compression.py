"""Opening a file that may be compressed. The kind is known by content, never by name."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rayvec_workers.errors import RayvecError

_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}
_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|zip)$", re.IGNORECASE)
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
_READ_BYTES = 4 * 2**20  # requests to an object store should be large


@dataclass(frozen=True)
class Member:
    """A file's plain bytes, or those of one file of a zip archive."""

    label: str  # for messages
    name: str  # without the compression's suffix
    stream: io.BufferedReader[Any]
    bytes_done: Callable[[], int]  # how far into the file on storage reading has come


def compression_of(head: bytes) -> str | None:
    return next((kind for kind, magic in _MAGIC.items() if re.match(magic, head)), None)


class _Streams:
    """Compressed streams, one after another.

    bz2.open and lzma.open take a damaged later stream for trailing garbage, and stop in silence.
    """

    def __init__(self, file: io.BufferedReader, new_decompressor: Callable[[], Any]) -> None:
        self.file, self.new_decompressor = file, new_decompressor
        self.decompressor = new_decompressor()

    def read(self, size: int) -> bytes:
        while True:
            packed = b""
            if self.decompressor.eof:
                packed = self.decompressor.unused_data.lstrip(b"\0")  # padding
                while not packed and (more := self.file.read(2**16)):
                    packed = more.lstrip(b"\0")
                if not packed:
                    return b""
                self.decompressor = self.new_decompressor()
            elif self.decompressor.needs_input and not (packed := self.file.read(2**16)):
                raise EOFError("it ends in the middle of a stream")
            if data := self.decompressor.decompress(packed, size):
                return data


class _Checked(io.RawIOBase):
    """Reads a decompressor, and turns its many kinds of error into ours."""

    def __init__(self, stream: Any, label: str, kind: str) -> None:
        self.stream, self.label, self.kind = stream, label, kind

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _damage_explained(self.label, self.kind):
            data = self.stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def _damage_explained(label: str, kind: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise RayvecError(
            f"{label} is a truncated or damaged {kind} file ({error}). Copy or download it again."
        ) from error
    except (RuntimeError, NotImplementedError) as error:  # zipfile: a password, a rare method
        raise RayvecError(f"Cannot unpack {label} ({error}). Unpack it first.") from error


def members(file: pa.NativeFile, label: str) -> Iterator[Member]:
    kind = compression_of(file.read_at(10, 0) if file.size() else b"")
    file.seek(0)
    buffered = io.BufferedReader(file, _READ_BYTES)

    def member(stream: Any, label: str, name: str) -> Member:
        checked = io.BufferedReader(_Checked(stream, label, kind or "plain"), 2**20)
        return Member(label, _SUFFIX.sub("", name), checked, buffered.tell)

    if kind is None:
        yield Member(label, _SUFFIX.sub("", label), buffered, buffered.tell)
    elif kind == "zip":
        with _damage_explained(label, kind):
            archive = zipfile.ZipFile(buffered)
        for info in sorted(archive.infolist(), key=lambda info: info.filename):
            parts = [part for part in info.filename.split("/") if part not in ("", ".", "..")]
            if not info.is_dir() and not any(p.startswith(".") or p == "__MACOSX" for p in parts):
                with _damage_explained(label, kind):
                    stream = archive.open(info)
                yield member(stream, f"{info.filename} in {label}", "/".join(parts))
    elif kind == "zstd":
        yield member(pa.CompressedInputStream(buffered, "zstd"), label, label)
    else:
        decompressors = {"bzip2": bz2.BZ2Decompressor, "xz": lzma.LZMADecompressor}
        unpacked = (
            gzip.GzipFile(fileobj=buffered)
            if kind == "gzip"
            else _Streams(buffered, decompressors[kind])
        )
        yield member(unpacked, label, label)
