"""What an unfinished run keeps below RUN/work: job.json, corpus/, checkpoint/ and staged/."""

from __future__ import annotations

import dataclasses
import uuid
from dataclasses import dataclass

from rayvec import runs
from rayvec.corpus import prepared
from rayvec.manifests import fields_of, read_manifest, write_manifest
from rayvec.publishing import is_staged, publish
from rayvec.runs import Recipe, Run
from rayvec_workers.errors import RayvecError
from rayvec_workers.storage import Location

_MARKER, _JOB = "rayvec.json", "job.json"


@dataclass(frozen=True)
class Job:
    """A run that has its corpus, and so can be resumed."""

    recipe: Recipe
    corpus: str | None  # its folder, relative to work/ if inside; None for a prepared input


@dataclass(frozen=True)
class Workspace:
    folder: Location  # the run's

    @property
    def work(self) -> Location:
        return self.folder / runs.WORK

    @property
    def checkpoints(self) -> Location:
        return self.work / "checkpoint"

    @property
    def staged(self) -> Location:
        return self.work / "staged"

    def settle(self) -> None:
        """Finishes an interrupted move of a result, and refuses names that others' files have."""
        if is_staged(self.staged, runs.MANIFEST):
            self.publish()
        taken = [] if self.finished() else [self.folder / name for name in runs.RESULT]
        if not (self.work / _MARKER).exists() and (self.work.entry() or self._holds_files()):
            taken.append(self.work)
        for path in taken:
            if path.exists():
                raise RayvecError(
                    f"{path} exists and is not part of a rayvec run, so it will not be replaced. "
                    "Move it away, or choose another --output."
                )

    def _holds_files(self) -> bool:
        return any(not entry.path.name.endswith(".partial") for entry in self.work.files())

    def finished(self) -> Run | None:
        return Run.open(self.folder) if (self.folder / runs.MANIFEST).exists() else None

    def job(self) -> Job | None:
        if not (path := self.work / _JOB).exists():
            return None
        content = read_manifest(path, "job")
        with fields_of(path):
            return Job(Recipe(**content["recipe"]), content["corpus"])

    def new_corpus_folder(self, work_dir: str | None) -> str:
        """Notes a fresh folder before anything is written there, so that it is never orphaned."""
        name = f"corpus-{uuid.uuid4().hex[:12]}"
        name = (Location.of(work_dir) / f"rayvec-{name}").uri if work_dir else name
        write_manifest(self.work / _MARKER, "work", {"corpora": [*self._corpora(), name]})
        return name

    def locate(self, corpus: str) -> Location:
        return Location(corpus) if "/" in corpus else self.work / corpus

    def _corpora(self) -> list[str]:
        path = self.work / _MARKER
        names = read_manifest(path, "work").get("corpora", []) if path.exists() else []
        return [n for n in names if n.rpartition("/")[2].startswith(("corpus-", "rayvec-corpus-"))]

    def begin(self, job: Job) -> None:
        """Makes this the folder's job, in place of any other."""
        if not (self.work / _MARKER).exists():
            write_manifest(self.work / _MARKER, "work", {"corpora": []})
        for stale in (self.work / _JOB, self.checkpoints):
            stale.remove()
        self.record(job)

    def record(self, job: Job) -> None:
        write_manifest(self.work / _JOB, "job", dataclasses.asdict(job))

    def has_corpus(self, job: Job) -> bool:
        return job.corpus is not None and (self.locate(job.corpus) / prepared.MANIFEST).exists()

    def tidy(self) -> None:
        """Removes all that the job does not need; with no job, everything."""
        if is_staged(self.staged, runs.MANIFEST):
            return  # a whole result is waiting to be moved
        job = self.job()
        for corpus in self._corpora():
            if job is None or corpus != job.corpus:
                self.locate(corpus).remove()
        if job is None:
            for child in self.work.children():
                if child.name != _MARKER:  # it goes last, so a half-cleared folder is still known
                    child.remove()
            self.work.remove()

    def abandon(self) -> None:
        (self.work / _JOB).remove()
        self.tidy()

    def publish(self) -> None:
        (self.work / _JOB).remove()
        publish(self.staged, self.folder, runs.RESULT)
        self.tidy()
