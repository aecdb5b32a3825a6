"""One trial: an ordinary run on the prepared corpus, which may be stopped early."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from rayvec.jobs.request import Request
from rayvec.jobs.run import Watcher
from rayvec.jobs.train import train_as_requested
from rayvec.model.loading import open_model
from rayvec.model.trained import TrainedModel
from rayvec.progress import SILENT
from rayvec.runtime.connection import open_runtime
from rayvec.store.study import Trial
from rayvec.tuning.judge import Judge
from rayvec_workers.errors import DivergedError, warning_with
from rayvec_workers.storage.location import Location


@dataclass(frozen=True)
class TrialTask:
    trial: Trial
    request: Request  # with the trial's settings and folder
    judge: Judge
    bar: float | None  # the early score that it must reach
    seconds: float | None  # after which it gives up


def train_quietly(request: Request, watcher: Watcher) -> Location:
    """Runs a part of a search, which has given the input's warnings once for all."""
    with warning_with(show=lambda _: None):
        return train_as_requested(
            replace(request, began=time.monotonic()), SILENT, open_runtime, watcher
        )


class _CutShort(BaseException):
    """Not an `Exception`, as the run would save a checkpoint for that."""


def run_trial(task: TrialTask) -> Trial:
    began, trial, epochs = time.monotonic(), task.trial, task.request.config.model.epochs

    def is_judged(epoch: int) -> bool:
        nonlocal trial
        if task.seconds is not None and epoch < epochs and time.monotonic() - began > task.seconds:
            trial = replace(trial, state="late")
            raise _CutShort
        return epoch == -(-epochs // 3) < epochs

    def judge_early(_: object, model: TrainedModel) -> None:
        nonlocal trial
        score = task.judge.score(model, early=True).score
        trial = replace(trial, early_score=score)
        if task.bar is not None and score < task.bar:
            trial = replace(trial, state="poor")
            raise _CutShort

    try:
        folder = train_quietly(task.request, Watcher(judge_early, is_judged, scores_itself=True))
        verdict = task.judge.score(open_model(folder), early=False)
        trial = replace(trial, state="finished", **verdict._asdict())
    except DivergedError:
        trial = replace(trial, state="diverged")
    except _CutShort:
        pass
    return replace(trial, seconds=round(time.monotonic() - began, 2))
