"""`rayvec eval` and `Vectors.evaluate`: reading files of any kind, and scoring a model on them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rayvec.evaluation.evaluator import Evaluator
from rayvec.evaluation.files import read_questions
from rayvec.evaluation.score import Score
from rayvec.input.sources import source_of
from rayvec.model.filters import TokenFilter
from rayvec.model.trained import TrainedModel
from rayvec.options.given import Given
from rayvec.options.resolving import resolve
from rayvec_workers.errors import RayvecError, warn
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location


@dataclass(frozen=True)
class Asked:
    """How the files are to be scored."""

    kind: str
    limit: int | None  # of --restrict-vocab
    depths: Sequence[int]
    train: Any  # the model's input, or None
    only: TokenFilter


def score_files(
    model: TrainedModel, paths: Sequence[str | os.PathLike[str]], asked: Asked, given: Given
) -> list[Score]:
    # The baselines' modules load SciPy, which is slow.
    if asked.kind == "links":
        from rayvec.evaluation.links import LinkJudge

        if asked.train is None:
            raise RayvecError(
                "Scoring links needs the edges that the model was trained on, as those are no "
                "wrong answers. Give them with --train."
            )
        if asked.limit:
            raise RayvecError("Links are ranked among all nodes. Drop --restrict-vocab.")
        if given.values.get("repeats"):
            raise RayvecError("Links are ranked among the edges that are new. Drop --repeats.")
        judge = LinkJudge(model, source_of(asked.train), given, asked.only)
        return [judge.score(Location.of(path), asked.depths) for path in paths]
    tokenizer, evaluator = model.input_options.own_tokenizer, Evaluator(model, only=asked.only)
    files = [
        read_questions(Location.of(path), model.spec, asked.kind, given, tokenizer)
        for path in paths
    ]
    baselines: list[dict[str, Array]] = [{} for _ in files]
    if asked.train is not None:
        from rayvec.evaluation.baselines import baselines_from_input

        options = model.input_options if model.run else resolve(given).input
        baselines = baselines_from_input(files, source_of(asked.train), options, asked.only)
    pairs = zip(files, baselines, strict=True)
    scores = [evaluator.score(file, others, asked.limit, asked.depths) for file, others in pairs]
    if asked.kind == "auto" and model.input_options.edges:
        for score in (score for score in scores if score.kind == "sessions"):
            warn(f"Took {score.name} for sessions. If it holds edges, pass --kind links.")
    return scores
