"""The content of report.json."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from pydantic import BaseModel, field_serializer

from rayvec.evaluation.score import Score
from rayvec.store.account import Account, FeatureAccount
from rayvec.store.manifests import fields_of
from rayvec.store.ranking import Ranking
from rayvec.store.runs import REPORT
from rayvec.store.study import Study
from rayvec_workers.storage.location import Location


class EpochReport(BaseModel, frozen=True):
    tokens_trained: int
    tokens_subsampled: int
    tokens_held_out: int | None = None
    pairs: int
    loss: float
    validation_loss: float | None = None
    eval: list[Score] | None = None
    ranking: Ranking | None = None

    @field_serializer("eval", when_used="unless-none")
    def _with_every_key(self, scores: list[Score]) -> list[dict[str, Any]]:
        """Writes scores as `rayvec eval --json` gives them, with their null fields too."""
        return list(map(asdict, scores))


class HistoryPoint(BaseModel, frozen=True):
    words: int
    seconds: float
    loss: float
    lr: float


class TokenDrift(BaseModel, frozen=True):
    token: str | int
    drift: float


class Drift(BaseModel, frozen=True):
    """How a refresh changed the vocabulary, and how far the kept vectors moved."""

    tokens_kept: int
    tokens_added: int
    tokens_retired: int
    mean_drift: float
    median_drift: float
    most_drifted: list[TokenDrift]


class AlignmentReport(BaseModel, frozen=True):
    """The tokens that --align-to went by, and their mean cosine with the other model's."""

    tokens: int
    mean_cosine: float


class Report(BaseModel, frozen=True):
    rayvec_version: str
    tokens_read: int
    vocabulary_size: int
    words_per_second: float
    train_seconds: float
    total_seconds: float
    resumed_from_round: int
    rounds: int
    failures: int
    preemptions: int = 0  # nodes that were left at their notice
    runtime: str = "ray"  # or "process"
    trainers: int
    threads: int
    shards: int
    shares: str | None = None  # the trainers' weights, as --shares takes them
    backend: str
    device: str
    bytes_per_word: float
    pulled_bytes: int
    pushed_bytes: int
    seconds: dict[str, float]  # by step
    settings: dict[str, Any]  # by option
    origins: Mapping[str, str] = {}  # where each setting came from, unless it has its default
    input: Account
    epochs: list[EpochReport]
    history: list[HistoryPoint]
    features: FeatureAccount | None = None
    refresh: Drift | None = None
    alignment: AlignmentReport | None = None
    share_trained: float = 1.0  # of the epochs: less while it trains, or if it was stopped early
    tuning: Study | None = None

    @classmethod
    def of_run(cls, folder: Location) -> Report:
        with fields_of(folder / REPORT):
            return cls.model_validate((folder / REPORT).read_json())
