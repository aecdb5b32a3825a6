"""Writing to a mounted file system, so that a file appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Iterator
from typing import BinaryIO

# What a network or FUSE mount answers while its server is away.
OUTAGE_CODES = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTUNREACH}
FULL_CODES = {errno.ENOSPC, errno.EDQUOT}


def is_partial(name: str) -> bool:
    """Whether this is what a killed `create` leaves."""
    return bool(re.fullmatch(r"\.[0-9a-f]{12}\.partial", name))


@contextlib.contextmanager
def create(path: str, durable: bool) -> Iterator[BinaryIO]:
    """Opens a file to write. One that is replaced keeps its permissions.

    A link is replaced too, and the file that it led to stays as it is.
    """
    old = os.stat(path) if os.path.exists(path) else None
    if old and not stat.S_ISREG(old.st_mode):  # a pipe or a device is written to, not replaced
        with open(path, "wb") as file:
            yield file
        return
    folder = os.path.dirname(path)
    partial = os.path.join(folder, f".{uuid.uuid4().hex[:12]}.partial")
    try:
        with open(partial, "wb") as file:
            with contextlib.suppress(OSError):  # some mounts have no locks
                fcntl.flock(file, fcntl.LOCK_EX)  # which tells `remove_abandoned` that it is in use
            if old:
                _inherit(file.fileno(), old)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
        if durable:
            descriptor = os.open(folder, os.O_RDONLY)
            with contextlib.suppress(OSError):  # some network file systems refuse this
                os.fsync(descriptor)
            os.close(descriptor)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def swap(path: str, old: bytes | None, new: bytes) -> bool:
    """Does `Location.swap`."""
    with contextlib.suppress(FileExistsError, FileNotFoundError, BlockingIOError):
        if old is None:
            with open(path, "xb", buffering=0) as file:
                try:
                    file.write(new)
                except OSError:  # a full disk would leave it empty
                    os.unlink(path)
                    raise
            return True
        # NFS locks only what is open for writing.
        with open(path, "r+b" if os.access(path, os.W_OK) else "rb") as found:
            try:
                fcntl.flock(found, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if isinstance(error, BlockingIOError):  # else the mount has no locks
                    raise
            if os.path.samestat(os.fstat(found.fileno()), os.stat(path)) and found.read() == old:
                with create(path, durable=False) as replacement:
                    replacement.write(new)
                return True
    return False


def remove_abandoned(folder: str) -> None:
    """Removes the partial files in a folder whose writers were killed."""
    for name in filter(is_partial, os.listdir(folder) if os.access(folder, os.R_OK) else ()):
        path = os.path.join(folder, name)
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            # A living writer is without its lock for a moment, at the start and at the end.
            for _ in range(2):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)
                time.sleep(0.25)
            os.unlink(path)


def _inherit(descriptor: int, old: os.stat_result) -> None:
    # Only root may give a file away, and some mounts have neither owners nor modes.
    for owner in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, *owner)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def move(source: str, target: str) -> None:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # a link leads to another disk
            raise
        with open(source, "rb") as file, create(target, durable=True) as copy:
            shutil.copyfileobj(file, copy, 2**22)
        os.unlink(source)


def remove(path: str) -> None:
    """Removes a file or folder; of a link, only the link."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        os.unlink(path)
