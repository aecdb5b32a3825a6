"""Exports. They stream, and appear whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import pyarrow as pa

from rayvec.model.formats.fasttext import fasttext_tokens, write_fasttext
from rayvec.model.formats.parquet import write_parquet
from rayvec.model.formats.safetensors import write_safetensors
from rayvec.model.formats.word2vec import writable_tokens, write_word2vec
from rayvec.model.rows import Rows
from rayvec.model.trained import TrainedModel
from rayvec.recommend.recommender import Recommender
from rayvec.vectors.targets import write_target
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import INPUT, OUTPUT, Array
from rayvec_workers.storage.location import Location

FORMATS = ("auto", "fasttext")
_EXTENSIONS = (".bin", ".txt", ".vec", ".parquet", ".safetensors")


@dataclass(frozen=True)
class _MeanRows:
    """The mean of a run's two tables, which are cut into the same blocks."""

    inputs: Rows
    outputs: Rows
    count: int
    dim: int

    def blocks(self) -> Iterator[Array]:
        return (
            (a + b) / 2 for a, b in zip(self.inputs.blocks(), self.outputs.blocks(), strict=True)
        )

    def take(self, ids: Array) -> Array:
        return (self.inputs.take(ids) + self.outputs.take(ids)) / 2


def chosen_rows(model: TrainedModel, which: str) -> Rows:
    """Returns the table that --vectors names."""
    if which not in ("input", "output", "mean", "items"):
        raise RayvecError(f"--vectors must be input, output, mean or items, not {shown(which)}.")
    if which == "items":
        return Recommender.of(model).items
    if which == "input":
        return model.tables[INPUT]
    if len(model.tables) < 2:
        reason = (
            "under hierarchical softmax, output rows belong to the Huffman tree's inner "
            "nodes, not to words"
            if model.spec and model.spec.model.loss == "hs"
            else "it holds the input vectors only"
        )
        raise RayvecError(f"{model.path} has no {which} vectors: {reason}. Use --vectors input.")
    inputs, outputs = model.tables[INPUT], model.tables[OUTPUT]
    return outputs if which == "output" else _MeanRows(inputs, outputs, inputs.count, inputs.dim)


def export(
    model: TrainedModel,
    path: Location,
    which: str = "input",
    escape: bool = False,
    format: str = "auto",
) -> None:
    if format not in FORMATS:
        raise RayvecError(f"--format must be one of {', '.join(FORMATS)}, not {shown(format)}.")
    if format == "fasttext":
        if which != "input" or escape:
            raise RayvecError(
                "--format fasttext writes the whole model. Drop --vectors and --escape."
            )
        words = fasttext_tokens(model.tokens)
        return write_target(path, model, lambda file: write_fasttext(file, model, words))
    extension, rows = os.path.splitext(path.name)[1].lower(), chosen_rows(model, which)
    if extension not in _EXTENSIONS:
        raise RayvecError(
            f"Cannot tell a format from the name {path}. End it with {', '.join(_EXTENSIONS)}."
        )
    is_word2vec = extension in _EXTENSIONS[:3]
    tokens = writable_tokens(model.tokens, escape) if is_word2vec else model.tokens

    def fill(file: BinaryIO) -> None:
        if is_word2vec:
            write_word2vec(file, tokens, rows.dim, rows.blocks(), binary=extension == ".bin")
        elif extension == ".safetensors":
            write_safetensors(file, tokens, model.counts, rows.dim, rows.blocks())
        else:
            counts = {} if model.counts is None else {"count": model.counts}
            write_parquet(file, pa.table({"token": tokens, **counts}), rows.dim, rows.blocks())

    write_target(path, model, fill)
