"""Summing a finished training up for report.json."""

import dataclasses
import math

from rayvec import __version__
from rayvec.report.record import Drift, EpochReport, HistoryPoint, Report
from rayvec.store.prepared import Corpus
from rayvec.store.specs import RunSpec
from rayvec.store.state import Epoch
from rayvec.training.recovery import Recovery


def epoch_report(epoch: Epoch, corpus: Corpus, held_out: int) -> EpochReport:
    return EpochReport(
        tokens_trained=epoch.tokens_trained,
        tokens_subsampled=corpus.account.tokens_kept - held_out - epoch.tokens_trained,
        tokens_held_out=held_out or None,
        pairs=epoch.pairs,
        loss=epoch.summed_loss / max(1, epoch.pairs),
        **epoch.scores,
    )


def report_of(
    corpus: Corpus, held_out: int, recovery: Recovery, spec: RunSpec, drift: Drift | None
) -> Report:
    state, plan, cluster = recovery.state, recovery.actors.plan, recovery.actors.options
    account, words = corpus.account, corpus.account.tokens_read * spec.model.epochs
    seconds = dataclasses.asdict(state.seconds)
    seconds["other"] = max(0.0, state.train_seconds - math.fsum(seconds.values()))
    history = [
        HistoryPoint(
            words=round(words * point.cursor / plan.schedule.end),
            seconds=round(point.seconds, 3),
            loss=point.loss,
            lr=spec.model.learning_rate(point.cursor / plan.schedule.end),
        )
        for point in state.history
    ]
    return Report(
        rayvec_version=__version__,
        tokens_read=account.tokens_read,
        vocabulary_size=corpus.words,
        words_per_second=words / state.train_seconds,
        train_seconds=state.train_seconds,
        total_seconds=recovery.total_seconds,
        resumed_from_round=recovery.found.round,
        rounds=state.round,
        failures=recovery.failures,
        runtime=recovery.actors.runtime.name,
        trainers=len(plan.trainers),
        threads=max(place.threads for place in plan.trainers),
        shards=len(plan.shards),
        backend=cluster.backend_name,
        device=cluster.device,
        bytes_per_word=(state.pulled_bytes + state.pushed_bytes) / words,
        pulled_bytes=state.pulled_bytes,
        pushed_bytes=state.pushed_bytes,
        seconds=seconds,
        settings=spec.stored_settings,
        input=account,
        epochs=[epoch_report(epoch, corpus, held_out) for epoch in state.epochs],
        history=history,
        features=recovery.actors.features.account,
        refresh=drift,
    )
