"""A finished run on storage: run.json, report.json, vectors/, output_vectors/, phrases.jsonl."""

from __future__ import annotations

from dataclasses import dataclass

from rayvec.store.manifests import fields_of, read_manifest, write_manifest
from rayvec.store.ranking import Ranking
from rayvec.store.specs import RunSpec, version_for
from rayvec_workers.errors import RayvecError
from rayvec_workers.storage.location import Location

MANIFEST, REPORT, PAGE, PHRASES = "run.json", "report.json", "report.html", "phrases.jsonl"
TABLE_FOLDERS = ("vectors", "output_vectors", "subwords", "attributes", "output_attributes")
SUBWORDS, ATTRIBUTES, OUTPUT_ATTRIBUTES = 2, 3, 4  # only a run with features has these
WORK, STAGED, LEASE = "work", "staged", "lease.json"


@dataclass(frozen=True)
class Run:
    folder: Location
    spec: RunSpec
    id: str  # tells this run from another in the same folder
    words: int
    parts: list[list[str]]  # by table: its files' names, in order
    ranking: Ranking | None = None  # if one was fitted
    listed: int = 0  # tokens after the words, which only --attributes knows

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
            return cls(folder, RunSpec.from_json(content.pop("recipe")), **content)

    def save(self) -> None:
        content: dict[str, object] = {"recipe": self.spec.to_json(), "id": self.id}
        content |= {"words": self.words, "parts": self.parts}
        if self.ranking:
            content["ranking"] = self.ranking.to_json()
        if self.listed:
            content["listed"] = self.listed
        version = max(version_for(self.spec.settings), 2 if self.ranking else 1)
        write_manifest(self.folder / MANIFEST, "run", content, version)

    def phrase_file(self) -> Location | None:
        """The run's phrase table. A continued model has one only if the old one had."""
        path = self.folder / PHRASES
        if self.spec.input.phrases:
            return path if path.exists() else None
        is_inherited = self.spec.refresh.init_from and path.head(12).startswith(b'{"phrase": "')
        return path if is_inherited else None

    def files(self, table: int) -> list[Location]:
        names = self.parts[table] if table < len(self.parts) else []
        return [self.folder / TABLE_FOLDERS[table] / name for name in names]
