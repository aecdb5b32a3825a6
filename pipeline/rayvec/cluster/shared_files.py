"""Whether the nodes see the files that the driver sees: not just some file of the same name."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Sequence

from rayvec.progress import size
from rayvec.runtime import Node, Runtime
from rayvec_workers.errors import OutageError, RayvecError, warn
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import retry

_OBJECTS = 32  # so many are looked at on an object store, which all nodes share if they reach it
_QUICKLY_READ = 10**9  # bytes
_CURE = (
    "Put the input, --output and --work-dir on storage that all nodes share: "
    "a mounted file system, s3:// or gs://."
)

Stamp = tuple[int, ...] | None  # the size, and then times; None if there is no such file


def _stamp(file: Location) -> Stamp:
    """A copy may be given the old time of its last change, but not that of its inode."""
    if file.is_local:
        with contextlib.suppress(OSError):
            status = os.stat(file.uri)
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    entry = file.entry()
    return (entry.size, entry.modified_ns) if entry else None


def stamps_of(files: Sequence[Location]) -> list[Stamp]:
    return list(map(_stamp, files))


def _digest(file: Location) -> bytes:
    def read() -> bytes:
        digest = hashlib.sha256()
        with file.open() as opened:
            while block := opened.read(2**23):
                digest.update(block)
        return digest.digest()

    return retry(OutageError, read)


def digests_of(files: Sequence[Location]) -> list[bytes]:
    return list(map(_digest, files))


class SharedFiles:
    """Files that every node must read alike, and `marks`, which need only be there.

    Where a node's file has the driver's size and times, it is the same file. Otherwise it may be a
    copy, and then both are read in full.
    """

    def __init__(self, files: Sequence[Location], marks: Sequence[Location]) -> None:
        objects = {file.parent: file for file in files if not file.is_local}
        self.files = [*(file for file in files if file.is_local), *[*objects.values()][:_OBJECTS]]
        self.marks, self._own_digest = list(marks), functools.cache(_digest)

    @functools.cached_property
    def _own_stamps(self) -> list[Stamp]:
        return stamps_of(self.files)

    def check(self, runtime: Runtime, nodes: Sequence[Node]) -> None:
        if runtime.is_local:
            return
        names, looked_for = {node.id: node.name for node in nodes}, [*self.files, *self.marks]
        copies: dict[tuple[Location, ...], list[str]] = {}  # the nodes that have these
        for node, stamps in runtime.on_nodes(stamps_of, list(names), looked_for).items():
            if None in stamps:
                unseen = looked_for[stamps.index(None)]
                raise RayvecError(f"The node {names[node]} cannot see {unseen}. {_CURE}")
            others = []
            for file, own, found in zip(self.files, self._own_stamps, stamps, strict=False):
                if own and found and own[0] != found[0]:
                    raise _another_file(names[node], file)
                others += [file] * (own != found)
            if others:
                copies.setdefault(tuple(others), []).append(node)
        for files, holders in copies.items():
            sizes = dict(zip(self.files, self._own_stamps, strict=True))
            if (total := sum((sizes[file] or (0,))[0] for file in files)) > _QUICKLY_READ:
                warn(
                    f"The node {names[holders[0]]} seems to have its own copy of {files[0]}. "
                    f"{size(total)} are read in full, to compare them with the driver's."
                )
            for node, digests in runtime.on_nodes(digests_of, holders, files).items():
                for file, digest in zip(files, digests, strict=True):
                    if digest != self._own_digest(file):
                        raise _another_file(names[node], file)


def _another_file(node: str, file: Location) -> RayvecError:
    return RayvecError(
        f"On the node {node}, {file} has other content than on the driver's. {_CURE}"
    )
