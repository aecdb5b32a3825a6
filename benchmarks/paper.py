"""The experiment of Mikolov et al. (2013), with the configs paper-words and paper-phrases.

NEG-5, NEG-15 and hierarchical softmax, with and without subsampling, on words and on phrases; CBOW
against skip-gram; and the number of negatives at which negative sampling becomes the slower.
"""

from __future__ import annotations

import itertools
import json
from typing import Any

import rayvec
from common import arguments, corpus_of, fresh, show, sized

METHODS: dict[str, dict[str, Any]] = {
    "NEG-5": {"negative": 5},
    "NEG-15": {"negative": 15},
    "HS": {"loss": "hs"},
}
SAMPLE = sized(1e-5, 1e-3)
QUESTIONS = {"words": ("questions-words.txt", 30_000), "phrases": ("questions-phrases.txt", None)}


def main() -> None:
    given = arguments(__doc__).parse_args()
    text, run = corpus_of(given), given.work / "paper"

    def train(kind: str, **options: Any) -> tuple[rayvec.Vectors, float]:
        vectors = rayvec.train(
            corpora[kind], fresh(run), config=f"paper-{kind}", quiet=True, **options
        )
        return vectors, json.loads((run / "report.json").read_text())["train_seconds"]

    def score(kind: str, name: str, **options: Any) -> None:
        vectors, seconds = train(kind, **options)
        file, limit = QUESTIONS[kind]
        result = vectors.evaluate(given.data / "eval" / file, limit)
        accuracy = round(100 * result["metrics"]["accuracy"], 1)
        show(
            on=kind,
            method=name,
            **options,
            seconds=seconds,
            accuracy=accuracy,
            covered=result["covered"],
        )

    corpora = {
        kind: rayvec.prepare(
            text, fresh(given.work / f"paper-{kind}"), config=f"paper-{kind}", quiet=True
        )
        for kind in QUESTIONS
    }
    for kind, (name, options), sample in itertools.product(QUESTIONS, METHODS.items(), (0, SAMPLE)):
        score(kind, name, **options, sample=sample)
    for name, sample in itertools.product(("NEG-5", "HS"), (0, SAMPLE)):
        score("words", name, **METHODS[name], sample=sample, architecture="cbow", lr=0.05)
    sweep = [{"loss": "hs"}, *({"negative": count} for count in (9, 11, 13, 15, 17, 20))]
    for options in sweep:
        show(**options, seconds=train("words", **options, epochs=2, sample=SAMPLE)[1])


if __name__ == "__main__":
    main()
