"""`rayvec.train`, `rayvec.tune` and `rayvec.prepare`."""

from __future__ import annotations

import dataclasses
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from rayvec.config import make_config
from rayvec.keywords import speaking_of_keywords
from rayvec.options import PREPARE_OPTIONS, TRAIN_OPTIONS, TUNE_OPTIONS, Config, TuningOptions
from rayvec.signatures import stub_of, taking_options
from rayvec.training.job import run_training
from rayvec.training.preparation import run_preparation
from rayvec.tuning import run_tuning
from rayvec.vectors.loading import open_model
from rayvec.vectors.model import Vectors
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.storage.location import Location

PathLike = str | os.PathLike[str]
_NO_INPUT: Any = object()  # so that a call with gensim's `sentences=` gets as far as its answer


@taking_options(TRAIN_OPTIONS)
@speaking_of_keywords()
def train(
    input: Any = _NO_INPUT,
    output: PathLike | None = None,
    *,
    config: PathLike | None = None,
    on_epoch: Callable[[dict[str, Any], Vectors], object] | None = None,
    **options: Any,
) -> Vectors:
    """Trains word vectors into the folder `output`, and returns them, to be loaded lazily.

    `input` is a path or several, an iterable of token lists, a Ray Dataset, or a table or a column
    of Arrow, pandas or Polars. Options win over the YAML file `config`. `on_epoch` is called after
    each epoch, with its record and a copy of the vectors.

    The same call again resumes an unfinished run, and does nothing to a finished one. Without
    `output`, the run lies in a temporary folder for as long as the returned vectors live.
    """
    settings = make_config(options | ({} if output is None else {"output": output}), config)
    if input is _NO_INPUT:
        raise TypeError("train() missing 1 required positional argument: 'input'")
    if on_epoch is not None and not callable(on_epoch):
        raise RayvecError(f"on_epoch must be a function, not {shown(on_epoch)}.")
    for name in sorted(options.keys() & TuningOptions.names()):
        raise RayvecError(f"`{name}` is a keyword of rayvec.tune. Call that, or leave it out.")

    def run(output: Mapping[str, Any]) -> Location:
        return run_training(input, make_config({**settings.given, **output}), on_epoch=on_epoch)

    return _vectors_from(run, settings)


@taking_options(TUNE_OPTIONS)
@speaking_of_keywords()
def tune(
    input: Any, output: PathLike | None = None, *, config: PathLike | None = None, **options: Any
) -> Vectors:
    """Searches for the settings that score best on `eval`, and returns the best run's vectors.

    Without `eval`, it holds out an item of some sessions, or some of a graph's edges. Options that
    you give stay fixed, and a shipped `config` is where the search starts. Its settings stay unless
    a trial clearly beats them. `report["tuning"]` lists the trials.

    The same call again resumes, and with a higher limit goes on. It needs Optuna.
    """
    options |= {} if output is None else {"output": output}
    return _vectors_from(
        lambda output: run_tuning(input, {**options, **output}, config),
        make_config(options, config),
    )


def _vectors_from(run: Callable[[Mapping[str, Any]], Location], settings: Config) -> Vectors:
    """Calls `run` with the `output` option that the settings lack, if they do."""
    folder = None if settings.run.output else _TemporaryRun()
    stored = open_model(run({"output": folder.path} if folder else {}))
    report, tokenizer = stored.report(), settings.input.own_tokenizer  # the folder may be replaced
    vectors = Vectors(dataclasses.replace(stored, report=lambda: report, tokenizer=tokenizer))
    vectors._temporary = folder
    return vectors


class _TemporaryRun:
    """A folder that lives as long as this object. A forked process that ends leaves it alone."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="rayvec-")
        weakref.finalize(self, _remove_if_owner, self.path, os.getpid())


def _remove_if_owner(path: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


@taking_options(PREPARE_OPTIONS)
@speaking_of_keywords()
def prepare(input: Any, output: PathLike, *, config: PathLike | None = None, **options: Any) -> str:
    """Counts, finds phrases and encodes once. Returns the folder, a valid input of `train`."""
    return run_preparation(input, make_config(options | {"output": output}, config)).folder.uri


if __name__ == "__main__":  # `make stubs`
    print(stub_of(train, tune, prepare), end="")
