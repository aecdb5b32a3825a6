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

import numpy as np

from rayvec.cluster.actors import Actors
from rayvec.cluster.checks import admit_nodes, check_cluster
from rayvec.cluster.needs import Workload
from rayvec.cluster.placement import UnschedulableError
from rayvec.cluster.waiting import ask_for_trainers
from rayvec.corpus.driver_memory import check_driver_memory, token_copies
from rayvec.corpus.features import FeatureTable, UnmatchedError, find_features, summary, warnings_of
from rayvec.corpus.holdout import NO_HOLDOUT, Holdout
from rayvec.corpus.prepare import Preparer, check_size
from rayvec.corpus.seen import SeenSessions
from rayvec.options import Config, InputOptions
from rayvec.progress import SILENT, Progress, counted, showing_progress
from rayvec.readers.attributes import Attributes
from rayvec.readers.sources import Files, RayDataset, Source, written_by
from rayvec.runtime import Runtime
from rayvec.runtime.connection import open_runtime
from rayvec.signals import handled_by
from rayvec.store.checkpoints import Checkpoints
from rayvec.store.lease import Lease, leased
from rayvec.store.prepared import MANIFEST, Corpus
from rayvec.store.runs import LEASE, PHRASES, REMAINDERS, REPORT, SEEN, Run
from rayvec.store.specs import RunSpec
from rayvec.store.state import Epoch
from rayvec.store.workspace import Job, Workspace
from rayvec.training.attribute_fit import fit_attributes
from rayvec.training.balance import balance_tables
from rayvec.training.callback import Callback, OnEpoch
from rayvec.training.defaults import Extent, fitted_to
from rayvec.training.engine import address_for
from rayvec.training.hints import settings_hint
from rayvec.training.inherited import Inherited
from rayvec.training.preparation import (
    attributes_of,
    config_for,
    is_whole,
    other_inputs,
    output_of,
    samples_of,
    source_of,
)
from rayvec.training.recovery import Recovery
from rayvec.training.refresh import Refresh
from rayvec.training.reporting import report_of
from rayvec.training.results import save_run, write_tables
from rayvec.training.rounds import Training
from rayvec.training.scoring import Scoring
from rayvec.vectors.loading import check_whole
from rayvec_workers.errors import (
    DiskFullError,
    DivergedError,
    RayvecError,
    UnfitDeviceError,
    UntrainedError,
    UnwritableError,
)
from rayvec_workers.records import Vocabulary
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort, retry

Connector = Callable[[str | None, Progress], AbstractContextManager[Runtime]]


@dataclass(frozen=True)
class TrialRules:
    """For a run that is part of a search. It shows nothing, and scores nothing by itself."""

    wants_epoch: Callable[[int], bool]  # whether `on_epoch` is called after this epoch
    holds_out: bool = True  # if not, it trains on the sessions of --holdout too


def _finish_rows(old: Inherited | None, actors: Actors) -> None:
    """A continued model is not balanced, as its vectors must stay comparable with the old."""
    (old.blend if old else balance_tables)(actors)
    every = np.ones(len(actors.features.attributes), bool)
    fit_attributes(actors, old.new_attributes if old else every)


