"""After training: evaluation and queries beside gensim, and what a refresh gains."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

import rayvec
from common import RAYVEC, arguments, corpus_of, fresh, measure, scores, show, sized, standard


def refresh(given: argparse.Namespace) -> Path:
    """Returns the run on the whole corpus."""
    corpus, work, settings = corpus_of(given), given.work, standard("skipgram-ns", quiet=True)
    lines = corpus.read_text().splitlines(keepends=True)
    (work / "first.txt").write_text("".join(lines[: len(lines) // 2]))
    (work / "second.txt").write_text("".join(lines[len(lines) // 2 :]))
    runs = {
        "whole": (corpus, {}),
        "half": (work / "first.txt", {}),
        "refreshed": (work / "second.txt", {"init_from": work / "half"}),
        "frozen": (work / "second.txt", {"init_from": work / "half", "freeze": True, "epochs": 1}),
    }
    for name, (source, options) in runs.items():
        vectors = rayvec.train(source, fresh(work / name), **settings | options)
        show(model=name, words=len(vectors), **scores(work / name, given.data))
    half, frozen = rayvec.load(work / "half"), rayvec.load(work / "frozen")
    show(frozen_rows_unchanged=frozen[half.tokens].tobytes() == half.to_numpy().tobytes())
    return work / "whole"


def beside_gensim(run: Path, given: argparse.Namespace) -> None:
    from gensim.models import KeyedVectors

    ours, binary = rayvec.load(run), given.work / "whole.bin"
    ours.export(binary)
    theirs = KeyedVectors.load_word2vec_format(binary, binary=True)
    for file in sorted((given.data / "eval").iterdir()):
        began = time.perf_counter()
        score, middle = ours.evaluate(file), time.perf_counter()
        if score["kind"] == "analogy":
            expected = theirs.evaluate_word_analogies(str(file))[0]
        else:
            expected = theirs.evaluate_word_pairs(str(file), delimiter=None)[1][0]
        ratio = (time.perf_counter() - middle) / (middle - began)
        found = next(iter(score["metrics"].values()))
        show(
            file=file.name,
            covered=score["covered"],
            ours=f"{found or 0:.5f}",
            gensim=f"{expected:.5f}",
            times_as_fast=ratio,
        )

    load = (
        "from gensim.models import KeyedVectors;"
        f"KeyedVectors.load_word2vec_format({str(binary)!r}, binary=True)"
    )
    commands = {
        "neighbors": [*RAYVEC, "neighbors", run, "king"],
        "gensim_load": [sys.executable, "-c", load],
    }
    show(
        **{
            f"{name}_seconds": min(measure(line).seconds for _ in range(sized(3, 1)))
            for name, line in commands.items()
        }
    )


def main() -> None:
    given = arguments(__doc__).parse_args()
    beside_gensim(refresh(given), given)


if __name__ == "__main__":
    main()
