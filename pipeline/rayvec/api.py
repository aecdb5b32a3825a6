"""`rayvec.train` and `rayvec.prepare`."""

from __future__ import annotations

import os
import tempfile
from typing import Any

from rayvec.config import make_config
from rayvec.training.job import run_training
from rayvec.training.preparation import run_preparation
from rayvec.vectors.loading import load
from rayvec.vectors.model import Vectors

PathLike = str | os.PathLike[str]


def train(
    input: Any, output: PathLike | None = None, *, config: PathLike | None = None, **options: Any
) -> Vectors:
    """Trains word vectors into the folder `output`, and returns them, to be loaded lazily.

    `input` is a path or several, a Ray Dataset, an Arrow table, or an iterable of token lists.
    `options` are those of `rayvec train`, in underscores, and win over the YAML file `config`.
    The same call again resumes an unfinished run, and does nothing to a finished one. Without
    `output`, the run lies in a temporary folder for as long as the returned vectors live.
    """
    settings = make_config(options | ({} if output is None else {"output": output}), config)
    if settings.run.output is not None:
        return load(run_training(input, settings).uri)
    folder = tempfile.TemporaryDirectory(prefix="rayvec-")
    vectors = load(run_training(input, make_config({**settings.given, "output": folder.name})).uri)
    vectors._temporary = folder
    return vectors


def prepare(input: Any, output: PathLike, *, config: PathLike | None = None, **options: Any) -> str:
    """Counts, finds phrases and encodes once. Returns the folder, a valid input of `train`."""
    return run_preparation(input, make_config(options | {"output": output}, config)).folder.uri
