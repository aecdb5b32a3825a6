"""`rayvec tune`: finding the folder's study, running its search, and publishing the best run."""

from __future__ import annotations

import functools
import time
import uuid
from dataclasses import dataclass, replace

from rayvec.corpus.driver_memory import SCORING_COPIES
from rayvec.corpus.holdout import Holdout
from rayvec.corpus.prepare import Preparer
from rayvec.evaluation.baselines import baselines_of
from rayvec.evaluation.evaluator import covers_any
from rayvec.evaluation.questions import NextItems
from rayvec.evaluation.score import Score
from rayvec.input.sources import Prepared
from rayvec.jobs.connecting import address_for, connected
from rayvec.jobs.output import Output, held_output
from rayvec.jobs.prepare import corpus_changes
from rayvec.jobs.request import Request, requested
from rayvec.jobs.run import Watcher, features_of
from rayvec.model.loading import check_whole, open_model
from rayvec.options.given import Given
from rayvec.options.resolving import session_defaults
from rayvec.progress import Progress, counted
from rayvec.report.record import Report
from rayvec.runtime import Runtime
from rayvec.store import prepared, runs, study, written
from rayvec.store.corpus_folder import CorpusFolder
from rayvec.store.prepared import Corpus
from rayvec.store.runs import Run
from rayvec.store.specs import changes_between
from rayvec.store.study import Study
from rayvec.store.workspace import Workspace
from rayvec.training.defaults import Extent, fitted_to
from rayvec.training.results import save_run
from rayvec.training.scoring import held_out_cases
from rayvec.tuning.judge import Judge, digest_of
from rayvec.tuning.links import draw_edges, without_edges
from rayvec.tuning.search import Search, described, limits_of, request_for, trial_folder
from rayvec.tuning.space import Kind, Space
from rayvec.tuning.trial import train_quietly
from rayvec_workers.errors import RayvecError
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort

_HOLDOUT = 9000  # sessions or edges, without --eval
_CORPUS, _CUT_CORPUS = "corpus", "corpus-without-edges"


def run_tuning(input: object, given: Given) -> Location:
    with requested(input, given) as (request, progress):
        config, fixed = request.config, set(given.flags if given.shipped else given.values)
        kind: Kind = (
            "sessions" if all(isinstance(q, NextItems) for q in request.questions) else "words"
        )
        kind = "graph" if config.input.edges or given.shipped == "graph" else kind
        if kind == "sessions":
            config = config.filled("implied config", **session_defaults(given.values))
        if "holdout" not in fixed:
            holdout = 0 if request.questions or kind == "graph" else _HOLDOUT
            config = config.changed("search", holdout=holdout)
        with held_output(config, Workspace, progress) as output:
            tuning = _Tuning(replace(request, config=config), fixed, kind, output, progress)
            try:
                tuning.run()
            except BaseException:
                with best_effort():
                    output.check_lease()
                    if not (tuning.folder / study.MANIFEST).exists():
                        tuning.folder.remove()
                raise
            return output.folder


