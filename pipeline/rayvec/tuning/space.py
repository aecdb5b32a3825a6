"""The settings that are searched, and Optuna's proposals among them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState, create_trial

from rayvec.options.sections import ModelOptions
from rayvec.store.study import Trial
from rayvec_workers.method.generator import derive

Kind: TypeAlias = Literal["words", "sessions", "graph"]

# For each of those kinds of input.
_RANGES: dict[str, tuple[Any, Any, Any]] = {
    "window": ((2, 15), (2, 20), (3, 15)),
    "negative": ((3, 30), (10, 100), (3, 20)),
    "ns_exponent": ((0.25, 1.0), (-0.5, 1.0), (0.0, 1.0)),
    "sample": ([1e-3, 3e-4, 1e-4, 3e-5], [0.0, 1e-3, 1e-4], [0.0, 1e-3]),
    "lr": ((0.015, 0.15), (0.02, 0.15), (0.004, 0.04)),
    "epochs": ((3, 30), (10, 150), (1, 3)),
    "context": (None, ["before", "both"], None),
}
_RANDOM_TRIALS = 3  # before the search learns from its results; few, as trials are dear
_PROPOSALS = 50


@dataclass(frozen=True)
class Space:
    """The ranges of the settings that are searched, and the first trial's values."""

    ranges: dict[str, BaseDistribution]
    start: dict[str, Any]
    seed: int

    @classmethod
    def of(cls, start: ModelOptions, fixed: Collection[str], kind: Kind) -> Space:
        """Makes the ranges of what is not `fixed`, each widened to hold the first trial's value."""
        values, ranges = vars(start) | {"lr": start.rates[0]}, dict[str, BaseDistribution]()
        unused: tuple[str, ...] = ("negative", "ns_exponent") if start.loss == "hs" else ()
        unused += ("context",) if start.is_unordered else ()
        for name, by_kind in _RANGES.items():
            value, usual = values[name], by_kind[get_args(Kind).index(kind)]
            if name in fixed or name in unused or usual is None or value == "all":
                continue
            if isinstance(usual, list):
                ranges[name] = CategoricalDistribution(list(dict.fromkeys([value, *usual])))
                continue
            low, high = min(value, usual[0]), max(value, usual[1])
            if name == "lr":
                ranges[name] = FloatDistribution(max(low, start.rates[1]), high, log=True)
            elif name == "ns_exponent":
                ranges[name] = FloatDistribution(low, high)
            else:
                ranges[name] = IntDistribution(int(low), int(high), log=True)
        return cls(ranges, {name: values[name] for name in ranges}, start.seed)

    def proposals(self, trials: Sequence[Trial]) -> Iterator[dict[str, Any]]:
        """Settings for the next trial that none has had. They follow from the trials so far."""
        if not trials:
            yield self.start
            return
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS,
            multivariate=True,
            seed=derive(self.seed, len(trials)) % 2**32,
        )
        with _quiet_optuna():
            study = optuna.create_study(direction="maximize", sampler=sampler)
        for trial in trials:
            # One that began from another config may lie outside the ranges.
            with contextlib.suppress(ValueError):
                if trial.state not in ("running", "late"):
                    study.add_trial(self._as_optuna(trial))
        for _ in range(_PROPOSALS):
            with _quiet_optuna():
                asked = study.ask(self.ranges)
                study.tell(asked, state=TrialState.FAIL)  # so that it sways no later proposal
            settings = {name: self._rounded(name, asked.params[name]) for name in self.ranges}
            if all(settings != trial.settings for trial in trials):
                yield settings

    def _rounded(self, name: str, value: Any) -> Any:
        if isinstance(limits := self.ranges[name], FloatDistribution):
            return min(max(float(f"{value:.2g}"), limits.low), limits.high)
        return value

    def _as_optuna(self, trial: Trial) -> optuna.trial.FrozenTrial:
        return create_trial(
            state=TrialState.PRUNED if trial.score is None else TrialState.COMPLETE,
            value=trial.score,
            params=trial.settings,
            distributions=self.ranges,
            intermediate_values={} if trial.early_score is None else {1: trial.early_score},
        )


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
