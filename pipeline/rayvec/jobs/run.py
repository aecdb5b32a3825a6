"""Training a job on its corpus, from the features and the holdout to the published run."""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from rayvec.cluster.actors import Actors
from rayvec.cluster.checks import admit_nodes
from rayvec.cluster.needs import Workload
from rayvec.cluster.shared_files import SharedFiles
from rayvec.corpus.holdout import NO_HOLDOUT
from rayvec.corpus.phrase_table import read_phrases
from rayvec.corpus.prepare import Preparer
from rayvec.input.attributes.table import Attributes
from rayvec.jobs.output import Output
from rayvec.jobs.request import Request
from rayvec.model.features import FeatureTable, find_features, tell_of_features
from rayvec.model.trained import TrainedModel
from rayvec.model.unfinished import write_outline
from rayvec.options.sections import Config, ModelOptions
from rayvec.progress import Progress, counted
from rayvec.report.record import Report
from rayvec.runtime import Runtime
from rayvec.signals import handled_by
from rayvec.store.checkpoints import Checkpoints
from rayvec.store.prepared import Corpus
from rayvec.store.runs import LEASE, PHRASES, REPORT, SEEN, USER_ITEMS, Run
from rayvec.store.specs import RunSpec
from rayvec.store.state import Epoch
from rayvec.store.workspace import Live, Workspace
from rayvec.training.callback import Callback
from rayvec.training.defaults import settings_hint
from rayvec.training.recovery import Recovery
from rayvec.training.results import report_of, save_run, write_tables
from rayvec.training.rounds import Training
from rayvec.training.scoring import Scoring
from rayvec.training.watching import LiveReport
from rayvec_workers.errors import WARNER, DiskFullError, UntrainedError, shown, warn
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import retry


@dataclass(frozen=True)
class Watcher:
    """Whoever looks at the model as it trains: a user's `on_epoch`, or a search."""

    on_epoch: Callable[[dict[str, Any], TrainedModel], object] | None = None
    wants_epoch: Callable[[int], bool] = lambda _: True
    scores_itself: bool = False  # if so, the run scores nothing and fits no ranking
    holds_out: bool = True  # if not, the run trains on the sessions of --holdout too


NO_WATCHER = Watcher()


def train_job(
    spec: RunSpec,
    corpus: Corpus,
    request: Request,
    output: Output[Workspace],
    runtime: Runtime,
    progress: Progress,
    watcher: Watcher,
) -> None:
    """Trains from the last checkpoint or the start, and publishes the run."""
    config, start, work = request.config, request.start, output.files
    _describe(corpus, spec, config, progress)
    alignment = request.anchors and request.anchors.match(corpus)
    features = features_of(corpus, spec.model, request.attributes_of(spec.source), progress)
    holdout = start.holdout(corpus, spec.model, progress) if watcher.holds_out else NO_HOLDOUT
    before = start.seen_before(spec.model)
    seen = before and before.with_corpus(corpus, runtime)
    scoring = Scoring(corpus, spec, holdout, start.ranking)
    if not watcher.scores_itself:
        _set_questions(scoring, request, work.work / "validation", runtime)

    progress.stage("starting the trainers")
    workload = Workload.of_corpus(spec.model, corpus).with_features(features, corpus.counts)
    word_bytes = corpus.text_bytes + 12 * corpus.words  # with a length and a count each
    work.check_room(workload.model.table_bytes, word_bytes)
    rows = start.rows(corpus, features, progress)
    words, features = rows.vocabulary(corpus.counts, workload.model)
    scoring.edges = edges = rows.edges(corpus)
    if edges:
        user, item = (shown(corpus.tokens()[ids[0]].as_py()) for ids in (edges.users, edges.items))
        progress.note(f"the graph is two-sided, with users such as {user} and items such as {item}")
    files = SharedFiles(corpus.unchecked_files, [work.folder / LEASE])
    admit_nodes(files, config, runtime, trains=True)
    actors = Actors(workload, words, config.cluster, runtime, progress, features)
    checkpoints = Checkpoints(work.checkpoints, output.check_lease)
    first_rows, seconds = rows.write if start.continues else None, config.run.checkpoint_seconds
    recovery = Recovery(actors, checkpoints, seconds, first_rows, request.began)

    report_so_far = functools.partial(report_of, corpus, len(holdout), recovery, spec)

    def last_step(actors: Actors) -> None:
        rows.last_step(actors)
        if alignment:
            alignment.rotate(actors)

    def stage_result() -> None:
        output.check_lease()
        staged = work.new_staging()
        parts = write_tables(corpus, actors, staged)
        if (corpus.folder / PHRASES).exists():
            (staged / PHRASES).write((corpus.folder / PHRASES).read())
        if edges:
            edges.write(staged / USER_ITEMS)
        if seen:
            (staged / SEEN).write(seen.prints.astype("<u8").data)
        ends = {
            "refresh": rows.save(actors, staged),
            "alignment": alignment and alignment.report(actors),
        }
        report = report_so_far().model_copy(update=ends)
        (staged / REPORT).write_json(report.model_dump(exclude_none=True))
        output.check_lease()
        ranking = (report.epochs[-1].ranking if report.epochs else None) or start.ranking
        source = spec.source | request.alignment_identity
        final = replace(spec, source=source, also_read=request.also_read)
        save_run(
            Run(staged, final, uuid.uuid4().hex, corpus.words, parts, ranking, len(features.listed))
        )

    def write_result() -> None:
        _check_trained(recovery.state.epochs, corpus.account.tokens_kept, start.continues)
        progress.stage("writing the vectors")
        retry(DiskFullError, stage_result)

    callback = (
        Callback(watcher.on_epoch, scoring, watcher.wants_epoch) if watcher.on_epoch else None
    )
    prepared = corpus.folder.uri if request.source.corpus else None
    live = Live(prepared, corpus.words, start.ranking.to_json() if start.ranking else None)
    watched = _watched(output, live, report_so_far)
    write_outline(work.outline, features, edges)
    with handled_by(recovery.stop):
        with contextlib.closing(watched):
            steps = last_step, scoring, callback, holdout, watched.write_if_due
            Training(corpus, actors, recovery, *steps).run(write_result)
        output.publish()


