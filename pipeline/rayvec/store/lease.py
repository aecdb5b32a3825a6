"""A lease on a folder, so that two live commands never write to it at once.

The holder rewrites lease.json every few seconds. A newcomer takes over at once if the holder is a
dead process on its own machine; otherwise it watches the file, and takes over if that stays the
same for `EXPIRY_SECONDS` seconds. Clocks that differ between machines do not matter.

Every write is conditional on what was read. So of two commands that start or take over together,
one wins; and a renewal that arrives late cannot undo a takeover.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import psutil

from rayvec.progress import Progress
from rayvec.store.runs import LEASE
from rayvec_workers.errors import (
    WARNER,
    MissingFileError,
    OutageError,
    RayvecError,
    Warner,
)
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort

RENEWAL_SECONDS, EXPIRY_SECONDS = 2.0, 15.0
_MOST_TRIES = 20


def _machine() -> str:
    """Returns a name for this boot of this machine, and its namespace of process ids."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{socket.gethostname()} {psutil.boot_time():.0f}"


def _holder(content: bytes | None) -> dict[str, Any]:
    """Returns what a lease says, which is nothing while its first holder is writing it."""
    with contextlib.suppress(ValueError):
        if isinstance(holder := json.loads(content or b""), dict):
            return holder
    return {}


def _is_dead(holder: dict[str, Any]) -> bool:
    if holder.get("machine") != _machine():
        return False
    try:
        return bool(psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
    except psutil.Error:
        return False


class Lease:
    """One command's hold on a folder."""

    def __init__(self, folder: Location) -> None:
        self.folder, self.path = folder, folder / LEASE
        self.id, self.renewals = uuid.uuid4().hex, 0
        self._lock, self._ended = threading.Lock(), threading.Event()

    def _read(self) -> bytes | None:
        try:
            return bytes(self.path.read())
        except MissingFileError:
            return None

    def _write_over(self, old: bytes | None) -> bool:
        self.renewals += 1
        where = {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
        content = {"id": self.id, "renewals": self.renewals, **where}
        return self.path.swap(old, json.dumps(content).encode())

    def _refusal(self, holder: dict[str, Any]) -> RayvecError:
        return RayvecError(
            f"{self.folder} is in use by another rayvec (process {holder.get('pid')} on "
            f"{holder.get('host')}). Wait for it or stop it, or choose another --output."
        )

    def acquire(self, progress: Progress) -> None:
        """Takes the lease if it is free or its holder is gone, and raises if the holder lives."""
        tries = 0
        while _holder(found := self._read()).get("id") != self.id:
            if (tries := tries + 1) > _MOST_TRIES:
                raise RayvecError(
                    f"Cannot take {self.path}: the storage says both that it is there and that it "
                    "is not. Check that you may read it, or choose another --output."
                )
            if found is not None and not self._has_lapsed(found, progress):
                continue
            if not self._write_over(found):
                time.sleep(0.25)
                if found is not None and self._read() == found:  # its holder froze as it wrote
                    raise self._refusal(_holder(found))

    def _has_lapsed(self, found: bytes, progress: Progress) -> bool:
        """Whether the holder is gone and left its lease behind. Raises if it is alive."""
        if (holder := _holder(found)) and "renewals" not in holder:
            raise RayvecError(
                f"{self.path} is not rayvec's. Move it away, or choose another --output."
            )
        if _is_dead(holder):
            return True
        progress.note(
            f"{self.folder} is leased; watching for up to {EXPIRY_SECONDS:.0f} s to see if its "
            "holder lives"
        )
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.25)
            if (now := self._read()) != found:
                if now is None:
                    return False
                raise self._refusal(_holder(now))
        return True

    def check(self) -> None:
        """Raises if another command has taken over, as it may after this one was suspended."""
        with self._lock:
            self._held()

    def _held(self) -> bytes:
        if (found := self._read()) is None:
            raise RayvecError(
                f"{self.path} is gone: another rayvec has had the folder while this one was "
                "suspended, or the file was removed. Run the same command again."
            )
        if _holder(found).get("id") != self.id:
            raise self._refusal(_holder(found))
        return found

    def renew_until_released(self, warn: Warner) -> None:
        """Renews the lease, and warns of an outage, since workers wait for storage in silence."""
        told = False
        while not self._ended.wait(RENEWAL_SECONDS):
            with best_effort():  # a lost lease or a full disk stops the run by itself
                try:
                    with self._lock:
                        self._write_over(self._held())
                    told = False
                except OutageError as error:
                    if not told:
                        warn(f"{error} Work that needs it waits.")
                    told = True

    def release(self, renewer: threading.Thread) -> None:
        self._ended.set()
        if renewer.is_alive():
            renewer.join()
        with best_effort():
            self.check()
            self.path.remove()


@contextlib.contextmanager
def leased(folder: Location, progress: Progress) -> Iterator[Lease]:
    """Holds a folder's lease. A folder that is made here and left empty is removed."""
    if folder.entry():
        raise RayvecError(f"The output {folder} is a file. Name a folder.")
    if (folder / LEASE).is_link:
        raise RayvecError(f"{folder / LEASE} is a link, and not a lease. Remove it.")
    is_new, lease = not folder.exists(), Lease(folder)
    renewer = threading.Thread(target=lease.renew_until_released, args=[WARNER.get()], daemon=True)
    try:
        lease.acquire(progress)
        renewer.start()
        yield lease
    finally:
        lease.release(renewer)
        with best_effort():
            if is_new:
                folder.remove_if_empty()
