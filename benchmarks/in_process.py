"""The product's own stages, round loop, trainers and shards, in one process and without Ray."""

from __future__ import annotations

import math
import tempfile
from pathlib import Path
from typing import Any

from rayvec.cluster.actors import Actors
from rayvec.cluster.needs import Workload
from rayvec.corpus.prepare import Preparer
from rayvec.input.sources import source_of
from rayvec.model.formats.word2vec import write_word2vec
from rayvec.options.sections import ClusterOptions, InputOptions, ModelOptions
from rayvec.progress import SILENT
from rayvec.runtime.inline import Inline
from rayvec.store.checkpoints import Checkpoints
from rayvec.store.prepared import Corpus
from rayvec.store.state import State
from rayvec.training.balancing import balance_tables
from rayvec.training.recovery import Recovery
from rayvec.training.rounds import Training
from rayvec_workers.records import INPUT, Vocabulary
from rayvec_workers.storage.location import Location


def prepared(corpus: Path, folder: Path) -> Corpus:
    return Preparer(Location.of(folder), InputOptions(), Inline()).prepare(source_of(corpus))


def train_here(corpus: Corpus, settings: dict[str, Any], output: Path, **cluster: Any) -> State:
    """Writes the vectors to `output` in word2vec's binary format."""
    options = ClusterOptions(shards=1, **cluster)
    workload = Workload.of_corpus(ModelOptions.of(settings), corpus)
    actors = Actors(workload, Vocabulary(corpus.counts), options, Inline(gpus=1), SILENT)

    def write() -> None:
        values = actors.client.read(INPUT, slice(0, corpus.words))
        with output.open("wb") as file:
            write_word2vec(file, corpus.tokens(), actors.model.dim, [values], binary=True)

    with tempfile.TemporaryDirectory() as folder:
        recovery = Recovery(actors, Checkpoints(Location.of(folder)), math.inf)
        Training(corpus, actors, recovery, balance_tables).run(write)
    return recovery.state
