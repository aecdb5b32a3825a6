"""fastText's .bin: its settings, its words, then its input matrix and its output matrix.

The input matrix has a row for each word and then one for each bucket. A word's vector is the mean
of its own row and its n-grams' rows.
"""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.model.composed import ComposedRows, SubwordRows, own_rows
from rayvec.model.formats.word2vec import decoded
from rayvec.model.rows import ChosenRows, Rows, ScratchRows, check_finite, check_tokens
from rayvec.model.subwords import Subwords
from rayvec.model.trained import TrainedModel
from rayvec.options.sections import ModelOptions
from rayvec.store.pieces import PIECE_TOKENS
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import INPUT, OUTPUT, Array, Features
from rayvec_workers.rows import blocks
from rayvec_workers.storage.location import Location

# Models from before 2017 have no magic number, and begin with their settings.
HEAD = re.compile(rb"(?s)\xba\x16\x4f\x2f|(..\x00\x00){6}[\x01-\x04]\x00\x00\x00")
_MAGIC, _VERSION = struct.pack("<i", 793712314), 12
_SETTINGS = "<12id"
_LOSSES, _ARCHITECTURES, _SUPERVISED = {"hs": 1, "ns": 2}, {"cbow": 1, "skipgram": 2}, 3
_MAX_DIM, _MAX_WORD, _LONGEST_NGRAM = 2**16, 2**18, 64


class _Settings(NamedTuple):
    dim: int
    window: int
    epochs: int
    min_count: int
    negative: int
    word_ngrams: int
    loss: int
    architecture: int
    buckets: int
    shortest: int
    longest: int
    update_rate: int
    sample: float


def fasttext_tokens(tokens: pa.Array) -> pa.Array:
    tokens = tokens.cast(pa.large_string())
    for token in tokens.filter(pc.match_substring_regex(tokens, r"^$|\x00"))[:1].to_pylist():
        raise RayvecError(
            f"fastText's files cannot hold the token {shown(token)}. Export to .parquet."
        )
    return tokens


def write_fasttext(file: BinaryIO, model: TrainedModel, tokens: pa.Array) -> None:
    """Writes the model. Each word's own row is chosen so that fastText's mean is our vector."""
    held, words, dim = model.subwords, len(tokens), model.dim
    counts = np.ones(words, np.int64) if model.counts is None else model.counts.clip(1)
    settings = _settings_of(model, held.subwords if held else Subwords(0, 0, 0))
    file.write(_MAGIC + struct.pack("<i", _VERSION) + struct.pack(_SETTINGS, *settings))
    file.write(struct.pack("<3i2q", words, words, 0, counts.sum(), -1))
    for part in blocks(words, 64):
        pairs = zip(tokens[part].cast(pa.large_binary()).to_pylist(), counts[part], strict=True)
        file.write(b"".join(word + struct.pack("<xqx", count) for word, count in pairs))

    def write(values: Array) -> None:
        file.write(np.ascontiguousarray(values, "<f4").data.cast("B"))

    file.write(struct.pack("<x2q", words + settings.buckets, dim))
    start = 0
    for vectors in model.tables[INPUT].blocks():
        of_block = tokens[start : (start := start + len(vectors))]
        write(
            own_rows(_with_own(held.features_of(of_block)), held.rows, vectors) if held else vectors
        )
    for block in _all_buckets(held) if held else ():
        write(block)
    file.write(struct.pack("<x2q", words, dim))
    zeros = (np.zeros((ids.stop - ids.start, dim), np.float32) for ids in blocks(words, dim))
    for block in model.tables[OUTPUT].blocks() if model.tables[1:] else zeros:
        write(block)


def _settings_of(model: TrainedModel, subwords: Subwords) -> _Settings:
    options = model.spec.model if model.spec else ModelOptions()
    return _Settings(
        dim=model.dim,
        window=PIECE_TOKENS if options.window == "all" else options.window,
        epochs=options.epochs,
        min_count=model.input_options.min_count,
        negative=options.negative,
        word_ngrams=1,
        loss=_LOSSES[options.loss],
        architecture=_ARCHITECTURES[options.architecture],
        buckets=subwords.buckets,
        shortest=subwords.shortest,
        longest=subwords.longest,
        update_rate=100,
        sample=options.sample or 1.0,  # to fastText, 0 would mean that every token is dropped
    )


def _with_own(grams: Features) -> Features:
    starts = np.arange(len(grams.starts))
    return Features.joined([Features(starts, starts[:-1].astype(np.int32)), grams])


def _all_buckets(held: SubwordRows) -> Iterator[Array]:
    for part in blocks(held.subwords.buckets, held.rows.dim):
        first, stop = held.buckets.searchsorted([part.start, part.stop])
        values = np.zeros((part.stop - part.start, held.rows.dim), np.float32)
        values[held.buckets[first:stop] - part.start] = held.rows.take(np.arange(first, stop))
        yield values


