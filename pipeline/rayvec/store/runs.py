"""A finished run on storage: run.json, and the files that it lists."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from rayvec.store.manifests import (
    check_files,
    checked_name,
    fields_of,
    read_manifest,
    seals_of,
    write_manifest,
)
from rayvec.store.ranking import Ranking
from rayvec.store.specs import RunSpec
from rayvec_workers.errors import DamagedFileError, RayvecError
from rayvec_workers.storage.location import Location

MANIFEST, REPORT, PAGE, PHRASES = "run.json", "report.json", "report.html", "phrases.jsonl"
TABLE_FOLDERS = ("vectors", "output_vectors", "subwords", "attributes", "output_attributes")
SUBWORDS, ATTRIBUTES, OUTPUT_ATTRIBUTES = 2, 3, 4  # only a run with features has these
SEEN, REMAINDERS = "seen.u64", "remainders.f32"  # what only a refresh of the run reads
USER_ITEMS = "user_items.i64"  # of a two-sided graph
EXTRAS = (PHRASES, SEEN, REMAINDERS, USER_ITEMS)
PART = r"part-\d+\.parquet"
WORK, STAGED, LEASE = "work", "staged", "lease.json"


@dataclass(frozen=True)
class Run:
    """A finished run, as its manifest describes it."""

    folder: Location
    spec: RunSpec
    id: str  # tells this run from another in the same folder
    words: int
    parts: list[list[str]]  # by table: its files' names, in order
    ranking: Ranking | None = None  # if one was fitted
    listed: int = 0  # tokens after the words, which only --attributes knows
    seals: dict[str, str] | None = None  # of its files, by name; before version 4 there are none

    @classmethod
    def open(cls, folder: Location) -> Run:
        if not (folder / MANIFEST).exists():
            if (folder / WORK).is_folder() and (folder / WORK).children():
                raise RayvecError(
                    f"The run in {folder} is not finished. Run its `rayvec train` command again."
                )
            raise RayvecError(f"{folder} holds no run (no {MANIFEST}). Name a run's folder.")
        content = read_manifest(folder / MANIFEST, "run")
        with fields_of(folder / MANIFEST):
            content["ranking"] = Ranking.from_json(content.get("ranking"))
            parts = content["parts"] = [
                [checked_name(name, PART) for name in names] for names in content["parts"]
            ]
            if not 2 <= len(parts) <= len(TABLE_FOLDERS):
                raise ValueError(f"it lists {len(parts)} tables")
            return cls(folder, RunSpec.from_json(content.pop("recipe")), **content)

    def save(self) -> None:
        content: dict[str, object] = {"recipe": self.spec.to_json(), "id": self.id}
        content |= {"words": self.words, "parts": self.parts}
        if self.ranking:
            content["ranking"] = self.ranking.to_json()
        if self.listed:
            content["listed"] = self.listed
        extras = [name for name in EXTRAS if (self.folder / name).exists()]
        content["seals"] = seals_of(self.folder, [*self.table_names, *extras])
        write_manifest(self.folder / MANIFEST, "run", content)

    @property
    def table_names(self) -> list[str]:
        """The tables' files, relative to the folder."""
        tables = zip(TABLE_FOLDERS, self.parts, strict=False)
        return [f"{table}/{name}" for table, names in tables for name in names]

    @property
    def extras(self) -> list[str]:
        """Those of `EXTRAS` that the run has. A file of such a name may also be the user's."""
        if self.seals is not None:
            return [name for name in EXTRAS if name in self.seals]
        # A continued model has phrases only if the old one had.
        head = (self.folder / PHRASES).head(12) if self.spec.refresh.init_from else b""
        return [PHRASES] if self.spec.input.phrases or head == b'{"phrase": "' else []

    def check(self) -> None:
        """Refuses a run that lacks a file, or has another's."""
        check_files(self.folder, [*self.table_names, *self.extras], self.seals)
        ranking = self.ranking
        numbers = [*ranking.weights, ranking.fade, ranking.listed or 0] if ranking else []
        if not all(map(math.isfinite, numbers)):
            raise DamagedFileError.at(self.folder / MANIFEST, "its ranking holds a NaN or infinity")

    def files(self, table: int) -> list[Location]:
        names = self.parts[table] if table < len(self.parts) else []
        return [self.folder / TABLE_FOLDERS[table] / name for name in names]

    def extra(self, name: str) -> Location | None:
        """Returns the path of one of `EXTRAS`, if the run has that file."""
        if name not in self.extras:
            return None
        self.check_unchanged()
        return self.folder / name

    def report(self) -> dict[str, Any] | None:
        content = file.read_json() if (file := self.folder / REPORT).exists() else None
        self.check_unchanged()
        return content

    def check_unchanged(self) -> None:
        """Refuses to go on reading if another run has since taken this one's folder."""
        if Run.open(self.folder).id != self.id:
            raise RayvecError(f"{self.folder} has changed since it was loaded. Load it again.")
