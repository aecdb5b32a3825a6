"""Files and folders, local or on object storage, behind one small class."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.fs as pafs

from rayvec_workers.errors import DamagedFileError, RayvecError

_URI = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://([^/]*)(.*)", re.DOTALL)


@functools.cache
def _bucket(scheme: str, bucket: str) -> tuple[pafs.FileSystem, str]:
    # from_uri honours AWS_ENDPOINT_URL. It gets the bucket alone, so that names stay literal.
    try:
        filesystem, root = pafs.FileSystem.from_uri(f"{scheme}://{bucket}")
    except (pa.ArrowException, OSError) as error:
        raise RayvecError(
            f"Cannot open {scheme}://{bucket}: {error}. Check the address and your credentials."
        ) from error
    return filesystem, root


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
        if isinstance(path, Location):
            return path
        text = os.fspath(path).removeprefix("file://")
        if re.search("[\ud800-\udfff]", text):
            raise RayvecError(f"The name {os.fsencode(text)!r} is not UTF-8. Rename that file.")
        if _URI.match(text):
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
    def name(self) -> str:
        return posixpath.basename(self.uri)

    @property
    def parent(self) -> Location:
        return Location(posixpath.dirname(self.uri))

    def holds(self, other: Location) -> bool:
        return other == self or other.uri.startswith(self.uri.rstrip("/") + "/")

    def _resolve(self) -> tuple[pafs.FileSystem, str]:
        match = _URI.match(self.uri)
        if match is None:
            return pafs.LocalFileSystem(), self.uri
        filesystem, root = _bucket(match[1], match[2])
        return filesystem, root.rstrip("/") + match[3]

    @contextlib.contextmanager
    def _explained(self, verb: str, cure: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else str(error)
            raise RayvecError(f"Cannot {verb} {self}: {reason}. {cure}") from error

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return self._explained("read", "Check that it exists and that every node may read it.")

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return self._explained("write", "Make room there, or choose a place that you may write to.")

    def _info(self) -> pafs.FileInfo:
        filesystem, path = self._resolve()
        with self._reading():
            return filesystem.get_file_info(path)

    def exists(self) -> bool:
        return bool(self._info().type != pafs.FileType.NotFound)

    def is_folder(self) -> bool:
        return bool(self._info().type == pafs.FileType.Directory)

    def entry(self) -> Entry | None:
        """This file's size and time, or None if it is not a file."""
        info = self._info()
        return Entry(self, info.size, info.mtime_ns or 0) if info.is_file else None

    def _list(self, recursive: bool) -> Iterator[tuple[Location, pafs.FileInfo]]:
        filesystem, path = self._resolve()
        selector = pafs.FileSelector(path, recursive=recursive, allow_not_found=True)
        with self._reading():
            infos = filesystem.get_file_info(selector)
        try:
            infos.sort(key=lambda info: info.path)
        except UnicodeDecodeError as error:
            raise RayvecError(
                f"The name {error.object!r} is not UTF-8. Rename that file."
            ) from error
        for info in infos:
            yield self / info.path[len(path) :].lstrip("/"), info

    def children(self) -> list[Location]:
        return [child for child, _ in self._list(recursive=False)]

    def files(self) -> list[Entry]:
        """Every file below this folder, in name order."""
        found = self._list(recursive=True)
        return [Entry(path, info.size, info.mtime_ns or 0) for path, info in found if info.is_file]

    def broken_links(self) -> list[Location]:
        """Those below this folder. A listing passes over them."""
        walk = os.walk(self.uri) if self.is_local else ()
        paths = (os.path.join(folder, name) for folder, _, names in walk for name in names)
        return [Location(path) for path in paths if not os.path.exists(path)]

    @contextlib.contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """Opens for random access. Nothing is decompressed."""
        filesystem, path = self._resolve()
        with self._reading(), filesystem.open_input_file(path) as file:
            yield file

    def read(self) -> pa.Buffer:
        with self.open() as file:
            return file.read_buffer()

    def read_json(self) -> dict[str, Any]:
        try:
            value = json.loads(self.read().to_pybytes())
            if not isinstance(value, dict):
                raise ValueError("it holds no JSON object")
        except ValueError as error:
            raise DamagedFileError.at(self, error) from error
        return value

    def confirm(self) -> None:
        """For a file that another process has just written."""
        if not self.exists():
            raise RayvecError(
                f"A worker wrote {self}, but it is not there: that worker's node does not share "
                "this folder. Put --output on storage that all nodes share."
            )

    def make_folder(self) -> None:
        if self.is_local:
            with self._writing():
                os.makedirs(self.uri, exist_ok=True)

    @contextlib.contextmanager
    def create(self, durable: bool = True) -> Iterator[BinaryIO]:
        """Writes a file that appears whole or not at all. `durable` also waits for the disk.

        An object store commits whatever a failed stream held, so there the object is removed on
        failure. To replace an object that matters, write another name and move it.
        """
        self.parent.make_folder()
        with self._writing():
            if self.is_local:
                yield from self._create_local(durable)
                return
            filesystem, path = self._resolve()
            try:
                with filesystem.open_output_stream(path, compression=None) as stream:
                    yield stream
            except BaseException:
                with contextlib.suppress(OSError):
                    filesystem.delete_file(path)
                raise

    def _create_local(self, durable: bool) -> Iterator[BinaryIO]:
        partial = self.parent / f".{uuid.uuid4().hex[:12]}.partial"
        try:
            with open(partial.uri, "wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(partial.uri, self.uri)
            if durable:
                folder = os.open(self.parent.uri, os.O_RDONLY)
                with contextlib.suppress(OSError):  # some network file systems refuse this
                    os.fsync(folder)
                os.close(folder)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial.uri)

    def write_json(self, value: Any, durable: bool = True) -> None:
        data = json.dumps(value, indent=1, allow_nan=False).encode() + b"\n"
        with self.create(durable) as file:
            file.write(data)

    def move_to(self, target: Location) -> None:
        """Moves a file within one file system, replacing the target."""
        filesystem, path = self._resolve()
        target.parent.make_folder()
        with target._writing():
            filesystem.move(path, target._resolve()[1])

    def remove(self) -> None:
        """Removes this file or folder, if it is there."""
        filesystem, path = self._resolve()
        with self._writing(), contextlib.suppress(FileNotFoundError):
            if not self.is_folder():
                filesystem.delete_file(path)
            elif self.is_local:
                shutil.rmtree(path)
            else:
                filesystem.delete_dir(path)
