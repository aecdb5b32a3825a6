"""One trial: an ordinary run on the prepared corpus, which may be stopped early."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Any

from rayvec.config import make_config
from rayvec.store.study import Trial
from rayvec.training.job import TrialRules, run_training
from rayvec.tuning.judge import Judge
from rayvec.vectors.loading import open_model
from rayvec.vectors.model import Vectors
from rayvec_workers.errors import DivergedError
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location


@dataclass(frozen=True)
class TrialTask:
    trial: Trial
    corpus: Location
    options: dict[str, Any]  # all of the run's, with its output
    judge: Judge
    counts: Array  # to rank by
    bar: float | None  # the early score that it must reach
    seconds: float | None  # after which it gives up


class _CutShort(BaseException):
    """Not an `Exception`, as the run would save a checkpoint for that."""


def run_trial(task: TrialTask) -> Trial:
    began, trial, config = time.monotonic(), task.trial, make_config(task.options)
    epochs = config.model.epochs

    def is_judged(epoch: int) -> bool:
        nonlocal trial
        if task.seconds is not None and epoch < epochs and time.monotonic() - began > task.seconds:
            trial = replace(trial, state="late")
            raise _CutShort
        return epoch == -(-epochs // 3) < epochs

    def judge_early(_: object, vectors: Vectors) -> None:
        nonlocal trial
        score = task.judge.score(vectors._stored, task.counts, early=True).score
        trial = replace(trial, early_score=score)
        if task.bar is not None and score < task.bar:
            trial = replace(trial, state="poor")
            raise _CutShort

    try:
        folder = run_training(
            task.corpus, config, on_epoch=judge_early, trial=TrialRules(is_judged)
        )
        verdict = task.judge.score(open_model(folder), task.counts, early=False)
        trial = replace(trial, state="finished", **verdict._asdict())
    except DivergedError:
        trial = replace(trial, state="diverged")
    except _CutShort:
        pass
    return replace(trial, seconds=round(time.monotonic() - began, 2))
