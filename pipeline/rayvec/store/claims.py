"""Which runs use a folder that lies outside them.

A copy of an unfinished run names the same outside folders as the original, so a run's own files
cannot say whether it may remove them. Each run therefore leaves its name in such a folder.
"""

from __future__ import annotations

import hashlib

from rayvec.store.manifests import fields_of, read_manifest, write_manifest
from rayvec_workers.storage.location import Location


def _path(folder: Location, run: Location) -> Location:
    return folder / f"used-by-{hashlib.sha256(run.real.uri.encode()).hexdigest()[:16]}.json"


def claim(folder: Location, run: Location) -> None:
    if not _path(folder, run).exists():
        write_manifest(_path(folder, run), "claim", {"run": run.real.uri})


def withdraw(folder: Location, run: Location) -> None:
    _path(folder, run).remove()


def claimants(folder: Location) -> list[Location]:
    """The runs' folders, as they were named then. Some may have moved or finished since."""
    found = []
    for path in folder.children():
        if path.name.startswith("used-by-"):
            with fields_of(path):
                found.append(Location(read_manifest(path, "claim")["run"]))
    return found