@dataclass
class _Tuning:
    request: Request
    fixed: set[str]  # the options that are not searched
    kind: Kind
    output: Output[Workspace]
    progress: Progress

    @property
    def folder(self) -> Location:
        return self.output.folder / study.FOLDER

    def run(self) -> None:
        request, found = self.request, self._study()
        if request.knows_its_input and self._is_finished(found):
            return
        self.output.check_lease()
        self.output.files.check_names(request.config.model)
        with connected(request, self.progress) as runtime:
            corpus = request.source.corpus or self._corpus(runtime)
            if self._is_finished(
                found := found if request.knows_its_input else self._study(corpus)
            ):
                return self.folder.remove()
            if not found.trials:  # those of another study
                found.source = request.identity(corpus)
                (self.folder / study.MANIFEST).remove()
                for child in self.folder.children() if self.folder.is_folder() else []:
                    if child.name != _CORPUS:
                        child.remove()
            self._search(found, corpus, runtime)

    def _search(self, found: Study, corpus: Corpus, runtime: Runtime) -> None:
        """Runs the trials that are left, and publishes the best."""
        config, progress, began = (
            self.request.config,
            self.progress,
            self.request.began - found.seconds,
        )
        model = fitted_to(Extent.of(corpus), config.model, config.from_data)
        features_of(
            corpus, model, self.request.attributes_of(found.source), progress
        )  # for its warnings
        holdout = Holdout.of(corpus, model)
        judge, trained = self._judge(corpus, holdout, runtime)
        if found.trials:
            progress.note(f"resuming after {counted(len(found.trials), 'trial')}")
        baselines = baselines_of(judge.unseen, corpus, holdout, runtime)
        address, retrains = address_for(self.request.source, config), not self.request.questions
        config = replace(config, model=model, input=corpus.options)
        request = replace(self.request, config=config, source=Prepared(trained))
        where = (self.folder, address, runtime, progress, began, self.output.check_lease)
        Search(
            found, Space.of(model, self.fixed, self.kind), judge, request, *where, retrains
        ).run()
        if (best := found.best) is None:
            raise RayvecError("Every trial diverged. Pass a lower --lr, or allow more --trials.")
        progress.note(f"the best is trial {best.number}: {described(best.settings)}")
        if ((home := trial_folder(self.folder, best)) / runs.MANIFEST).exists():
            scores = judge.final_scores(open_model(home), best.ranking, baselines)
            if retrains:
                request = request_for(request, best, self.folder / f"all-{best.number}", address)
                home = self._on_all_the_data(replace(request, source=Prepared(corpus)))
        else:  # the study went on after it was published, and its best is still the result
            home = self.output.folder
            scores = Report.of_run(home).epochs[-1].eval or []
        found.seconds = time.monotonic() - began
        found.most_trials, found.budget_seconds = limits_of(config)
        self._publish(Run.open(home), found, scores)

    def _on_all_the_data(self, request: Request) -> Location:
        """Trains with the best settings once more, and holds nothing out."""
        self.progress.stage("training with those settings on all the data")
        if self.kind == "sessions" and "holdout" not in self.fixed:  # for a refresh of the result
            usual = session_defaults(vars(request.config.model))["holdout"]
            request = replace(request, config=request.config.changed("search", holdout=usual))
        return train_quietly(request, Watcher(scores_itself=True, holds_out=False))

    def _study(self, corpus: Corpus | None = None) -> Study:
        """Returns the folder's study if it is this one, as far as can be told, or else a new one.

        Anything else there gives way only to --overwrite.
        """
        config, output, run = self.request.config, self.output, self.output.files.finished()
        settings = vars(config.model) | vars(config.input.stored())
        searched = list(Space.of(config.model, self.fixed, self.kind).ranges)
        new = Study(
            settings, searched, self.request.identity(corpus), digest_of(self.request.questions)
        )
        if run and not output.is_whole(functools.partial(check_whole, run)):
            return new
        published = Report.of_run(run.folder).tuning if run else None
        if (run and not published) or output.files.job():
            output.allow_replacing("a run that was not tuned")
        if old := Study.open(self.folder) or published:
            # Where a release moves the first trial's settings, the study goes on all the same.
            kept = {
                k: v for k, v in settings.items() if k in old.settings and k not in old.searched
            }
            if kept.get("attributes") and old.settings["attributes"]:  # it is known by its content
                del kept["attributes"]
            identity = self.request.identity(corpus, old.source)
            changes = changes_between(old.settings, old.source, kept, identity)
            changes += ["other options are fixed"] * (old.searched != new.searched)
            changes += ["the cases of --eval have changed"] * (old.questions != new.questions)
            if not changes:
                return old
            output.allow_replacing("a search made otherwise", changes)
        return new

    def _is_finished(self, found: Study) -> bool:
        """Whether the study has been published, under limits no lower than today's."""
        if not found.trials or (self.folder / study.MANIFEST).exists():
            return False
        ended_at = (found.most_trials, found.budget_seconds)
        limits = zip(limits_of(self.request.config), ended_at, strict=True)
        if any(old is not None and (new is None or new > old) for new, old in limits):
            return False
        self.progress.note(f"{self.output.folder} is already finished")
        return True

    def _corpus(self, runtime: Runtime) -> Corpus:
        """Prepares the input, unless an interrupted search has."""
        request, folder = self.request, self.folder / _CORPUS
        old = CorpusFolder(folder).finished()
        if old and request.knows_its_input and not corpus_changes(old, request):
            return old
        (folder / prepared.MANIFEST).remove()
        folder.remove()
        options, seed = request.config.input, request.config.model.seed
        preparer = Preparer(
            folder, options, runtime, self.progress, token_copies=SCORING_COPIES, seed=seed
        )
        return preparer.prepare(request.source)

    def _judge(self, corpus: Corpus, holdout: Holdout, runtime: Runtime) -> tuple[Judge, Corpus]:
        """Returns the judge, and the corpus that the trials train on."""
        for questions in self.request.questions:
            if not covers_any(corpus.tokens(), questions):
                raise RayvecError(
                    f"No case of {questions.file} has all its tokens in the vocabulary, so it "
                    "cannot tell trials apart. Check the file, --lowercase and --min-count."
                )
        if self.request.questions:
            return Judge.of(self.request.questions, holdout), corpus
        if self.kind == "graph":
            judge = Judge.of([held := draw_edges(corpus, _HOLDOUT)], holdout)
            self.progress.note(f"scoring on {counted(len(held), 'held-out edge')}")
            return judge, without_edges(corpus, held, self.folder / _CUT_CORPUS, runtime)
        self.progress.note(f"scoring on an item of each of {counted(len(holdout), 'session')}")
        return Judge.of(
            [held_out_cases(corpus, holdout, self.request.config.model)], holdout
        ), corpus

    def _publish(self, run: Run, found: Study, scores: list[Score]) -> None:
        """Makes the best trial's run the result, as a run on the input itself."""
        report, ranking = Report.of_run(run.folder), found.best.ranking if found.best else None
        last = report.epochs[-1].model_copy(update={"eval": scores, "ranking": ranking})
        report = report.model_copy(update={"epochs": [*report.epochs[:-1], last], "tuning": found})
        self.output.check_lease()
        staged = self.output.files.new_staging()
        for name in written.run_names(run.folder):
            if name not in (runs.MANIFEST, runs.REPORT, runs.PAGE):
                (staged / name).write((run.folder / name).read())
        (staged / runs.REPORT).write_json(report.model_dump(exclude_none=True))
        spec = replace(run.spec, source=found.source, also_read=self.request.also_read)
        save_run(Run(staged, spec, uuid.uuid4().hex, run.words, run.parts, ranking, run.listed))
        self.output.publish()
        (self.folder / study.MANIFEST).remove()
        self.folder.remove()
