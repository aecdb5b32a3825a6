"""What an unfinished run keeps below RUN/work: job.json, its corpus, checkpoint/ and staged/."""

from __future__ import annotations

import hashlib
import itertools
import re
import uuid
from dataclasses import dataclass
from typing import Any

from rayvec.options.sections import ModelOptions
from rayvec.progress import size
from rayvec.store import prepared, runs, study, written
from rayvec.store.checkpoints import Checkpoints
from rayvec.store.manifests import checked_name, fields_of, read_manifest, write_manifest
from rayvec.store.publishing import check_free, in_the_way, is_staged, publish, refuse_links
from rayvec.store.runs import Run
from rayvec.store.specs import RunSpec
from rayvec_workers.errors import RayvecError, warn
from rayvec_workers.storage.local_files import is_partial
from rayvec_workers.storage.location import Location

_JOB, _LIVE = "job.json", "live.json"


@dataclass(frozen=True)
class Job:
    """A run that has its corpus, and so can be resumed."""

    spec: RunSpec
    corpus: str | None  # its folder, relative to work/ if inside; None for a prepared input
    was_refused: bool = False  # by the cluster or the device, before it had a checkpoint


@dataclass(frozen=True)
class Live:
    """What lets other commands look at a job while it trains."""

    corpus: str | None  # its folder, if the input was prepared
    words: int
    ranking: dict[str, Any] | None  # that it has inherited
    report: dict[str, Any] | None = None  # so far


