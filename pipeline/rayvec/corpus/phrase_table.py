"""The phrase table, and how it joins tokens: the same code for training and for new text."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.store.pieces import Pieces
from rayvec.store.token_columns import TEXT, positions
from rayvec_workers.errors import DamagedFileError
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location


@dataclass(frozen=True)
class Phrase:
    """One line of the table. Names are unique, so `left` and `right` may name earlier phrases."""

    phrase: str
    left: str
    right: str
    step: int  # the pass that found it, from 1
    count: int
    score: float


def write_phrases(path: Location, phrases: Sequence[Phrase]) -> None:
    def fill(file: BinaryIO) -> None:
        for phrase in phrases:
            row = {("pass" if key == "step" else key): value for key, value in vars(phrase).items()}
            line = json.dumps(row, ensure_ascii=False)
            safe = line if line.isprintable() else json.dumps(row)
            file.write(safe.encode() + b"\n")

    path.write_with(fill)


def read_phrases(path: Location) -> list[Phrase]:
    """Returns the table's phrases; none if there is no such file."""
    if not path.exists():
        return []
    try:
        rows = map(json.loads, path.read().to_pybytes().splitlines())
        return [Phrase(step=row.pop("pass"), **row) for row in rows]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DamagedFileError.at(path, repr(error)) from error


def pair_keys(pieces: Pieces) -> Array:
    """Returns a · 2^32 + b for each token a and the next one b; negative where they may not
    join."""
    tokens = pieces.tokens.astype(np.int64)
    keys = np.full(len(tokens), -1, np.int64)
    keys[:-1] = tokens[:-1] << 32 | tokens[1:]  # RARE is all ones, so either makes it negative
    ends = pieces.line_starts[1:]
    keys[ends[ends > 0] - 1] = -1
    return keys


@dataclass(frozen=True)
class Joins:
    """One pass, in ids: the pair with key keys[i] becomes token ids[i]."""

    keys: Array
    ids: Array

    def apply(self, pieces: Pieces) -> tuple[Pieces, Array]:
        """Joins pairs from left to right; also returns how often each was joined."""
        found = pc.index_in(pa.array(pair_keys(pieces)), value_set=pa.array(self.keys, pa.int64()))
        match = found.fill_null(-1).to_numpy()
        places = np.flatnonzero(match >= 0)
        # In a run of overlapping pairs, every second one has lost its first token.
        run_start = np.maximum.accumulate(np.where(np.diff(places, prepend=-2) > 1, places, 0))
        places = places[(places - run_start) % 2 == 0]
        tokens, keep = pieces.tokens.copy(), np.ones(len(pieces.tokens), bool)
        tokens[places], keep[places + 1] = self.ids[match[places]], False
        joined = Pieces(pieces.numbers, pieces.piece_lines, pieces.line_starts, tokens)
        return joined.keeping(keep), np.bincount(match[places], minlength=len(self.keys))


def join_phrases(pieces: Pieces, passes: Sequence[Joins]) -> Pieces:
    for joins in passes:
        pieces, _ = joins.apply(pieces)
    return pieces


@dataclass(frozen=True)
class Phraser:
    """A table made ready for new text. Ids index `names`, of which the first `words` are words."""

    names: pa.Array
    words: int
    passes: list[Joins]

    @classmethod
    def of(cls, phrases: Sequence[Phrase], words: pa.Array | None = None) -> Phraser:
        """Numbers the phrases, their parts and `words`. A word never gets a phrase's id."""
        joined = dict.fromkeys(phrase.phrase for phrase in phrases)
        halves = (name for phrase in phrases for name in (phrase.left, phrase.right))
        parts = [name for name in dict.fromkeys(halves) if name not in joined]
        in_phrases = pa.array([*parts, *joined], TEXT)
        others = in_phrases[:0] if words is None else words.cast(TEXT)
        others = others.filter(pc.invert(pc.is_in(others, value_set=in_phrases)))
        ids = {name: number for number, name in enumerate([*parts, *joined], len(others))}
        passes = []
        for step in sorted({phrase.step for phrase in phrases}):
            some = [phrase for phrase in phrases if phrase.step == step]
            keys = np.array([ids[p.left] << 32 | ids[p.right] for p in some], np.int64)
            passes.append(Joins(keys, np.array([ids[p.phrase] for p in some], np.int32)))
        return cls(pa.concat_arrays([others, in_phrases]), len(others) + len(parts), passes)

    def word_ids(self, tokens: pa.Array) -> Array:
        """Returns each token's id as a word, or RARE."""
        return positions(tokens, self.names[: self.words])

    @functools.cached_property
    def _as_dicts(self) -> tuple[list[str], dict[str, int], list[dict[int, int]]]:
        names = self.names.to_pylist()
        ids = {name: number for number, name in enumerate(names[: self.words])}
        passes = [dict(zip(it.keys.tolist(), it.ids.tolist(), strict=True)) for it in self.passes]
        return names, ids, passes

    def join_few(self, words: list[str]) -> list[str]:
        """Joins one short line as `join_phrases` would, which hashes the whole table each time."""
        names, word_ids, passes = self._as_dicts
        tokens = [(word_ids.get(word, -1), word) for word in words]
        for joins in passes:
            joined = tokens[:1]
            for token in tokens[1:]:
                if (found := joins.get(joined[-1][0] << 32 | token[0])) is None:
                    joined.append(token)
                else:
                    joined[-1] = (found, names[found])
            tokens = joined
        return [name for _, name in tokens]