def _watched(output: Output[Workspace], live: Live, report: Callable[[], Report]) -> LiveReport:
    """Lets other commands look at the job from now on. A resumed one keeps its last report."""

    def write(live: Live) -> None:
        output.check_lease()
        output.files.record_live(live)

    write(replace(live, report=old.report if (old := output.files.live()) else None))
    return LiveReport(live, report, write)


def features_of(
    corpus: Corpus, model: ModelOptions, attributes: Attributes | None, progress: Progress
) -> FeatureTable:
    if not model.has_features:
        return FeatureTable.none(corpus.words)
    features = find_features(corpus.tokens(), model, attributes)
    tell_of_features(features, corpus.tokens(), attributes, progress)
    return features


def _describe(corpus: Corpus, spec: RunSpec, config: Config, progress: Progress) -> None:
    if not spec.model.epochs:
        return
    account = corpus.account
    progress.note(
        f"{account.tokens_read:,} tokens in {counted(account.lines, 'line')}; "
        f"{corpus.words:,} words in the vocabulary; "
        f"{account.tokens_dropped_rare:,} rare tokens dropped"
    )
    if hint := settings_hint(corpus, config):
        progress.note(WARNER.get().reword(hint))
    if spec.origins.get("epochs") == "data":
        progress.note(f"{counted(spec.model.epochs, 'epoch')} suit this much data")


def _set_questions(scoring: Scoring, request: Request, folder: Location, runtime: Runtime) -> None:
    """Gives the scoring its files of --eval, and encodes the input of --validation in `folder`."""
    corpus, questions = scoring.corpus, request.questions
    if scoring.spec.input.keeps_decimals != request.config.input.keeps_decimals:
        questions = request.read_questions(scoring.spec)
    # A refresh counts no co-occurrences, as those would lack all that the old model has seen.
    scoring.ask(questions, None if request.start.continues else runtime)
    if request.validation:
        vocabulary = pa.table({"token": corpus.tokens(), "count": corpus.counts})
        options = corpus.options.restored(request.config.input.tokenizer)
        folder.remove()
        preparer, phrases = (
            Preparer(folder, options, runtime),
            read_phrases(corpus.folder / PHRASES),
        )
        scoring.validation = preparer.prepare_for(request.validation, vocabulary, phrases)


def _check_trained(epochs: list[Epoch], kept: int, continues: bool) -> None:
    if not epochs:
        return
    if not any(epoch.pairs for epoch in epochs):
        problem = (
            "Nothing was learned: no two tokens shared a line after subsampling. "
            "Put a sentence or session on each line; on a tiny corpus, pass --sample 0."
        )
        if not continues:  # the vectors would be their random start
            raise UntrainedError(problem)
        warn(problem)
    elif epochs[-1].tokens_trained < kept / 10:
        warn(
            f"Subsampling kept only {epochs[-1].tokens_trained / kept:.0%} of the tokens, as "
            "it does when the vocabulary is small. Consider a higher --sample, or --sample 0."
        )
