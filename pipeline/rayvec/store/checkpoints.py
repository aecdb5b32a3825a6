"""Checkpoints. Each has a folder of its own, which its manifest, written last, makes whole."""

from __future__ import annotations

import dataclasses
import json
import re
import uuid
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rayvec.store.manifests import read_manifest, write_manifest
from rayvec.store.state import State
from rayvec_workers.errors import DamagedCheckpointError, DamagedFileError, DiskFullError
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort, retry
from rayvec_workers.storage.saved_rows import SavedRows

MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Location
    state: State
    files: list[SavedRows]


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


@dataclass(frozen=True)
class Checkpoints:
    """A run's folder of checkpoints."""

    root: Location
    check_lease: Callable[[], None] = lambda: None

    def _folders(self) -> list[Location]:
        return [
            child
            for child in self.root.children()
            if re.fullmatch(r"\d{9}-[0-9a-f]{8}", child.name)
        ]

    def latest(self) -> Checkpoint | None:
        for folder in reversed(self._folders()):
            if (path := folder / MANIFEST).exists():
                try:
                    content = read_manifest(path, "checkpoint")
                except DamagedFileError as error:
                    raise DamagedCheckpointError.at(path, "it is not valid JSON") from error
                if content.pop("crc32", None) != _checksum(content):
                    raise DamagedCheckpointError.at(path, "its checksum is wrong")
                files = [SavedRows(**file) for file in content["files"]]
                return Checkpoint(folder, State.from_json(content["state"]), files)
        return None

    def save(self, state: State, write_rows: Callable[[Location], Sequence[SavedRows]]) -> None:
        """Writes a checkpoint, and removes the older ones only once it is whole."""
        folder = retry(DiskFullError, lambda: self._write(state, write_rows))
        with best_effort():  # the next checkpoint tries again
            for other in self._folders():
                if other != folder:
                    _remove(other)

    def _write(
        self, state: State, write_rows: Callable[[Location], Sequence[SavedRows]]
    ) -> Location:
        self.check_lease()
        for leftover in self._folders():  # they take room that this one may need
            if not (leftover / MANIFEST).exists():
                with best_effort():
                    leftover.remove()
        folder = self.root / f"{state.round:09}-{uuid.uuid4().hex[:8]}"
        try:
            saved = write_rows(folder.make_folder())
            for file in saved:
                (folder / file.name).confirm()
            files = [dataclasses.asdict(file) for file in saved]
            content = {"state": dataclasses.asdict(state), "files": files}
            self.check_lease()
            write_manifest(folder / MANIFEST, "checkpoint", content | {"crc32": _checksum(content)})
        except Exception:
            with best_effort():
                _remove(folder)
            raise
        return folder

    def clear(self) -> None:
        for folder in self._folders():
            _remove(folder)
        self.root.remove_if_empty()


def _remove(folder: Location) -> None:
    (folder / MANIFEST).remove()  # first, so that what is left is never taken for a checkpoint
    folder.remove()
