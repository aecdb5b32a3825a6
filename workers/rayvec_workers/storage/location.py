"""Files and folders, local or on object storage, behind one class that waits out an outage."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import posixpath
import re
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar, cast

import pyarrow as pa
import pyarrow.fs as pafs

from rayvec_workers.errors import (
    DamagedFileError,
    DiskFullError,
    MissingFileError,
    OutageError,
    RayvecError,
    UnwritableError,
)
from rayvec_workers.storage import local_files
from rayvec_workers.storage.object_stores import Bucket, Download, Upload, bucket
from rayvec_workers.storage.retries import retry

Result = TypeVar("Result")

_URI = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://([^/]*)(.*)", re.DOTALL)
_PARTS = 8  # as many as Arrow has threads to send them


@dataclass(frozen=True)
class Entry:
    """A file, as a listing shows it."""

    path: Location
    size: int
    modified_ns: int


@dataclass(frozen=True, order=True)
class Location:
    """An absolute local path or a URI. It means the same in every process."""

    uri: str

    @classmethod
    def of(cls, path: str | os.PathLike[str] | Location) -> Location:
        """Returns the location of a path or URI that a user gave."""
        if isinstance(path, Location):
            return path
        text = os.fspath(path).removeprefix("file://")
        if re.search("[\ud800-\udfff]", text):
            raise RayvecError(f"The name {os.fsencode(text)!r} is not UTF-8. Rename that file.")
        if match := _URI.match(text):
            bucket(match[1], match[2]).named_by_user = True
            return cls(text.rstrip("/"))
        return cls(os.path.abspath(os.path.expanduser(text)))

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> Location:
        return Location(posixpath.join(self.uri, name))

    @property
    def is_local(self) -> bool:
        return self.uri.startswith("/")

    @property
    def is_replaced_whole(self) -> bool:
        """Whether a failed `write_with` leaves the older file as it was."""
        return self.is_local or self.uri.startswith("s3://")

    @property
    def name(self) -> str:
        return posixpath.basename(self.uri)

    @property
    def parent(self) -> Location:
        """The folder above. The root, or a bucket, is its own."""
        match = _URI.match(self.uri)
        return self if match and not match[3] else Location(posixpath.dirname(self.uri))

    @property
    def real(self) -> Location:
        """This location, with every link followed."""
        if self.is_local:
            return Location(os.path.realpath(self.uri))
        return Location(re.sub("^gcs://", "gs://", self.uri))

    def is_same(self, other: Location) -> bool:
        """Whether both name one place, perhaps by way of a link or a second mount."""
        with contextlib.suppress(OSError):
            if self.is_local and other.is_local:
                return os.path.samefile(self.uri, other.uri)
        return self.real == other.real

    def holds(self, other: Location) -> bool:
        """Whether `other` is this place or lies below it, under whatever name."""
        path = other.real
        while not self.is_same(path):
            if path == (path := path.parent):
                return False
        return True

    @property
    def _bucket(self) -> Bucket | None:
        match = _URI.match(self.uri)
        return bucket(match[1], match[2]) if match else None

    def _resolve(self) -> tuple[pafs.FileSystem, str]:
        match = _URI.match(self.uri)
        if match is None:
            return pafs.LocalFileSystem(), self.uri
        filesystem, root = bucket(match[1], match[2]).opened
        return filesystem, root + match[3] if root else match[3][
            1:
        ]  # Azure's container may be there

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        store = self._bucket
        try:
            yield
        except OSError as error:
            is_coded = error.errno and (not store or isinstance(error, FileNotFoundError))
            reason = os.strerror(error.errno or 0) if is_coded else str(error).rstrip(". ")
            problem = f"Cannot {verb} {self}: {reason}."
            if store.is_outage(error) if store else error.errno in local_files.OUTAGE_CODES:
                raise OutageError(f"{problem} The storage is failing.") from error
            if verb == "read":
                missing = isinstance(error, FileNotFoundError | NotADirectoryError)
                raise (MissingFileError if missing else RayvecError)(
                    f"{problem} Check that it exists and that every node may read it."
                ) from error
            if error.errno in local_files.FULL_CODES:
                raise DiskFullError(f"{problem} Make room there.") from error
            raise UnwritableError(f"{problem} Choose a place that you may write to.") from error
        if store:
            store.has_answered = True

    def retried(self, verb: str, operation: Callable[[pafs.FileSystem, str], Result]) -> Result:
        def attempt() -> Result:
            with self._explained(verb):
                return operation(*self._resolve())

        return retry(OutageError, attempt)

    def _info(self) -> pafs.FileInfo:
        return self.retried("read", lambda filesystem, path: filesystem.get_file_info(path))

    def exists(self) -> bool:
        return bool(self._info().type != pafs.FileType.NotFound)

    def is_folder(self) -> bool:
        return bool(self._info().type == pafs.FileType.Directory)

    def entry(self) -> Entry | None:
        """Returns this file's size and time, or None if it is not a file."""
        info = self._info()
        return Entry(self, info.size, info.mtime_ns or 0) if info.is_file else None

    def _list(self, recursive: bool) -> list[tuple[str, pafs.FileInfo]]:
        """Returns what lies below this folder, by relative name."""

        def listing(filesystem: pafs.FileSystem, path: str) -> list[tuple[str, pafs.FileInfo]]:
            selector = pafs.FileSelector(path, recursive=recursive, allow_not_found=True)
            infos = sorted(filesystem.get_file_info(selector), key=lambda info: info.path)
            return [(info.path[len(path) :].strip("/"), info) for info in infos]

        try:
            return [(name, info) for name, info in self.retried("read", listing) if name]
        except UnicodeDecodeError as error:
            raise RayvecError(
                f"The name {error.object!r} is not UTF-8. Rename that file."
            ) from error

    def children(self) -> list[Location]:
        """Returns the files and folders in this folder, in name order; none if it is not there."""
        found = self._list(recursive=bool(self._bucket and not self._bucket.lists_folders))
        return [self / name for name in sorted({name.partition("/")[0] for name, _ in found})]

    def files(self) -> list[Entry]:
        """Returns every file below this folder, in name order."""
        return [
            Entry(self / name, info.size, info.mtime_ns or 0)
            for name, info in self._list(recursive=True)
            if info.is_file
        ]

    def broken_links(self) -> list[Location]:
        """Returns the links to nothing below this folder. A listing passes over them."""
        walk = os.walk(self.uri) if self.is_local else ()
        paths = (os.path.join(folder, name) for folder, _, names in walk for name in names)
        return [Location(path) for path in paths if not os.path.exists(path)]

    @property
    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.uri)

    def folder_links(self) -> list[Location]:
        """Returns this place if it is a link to a folder; otherwise all such links below it."""
        if self.is_link or not self.is_local:
            return [self] if self.is_link and self.is_folder() else []
        paths = (os.path.join(top, name) for top, names, _ in os.walk(self.uri) for name in names)
        return [Location(path) for path in paths if os.path.islink(path)]

    def free_bytes(self) -> int | None:
        """Returns the room in this folder, or None where the storage does not say."""
        with contextlib.suppress(OSError):
            if self.is_local and (usage := shutil.disk_usage(self.uri)).total:
                return usage.free
        return None

    def _open(self) -> pa.NativeFile:
        return self.retried("read", self._opened)

    def _opened(self, filesystem: pafs.FileSystem, path: str) -> pa.NativeFile:
        file = filesystem.open_input_file(path)
        if file.closed:  # Arrow's only sign that GCS refused the download
            raise OutageError(f"Cannot read {self}: the download did not start.")
        return file

    def _read_at(self, file: pa.NativeFile, count: int, offset: int) -> bytes:
        return self.retried("read", lambda *_: file.read_at(count, offset))

    @contextlib.contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """Opens for random access. Nothing is decompressed."""
        with self._explained("read"), self._open() as file:
            if self.is_local:
                yield file
            else:
                download = Download(file.size(), functools.partial(self._read_at, file))
                yield pa.PythonFile(download, "r")

    def read(self) -> pa.Buffer:
        def whole(filesystem: pafs.FileSystem, path: str) -> pa.Buffer:
            with self._opened(filesystem, path) as file:
                return file.read_buffer()

        return self.retried("read", whole)

    def read_range(self, start: int, stop: int) -> bytes:
        """Returns part of a file whose name is never used for other content."""
        if start == stop:
            return b""
        if self._bucket and self._bucket.has_light_handles:
            return self._read_at(_kept_open(self), stop - start, start)
        with self._open() as file:
            return self._read_at(file, stop - start, start)

    def head(self, count: int) -> bytes:
        """Returns the first bytes; none if this is not a file."""
        if not self.entry():
            return b""
        with self.open() as file:
            return bytes(file.read(count))

    def read_json(self) -> dict[str, Any]:
        try:
            value = json.loads(self.read().to_pybytes())
            if not isinstance(value, dict):
                raise ValueError("it holds no JSON object")
        except ValueError as error:
            raise DamagedFileError.at(self, error) from error
        return value

    def confirm(self) -> None:
        """Checks that a file which another process has just written is there."""
        if not self.exists():
            raise RayvecError(
                f"A worker wrote {self}, but it is not there: that worker's node does not share "
                "this folder. Put --output on storage that all nodes share."
            )

    def make_folder(self) -> Location:
        """Makes this folder. The driver does so before a worker writes there, as NFS remembers a
        failed look-up for up to a minute, and so would hide a folder that a worker made."""
        if self.is_local:
            self.retried("write", lambda _, path: os.makedirs(path, exist_ok=True))
        return self

    def write_with(
        self, fill: Callable[[BinaryIO], Result], durable: bool = True, parts: int = _PARTS
    ) -> Result:
        """Writes a file that appears whole or not at all. `durable` also waits for the disk.

        After an outage `fill` is called again. GCS and Azure commit whatever a failed stream
        held, so there the object is removed on failure: to replace one that matters, use `write`,
        or write another name and move it. A store is sent `parts` of 10 MiB at a time.
        """

        def attempt(filesystem: pafs.FileSystem, path: str) -> Result:
            if self.is_local:
                with local_files.create(path, durable) as file:
                    return fill(file)
            if s3 := self._bucket and self._bucket.s3:
                return s3.upload(path, fill, parts)
            try:
                return _upload(filesystem, path, fill, parts)
            except BaseException:
                with contextlib.suppress(OSError):
                    filesystem.delete_file(path)
                raise

        self.parent.make_folder()
        return self.retried("write", attempt)

    def write(self, data: Any, durable: bool = True) -> None:
        """Writes bytes. If that fails, an older file stays as it was."""

        def attempt(filesystem: pafs.FileSystem, path: str) -> None:
            with ThreadPoolExecutor(1) as thread:  # where Ctrl-C cannot cut the object short
                thread.submit(_upload, filesystem, path, lambda file: file.write(data)).result()

        if self.is_replaced_whole:
            self.write_with(lambda file: file.write(data), durable)
        else:
            self.retried("write", attempt)

    def swap(self, old: bytes | None, new: bytes) -> bool:
        """Writes a small file only if it holds `old`; or with None, only if it is not there. Of
        several that try at once, one succeeds. After an outage it may say no to its own write."""

        def attempt(filesystem: pafs.FileSystem, path: str) -> bool:
            if not self._bucket:
                return local_files.swap(path, old, new)
            if self._bucket.client:
                return self._bucket.client.swap(path, old, new)
            # Arrow's other file systems, such as HDFS, cannot do both in one step.
            if is_as_expected := old == (self.read().to_pybytes() if self.exists() else None):
                self.write(new)
            return bool(is_as_expected)

        self.parent.make_folder()
        return self.retried("write", attempt)

    def write_json(self, value: Any, durable: bool = True) -> None:
        self.write(json.dumps(value, indent=1, allow_nan=False).encode() + b"\n", durable)

    def move_to(self, target: Location) -> None:
        """Moves a file within one bucket, or between local folders, replacing the target."""
        attempts = 0

        def attempt(filesystem: pafs.FileSystem, path: str) -> None:
            nonlocal attempts
            attempts, source = attempts + 1, self._resolve()[1]
            if attempts > 1 and not filesystem.get_file_info(source).is_file:
                return  # it was moved, and only the answer was lost
            if self.is_local:
                return local_files.move(source, path)
            filesystem.copy_file(source, path)  # Azure's flat namespace has no move
            filesystem.delete_file(source)

        target.parent.make_folder()
        target.retried("write", attempt)

    def remove(self) -> None:
        """Removes this file, link or folder, if it is there."""

        def attempt(filesystem: pafs.FileSystem, path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                if self.is_local:
                    local_files.remove(path)
                elif (info := filesystem.get_file_info(path)).is_file:
                    filesystem.delete_file(path)
                else:
                    if s3 := self._bucket and self._bucket.s3:
                        s3.abort_uploads(path)
                    if info.type == pafs.FileType.Directory:
                        filesystem.delete_dir(path)

        self.retried("write", attempt)

    def remove_if_empty(self) -> None:
        """Removes a folder that holds nothing. A link to one, or a mount point, stays."""
        if self.is_local:
            with contextlib.suppress(OSError):
                os.rmdir(self.uri)
        elif not self.children() and self.is_folder():
            self.remove()


def _upload(
    filesystem: pafs.FileSystem, path: str, fill: Callable[[BinaryIO], Result], parts: int = _PARTS
) -> Result:
    with filesystem.open_output_stream(path, compression=None) as stream:
        return fill(cast(BinaryIO, Upload(stream, parts)))


@functools.lru_cache(2**17)
def _kept_open(path: Location) -> pa.NativeFile:
    """Keeps a file open, since Arrow asks for an object's size whenever it opens one."""
    return path._open()
