"""The model of an unfinished run, from its last checkpoint.

A checkpoint holds bare rows. Their tokens are in the run's corpus, and what else a model needs is
in the run's *outline*, an Arrow file of one row.
"""

from __future__ import annotations

import tempfile
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rayvec.corpus.phrase_table import read_phrases
from rayvec.corpus.user_items import UserItems
from rayvec.model.features import FeatureTable
from rayvec.model.rows import HeldRows, Rows
from rayvec.model.subwords import Subwords
from rayvec.model.trained import TrainedModel
from rayvec.store.checkpoints import Checkpoint, Checkpoints
from rayvec.store.prepared import Corpus
from rayvec.store.ranking import Ranking
from rayvec.store.runs import PHRASES
from rayvec.store.workspace import Job, Workspace
from rayvec_workers.errors import DamagedFileError, RayvecError, warn
from rayvec_workers.layout import Layout
from rayvec_workers.records import TABLES, Features
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.saved_rows import load_rows


def write_outline(path: Location, features: FeatureTable, edges: UserItems | None) -> None:
    if not (features.account or edges):
        return
    arrays = {"listed": features.listed, "attributes": features.attributes}
    arrays |= {"buckets": features.buckets, "edges": edges.pairs if edges else None}
    for table, composed in enumerate(features.of_tokens):
        arrays |= {f"{name} {table}": getattr(composed, name, None) for name in Features._fields}
    row = pa.record_batch(
        {
            name: pa.LargeListArray.from_arrays([0, len(values)], pa.array(values))
            for name, values in arrays.items()
            if values is not None
        }
    )

    def fill(file: object) -> None:
        with pa.ipc.new_stream(file, row.schema) as writer:
            writer.write_batch(row)

    path.write_with(fill)


def _read_outline(path: Location, job: Job, words: int) -> tuple[FeatureTable, UserItems | None]:
    if not (job.spec.model.has_features or path.exists()):
        return FeatureTable.none(words), None
    try:
        row = pa.ipc.open_stream(path.read()).read_next_batch()
    except pa.ArrowException as error:
        raise DamagedFileError.at(path, str(error)) from error
    arrays = {name: row[name][0].values for name in row.schema.names}
    listed, attributes = arrays.pop("listed"), arrays.pop("attributes")
    numbers = {name: values.to_numpy() for name, values in arrays.items()}
    inputs, outputs = (
        Features(numbers[f"starts {t}"], numbers[f"rows {t}"]) if f"rows {t}" in numbers else None
        for t in TABLES
    )
    subwords, buckets = Subwords.of(job.spec.model), numbers.get("buckets")
    features = FeatureTable(words, listed, attributes, subwords, buckets, (inputs, outputs))
    return features, UserItems(numbers["edges"]) if "edges" in numbers else None


def _tables(checkpoint: Checkpoint, dim: int) -> list[Rows]:
    """Copies the rows into temporary files, as the run will remove this checkpoint."""
    tables: list[Rows] = []
    for table in TABLES:
        parts = [part for part in checkpoint.files if part.table == table]
        with tempfile.TemporaryFile() as file:
            shape = (sum(part.rows for part in parts), dim)
            values = np.asarray(np.memmap(file, np.float32, "w+", shape=shape))
        for part in parts:
            load_rows(checkpoint.folder, part, Layout(1), 0, values)
        tables.append(HeldRows(values))
    return tables


def _latest(work: Workspace, dim: int) -> tuple[Checkpoint, list[Rows]] | None:
    """Reads the last checkpoint; or, if the run replaces that meanwhile, the next."""
    checkpoints = Checkpoints(work.checkpoints)
    while checkpoint := checkpoints.latest():
        try:
            return checkpoint, _tables(checkpoint, dim)
        except RayvecError:
            if checkpoints.latest() == checkpoint:
                raise
    return None


def open_unfinished(folder: Location) -> TrainedModel | None:
    """Returns the model as of the last checkpoint, with a warning; or None if there is none."""
    work = Workspace(folder)
    if not (job := work.job()):
        return None
    live, spec = work.live(), job.spec
    if live and live.corpus and job.corpus is None:
        corpus = replace(Corpus.open(Location(live.corpus)), words=live.words)
        if corpus.digest != spec.source["digest"]:
            raise RayvecError(f"{live.corpus} has changed, so the tokens of {folder} are unknown.")
    elif job.corpus and work.has_corpus(job) and (live or not spec.model.has_features):
        corpus = Corpus.open(work.locate(job.corpus))
    else:
        return None
    if not (found := _latest(work, spec.model.dim)):
        return None
    (checkpoint, tables), phrases = found, read_phrases(corpus.folder / PHRASES)
    features, edges = _read_outline(work.outline, job, corpus.words)
    fitted = [epoch.scores.get("ranking") for epoch in checkpoint.state.epochs]
    ranking = Ranking.from_json(next(filter(None, fitted[::-1]), live.ranking if live else None))
    done = checkpoint.state.cursor / (corpus.pieces * spec.model.epochs)
    warn(
        f"The run in {folder} is not finished. These are the vectors of its last checkpoint, "
        f"after {done:.0%} of the training."
    )
    model = features.model(folder, tables, corpus.tokens(), corpus.counts, spec)
    return model.with_details(ranking=lambda: ranking, phrases=phrases.copy, edges=lambda: edges)
