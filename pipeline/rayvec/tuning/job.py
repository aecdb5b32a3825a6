"""`rayvec tune`, from the first check to the published best run."""

from __future__ import annotations

import dataclasses
import functools
import os
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rayvec.cluster.checks import admit_nodes, check_cluster
from rayvec.config import is_named, is_shipped, make_config, session_defaults
from rayvec.corpus.driver_memory import SCORING_COPIES
from rayvec.corpus.holdout import Holdout
from rayvec.corpus.prepare import Preparer
from rayvec.options import TUNE_OPTIONS, Config, InputOptions, flag
from rayvec.progress import Progress, counted, showing_progress
from rayvec.readers.sources import Files, Source, written_by
from rayvec.report.record import Report
from rayvec.runtime import Runtime
from rayvec.runtime.connection import open_runtime
from rayvec.store import prepared, runs, study, written
from rayvec.store.lease import leased
from rayvec.store.manifests import fields_of
from rayvec.store.prepared import Corpus
from rayvec.store.runs import Run
from rayvec.store.specs import changed_input, changed_settings
from rayvec.store.study import Study, Trial
from rayvec.store.workspace import Workspace
from rayvec.training.defaults import Extent, fitted_to
from rayvec.training.engine import address_for
from rayvec.training.job import TrialRules, run_training
from rayvec.training.preparation import (
    attributes_of,
    config_for,
    is_whole,
    other_inputs,
    output_of,
    samples_of,
    source_of,
)
from rayvec.training.results import save_run
from rayvec.training.scoring import baselines_for, held_out_cases, ranking_counts
from rayvec.tuning.judge import Judge, digest_of
from rayvec.tuning.links import HeldEdges
from rayvec.tuning.search import Search, described, limits_of, run_options, trial_folder
from rayvec.tuning.space import Kind, Space
from rayvec.vectors.evaluation import Score, covers_any
from rayvec.vectors.loading import check_whole, open_model
from rayvec.vectors.questions import NextItems, Questions, read_questions
from rayvec_workers.errors import RayvecError
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort

_HOLDOUT = 9000  # sessions or edges, without --eval
_CORPUS, _CUT_CORPUS = "corpus", "corpus-without-edges"


def tune_into_output(
    given: object, options: Mapping[str, Any], file: str | os.PathLike[str] | None
) -> Location:
    began, config = time.monotonic(), make_config(options, file)
    for name in sorted(config.given.keys() - set(TUNE_OPTIONS)):
        raise RayvecError(
            f"Tuning trains afresh, inside --output, and goes by --eval. Drop {flag(name)}."
        )
    folder = output_of(config)
    with showing_progress(config.run.quiet) as progress:
        source = source_of(given, config, written_by(config))
        config = config_for(source, config)
        is_graph = (source.options if isinstance(source, Corpus) else config.input).edges
        files = map(Location.of, config.scoring.eval)
        questions = [read_questions(it, config.input, model=config.model) for it in files]
        kind: Kind = "sessions" if all(isinstance(it, NextItems) for it in questions) else "words"
        kind = "graph" if is_graph or is_named(file, "graph") else kind
        fixed = set(options if file is None or is_shipped(os.fspath(file)) else config.given)
        config = config_for(source, _first_config(config, fixed, source, kind))
        source = source.narrowed(config) if isinstance(source, Corpus) else source
        attributes = attributes_of(config, source, written_by(config))
        with leased(folder, progress) as lease:
            workspace, digest = (
                Workspace(folder, progress),
                attributes.digest if attributes else None,
            )
            tuning = _Tuning(source, config, questions, fixed, kind, workspace, progress, digest)
            tuning.workspace.settle()
            try:
                tuning.run(began, lease.check)
            except BaseException:
                with best_effort():
                    lease.check()
                    if not (tuning.folder / study.MANIFEST).exists():
                        tuning.folder.remove()
                raise
    return folder


def _first_config(config: Config, fixed: set[str], source: Source | Corpus, kind: Kind) -> Config:
    """The first trial's. For sessions, their shipped config fills in what was not given."""
    values = dict(config.given)
    if kind == "sessions":
        usual = session_defaults(values)
        if isinstance(source, Corpus):
            usual = {k: v for k, v in usual.items() if k not in InputOptions.names()}
        values = usual | values
    if "holdout" not in fixed:
        values["holdout"] = 0 if config.scoring.eval or kind == "graph" else _HOLDOUT
    if config.model.attributes:  # trials may run in other folders
        values["attributes"] = Location.of(config.model.attributes).uri
    return make_config(values)


