"""A lease on a folder, so that two live commands never write to it at once.

The holder rewrites lease.json every few seconds. A newcomer takes over at once if the holder is a
dead process on its own machine; otherwise it watches the file, and takes over if that stays the
same for `EXPIRY_SECONDS` seconds. Clocks that differ between machines do not matter.

Arrow cannot create an object only if it is absent. So on an object store, two commands that start
in the same instant are told apart only at the next renewal.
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
    DamagedFileError,
    MissingFileError,
    OutageError,
    RayvecError,
    Warner,
)
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort

RENEWAL_SECONDS, EXPIRY_SECONDS = 2.0, 15.0


def _machine() -> str:
    """Returns a name for this boot of this machine, and its namespace of process ids."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{socket.gethostname()} {psutil.boot_time():.0f}"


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

    def _holder(self) -> dict[str, Any] | None:
        try:
            return self.path.read_json()
        except MissingFileError:
            return None
        except DamagedFileError:  # its holder may be writing it
            return {}

    def _content(self) -> dict[str, Any]:
        self.renewals += 1
        where = {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
        return {"id": self.id, "renewals": self.renewals, **where}

    def _refusal(self, holder: dict[str, Any]) -> RayvecError:
        return RayvecError(
            f"{self.folder} is in use by another rayvec (process {holder.get('pid')} on "
            f"{holder.get('host')}). Wait for it or stop it, or choose another --output."
        )

    def _create(self) -> bool:
        """Takes a free lease; False if another command was faster."""
        self.folder.make_folder()
        if self.path.is_local:
            try:
                with open(self.path.uri, "x") as file:
                    json.dump(self._content(), file)
                return True
            except FileExistsError:
                return False
            except OSError:  # the write below raises a clearer error
                with best_effort():
                    self.path.remove()  # a full disk leaves an empty file
        self.path.write_json(self._content(), durable=False)
        return True

    def acquire(self, progress: Progress) -> None:
        """Takes the lease if it is free or its holder is gone, and raises if the holder lives."""
        while (holder := self._holder()) is not None or not self._create():
            if holder is not None and self._has_lapsed(holder, progress):
                self.path.write_json(self._content(), durable=False)
                time.sleep(0.2)  # of two that take over together, the later one wins
                break
        self.check()

    def _has_lapsed(self, holder: dict[str, Any], progress: Progress) -> bool:
        """Whether the holder is gone and left its lease behind. Raises if it is alive."""
        if holder and "renewals" not in holder:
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
            if (now := self._holder()) != holder:
                if now is None:
                    return False
                raise self._refusal(now)
        return True

    def check(self) -> None:
        """Raises if another command has taken over, as it may after this one was suspended."""
        with self._lock:
            holder = self._holder()
        if holder is None:
            raise RayvecError(
                f"{self.path} is gone: another rayvec has had the folder while this one was "
                "suspended, or the file was removed. Run the same command again."
            )
        if holder.get("id") != self.id:
            raise self._refusal(holder)

    def renew_until_released(self, warn: Warner) -> None:
        """Renews the lease, and warns of an outage, since workers wait for storage in silence."""
        told = False
        while not self._ended.wait(RENEWAL_SECONDS):
            with best_effort():  # a lost lease or a full disk stops the run by itself
                try:
                    began = time.monotonic()
                    self.check()
                    with self._lock:
                        if time.monotonic() - began < EXPIRY_SECONDS / 2:  # else the check is stale
                            self.path.write_json(self._content(), durable=False)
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