class _ModelFile:
    """Memory follows what has been read, never what the file claims."""

    def __init__(self, stream: io.BufferedReader, label: str) -> None:
        self.stream, self.label, self.held = stream, label, b""

    def damaged(self, problem: str) -> RayvecError:
        return RayvecError(
            f"{self.label} is a damaged fastText model: {problem}. Copy or download it again."
        )

    def read(self, size: int, what: str) -> bytes:
        data, self.held = self.held[:size], self.held[size:]
        if len(data := data + self.stream.read(size - len(data))) < size:
            raise self.damaged(f"it breaks off in its {what}")
        return data

    def unpack(self, layout: str, what: str) -> tuple[int, ...]:
        return struct.unpack(layout, self.read(struct.calcsize(layout), what))

    def words(self, count: int, labels: int) -> tuple[pa.Array, Array]:
        """Reads so many entries, and returns the words. The labels come last, and have no rows."""
        words, counts, data, at = list[bytes](), list[int](), self.held, 0
        while len(words) < count:
            if not 0 <= (end := data.find(0, at)) < len(data) - 9:
                if len(data) - at > _MAX_WORD:
                    raise _past_limit(self.label, f"a word of over {_MAX_WORD:,} bytes")
                if not (more := self.stream.read(2**20)):
                    raise self.damaged(f"it breaks off at word {len(words) + 1:,}")
                data, at = data[at:] + more, 0
                continue
            times, is_label = struct.unpack_from("<qb", data, end + 1)
            if is_label != (len(words) >= count - labels) or times < 0:
                raise self.damaged(f"entry {len(words) + 1:,} of its words is no word")
            words.append(data[at:end])
            counts.append(times)
            at = end + 10
        self.held = data[at:]
        return pa.array(words[: count - labels], pa.large_binary()), np.array(
            counts[: count - labels], np.int64
        )

    def matrix(self, name: str, rows: int, dim: int, has_flag: bool) -> Iterator[Array]:
        (flag,) = self.unpack("<B", name) if has_flag else (0,)
        # fastText sets the output's flag from an option, and heeds it only in a quantised model.
        if flag and name == "input matrix":
            raise _quantised(self.label)
        if (shape := self.unpack("<2q", name)) != (rows, dim):
            raise self.damaged(
                f"its {name} is {shape[0]:,} by {shape[1]:,}, and its header calls for "
                f"{rows:,} by {dim:,}"
            )
        for part in blocks(rows, dim):
            data = self.read(4 * dim * (part.stop - part.start), name)
            yield check_finite(np.frombuffer(data, "<f4").reshape(-1, dim), part.start, self.label)


def _past_limit(label: str, what: str) -> RayvecError:
    return RayvecError(
        f"{label} is a fastText model with {what}, which is more than rayvec reads. "
        "Load its .vec file."
    )


def _quantised(label: str) -> RayvecError:
    return RayvecError(
        f"{label} is a quantised fastText model, which rayvec does not read. "
        "Load the .bin that it was made from, or its .vec file."
    )


def read_fasttext(path: Location, stream: io.BufferedReader, label: str) -> TrainedModel:
    reader = _ModelFile(stream, label)
    has_magic = stream.peek(4)[:4] == _MAGIC
    if has_magic and not 0 < (version := reader.unpack("<2i", "header")[1]) <= _VERSION:
        raise _past_limit(label, f"format version {version}")
    settings = _Settings(*reader.unpack(_SETTINGS, "header"))
    entries, words, labels, _ = reader.unpack("<3iq", "header")
    if has_magic and reader.unpack("<q", "header")[0] >= 0:  # it was pruned
        raise _quantised(label)
    if settings.architecture == _SUPERVISED:
        kind = "quantised, supervised" if label.endswith(".ftz") else "supervised"
        raise RayvecError(
            f"{label} is a {kind} fastText model, which classifies, and which rayvec does not "
            "read. Load the .vec file beside it."
        )
    dim, buckets = settings.dim, settings.buckets
    if not (dim > 0 and min(words, labels, buckets) >= 0 and words + labels == entries):
        raise reader.damaged(f"it claims {words:,} of {entries:,} words, and {dim:,} dimensions")
    if dim > _MAX_DIM:
        raise _past_limit(label, f"{dim:,} dimensions")
    if settings.longest > _LONGEST_NGRAM:
        raise _past_limit(label, f"n-grams of {settings.longest:,} characters")
    raw, counts = reader.words(entries, labels)
    tokens = check_tokens(decoded(raw, label), label)

    inputs, outputs, start, used = ScratchRows(dim), ScratchRows(dim), 0, list[Array]()
    for values in reader.matrix("input matrix", words + buckets, dim, has_magic):
        ids = np.arange(start, start := start + len(values))
        kept = (ids < words) | values.any(axis=1)
        inputs.append(values[kept])
        used.append(ids[kept & (ids >= words)] - words)
    for values in reader.matrix("output matrix", words, dim, has_magic):
        if settings.loss == _LOSSES["ns"]:
            outputs.append(values)
    if reader.held or stream.read(1):
        raise reader.damaged("it goes on after its output matrix")

    held = None
    vectors: Rows = ChosenRows(inputs, np.arange(words))
    if buckets and 0 < settings.longest >= settings.shortest:
        subwords = Subwords(max(1, settings.shortest), settings.longest, buckets)
        bucket_rows = np.concatenate(used), ChosenRows(inputs, np.arange(words, inputs.count))
        held = SubwordRows(subwords, lambda: bucket_rows)
        grams = subwords.buckets_of(raw).among(held.buckets, words)
        vectors = ComposedRows(_with_own(grams), inputs)
    tables = [vectors, outputs] if outputs.count else [vectors]
    return TrainedModel(path, tokens, counts, tables, subwords=held)
