"""Checkpoints. Each has a folder of its own, which its manifest, written last, makes whole."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import uuid
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rayvec.manifests import read_manifest, write_manifest
from rayvec.training.state import State
from rayvec_workers.errors import DamagedCheckpointError, DamagedFileError, RayvecError
from rayvec_workers.saved_rows import SavedRows
from rayvec_workers.storage import Location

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
    root: Location
    check_lease: Callable[[], None] = lambda: None

    def latest(self) -> Checkpoint | None:
        for folder in reversed(self.root.children() if self.root.is_folder() else []):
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
        """Older checkpoints go only once this one is whole; a failure leaves them be."""
        self.check_lease()
        folder = self.root / f"{state.round:09}-{uuid.uuid4().hex[:8]}"
        try:
            saved = write_rows(folder)
            for file in saved:
                (folder / file.name).confirm()
            files = [dataclasses.asdict(file) for file in saved]
            content = {"state": dataclasses.asdict(state), "files": files}
            self.check_lease()
            write_manifest(folder / MANIFEST, "checkpoint", content | {"crc32": _checksum(content)})
        except Exception:
            with contextlib.suppress(RayvecError):
                folder.remove()
            raise
        for other in self.root.children():
            if other != folder:
                with contextlib.suppress(RayvecError):  # the next checkpoint tries again
                    (other / MANIFEST).remove()
                    other.remove()
