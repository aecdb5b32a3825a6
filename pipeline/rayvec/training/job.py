"""`rayvec train`, from the first check to the published run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from rayvec.cluster.actors import Crew, start_early
from rayvec.cluster.checks import check_cluster, check_node, check_visible
from rayvec.cluster.needs import Workload
from rayvec.cluster.placement import UnschedulableError
from rayvec.config import Config
from rayvec.corpus.options import CorpusOptions
from rayvec.corpus.prepare import Preparer, check_size
from rayvec.progress import Progress, counted, showing_progress
from rayvec.readers.sources import Files, Source, resolve, written_by
from rayvec.runtime import Runtime
from rayvec.runtime.connection import connect
from rayvec.signals import handled_by
from rayvec.store.checkpoints import Checkpoints
from rayvec.store.lease import Lease, leased
from rayvec.store.prepared import MANIFEST, Corpus
from rayvec.store.runs import LEASE, PHRASES, REPORT, Recipe, Run
from rayvec.store.workspace import Job, Workspace
from rayvec.training import recipes
from rayvec.training.balance import balance_tables
from rayvec.training.preparation import output_of, samples_of
from rayvec.training.refresh import Refresh
from rayvec.training.results import report_of, write_tables
from rayvec.training.rounds import Training
from rayvec.training.scoring import Scoring
from rayvec_workers.errors import (
    DiskFullError,
    DivergedError,
    RayvecError,
    UnfitDeviceError,
    UnwritableError,
)
from rayvec_workers.kernels import Backend
from rayvec_workers.method.sampling import keep_probability
from rayvec_workers.records import Words
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort, retry

Connector = Callable[[str | None], AbstractContextManager[Runtime]]


def run_training(given: object, config: Config, connector: Connector = connect) -> Location:
    started, folder = time.monotonic(), output_of(config)
    with showing_progress(config.quiet) as progress, contextlib.ExitStack() as stack:
        ours = written_by(config)
        source = resolve(given, ours)
        refresh = Refresh.of(config, source, ours) if config.init_from else None
        config = refresh.config if refresh else config
        if isinstance(source, Corpus):
            source = recipes.as_configured(source, config)
            if not refresh:
                check_size(source.words, source.account, source.options["min_count"])
        space, scoring = Workspace(folder, progress), Scoring.of(config, ours)
        attempt = _Attempt(source, config, refresh, scoring, space, progress, started)
        try:
            lease = stack.enter_context(leased(folder, progress))
        except UnwritableError:  # a finished run needs nothing written
            if (recipe := attempt.recipe_of_files()) and attempt.is_finished(recipe):
                return folder
            raise
        space.settle()
        try:
            attempt.run(connector, lease)
        except (DivergedError, UnschedulableError, UnfitDeviceError) as error:
            # Their cures change the settings, and should need no --overwrite if nothing is lost.
            if attempt.has_begun and (
                isinstance(error, DivergedError) or not space.checkpoints.files()
            ):
                lease.check()
                space.abandon()
            raise
        finally:
            with best_effort():
                lease.check()
                space.tidy()
    return folder


@dataclass
class _Attempt:
    """One command's work on a run's folder."""

    source: Source | Corpus
    config: Config
    refresh: Refresh | None
    scoring: Scoring
    space: Workspace
    progress: Progress
    started: float
    has_begun: bool = False  # the folder's job is this one

    def run(self, connector: Connector, lease: Lease) -> None:
        recipe = self.recipe_of_files()
        if recipe and self.is_finished(recipe):
            return
        job = self._resumable(recipe) if recipe else None
        if recipe or not self.space.finished():  # input in memory may yet prove to be the run's
            self.space.check_names()
        self.progress.stage("starting Ray")
        with connector(self.config.address) as runtime:
            check_cluster(
                recipes.wishes_of(self.config), self.config.backend_name, runtime, self.progress
            )
            check_visible([self.space.folder / LEASE, *samples_of(self.source)], runtime)
            start_early(runtime, self.config.backend_name, self.config.loss)
            if job is None:
                name, corpus = self._prepare(runtime)
                # Input in memory is known by its content, once it is read.
                recipe = recipe or self._recipe(corpus.source)
                if self.is_finished(recipe):
                    return
                self.space.check_names()
                lease.check()
                if (job := self._resumable(recipe)) is None:
                    self.space.begin(job := Job(recipe, name))
                else:  # the same content, and surely still there
                    self.space.record(job := dataclasses.replace(job, corpus=name))
            self.has_begun = True
            lease.check()
            self.space.take_up(job)
            self._train(job, runtime, lease)

    def recipe_of_files(self) -> Recipe | None:
        if isinstance(self.source, Corpus):
            return self._recipe({"digest": self.source.digest})
        return self._recipe(self.source.identity()) if isinstance(self.source, Files) else None

    def _recipe(self, identity: dict[str, Any]) -> Recipe:
        identity = identity | ({"model": self.refresh.identity} if self.refresh else {})
        return recipes.recipe_of(
            self.config, identity, self.source if isinstance(self.source, Corpus) else None
        )

    def is_finished(self, recipe: Recipe) -> bool:
        run = self.space.finished()
        if run is None or recipes.differences(run.recipe, recipe):
            return False
        self.progress.note(f"{self.space.folder} is already finished")
        return True

    def _resumable(self, recipe: Recipe) -> Job | None:
        """The unfinished job, if it is this one.

        Another job or run gives way only to --overwrite.
        """
        job = self.space.job()
        if job and not recipes.differences(job.recipe, recipe):
            return job
        if (other := job or self.space.finished()) and not self.config.overwrite:
            raise RayvecError(
                f"{self.space.folder} holds {'an unfinished' if job else 'a'} run made otherwise: "
                f"{'; '.join(recipes.differences(other.recipe, recipe))}. "
                "Pass --overwrite to replace it, or choose another --output."
            )
        return None

    def _prepare(self, runtime: Runtime) -> tuple[str | None, Corpus]:
        """The corpus, and the name of its folder if this run made it."""
        if isinstance(self.source, Corpus) and not self.refresh:
            return None, self.source
        name = self.space.new_corpus_folder(self.config.work_dir)
        folder = self.space.locate(name)
        if self.config.work_dir:
            (folder / "probe.json").write_json({}, durable=False)
            check_visible([folder / "probe.json"], runtime)
        preparer = Preparer(folder, CorpusOptions.of(self.config), runtime, self.progress)
        if self.refresh:
            return name, self.refresh.prepare(preparer, self.source)
        assert not isinstance(self.source, Corpus)
        return name, preparer.prepare(self.source)

    def _corpus(self, job: Job, runtime: Runtime) -> Corpus:
        if job.corpus is None:
            assert isinstance(self.source, Corpus)
            return self.source
        if not self.space.has_corpus(job):
            # A scratch disk was lost. The same input encodes to the same pieces, so go on.
            self.progress.warn("The encoded corpus is gone, and is made again.")
            name, corpus = self._prepare(runtime)
            self.space.record(dataclasses.replace(job, corpus=name))
            return corpus
        return Corpus.open(self.space.locate(job.corpus))

    def _train(self, job: Job, runtime: Runtime, lease: Lease) -> None:
        config, settings, corpus = self.config, job.recipe.settings, self._corpus(job, runtime)
        account = corpus.account
        self.progress.note(
            f"{account.tokens_read:,} tokens in {counted(account.lines, 'line')}; "
            f"{corpus.words:,} words in the vocabulary; "
            f"{account.tokens_dropped_rare:,} rare tokens dropped"
        )
        self.scoring.prepare(corpus, settings, self.space.work / "validation", runtime)
        self.progress.stage("starting the trainers")
        keep = keep_probability(corpus.counts, settings["sample"], settings["sample_rule"])
        model, course = recipes.model_of(settings, corpus.words), recipes.course_of(settings)
        self.space.check_room(model.table_bytes, corpus.tokens().nbytes + corpus.counts.nbytes)
        workload = Workload.of(
            model, corpus.counts, keep, account.tokens_kept, corpus.pieces, course.epochs
        )
        inherited = self.refresh and self.refresh.inherited(corpus)
        words = Words(corpus.counts, inherited.frozen() if inherited and config.freeze else None)
        # A continued model is not balanced, as its vectors must stay comparable with the old.
        last_step = (None if config.freeze else inherited.blend) if inherited else balance_tables
        backend = Backend(config.backend_name, config.device)
        shared = [self.space.folder / LEASE, corpus.folder / MANIFEST]
        inspect = functools.partial(check_node, files=shared, backend=backend.name, runtime=runtime)
        training = Training(
            corpus=corpus,
            course=course,
            keep=keep,
            crew=Crew(
                workload,
                words,
                recipes.wishes_of(config),
                backend,
                runtime,
                self.progress,
                inspect=inspect,
            ),
            checkpoints=Checkpoints(self.space.checkpoints, lease.check),
            checkpoint_seconds=config.checkpoint_seconds,
            first_rows=inherited.write_rows if inherited else None,
            last_step=last_step,
            score=self.scoring.score if self.scoring.wanted else None,
            started=self.started,
        )

        def stage_result() -> None:
            lease.check()
            staged = self.space.staged
            staged.remove()
            parts = write_tables(training, staged)
            if (corpus.folder / PHRASES).exists():
                (staged / PHRASES).write((corpus.folder / PHRASES).read())
            drift = {"refresh": inherited.drift(training.crew)} if inherited else {}
            (staged / REPORT).write_json(report_of(training, settings) | drift)
            lease.check()
            Run(staged, job.recipe, uuid.uuid4().hex, corpus.words, parts).save()

        def finish() -> None:
            self._warn_if_little_was_trained(training)
            self.progress.stage("writing the vectors")
            retry(DiskFullError, stage_result)

        with handled_by(training.stop):
            training.run(finish)
            lease.check()
            self.space.publish()

    def _warn_if_little_was_trained(self, training: Training) -> None:
        epochs, kept = training.state.epochs, training.corpus.account.tokens_kept
        if not any(epoch.pairs for epoch in epochs):
            self.progress.warn(
                "Nothing was learned: no two tokens shared a line after subsampling. "
                "Put a sentence or session on each line; on a tiny corpus, pass --sample 0."
            )
        elif epochs[-1].tokens_trained < kept / 10:
            self.progress.warn(
                f"Subsampling kept only {epochs[-1].tokens_trained / kept:.0%} of the tokens, as "
                "it does when the vocabulary is small. Consider a higher --sample, or --sample 0."
            )
