"""--holdout: sessions that each keep one item out of training, to score and fit a ranking on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from rayvec.corpus.seen import SeenSessions, token_hashes
from rayvec.options.sections import ModelOptions
from rayvec.store.pieces import Pieces
from rayvec.store.prepared import ENCODED, Corpus
from rayvec_workers.method.generator import HOLDOUT, derive, permutation
from rayvec_workers.records import Array
from rayvec_workers.rows import running_total

_FILES = 16  # each is a sample of the whole corpus, so a few will do
_MOST = 0.1  # of their sessions


@dataclass(frozen=True)
class Holdout:
    """Session i is items[starts[i]] to items[starts[i + 1]]. It ends with the item that is held
    out, which it has only once unless the run has --repeats."""

    items: Array = field(default_factory=lambda: np.empty(0, np.int32))
    starts: Array = field(default_factory=lambda: np.zeros(1, np.int64))
    places: Mapping[str, Array] = field(default_factory=dict)  # of those items, by encoded file

    def __len__(self) -> int:
        return len(self.starts) - 1

    @classmethod
    def of(cls, corpus: Corpus, model: ModelOptions, seen: SeenSessions | None = None) -> Holdout:
        """Returns up to --holdout sessions. No seed has a part in that, so that runs compare.

        A session gives up its last item, and an unordered one an item at random. Sessions whose
        end an earlier model has `seen` are passed over.
        """
        count, unordered = model.holdout, model.is_unordered
        files = corpus.files[: _FILES if count else 0]
        hashes = token_hashes(corpus.tokens()) if files and seen else np.empty(0, np.uint64)
        sessions, places, left = list[Array](), {}, sum(file.pieces for file in files)
        for number, file in enumerate(files):
            pieces, held = Pieces.read(corpus.folder / ENCODED, file), list[int]()
            lines = permutation(derive(HOLDOUT, number), len(pieces.line_starts) - 1)
            if seen:
                lines = lines[seen.new_lines(pieces, hashes)[lines]]
            wanted = min((count - len(sessions)) * file.pieces // left, int(_MOST * len(lines)))
            left -= file.pieces
            for line in lines:
                if len(held) == wanted:
                    break
                start, stop = pieces.line_starts[line : line + 2]
                items = pieces.tokens[start:stop]
                at = (
                    _any_item(items, derive(HOLDOUT, number, line)) if unordered else len(items) - 1
                )
                known = items[items < corpus.words]
                same = np.flatnonzero(known == items[at]) if len(known) > 1 else known[:0]
                if len(same) == 1 or (len(same) and model.repeats):
                    others = np.delete(known, same[-1])
                    sessions.append(np.append(np.sort(others) if unordered else others, items[at]))
                    held.append(start + at)
            places[file.name] = np.array(held, np.int64)
        if not sessions:
            return cls()
        starts = running_total(np.array(list(map(len, sessions))))
        return cls(np.concatenate(sessions), starts, places)

    def trained_counts(self, counts: Array) -> Array:
        """Returns the counts without the held-out items, which would otherwise give those away."""
        if not len(self):
            return counts
        return counts - np.bincount(self.items[self.starts[1:] - 1], minlength=len(counts))


NO_HOLDOUT = Holdout()


def _any_item(items: Array, key: int) -> int:
    """Returns the index of a random item. Which item that is does not depend on their order."""
    return int(np.argsort(items)[key % len(items)]) if len(items) else 0
