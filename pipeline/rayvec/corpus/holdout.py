"""--holdout: sessions whose last item is kept out of training."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from rayvec.readers.tokens import running_total
from rayvec.store.pieces import Pieces
from rayvec.store.prepared import ENCODED, Corpus
from rayvec_workers.method.generator import HOLDOUT, derive, permutation
from rayvec_workers.records import Array

_FILES = 16  # each is a sample of the whole corpus, so a few will do
_MOST = 0.1  # of their sessions


@dataclass(frozen=True)
class Holdout:
    """Session i is items[starts[i]] to items[starts[i + 1]]. No session repeats its last item."""

    items: Array = field(default_factory=lambda: np.empty(0, np.int32))
    starts: Array = field(default_factory=lambda: np.zeros(1, np.int64))
    places: Mapping[str, Array] = field(default_factory=dict)  # of the last items, by encoded file

    def __len__(self) -> int:
        return len(self.starts) - 1

    @classmethod
    def of(cls, corpus: Corpus, count: int) -> Holdout:
        """Up to `count` sessions. They follow from the corpus alone, so that runs compare."""
        files = corpus.files[: _FILES if count else 0]
        sessions, places, left = list[Array](), {}, sum(file.pieces for file in files)
        for number, file in enumerate(files):
            pieces, ends = Pieces.read(corpus.folder / ENCODED, file), list[int]()
            lines = len(pieces.line_starts) - 1
            wanted = min((count - len(sessions)) * file.pieces // left, int(_MOST * lines))
            left -= file.pieces
            for line in permutation(derive(HOLDOUT, number), lines):
                if len(ends) == wanted:
                    break
                start, stop = pieces.line_starts[line : line + 2]
                *history, last = pieces.tokens[start:stop].tolist() or [corpus.words]
                known = [item for item in history if item < corpus.words]
                if known and last < corpus.words and last not in known:
                    sessions.append(np.array([*known, last], np.int32))
                    ends.append(stop - 1)
            places[file.name] = np.array(ends, np.int64)
        if not sessions:
            return cls()
        starts = running_total(np.array(list(map(len, sessions))))
        return cls(np.concatenate(sessions), starts, places)

    def trained_counts(self, counts: Array) -> Array:
        """The counts without the held-out items, which would otherwise give those away."""
        if not len(self):
            return counts
        return counts - np.bincount(self.items[self.starts[1:] - 1], minlength=len(counts))
