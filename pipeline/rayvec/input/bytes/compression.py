"""Opening a file that may be compressed. The kind is known by content, never by name."""

from __future__ import annotations

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import os
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from rayvec_workers.errors import RayvecError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}
_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|zip)$", re.IGNORECASE)
_DAMAGE = (
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zstd.ZstdError,
    tarfile.TarError,
    pa.ArrowException,
)
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    # `zstd --long` may ask for a window of up to 2 GiB.
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
}
_READ_BYTES = 4 * 2**20  # requests to an object store should be large


@dataclass(frozen=True)
class Member:
    """A file's plain bytes, or those of one file of an archive."""

    label: str  # for messages
    name: str  # without the compression's suffix
    stream: io.BufferedReader[Any]
    bytes_done: Callable[[], int]  # how far into the file on storage reading has come

    @property
    def head(self) -> bytes:
        return self.stream.peek(512)[:512]


def compression_of(head: bytes) -> str | None:
    return next((kind for kind, magic in _MAGIC.items() if re.match(magic, head)), None)


def _is_tar(head: bytes) -> bool:
    return head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]


def is_packed(head: bytes) -> bool:
    return bool(compression_of(head)) or _is_tar(head)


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
        self.stream, self.label, self.kind, self.count = stream, label, kind, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _damage_explained(self.label, self.kind):
            data = self.stream.read(len(buffer))
            while 0 < len(data) < min(512, len(buffer)) and (
                more := self.stream.read(len(buffer) - len(data))
            ):
                data += more  # so that a peek sees a file's whole head
        self.count += len(data)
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
    """Yields the file's content, or each file of an archive. Read each before asking for the
    next."""
    file.seek(0)
    buffered = io.BufferedReader(file, _READ_BYTES)
    return _members(Member(label, label, buffered, buffered.tell))


def piped_members(pipe: Any, label: str) -> Iterator[Member]:
    whole = _checked(pipe, Member(label, "", pipe, int), "plain")
    if compression_of(whole.head) == "zip":
        raise RayvecError(f"A zip archive cannot be read from {label}. Name the file.")
    return _members(whole)


def _members(whole: Member) -> Iterator[Member]:
    if compression_of(whole.head) == "zip":
        return _zipped(whole)
    plain = _unpacked(whole)
    return _tarred(plain) if _is_tar(plain.head) else iter([plain])


def _checked(stream: Any, like: Member, kind: str) -> Member:
    return replace(like, stream=io.BufferedReader(_Checked(stream, like.label, kind), 2**20))


def _unpacked(member: Member) -> Member:
    member, kind = replace(member, name=_SUFFIX.sub("", member.name)), compression_of(member.head)
    if kind == "gzip":
        return _checked(gzip.GzipFile(fileobj=member.stream), member, kind)
    if kind in _DECOMPRESSORS:
        return _checked(_Streams(member.stream, _DECOMPRESSORS[kind]), member, kind)
    return member


def _inside(archive: Member, name: str, open: Callable[[], Any], kind: str) -> Iterator[Member]:
    """Yields an archive's file, unless it is hidden."""
    parts = [part for part in name.split("/") if part not in ("", ".", "..")]
    if not any(part.startswith(".") or part == "__MACOSX" for part in parts):
        with _damage_explained(archive.label, kind):
            stream = open()
        inner = replace(archive, label=f"{name} in {archive.label}", name="/".join(parts))
        yield _unpacked(_checked(stream, inner, kind))


def _zipped(whole: Member) -> Iterator[Member]:
    with _damage_explained(whole.label, "zip"):
        archive = zipfile.ZipFile(whole.stream)
    for info in sorted(archive.infolist(), key=lambda info: info.filename):
        if not info.is_dir():
            yield from _inside(whole, info.filename, functools.partial(archive.open, info), "zip")


def _tarred(whole: Member) -> Iterator[Member]:
    """Yields a tar's files in its own order. A link counts as an empty file, and so is reported."""
    counted = _Checked(whole.stream, whole.label, "tar")
    with _damage_explained(whole.label, "tar"):
        archive = tarfile.open(fileobj=counted, mode="r|")  # noqa: SIM115 (it holds nothing)
        for info in iter(archive.next, None):
            if not info.isdir():
                content = (
                    functools.partial(archive.extractfile, info) if info.isfile() else io.BytesIO
                )
                yield from _inside(whole, info.name, content, "tar")
        # tarfile takes a damaged header, or none, for the end.
        rest = iter(lambda: counted.read(2**20), b"")
        if (
            any(block and block.strip(b"\0") for block in rest)
            or counted.count < archive.offset + 512
        ):
            raise EOFError("it breaks off between two files")


def suffix_of(name: str) -> str:
    """Returns a file name's suffix in lower case, after taking off that of any compression."""
    return os.path.splitext(_SUFFIX.sub("", name))[1].lower()
