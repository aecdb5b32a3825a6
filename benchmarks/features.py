"""Subwords beside fastText, and attributes on Beauty.

`subwords` runs both tools with fastText's default n-grams, at matched settings on 2 threads, and
scores both with the same code. `attributes` also removes a tenth of the items from the training
sessions, and scores the cases whose next item is one of those.
"""

from __future__ import annotations

import argparse
import bz2
import gzip
import re
from pathlib import Path
from typing import Any

import numpy as np

import rayvec
from common import arguments, corpus_of, measure, run_parts, show, train

# fastText's defaults.
MATCHED = {"dim": 100, "window": 5, "negative": 5, "sample": 1e-4, "min_count": 5, "lr": 0.05}
SUBWORDS = {"subwords": "3-6", "ns_exponent": 0.5}
EPOCHS = {"wiki17m": 2, "czech": 3}


def corpus(name: str, given: argparse.Namespace) -> Path:
    """The novels are split and folded here, as fastText has no tokenizer."""
    if name == "wiki17m":
        return corpus_of(given)
    if not (path := given.work / "czech.txt").exists():
        with bz2.open(given.data / "languages/cs_novels.txt.bz2", "rt") as file:
            path.write_text("".join(" ".join(re.findall(r"\w+", it.lower())) + "\n" for it in file))
    return path


def word_scores(model: Path, name: str, data: Path) -> dict[str, Any]:
    """Analogies among the 30,000 most frequent words; Rare Words with its unseen words."""
    vectors = rayvec.load(model)
    file = "eval/questions-words.txt" if name == "wiki17m" else "languages/cs_analogies.txt"
    found = {"analogy": 100 * vectors.evaluate(data / file, 30_000)["metrics"]["accuracy"]}
    if name == "wiki17m":
        rare = vectors.evaluate(data / "eval/EN-RW-STANFORD.txt")
        found |= {"rare_words": rare["metrics"]["spearman"], "unseen": rare["unseen"]}
    return found


def subwords(given: argparse.Namespace) -> None:
    for name in given.corpora:
        for architecture in given.architectures:
            source, run, theirs = corpus(name, given), given.work / "subwords", given.work / "peer"
            settings = MATCHED | SUBWORDS | {"architecture": architecture, "epochs": EPOCHS[name]}
            ours = train(source, run, threads=2, **settings)[0].seconds
            case = {"corpus": name, "architecture": architecture}
            show(**case, tool="rayvec", seconds=ours, **word_scores(run, name, given.data))
            options = ["-input", source, "-output", theirs, "-epoch", EPOCHS[name], "-thread", 2]
            seconds = measure(["fasttext", architecture, *options]).seconds
            found = word_scores(theirs.with_suffix(".bin"), name, given.data)
            show(**case, tool="fastText", seconds=seconds, ratio=seconds / ours, **found)


def trainers(given: argparse.Namespace) -> None:
    """Eight trainers take turns in one process."""
    for name in given.corpora:
        for architecture in given.architectures:
            settings = MATCHED | SUBWORDS | {"architecture": architecture, "epochs": EPOCHS[name]}
            run = given.work / "subwords"
            _, report = train(corpus(name, given), run, trainers=8, threads=2, **settings)
            found = word_scores(run, name, given.data)
            show(corpus=name, architecture=architecture, bytes=report["bytes_per_word"], **found)


def attributes(given: argparse.Namespace) -> None:
    def read(part: str) -> list[list[str]]:
        with gzip.open(given.data / f"sessions/beauty.{part}.txt.gz", "rt") as file:
            return [line.split() for line in file]

    sessions, cases = read("train"), read("test")
    items = sorted({item for session in sessions for item in session})
    removed = set(np.random.default_rng(given.seed).choice(items, len(items) // 10, replace=False))
    table = {"attributes": given.data / "sessions/beauty.attributes.jsonl.gz"}
    is_new = np.array([case[-1] in removed for case in cases])
    for name, left_out, options in (
        ("plain", (), {}),
        ("whole", (), table),
        ("new", removed, table),
    ):
        lines = (" ".join(it for it in session if it not in left_out) for session in sessions)
        (source := given.work / "beauty.txt").write_text("\n".join(lines))
        train(
            source,
            run := given.work / f"beauty-{name}",
            config="sessions",
            seed=given.seed,
            **options,
        )
        answers = rayvec.load(run).recommend_batch([case[:-1] for case in cases])
        hits = np.array([case[-1] in dict(its) for case, its in zip(cases, answers, strict=True)])
        show(run=name, recall=100 * hits.mean(), of_the_tenth=100 * hits[is_new].mean())


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--corpora", nargs="+", choices=EPOCHS, default=list(EPOCHS))
    parser.add_argument("--architectures", nargs="+", default=["skipgram", "cbow"])
    parser.add_argument("--seed", type=int, default=0)
    run_parts(parser, subwords, trainers, attributes)
