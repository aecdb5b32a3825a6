"""Which sessions a model and its ancestors were trained on, so that a refresh is scored on others.

A step of a session is known by a fingerprint: a hash of its item and the three before it, or of
all before it near the session's start. A run keeps the smallest million of its own fingerprints and
its ancestors'. That is a fair sample of a large history, and it settles every fingerprint up to
its largest. The items themselves are not kept.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from rayvec.options.sections import ModelOptions
from rayvec.runtime import Runtime
from rayvec.store.pieces import EncodedFile, Pieces
from rayvec.store.prepared import ENCODED, Corpus
from rayvec_workers.method.generator import draw
from rayvec_workers.records import Array
from rayvec_workers.rows import blocks, running_total
from rayvec_workers.storage.location import Location

KEPT_PRINTS = 2**20
_ITEMS = 4  # in a fingerprint
_LEAST_STEPS, _BY_CHANCE = 200, 0.02  # long steps that show an overlap, and their share without one


@dataclass(frozen=True)
class SeenSessions:
    """The fingerprints of the sessions that a model and its ancestors were trained on."""

    prints: Array = field(default_factory=lambda: np.empty(0, np.uint64))  # rising

    @classmethod
    def before_any(cls, model: ModelOptions) -> SeenSessions | None:
        """Returns an empty record, if such a model keeps one. One of baskets does not: a basket
        that has grown since would pass for a new one."""
        return cls() if model.is_for_sessions and not model.is_unordered else None

    def new_lines(self, pieces: Pieces, hashes: Array) -> Array:
        """For each line, whether no earlier model was trained on its last step.

        A short session may equal an earlier one by chance. Such sessions are easy to predict, and a
        score without them would be too low. So they count as new where the input shows no sign of
        overlap: in a piece, or a file, of whose long steps hardly any were seen.
        """
        starts, prints = pieces.line_starts, fingerprints(pieces.tokens, pieces.line_starts, hashes)
        is_settled = prints <= (self.prints[-1] if len(self.prints) == KEPT_PRINTS else 2**64 - 1)
        is_seen, lengths = np.isin(prints, self.prints), np.diff(starts)
        is_long = is_settled & (_tokens_before(starts) >= _ITEMS - 1)
        edges = starts[pieces.piece_lines]
        long, seen = (
            np.diff(running_total(flags)[edges]) for flags in (is_long, is_long & is_seen)
        )
        is_fresh = _hardly_any(seen, long) | _hardly_any(seen.sum(), long.sum())
        is_unseen = np.append(is_settled & ~is_seen, False)[starts[1:] - 1]
        is_chance = is_fresh.repeat(np.diff(pieces.piece_lines)) & (lengths < _ITEMS)
        is_settled = np.append(is_settled, False)[starts[1:] - 1]
        return is_unseen | (is_chance & is_settled)

    def with_corpus(self, corpus: Corpus, runtime: Runtime) -> SeenSessions | None:
        """Returns this record with the corpus's sessions added.

        It is None if those lack many rare items: with another vocabulary they would look new.
        """
        if corpus.account.lacks_many_tokens:
            return None
        prints, hashes = self.prints, token_hashes(corpus.tokens())
        shared = (corpus.folder / ENCODED, hashes)
        for found in runtime.map(_prints_of_file, corpus.files, *shared):
            prints = _smallest(
                prints, found[found < prints[-1]] if len(prints) == KEPT_PRINTS else found
            )
        return SeenSessions(prints)


def _hardly_any(seen: Any, steps: Any) -> Any:
    return (steps >= _LEAST_STEPS) & (seen <= _BY_CHANCE * steps)


def _tokens_before(line_starts: Array) -> Array:
    """For each token, how many its line has before it."""
    return np.arange(line_starts[-1]) - line_starts[:-1].repeat(np.diff(line_starts))


def token_hashes(tokens: pa.Array) -> Array:
    """Returns a hash of each token's text, which is the same in every vocabulary."""
    digests = (
        hashlib.blake2b(str(token).encode(), digest_size=8).digest()
        for part in blocks(len(tokens), 64)
        for token in tokens[part].to_pylist()
    )
    return np.fromiter((int.from_bytes(digest) for digest in digests), np.uint64, len(tokens))


def fingerprints(ids: Array, line_starts: Array, hashes: Array, items: int = _ITEMS) -> Array:
    """Returns the fingerprint of the step that ends at each token, from so many items at most."""
    of_tokens, places = hashes.take(ids, mode="clip"), np.arange(len(ids))
    before = _tokens_before(line_starts)
    prints = np.zeros(len(ids), np.uint64)
    for back in range(items):
        prints += np.where(
            before >= back, draw(back, of_tokens[places - back * (before >= back)]), 0
        )
    return prints


def _prints_of_file(file: EncodedFile, folder: Location, hashes: Array) -> Array:
    """Returns the smallest fingerprints of a file's sessions.

    A later window may cut a session's start off, so its last two and its last three items count as
    sessions too.
    """
    pieces = Pieces.read(folder, file)
    ids, starts = pieces.tokens, pieces.line_starts
    ends = starts[1:][np.diff(starts) > 0] - 1
    cut = [fingerprints(ids, starts, hashes, items)[ends] for items in range(2, _ITEMS)]
    return _smallest(fingerprints(ids, starts, hashes), *cut)


def _smallest(*prints: Array) -> Array:
    ordered = np.sort(np.concatenate(prints))
    return ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]][:KEPT_PRINTS]
