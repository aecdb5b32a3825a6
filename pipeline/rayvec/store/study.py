"""A search's trials. They lie in RUN/_rayvec-tuning until it ends, and then in report.json."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from rayvec.store.manifests import fields_of, read_manifest, write_manifest
from rayvec.store.ranking import Ranking
from rayvec_workers.storage.location import Location

FOLDER, MANIFEST = "_rayvec-tuning", "study.json"
_LEAST_T = 2.8


@dataclass(frozen=True)
class Trial:
    """One set of settings that a search tried, and how it fared."""

    number: int  # from 1
    settings: dict[str, Any]  # those that are searched
    state: Literal["running", "finished", "poor", "late", "diverged"] = "running"
    early_score: float | None = None  # after a third of its epochs
    score: float | None = None
    ranking: Ranking | None = None
    seconds: float = 0.0
    parts: list[float] | None = None  # the score on each tenth of the cases; from version 2

    def clearly_beats(self, other: Trial) -> bool:
        """Whether it wins a paired t-test, whose bar is high as the best of many trials is
        lucky."""
        assert self.score is not None and other.score is not None
        if self.parts is None or self.score <= other.score:
            return self.score > other.score
        leads = np.subtract(self.parts, other.parts or other.score)
        return bool(leads.mean() > _LEAST_T * leads.std(ddof=1) / len(leads) ** 0.5)


@dataclass
class Study:
    """`settings`, `searched`, `source` and `questions` say which search it is."""

    settings: dict[str, Any]  # the first trial's
    searched: list[str]
    source: dict[str, Any]  # the identity of the input
    questions: str  # a digest
    trials: list[Trial] = field(default_factory=list)
    seconds: float = 0.0
    # The limits at which it last ended.
    most_trials: int | None = None
    budget_seconds: float | None = None

    @property
    def best(self) -> Trial | None:
        """The first trial, which has the settings that the search began with, unless others
        clearly beat it."""
        finished = [trial for trial in self.trials if trial.state == "finished"]
        if finished and (first := finished[0]).number == 1:
            finished = [first, *(trial for trial in finished if trial.clearly_beats(first))]
        return max(finished, key=lambda trial: trial.score or 0, default=None)

    def save(self, folder: Location) -> None:
        write_manifest(folder / MANIFEST, "study", asdict(self))

    @classmethod
    def open(cls, folder: Location) -> Study | None:
        if not (path := folder / MANIFEST).exists():
            return None
        content = read_manifest(path, "study")
        with fields_of(path):
            trials = [
                Trial(**stored | {"ranking": Ranking.from_json(stored["ranking"])})
                for stored in content.pop("trials")
            ]
            if [trial.number for trial in trials] != [*range(1, len(trials) + 1)]:
                raise ValueError("its trials are not numbered from 1")  # they name folders
            return cls(**content, trials=trials)
