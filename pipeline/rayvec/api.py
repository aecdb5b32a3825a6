"""`rayvec.train`, `rayvec.tune` and `rayvec.prepare`."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rayvec.jobs.prepare import run_preparation
from rayvec.jobs.run import Watcher
from rayvec.jobs.train import run_training
from rayvec.model.loading import open_model
from rayvec.model.trained import TrainedModel
from rayvec.options.given import Given
from rayvec.options.groups import COMMAND_OPTIONS
from rayvec.options.keywords import speaking_of_keywords
from rayvec.options.sections import InputOptions
from rayvec.options.signatures import stub_of, with_option_signature
from rayvec.store.runs import Run
from rayvec.vectors.model import Vectors
from rayvec_workers.errors import RayvecError, needed, shown
from rayvec_workers.storage.location import Location

PathLike = str | os.PathLike[str]


@with_option_signature(COMMAND_OPTIONS["train"])
@speaking_of_keywords()
def train(
    input: Any = None,
    output: PathLike | None = None,
    *,
    config: PathLike | None = None,
    on_epoch: Callable[[dict[str, Any], Vectors], object] | None = None,
    **options: Any,
) -> Vectors:
    """Trains word vectors into the folder `output`, and returns them, to be loaded lazily.

    `input` is a path or several, an iterable of token lists, a Ray Dataset, or a table or a column
    of Arrow, pandas or Polars. Options win over the YAML file `config`. `on_epoch` is called after
    each epoch, with its record and a copy of the vectors. If it returns True, the run ends there.

    The same call again resumes an unfinished run, and does nothing to a finished one. Without
    `output`, the run lies in a temporary folder for as long as the returned vectors live.
    """
    given = Given.of("train", options | ({} if output is None else {"output": output}), config)
    if input is None and given.values.get("epochs") != 0:
        raise TypeError("train() missing 1 required positional argument: 'input'")
    if on_epoch is not None and not callable(on_epoch):
        raise RayvecError(f"on_epoch must be a function, not {shown(on_epoch)}.")

    def show(record: dict[str, Any], model: TrainedModel) -> object:
        assert on_epoch is not None
        return on_epoch(record, _with_tokenizer(model, given))

    watcher = Watcher(None if on_epoch is None else show)
    return _vectors_from(functools.partial(run_training, input, watcher=watcher), given)


@with_option_signature(COMMAND_OPTIONS["tune"])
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
    given = Given.of("tune", options | ({} if output is None else {"output": output}), config)
    needed("optuna", "Tuning")
    from rayvec.tuning.job import run_tuning

    return _vectors_from(functools.partial(run_tuning, input), given)


def _vectors_from(run: Callable[[Given], Location], given: Given) -> Vectors:
    """Runs a job, in a temporary folder if it has no --output, and opens its result."""
    folder = None if given.values.get("output") else _TemporaryRun()
    result = run(replace(given, flags={**given.flags, "output": folder.path}) if folder else given)
    report = Run.open(result).report()  # now, as the folder may be replaced
    vectors = _with_tokenizer(open_model(result).with_details(report=lambda: report), given)
    vectors._temporary = folder
    return vectors


def _with_tokenizer(model: TrainedModel, given: Given) -> Vectors:
    """Wraps a model for users, with the call's own tokenizer, which no run stores."""
    return Vectors(model.with_details(tokenizer=InputOptions.of(given.values).own_tokenizer))


class _TemporaryRun:
    """A folder that lives as long as this object. A forked process that ends leaves it alone."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="rayvec-")
        weakref.finalize(self, _remove_if_owner, self.path, os.getpid())


def _remove_if_owner(path: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


@with_option_signature(COMMAND_OPTIONS["prepare"])
@speaking_of_keywords()
def prepare(input: Any, output: PathLike, *, config: PathLike | None = None, **options: Any) -> str:
    """Counts, finds phrases and encodes once. Returns the folder, a valid input of `train`."""
    return run_preparation(
        input, Given.of("prepare", options | {"output": output}, config)
    ).folder.uri


if __name__ == "__main__":  # `make stubs`
    print(stub_of(train, tune, prepare), end="")
