"""The product's own stages, round loop, trainers and shards, in one process and without Ray."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rayvec.cluster.actors import Crew
from rayvec.cluster.needs import Workload
from rayvec.cluster.placement import Wishes
from rayvec.corpus.options import CorpusOptions
from rayvec.corpus.prepare import Preparer
from rayvec.corpus.stream import Course
from rayvec.progress import SILENT
from rayvec.readers.sources import resolve
from rayvec.runtime.inline import Inline
from rayvec.store.prepared import Corpus
from rayvec.store.state import State
from rayvec.training.rounds import Training
from rayvec.vectors.formats.word2vec import write_word2vec
from rayvec_workers.kernels import Backend
from rayvec_workers.method.sampling import keep_probability
from rayvec_workers.records import INPUT, Model, Words
from rayvec_workers.shard import Shard, read_range
from rayvec_workers.storage.location import Location


def prepared(corpus: Path, folder: Path) -> Corpus:
    return Preparer(Location.of(folder), CorpusOptions(), Inline()).prepare(resolve(corpus))


def train_here(
    corpus: Corpus,
    settings: dict[str, Any],
    output: Path,
    wishes: Wishes,
    backend: Backend | None = None,
    rule: Callable[..., Any] | None = None,
    runtime: Inline | None = None,
) -> State:
    """Writes the vectors to `output` in word2vec's binary format."""
    seed, names = settings.get("seed", 0), ("dim", "architecture", "loss", "window", "negative")
    model = Model(corpus.words, seed=seed, **{name: settings[name] for name in names})
    course = Course(settings["epochs"], settings["lr"], seed=seed)
    keep = keep_probability(corpus.counts, settings["sample"], "word2vec")
    workload = Workload.of(
        model, corpus.counts, keep, corpus.account.tokens_kept, corpus.pieces, course.epochs
    )
    new_shard = functools.partial(Shard, rule=rule)
    runtime = runtime or Inline(gpus=1)
    crew = Crew(
        workload, Words(corpus.counts), wishes, backend or Backend(), runtime, SILENT, new_shard
    )
    training = Training(corpus, course, keep, crew)

    def write() -> None:
        values = np.empty((corpus.words, model.dim), np.float32)
        read_range(crew.shard_group, INPUT, slice(0, corpus.words), values)
        with output.open("wb") as file:
            write_word2vec(file, corpus.tokens(), model.dim, [values], binary=True)

    training.run(write)
    return training.state