@dataclasses.dataclass
class _Tuning:
    source: Source | Corpus
    config: Config
    questions: list[Questions]
    fixed: set[str]  # the options that are not searched
    kind: Kind
    workspace: Workspace
    progress: Progress
    attributes: str | None  # the table's digest

    @property
    def folder(self) -> Location:
        return self.workspace.folder / study.FOLDER

    def run(self, began: float, check_lease: Callable[[], None]) -> None:
        config, identity = self.config, self._identity()
        found = self._study(identity) if identity else None
        if found and self._is_finished(found):
            return
        self.workspace.check_names(config.model)
        address = address_for(self.source, config)
        with open_runtime(address, self.progress) as runtime:
            check_cluster(config, runtime, self.progress)
            shared = [self.workspace.folder / runs.LEASE, *samples_of(self.source)]
            admit_nodes(shared, config, runtime, self.progress, trains=True)
            corpus = self._corpus(runtime)
            found = found or self._study(corpus.source)  # input in memory is known by its content
            if self._is_finished(found):
                return self.folder.remove()
            if not found.trials:  # those of another study
                (self.folder / study.MANIFEST).remove()
                for child in self.folder.children() if self.folder.is_folder() else []:
                    if child.name != _CORPUS:
                        child.remove()
            self._search(found, corpus, runtime, address, began - found.seconds, check_lease)

    def _search(
        self,
        found: Study,
        corpus: Corpus,
        runtime: Runtime,
        address: str | None,
        began: float,
        check_lease: Callable[[], None],
    ) -> None:
        """Runs the trials that are left, and publishes the best."""
        model = fitted_to(Extent.of(corpus), self.config.model, self.config.from_data)
        config, space = replace(self.config, model=model), Space.of(model, self.fixed, self.kind)
        holdout = Holdout.of(corpus, model.holdout, model.is_unordered)
        judge, trained = self._judge(corpus, holdout, runtime)
        counts, retrains = ranking_counts(corpus, holdout, model), not self.questions
        if found.trials:
            self.progress.note(f"resuming after {counted(len(found.trials), 'trial')}")
        where = (self.folder, address, runtime, self.progress)
        baselines = baselines_for(judge.unseen, corpus, holdout, runtime, self.progress)
        Search(
            found, space, judge, config, trained, counts, *where, began, check_lease, retrains
        ).run()
        if (best := found.best) is None:
            raise RayvecError("Every trial diverged. Pass a lower --lr, or allow more --trials.")
        self.progress.note(f"the best is trial {best.number}: {described(best.settings)}")
        home = trial_folder(self.folder, best)
        if (home / runs.MANIFEST).exists():
            scores = judge.final_scores(open_model(home), counts, best.ranking, baselines)
            home = self._on_all_the_data(best, corpus, address) if retrains else home
        else:  # the study went on after it was published, and its best is still the result
            home = self.workspace.folder
            scores = _report_of(Run.open(home)).epochs[-1].eval or []
        found.seconds = time.monotonic() - began
        found.most_trials, found.budget_seconds = limits_of(config)
        check_lease()
        self._publish(Run.open(home), found, scores)

    def _on_all_the_data(self, best: Trial, corpus: Corpus, address: str | None) -> Location:
        """Trains with the best settings once more, and holds nothing out."""
        self.progress.stage("training with those settings on all the data")
        options = run_options(self.config, corpus, best, self.folder / f"all-{best.number}")
        if self.kind == "sessions" and "holdout" not in self.fixed:  # for a refresh of the result
            options["holdout"] = session_defaults(options)["holdout"]
        rules = TrialRules(wants_epoch=lambda _: False, holds_out=False)
        return run_training(corpus.folder, make_config(options | {"address": address}), trial=rules)

    def _identity(self) -> dict[str, Any] | None:
        if isinstance(self.source, Corpus):
            return {"digest": self.source.digest}
        return self.source.identity() if isinstance(self.source, Files) else None

    def _study(self, identity: dict[str, Any]) -> Study:
        """The folder's study, if it is this one. Anything else gives way only to --overwrite."""
        config, run = self.config, self.workspace.finished()
        input = self.source.options if isinstance(self.source, Corpus) else config.input.stored()
        settings = vars(config.model) | vars(input)
        identity = identity | ({"attributes": self.attributes} if self.attributes else {})
        searched = list(Space.of(config.model, self.fixed, self.kind).ranges)
        new = Study(settings, searched, identity, digest_of(self.questions))
        if run and not is_whole(functools.partial(check_whole, run), config):
            return new
        old = Study.open(self.folder) or (_report_of(run).tuning if run else None)
        if old:
            # Where a release moves the first trial's settings, the study goes on all the same.
            kept = {
                k: v for k, v in settings.items() if k in old.settings and k not in old.searched
            }
            changes = changed_settings(old.settings, kept) + changed_input(old.source, identity)
            changes += ["other options are fixed"] * (old.searched != new.searched)
            changes += ["the cases of --eval have changed"] * (old.questions != new.questions)
            if not changes:
                return old
            problem = f"a search made otherwise: {'; '.join(changes)}"
        else:
            problem = "a run that was not tuned"
        if (old or run or self.workspace.job()) and not config.run.overwrite:
            raise RayvecError(
                f"{self.workspace.folder} holds {problem}. "
                "Pass --overwrite to replace it, or choose another --output."
            )
        return new

    def _is_finished(self, found: Study) -> bool:
        """Whether it has been published, under limits no lower than today's."""
        if not found.trials or (self.folder / study.MANIFEST).exists():
            return False
        limits = zip(limits_of(self.config), (found.most_trials, found.budget_seconds), strict=True)
        if any(old is not None and (new is None or new > old) for new, old in limits):
            return False
        self.progress.note(f"{self.workspace.folder} is already finished")
        return True

    def _corpus(self, runtime: Runtime) -> Corpus:
        if isinstance(self.source, Corpus):
            return self.source
        folder, options, seed = self.folder / _CORPUS, self.config.input, self.config.model.seed
        if (identity := self._identity()) and (folder / prepared.MANIFEST).exists():
            old = Corpus.open(folder)
            changes = changed_settings(vars(old.options), vars(options.stored()))
            if not changes and not changed_input(old.source, identity | {"seed": seed}):
                return old
        (folder / prepared.MANIFEST).remove()
        folder.remove()
        preparer = Preparer(
            folder, options, runtime, self.progress, token_copies=SCORING_COPIES, seed=seed
        )
        return preparer.prepare(self.source)

    def _judge(self, corpus: Corpus, holdout: Holdout, runtime: Runtime) -> tuple[Judge, Corpus]:
        """The judge, and the corpus that the trials train on."""
        for questions in self.questions:
            if not covers_any(corpus.tokens(), questions):
                raise RayvecError(
                    f"No case of {questions.file} has all its tokens in the vocabulary, so it "
                    "cannot tell trials apart. Check the file, --lowercase and --min-count."
                )
        if self.questions:
            return Judge.of(self.questions), corpus
        if self.kind == "graph":
            judge = Judge.of([links := HeldEdges.of(corpus, _HOLDOUT)])
            self.progress.note(f"scoring on {counted(len(links.edges), 'held-out edge')}")
            return judge, links.cut_from(corpus, self.folder / _CUT_CORPUS, runtime)
        self.progress.note(f"scoring on an item of each of {counted(len(holdout), 'session')}")
        return Judge.of([held_out_cases(corpus, holdout, self.config.model)]), corpus

    def _publish(self, run: Run, found: Study, scores: list[Score]) -> None:
        """Makes the best trial's run the result, as a run on the input itself."""
        report, ranking = _report_of(run), found.best.ranking if found.best else None
        last = report.epochs[-1].model_copy(update={"eval": scores, "ranking": ranking})
        report = report.model_copy(update={"epochs": [*report.epochs[:-1], last], "tuning": found})
        staged, spec = (
            self.workspace.new_staging(),
            replace(
                run.spec, source=found.source, also_read=other_inputs(self.source, self.config)
            ),
        )
        for name in written.run_names(run.folder):
            if name not in (runs.MANIFEST, runs.REPORT, runs.PAGE):
                (staged / name).write((run.folder / name).read())
        (staged / runs.REPORT).write_json(report.model_dump(exclude_none=True))
        save_run(Run(staged, spec, uuid.uuid4().hex, run.words, run.parts, ranking, run.listed))
        self.workspace.publish()
        (self.folder / study.MANIFEST).remove()
        self.folder.remove()


def _report_of(run: Run) -> Report:
    with fields_of(run.folder / runs.REPORT):
        return Report.model_validate((run.folder / runs.REPORT).read_json())
