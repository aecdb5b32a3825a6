"""The search's loop: which trial comes next, where it runs, and when there are no more."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from rayvec.cluster.costs import relative_compute
from rayvec.cluster.needs import Workload
from rayvec.jobs.request import Request
from rayvec.options.sections import Config
from rayvec.progress import Progress, counted
from rayvec.runtime import Runtime, WorkerLostError
from rayvec.runtime.connection import PROCESS
from rayvec.store.study import Study, Trial
from rayvec.tuning.judge import Judge
from rayvec.tuning.space import Space
from rayvec.tuning.trial import TrialTask, run_trial
from rayvec_workers.errors import warn
from rayvec_workers.shard_client import Future
from rayvec_workers.storage.location import Location

_USUAL_TRIALS = 20
_TRIALS_BEFORE_STOPPING = 3  # from then on, one below the median of the early scores is stopped
_MOST_THREADS = 4  # of a trial that runs beside others
_MOST_COST = 6  # of a trial, over the first one's
_MOST_OF_BUDGET, _KEPT_FOR_THE_END = 1 / 3, 0.03
_MOST_LOSSES = 3
_ENDINGS = {
    "poor": "stopped early, as it trailed the others",
    "late": "stopped, as time ran out",
    "diverged": "diverged",
}


def limits_of(config: Config) -> tuple[int | None, float | None]:
    """Returns the most trials, and the most seconds."""
    trials, seconds = config.tuning.trials, config.tuning.budget_seconds
    return trials or (None if seconds else _USUAL_TRIALS), seconds


def trial_folder(folder: Location, trial: Trial) -> Location:
    return folder / f"trial-{trial.number}"


def request_for(search: Request, trial: Trial, output: Location, address: str | None) -> Request:
    """Returns the request for a run with a trial's settings."""
    config = search.config.changed(
        "search", **trial.settings, output=output.uri, address=address, eval=()
    )
    return replace(search, config=config, questions=())


def described(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items())


@dataclass
class Search:
    """Proposes and runs a study's trials until a limit is reached."""

    study: Study
    space: Space
    judge: Judge
    request: Request  # whose source is the corpus that the trials train on
    folder: Location
    address: str | None  # of `runtime`
    runtime: Runtime
    progress: Progress
    began: float  # when the study would have, had it never been interrupted
    check_lease: Callable[[], None]
    retrains: bool  # whether the best trial's settings are trained once more, on all the data
    running: list[tuple[Future, Trial]] = field(default_factory=list)

    def run(self) -> None:
        slots, self.claim = self._slots()
        if slots > 1:
            self.progress.note(f"{counted(slots, 'trial')} at a time")
        waiting = [trial for trial in self.study.trials if trial.state == "running"]
        losses = Counter[int]()
        while True:
            while len(self.running) < slots and (
                trial := waiting.pop() if waiting else self._next()
            ):
                self.running.append((self._start(trial), trial))
            if not self.running:
                return
            done = self.runtime.first_done([call for call, _ in self.running]) if self.claim else 0
            future, trial = self.running.pop(done)
            try:
                self._record(self.runtime.get([future])[0] if self.claim else future)
            except WorkerLostError:
                losses[trial.number] += 1
                if losses[trial.number] > _MOST_LOSSES:
                    raise
                warn(f"Trial {trial.number} lost its worker, and is run again.")
                waiting.append(trial)

    def _slots(self) -> tuple[int, dict[str, float] | None]:
        """Returns how many trials run at once, and what each claims. One that claims nothing runs
        from this process, as `train` would."""
        options, nodes = self.request.config.cluster, self.runtime.nodes()
        if self.runtime.name != "ray" or self.runtime.is_reserved or options.needs_actors:
            return 1, None
        if options.uses_gpus:
            slots, claim = sum(int(node.gpus) for node in nodes), {"GPU": 1.0}
        else:
            cpus = [int(node.cpus) for node in nodes]
            threads = options.threads or max(1, min(_MOST_THREADS, max(cpus), sum(cpus) // 2))
            slots, claim = sum(count // threads for count in cpus), {"CPU": float(threads)}
        return (slots, claim) if slots > 1 else (1, None)

    def _seconds_left(self) -> float | None:
        _, budget = limits_of(self.request.config)
        best, spent = self.study.best, time.monotonic() - self.began
        last_run = best.seconds if best and self.retrains else 0.0
        return budget and budget * (1 - _KEPT_FOR_THE_END) - spent - last_run

    def _cost(self, settings: dict[str, Any]) -> float:
        corpus = self.request.source.corpus
        assert corpus
        options = replace(self.request.config.model, **settings)
        load = Workload.of(options, corpus.counts, corpus.account.tokens_kept, corpus.pieces)
        return options.epochs * load.kept_per_piece * relative_compute(load.model)

    def _next(self) -> Trial | None:
        """Returns the first proposal that there is time for."""
        trials, (most, budget), left = (
            self.study.trials,
            limits_of(self.request.config),
            self._seconds_left(),
        )
        is_needed = self.study.best is None and not self.running  # whatever time it takes
        if len(trials) >= (most or len(trials) + 1) or (left and left < 0 and not is_needed):
            return None
        affordable = _MOST_COST * self._cost(self.space.start)
        rates = [t.seconds / self._cost(t.settings) for t in trials if t.state == "finished"]
        if budget and left and rates:
            seconds = left
            if self.retrains and (best := self.study.best):  # if it wins, it is trained twice
                seconds = min(left, (left + best.seconds) / 2)
            affordable = min(seconds, budget * _MOST_OF_BUDGET) / statistics.median(rates)
        for settings in self.space.proposals(trials):
            if self._cost(settings) <= affordable:
                trials.append(Trial(len(trials) + 1, settings))
                self._save()
                return trials[-1]
        return None

    def _start(self, trial: Trial) -> Future:
        self.progress.stage(f"trial {trial.number}: {described(trial.settings)}")
        early = [t.early_score for t in self.study.trials if t.early_score is not None]
        may_stop = self.study.best is not None or bool(self.running)
        address = PROCESS if self.claim else self.address
        request = request_for(self.request, trial, trial_folder(self.folder, trial), address)
        bar = (
            statistics.median(early) if early[_TRIALS_BEFORE_STOPPING - 1 :] and may_stop else None
        )
        seconds = self._seconds_left() if may_stop else None
        task = TrialTask(trial, request, self.judge, bar, seconds)
        return self.runtime.submit(run_trial, task, self.claim) if self.claim else run_trial(task)

    def _record(self, trial: Trial) -> None:
        self.study.trials[trial.number - 1] = trial
        self._save()
        best = self.study.best
        is_open = self.study.trials[0].state == "running"  # any trial may yet be its best rival
        for other in self.study.trials:
            if other is not best and other.state != "running" and not (is_open and other.score):
                trial_folder(self.folder, other).remove()
        ending = _ENDINGS.get(trial.state) or f"scored {trial.score:.4f}"
        lead = f"; the best is {best.score:.4f}" if best and best is not trial else ""
        if best and (trial.score or 0) > (best.score or 0):
            lead = ", which chance could explain" + lead
        lead = lead or ", the best so far" * (best is trial)
        self.progress.note(f"trial {trial.number}, {trial.seconds:.0f} s: {ending}{lead}")

    def _save(self) -> None:
        self.check_lease()
        self.study.seconds = time.monotonic() - self.began
        self.study.save(self.folder)