def run_training(
    given: object,
    config: Config,
    connector: Connector = open_runtime,
    on_epoch: OnEpoch | None = None,
    trial: TrialRules | None = None,
) -> Location:
    """Trains into the output folder."""
    started, folder = time.monotonic(), output_of(config)
    with contextlib.ExitStack() as stack:
        progress = SILENT if trial else stack.enter_context(showing_progress(config.run.quiet))
        ours = written_by(config)
        source = source_of(given, config, ours)
        config = config_for(source, config)
        refresh = Refresh.of(config, source, ours) if config.refresh.init_from else None
        config = refresh.config if refresh else config
        if isinstance(source, Corpus):
            source = source.narrowed(config)
            if not refresh:
                check_size(source.words, source.account, source.options.min_count)
        space, scoring = (
            Workspace(folder, progress),
            None if trial else Scoring.of(config, ours),
        )
        attributes = attributes_of(config, source, ours)
        attempt = _Attempt(
            source,
            config,
            refresh,
            attributes,
            scoring,
            on_epoch,
            trial,
            space,
            progress,
            started,
        )
        try:
            lease = stack.enter_context(leased(folder, progress))
        except UnwritableError:  # a finished run needs nothing written
            if (spec := attempt.spec_of_files()) and attempt.is_finished(spec):
                return folder
            raise
        space.settle()
        try:
            attempt.run(connector, lease)
        # The cures of these may change the settings, and need no --overwrite if nothing is lost.
        except (DivergedError, UnmatchedError) as error:
            if attempt.has_begun and (
                isinstance(error, DivergedError) or not space.checkpoints.files()
            ):
                lease.check()
                space.abandon()
            raise
        except (UnschedulableError, UnfitDeviceError):  # the encoded corpus waits for the cure
            if attempt.has_begun and not space.checkpoints.files() and (job := space.job()):
                lease.check()
                space.record(dataclasses.replace(job, was_refused=True))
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
    attributes: Attributes | None
    scoring: Scoring | None
    on_epoch: OnEpoch | None
    trial: TrialRules | None
    space: Workspace
    progress: Progress
    started: float
    has_begun: bool = False  # the folder's job is this one

    def run(self, connector: Connector, lease: Lease) -> None:
        spec = self.spec_of_files()
        if spec and self.is_finished(spec):
            return
        job = self._resumable(spec) if spec else None
        if spec or not self.space.finished():  # input in memory may yet prove to be the run's
            self.space.check_names(self.config.model)
        with connector(address_for(self.source, self.config), self.progress) as runtime:
            check_cluster(self.config, runtime, self.progress)
            self._admit(samples_of(self.source), runtime)
            # Ray Data would leave a user's Dataset none of the CPUs that are asked for.
            if not isinstance(self.source, RayDataset):
                ask_for_trainers(self.config.cluster, runtime.nodes(), runtime)
            if job is None:
                name, corpus = self._prepare(self.config.input, runtime)
                # Input in memory is known by its content, once it is read.
                spec = spec or self._spec(corpus.source)
                if self.is_finished(spec):
                    return
                self.space.check_names(self.config.model)
                lease.check()
                if (job := self._resumable(spec)) is None:
                    self.space.begin(job := Job(self._settled(spec, corpus), name))
                else:  # the same content, and surely still there
                    self.space.record(job := dataclasses.replace(job, corpus=name))
            self.has_begun = True
            lease.check()
            if job.was_refused:
                self.space.record(job := dataclasses.replace(job, was_refused=False))
            self.space.take_up(job)
            self._train(job, runtime, lease)

    def _admit(self, files: list[Location], runtime: Runtime) -> None:
        files = [self.space.folder / LEASE, *files]
        admit_nodes(files, self.config, runtime, self.progress, trains=True)

    def spec_of_files(self) -> RunSpec | None:
        if isinstance(self.source, Corpus):
            return self._spec({"digest": self.source.digest})
        return self._spec(self.source.identity()) if isinstance(self.source, Files) else None

    def _spec(self, identity: dict[str, Any]) -> RunSpec:
        identity = identity | ({"model": self.refresh.identity} if self.refresh else {})
        identity |= {"attributes": self.attributes.digest} if self.attributes else {}
        options = self.source.options if isinstance(self.source, Corpus) else self.config.input
        return RunSpec.of(self.config, options, identity, self.refresh.kept if self.refresh else ())

    def _settled(self, spec: RunSpec, corpus: Corpus) -> RunSpec:
        """With all that shows only once the input is read."""
        model = fitted_to(Extent.of(corpus), spec.model, self.config.from_data)
        input = dataclasses.replace(spec.input, keeps_decimals=corpus.options.keeps_decimals)
        return dataclasses.replace(spec, model=model, input=input)

    def is_finished(self, spec: RunSpec) -> bool:
        run = self.space.finished()
        if run is None or run.spec.differences(spec):
            return False
        if not is_whole(functools.partial(check_whole, run), self.config):
            return False
        self.progress.note(f"{self.space.folder} is already finished")
        return True

    def _resumable(self, spec: RunSpec) -> Job | None:
        """The unfinished job, if it is this one. Any other that could train needs --overwrite."""
        job = self.space.job()
        if job and not job.spec.differences(spec):
            return job
        job = None if job and job.was_refused else job
        if (other := job or self.space.finished()) and not self.config.run.overwrite:
            raise RayvecError(
                f"{self.space.folder} holds {'an unfinished' if job else 'a'} run made otherwise: "
                f"{'; '.join(other.spec.differences(spec))}. "
                "Pass --overwrite to replace it, or choose another --output."
            )
        return None

    def _prepare(self, input: InputOptions, runtime: Runtime) -> tuple[str | None, Corpus]:
        """The corpus, and the name of its folder if this run made it."""
        copies = token_copies(self.config)
        if isinstance(self.source, Corpus) and not self.refresh:
            check_driver_memory(self.source.words, self.source.text_bytes, copies)
            return None, self.source
        name = self.space.new_corpus_folder(self.config.run.work_dir)
        folder = self.space.locate(name)
        if self.config.run.work_dir:
            (folder / "probe.json").write_json({}, durable=False)
            self._admit([folder / "probe.json", *samples_of(self.source)], runtime)
        seed = self.config.model.seed
        preparer = Preparer(folder, input, runtime, self.progress, token_copies=copies, seed=seed)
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
            input = job.spec.input.restored(self.config.input.tokenizer)
            name, corpus = self._prepare(input, runtime)
            self.space.record(dataclasses.replace(job, corpus=name))
            return corpus
        return Corpus.open(self.space.locate(job.corpus))

    def _train(self, job: Job, runtime: Runtime, lease: Lease) -> None:
        corpus, given = self._corpus(job, runtime), self.config
        config = self.config = dataclasses.replace(self.config, model=job.spec.model)
        account = corpus.account
        self.progress.note(
            f"{account.tokens_read:,} tokens in {counted(account.lines, 'line')}; "
            f"{corpus.words:,} words in the vocabulary; "
            f"{account.tokens_dropped_rare:,} rare tokens dropped"
        )
        if hint := settings_hint(corpus, config):
            self.progress.note(self.progress.worded(hint))
        if "epochs" in (job.spec.from_data or ()):
            self.progress.note(f"{counted(job.spec.model.epochs, 'epoch')} suit this much data")
        features = self._features(corpus, job.spec)
        holdout, model = NO_HOLDOUT, job.spec.model
        if self.refresh:
            holdout = self.refresh.holdout(corpus, self.progress)
        elif not self.trial or self.trial.holds_out:
            holdout = Holdout.of(corpus, model.holdout, model.is_unordered)
        before = self.refresh.seen if self.refresh else SeenSessions.before_any(model)
        seen = before and before.with_corpus(corpus, runtime)
        ranking = self.refresh.ranking if self.refresh else None
        if self.scoring:
            folder = self.space.work / "validation"
            self.scoring.config = config
            self.scoring.prepare(corpus, holdout, ranking, folder, runtime, self.progress)
        self.progress.stage("starting the trainers")
        workload = Workload.of_corpus(job.spec.model, corpus).with_features(features, corpus.counts)
        word_bytes = corpus.text_bytes + 12 * corpus.words  # with a length and a count each
        self.space.check_room(workload.model.table_bytes, word_bytes)

        old = self.refresh.inherited(corpus, features) if self.refresh else None
        if old:
            self.progress.note(old.summary(job.spec))
        freeze = config.refresh.freeze
        if old and freeze:  # so that their vectors stay as they are, to the bit
            features = features.without(old.ids[old.ids >= 0])
        frozen = old.frozen(workload.model) if old and freeze else (None, None)
        words = Vocabulary(corpus.counts, frozen, features.of_tokens, len(features.attributes))
        self._admit([corpus.folder / MANIFEST], runtime)
        actors = Actors(workload, words, config.cluster, runtime, self.progress, features)
        checkpoints = Checkpoints(self.space.checkpoints, lease.check)
        first_rows, seconds = old.write_rows if old else None, config.run.checkpoint_seconds
        recovery = Recovery(actors, checkpoints, seconds, first_rows, self.started)
        last_step = None if freeze else functools.partial(_finish_rows, old)

        also_read = other_inputs(self.source, given)

        def stage_result() -> None:
            lease.check()
            staged = self.space.staged
            staged.remove()
            parts = write_tables(corpus, actors, staged)
            if (corpus.folder / PHRASES).exists():
                (staged / PHRASES).write((corpus.folder / PHRASES).read())
            if seen:
                (staged / SEEN).write(seen.prints.astype("<u8").data)
            if old and old.remainders.any():
                (staged / REMAINDERS).write(old.remainders.astype("<f4").data)
            drift = old.drift(actors) if old else None
            report = report_of(corpus, len(holdout), recovery, job.spec, drift)
            (staged / REPORT).write_json(report.model_dump(exclude_none=True))
            lease.check()
            fitted = report.epochs[-1].ranking or ranking
            listed = len(features.listed)
            spec = dataclasses.replace(job.spec, also_read=also_read)
            save_run(Run(staged, spec, uuid.uuid4().hex, corpus.words, parts, fitted, listed))

        def write_result() -> None:
            self._check_trained(recovery.state.epochs, account.tokens_kept)
            self.progress.stage("writing the vectors")
            retry(DiskFullError, stage_result)

        with handled_by(recovery.stop):
            callback = None
            if self.on_epoch is not None:
                callback = Callback(
                    self.on_epoch,
                    corpus,
                    holdout,
                    ranking,
                    job.spec,
                    config.input,
                    self.trial.wants_epoch if self.trial else None,
                )
            training = Training(
                corpus, actors, recovery, last_step, self.scoring, callback, holdout
            )
            training.run(write_result)
            lease.check()
            self.space.publish()

    def _features(self, corpus: Corpus, spec: RunSpec) -> FeatureTable:
        if not spec.model.has_features:
            return FeatureTable.none(corpus.words)
        features = find_features(corpus.tokens(), spec.model, self.attributes)
        self.progress.note(summary(features))
        for warning in warnings_of(features, self.attributes):
            self.progress.warn(warning)
        return features

    def _check_trained(self, epochs: list[Epoch], kept: int) -> None:
        if not any(epoch.pairs for epoch in epochs):
            problem = (
                "Nothing was learned: no two tokens shared a line after subsampling. "
                "Put a sentence or session on each line; on a tiny corpus, pass --sample 0."
            )
            if not self.refresh:  # the vectors would be their random start
                raise UntrainedError(problem)
            self.progress.warn(problem)
        elif epochs[-1].tokens_trained < kept / 10:
            self.progress.warn(
                f"Subsampling kept only {epochs[-1].tokens_trained / kept:.0%} of the tokens, as "
                "it does when the vocabulary is small. Consider a higher --sample, or --sample 0."
            )
