"""Exports. They stream, and appear whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import pyarrow as pa

from rayvec.model.formats.fasttext import fasttext_tokens, write_fasttext
from rayvec.model.formats.model2vec import is_our_export, model2vec_files
from rayvec.model.formats.parquet import write_parquet
from rayvec.model.formats.safetensors import write_safetensors
from rayvec.model.formats.tensors import PRECISIONS
from rayvec.model.formats.word2vec import writable_tokens, write_word2vec
from rayvec.model.rows import Rows
from rayvec.model.trained import TrainedModel
from rayvec.recommend.recommender import Recommender
from rayvec.vectors.targets import write_folder, write_target
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import INPUT, OUTPUT, Array
from rayvec_workers.storage.location import Location

FORMATS = ("auto", "fasttext", "model2vec")
_EXTENSIONS = (".bin", ".txt", ".vec", ".parquet", ".safetensors")
_PRECISIONS = {".safetensors": PRECISIONS, ".parquet": PRECISIONS[:2], "model2vec": PRECISIONS[:2]}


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


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `rayvec export`."""

    vectors: str = "input"
    escape: bool = False
    format: str = "auto"
    whole: bool = False
    precision: str = "float32"

    def kind_of(self, path: Location) -> str:
        """Returns the format's name or the file's extension, unless the options do not suit it."""
        for name, choices in (("format", FORMATS), ("precision", PRECISIONS)):
            if (value := getattr(self, name)) not in choices:
                raise RayvecError(
                    f"--{name} must be one of {', '.join(choices)}, not {shown(value)}."
                )
        kind = os.path.splitext(path.name)[1].lower() if self.format == "auto" else self.format
        if kind not in (*_EXTENSIONS, *FORMATS[1:]):
            raise RayvecError(
                f"Cannot tell a format from the name {path}. End it with {', '.join(_EXTENSIONS)}; "
                "or, for a folder, pass --format model2vec."
            )
        if self.whole and kind != ".safetensors":
            raise RayvecError(
                "--whole writes safetensors. End the name with .safetensors, and give no --format."
            )
        if (self.whole or kind == "fasttext") and (self.vectors != "input" or self.escape):
            asked = "--whole" if self.whole else "--format fasttext"
            raise RayvecError(f"{asked} writes the whole model. Drop --vectors and --escape.")
        if self.precision not in _PRECISIONS.get(kind, PRECISIONS[:1]):
            holders = " or ".join(
                name for name, held in _PRECISIONS.items() if self.precision in held
            )
            raise RayvecError(f"{kind} cannot hold {self.precision}. Export to {holders}.")
        return kind


def export(model: TrainedModel, path: Location, options: ExportOptions) -> None:
    kind, precision = options.kind_of(path), options.precision
    if kind == "fasttext":
        words = fasttext_tokens(model.tokens)
        return write_target(path, model, lambda file: write_fasttext(file, model, words))
    rows = chosen_rows(model, options.vectors)
    if kind == "model2vec":
        is_ours = path.is_folder() and is_our_export(path)
        return write_folder(path, model, model2vec_files(model, rows, precision), is_ours)
    is_word2vec = kind in _EXTENSIONS[:3]
    tokens = writable_tokens(model.tokens, options.escape) if is_word2vec else model.tokens

    def fill(file: BinaryIO) -> None:
        if is_word2vec:
            write_word2vec(file, tokens, rows.dim, rows.blocks(), binary=kind == ".bin")
        elif kind == ".safetensors":
            table = TrainedModel(path, tokens, model.counts, [rows])
            write_safetensors(file, model if options.whole else table, precision)
        else:
            counts = {} if model.counts is None else {"count": model.counts}
            words = pa.table({"token": tokens, **counts})
            write_parquet(file, words, rows.dim, rows.blocks(), precision)

    write_target(path, model, fill)
