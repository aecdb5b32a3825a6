"""Whether every mix of settings finds groups that are planted in the data.

Each draw picks a mode, features, a number of trainers, a vocabulary, its skew and a length of line.
It is trained as drawn, and again on one trainer without features. The score of a run is the share
of its tokens' nearest neighbours that are in the token's own group.
"""

from __future__ import annotations

import math
import string
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import rayvec
from common import MODES, arguments, show, sized
from rayvec_workers.errors import DivergedError

FEATURES = ("none", "shared", "random", "telling", "subwords")
SKEWS = ("even", "zipf", "one token")
MARGIN = 0.1  # by which a draw may trail the plain run
_STRAYS = 0.1  # the share of tokens that are of any group
_SCORED_COUNT = 20  # a rarer token has no reliable neighbours in any run


@dataclass(frozen=True)
class Draw:
    seed: int = 0
    mode: str = "skipgram-ns"
    features: str = "none"
    columns: int = 3  # of attributes
    trainers: int = 1
    words: int = 1000
    skew: str = "even"
    line: int = 10  # tokens
    window: int | str = 5
    tokens: int = 200_000

    @classmethod
    def of(cls, seed: int) -> Draw:
        rng = np.random.default_rng(seed)
        words = round(5 * 1000 ** rng.random())
        line, window = [(3, 5), (10, 5), (10, 5), (40, 10), (100, "all")][rng.integers(5)]
        return cls(
            seed=seed,
            mode=str(rng.choice(MODES)),
            features=str(rng.choice(FEATURES)),
            columns=int(rng.integers(1, 13)),
            trainers=round(64 ** rng.random()),
            words=words,
            skew=str(rng.choice(SKEWS)),
            line=line,
            window=window,
            tokens=max(100 * words, int(rng.choice([50_000, 200_000, 600_000]))),
        )

    @property
    def groups(self) -> int:
        return min(20, max(2, self.words // 5))

    @property
    def plain(self) -> Draw:
        return replace(self, features="none", trainers=1)

    def names(self) -> np.ndarray:
        """Word w is in group w modulo the number of groups. Its spelling does not tell."""
        letters = np.random.default_rng(self.seed).choice(list(string.ascii_lowercase), (6000, 6))
        return np.array([f"item-{''.join(it)}" for it in letters[: self.words]])

    def lines(self) -> np.ndarray:
        rng, groups = np.random.default_rng(self.seed), self.groups
        shape = (self.tokens // self.line, self.line)
        chances = 1 / np.arange(1, self.words // groups + 1) ** (self.skew == "zipf")
        group = np.where(
            rng.random(shape) < _STRAYS,
            rng.integers(groups, size=shape),
            rng.integers(groups, size=(shape[0], 1)),
        )
        names = self.names()[
            rng.choice(len(chances), shape, p=chances / chances.sum()) * groups + group
        ]
        return np.where(rng.random(shape) < 0.9 * (self.skew == "one token"), "the", names)

    def attributes(self) -> list[list[Any]]:
        """Columns that are 98% "yes", or of a few random values, or both and the true group."""
        rng, shape = np.random.default_rng(self.seed), (self.words, self.columns)
        cells = rng.integers(rng.choice([2, 5, 30], self.columns), size=shape)
        if self.features == "shared":
            cells = np.where(rng.random(shape) < 0.98, "yes", "no")
        if self.features == "telling":
            cells[:, 0] = np.arange(self.words) % self.groups
        header = ["item", *(f"column{number}" for number in range(self.columns))]
        return [header, *np.column_stack([self.names(), cells]).tolist()]

    def train(self, folder: Path, **options: Any) -> rayvec.Vectors:
        (source := folder / "lines.txt").write_text("\n".join(map(" ".join, self.lines().tolist())))
        if self.features == "subwords":
            options["subwords"] = "3-6"
        elif self.features != "none":
            options["attributes"] = table = folder / "attributes.csv"
            table.write_text("".join(",".join(row) + "\n" for row in self.attributes()))
        architecture, loss = self.mode.split("-")
        settings = {"architecture": architecture, "loss": loss, "window": self.window, "dim": 32}
        settings |= {"sample": 0, "min_count": 1, "trainers": self.trainers, "threads": 1}
        return rayvec.train(
            source, seed=self.seed, address="none", quiet=True, **settings | options
        )

    def purity(self, vectors: rayvec.Vectors) -> float:
        group_of = {name: number % self.groups for number, name in enumerate(self.names())}
        counts = dict(zip(vectors.tokens, vectors.counts, strict=True))
        least = min(_SCORED_COUNT, np.median(vectors.counts))
        names = [name for name in group_of if counts.get(name, 0) >= max(1, least)]
        groups, rows = np.array([group_of[name] for name in names]), vectors[names]
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        cosines = rows @ rows.T - 3 * np.eye(len(names))
        nearest = np.argsort(-cosines)[:, : max(1, min(5, len(names) // self.groups - 1))]
        return float(np.mean(groups[nearest] == groups[:, None]))

    def scores(self, **options: Any) -> tuple[float, float]:
        """The share of right neighbours, and the last epoch's loss."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                vectors = self.train(Path(folder), **options)
            except DivergedError:
                return 0.0, math.inf
            return self.purity(vectors), vectors.report["epochs"][-1]["loss"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first draw's seed")
    parser.add_argument("--draws", type=int, default=sized(400, 1))
    given, misses = parser.parse_args(), 0
    for draw in map(Draw.of, range(given.first, given.first + given.draws)):
        (found, loss), (plain, plain_loss) = draw.scores(), draw.plain.scores()
        misses += (is_miss := not found or found < plain - MARGIN)
        show(**asdict(draw), found=found, plain=plain, loss=loss / plain_loss, miss=is_miss)
    sys.exit(f"{misses} of {given.draws} draws missed" if misses else 0)


if __name__ == "__main__":
    main()