@dataclass(frozen=True)
class Workspace:
    """A run's folder: its finished result, and the job that is unfinished there."""

    folder: Location  # the run's

    @property
    def work(self) -> Location:
        return self.folder / runs.WORK

    @property
    def checkpoints(self) -> Location:
        return self.work / "checkpoint"

    @property
    def staged(self) -> Location:
        return self.work / runs.STAGED

    @property
    def outline(self) -> Location:
        return self.work / "outline.arrow"

    @property
    def _marker(self) -> Location:
        return self.work / written.WORK_MARKER

    def settle(self) -> None:
        """Refuses a work folder that is not this run's, and finishes an interrupted `publish`."""
        refuse_links(self.folder / study.FOLDER, *written.work_entries(self.work))
        if not self._marker.exists():
            if self.work.entry() or not all(is_partial(e.path.name) for e in self.work.files()):
                raise in_the_way(self.work)
            return
        others = claimants(self.work)
        if self.work.is_link and not others and self.work.real.name == runs.WORK:
            others = [self.work.real.parent]  # a run leaves no claim in its own work folder
        for other in others:
            if not other.is_same(self.folder) and Workspace(other).work.is_same(self.work):
                raise RayvecError(
                    f"{self.work} leads to {self.work.real}, where the run in {other} keeps its "
                    "work. Point it to another folder, or remove the link."
                )
        if is_staged(self.staged, runs.MANIFEST):
            self.publish()

    def check_names(self, model: ModelOptions) -> None:
        """Refuses now what would be in the way of the result."""
        ours = written.run_names(self.folder)
        names = [runs.MANIFEST, runs.REPORT, *runs.EXTRAS]
        attributes = bool(model.attributes)
        used = (True, True, bool(model.subwords), attributes, attributes and model.loss == "ns")
        for table in itertools.compress(runs.TABLE_FOLDERS, used):
            children = (self.folder / table).children() if (self.folder / table).is_folder() else []
            # A user may keep notes among a run's vectors, but a folder of theirs is not moved into.
            taken = [c.name for c in children if not ours or re.match(r"part-\d+\.", c.name)]
            names += [f"{table}/{name}" for name in ["part-00000.parquet", *taken]]
        check_free(self.folder, names, ours)

    def check_room(self, table_bytes: int, token_bytes: int) -> None:
        """Refuses a disk on which the result cannot fit, and warns of one where it may not."""
        result = table_bytes + token_bytes
        saved = sum(entry.size for entry in self.checkpoints.files())
        for folder, needed in (
            (self.work, result + max(0, table_bytes - saved)),
            (self.folder, result),
        ):
            if (free := folder.free_bytes()) is None or free >= needed:
                continue
            problem = f"{folder} has {size(free)} free, and the vectors take {size(result)}"
            if free < result:
                raise RayvecError(f"{problem}. Make room there, or choose another --output.")
            warn(f"{problem}. A checkpoint takes as much again: make room there.")

    def finished(self) -> Run | None:
        return Run.open(self.folder) if (self.folder / runs.MANIFEST).exists() else None

    def job(self) -> Job | None:
        if not (path := self.work / _JOB).exists():
            return None
        content = read_manifest(path, "job")
        with fields_of(path):
            spec = RunSpec.from_json(content["recipe"])
            corpus = content["corpus"] and checked_name(content["corpus"], written.CORPUS_NAME)
            return Job(spec, corpus, content.get("refused", False))

    def live(self) -> Live | None:
        if not (path := self.work / _LIVE).exists():
            return None
        with fields_of(path):
            return Live(**read_manifest(path, "live"))

    def record_live(self, live: Live) -> None:
        write_manifest(self.work / _LIVE, "live", vars(live))

    def new_corpus_folder(self, work_dir: str | None) -> str:
        """Notes a fresh folder before anything is written there, so that it is never orphaned."""
        name = f"corpus-{uuid.uuid4().hex[:12]}"
        name = (Location.of(work_dir) / f"rayvec-{name}").uri if work_dir else name
        self._mark([*self._corpora(), name])
        self._claim(name)
        return name

    def locate(self, corpus: str) -> Location:
        return Location(corpus) if "/" in corpus else self.work / corpus

    def _corpora(self) -> list[str]:
        exists = self._marker.exists()
        names = read_manifest(self._marker, "work").get("corpora", []) if exists else []
        with fields_of(self._marker):
            return [checked_name(name, written.CORPUS_NAME) for name in names]

    def _mark(self, corpora: list[str]) -> None:
        write_manifest(self._marker, "work", {"corpora": corpora})

    def _claim(self, corpus: str | None) -> None:
        if self.work.real != self.folder.real / runs.WORK:
            _claim_folder(self.work, self.folder)
        if corpus and "/" in corpus:
            _claim_folder(self.locate(corpus), self.folder)

    def begin(self, job: Job) -> None:
        """Makes this the folder's job, in place of any other."""
        if not self._marker.exists():
            self._mark([])
        for old in (self.work / _JOB, self.work / _LIVE, self.outline):
            old.remove()
        Checkpoints(self.checkpoints).clear()
        self.record(job)

    def record(self, job: Job) -> None:
        content: dict[str, object] = {"recipe": job.spec.to_json(), "corpus": job.corpus}
        content |= {"refused": True} if job.was_refused else {}
        write_manifest(self.work / _JOB, "job", content)

    def take_up(self, job: Job) -> None:
        """Goes on with a job that may have been copied or moved here, and claims its folders."""
        if job != self.job():
            self.record(job)
        self._claim(job.corpus if self.has_corpus(job) else None)
        self.tidy()

    def has_corpus(self, job: Job) -> bool:
        return job.corpus is not None and (self.locate(job.corpus) / prepared.MANIFEST).exists()

    def tidy(self) -> None:
        """Removes all of ours that the job does not need; with no job, everything."""
        if is_staged(self.staged, runs.MANIFEST):
            return  # a whole result is waiting to be moved
        job, corpora = self.job(), self._corpora()
        kept = [corpus for corpus in corpora if job and corpus == job.corpus]
        for corpus in corpora:
            if corpus not in kept:
                self._release(corpus)
        if job:
            self.staged.remove()
            if kept != corpora:
                self._mark(kept)
            return
        for entry in written.work_entries(self.work):  # the marker last: half cleared, it is known
            if entry == self.checkpoints:
                Checkpoints(entry).clear()
            else:
                entry.remove()
        self.work.remove_if_empty()

    def _release(self, corpus: str) -> None:
        """Removes a corpus that this run is done with, unless a copy of the run still needs it."""
        folder = self.locate(corpus)
        if "/" in corpus and folder.exists() and folder.children():
            if not (users := claimants(folder)):
                warn(
                    f"{folder} does not say which runs use it, and so is kept. "
                    f"Remove it, unless a copy of {self.folder} is still unfinished."
                )
                return
            others = (Workspace(user) for user in users if not user.is_same(self.folder))
            if any(other._uses(corpus) for other in others):
                _claim_file(folder, self.folder).remove()
                return
            (folder / prepared.MANIFEST).remove()
        folder.remove()

    def _uses(self, corpus: str) -> bool:
        try:
            return corpus in self._corpora()
        except RayvecError:  # another user's run, say
            return True

    def abandon(self) -> None:
        (self.work / _JOB).remove()
        self.tidy()

    def new_staging(self) -> Location:
        """Returns the folder `staged`, emptied for a new result."""
        if not self._marker.exists():
            self._mark([])
        self.staged.remove()
        return self.staged

    def publish(self) -> None:
        (self.work / _JOB).remove()
        publish(self.staged, self.folder, runs.MANIFEST, written.run_names)
        if written.is_page(page := self.folder / runs.PAGE):  # of the run while it trained
            page.remove()
        self.tidy()


def _claim_file(folder: Location, run: Location) -> Location:
    return folder / f"used-by-{hashlib.sha256(run.real.uri.encode()).hexdigest()[:16]}.json"


def _claim_folder(folder: Location, run: Location) -> None:
    """Leaves a run's name in a folder outside it that it uses.

    A copy of an unfinished run names the same folders as the original, so a run's own files cannot
    say whether it may remove them.
    """
    if not _claim_file(folder, run).exists():
        write_manifest(_claim_file(folder, run), "claim", {"run": run.real.uri})


def claimants(folder: Location) -> list[Location]:
    """Returns the runs that have claimed a folder. Some may have moved or finished since."""
    found = []
    for path in folder.children():
        if path.name.startswith("used-by-"):
            with fields_of(path):
                found.append(Location(read_manifest(path, "claim")["run"]))
    return found
