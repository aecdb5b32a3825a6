"""Recall at 10 on real sessions: counts, gensim, `--config sessions`, 8 trainers, and `tune`.

Each set has a training file and a test file. Nothing is fitted or chosen on the test file.
"""

from __future__ import annotations

import argparse
import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rayvec
from common import RAYVEC, arguments, fresh, measure, run_parts, show, sized, train


def sets(given: argparse.Namespace) -> Iterator[tuple[str, Path, Path]]:
    for name in given.sets:
        yield name, *(given.data / f"sessions/{name}.{it}.txt.gz" for it in ("train", "test"))


def recalls(model: Path, test: Path, **options: Any) -> dict[str, float]:
    found = rayvec.load(model).evaluate(test, kind="sessions", **options)["recall"]
    return {it["method"]: round(100 * it["recall"], 1) for it in found}


def defaults(given: argparse.Namespace) -> None:
    """Both tools with no options, and the baselines."""
    from gensim.models import Word2Vec

    for name, source, test in sets(given):
        with gzip.open(source, "rt") as file:
            peer = Word2Vec([line.split() for line in file], workers=2)
        peer.wv.save_word2vec_format(vectors := given.work / "gensim.bin", binary=True)
        train(source, run := given.work / f"{name}-defaults")
        show(set=name, gensim=recalls(vectors, test)["cosine"], **recalls(run, test, train=source))


def config(given: argparse.Namespace) -> None:
    for name, source, test in sets(given):
        for trainers in given.trainers:
            options = {"trainers": trainers, "threads": 1} if trainers > 1 else {}
            run = given.work / f"{name}-{trainers}"
            measured, _ = train(source, run, config="sessions", seed=given.seed, **options)
            show(set=name, trainers=trainers, seconds=measured.seconds, **recalls(run, test))


def tune(given: argparse.Namespace) -> None:
    for name, source, test in sets(given):
        run = fresh(given.work / f"{name}-tuned")
        command = [*RAYVEC, "tune", source, "--output", run, "--address=none"]
        seconds = measure([*command, f"--budget-seconds={given.budget}"]).seconds
        report = json.loads((run / "report.json").read_text())
        study = report["tuning"]
        best = {name: report["settings"][name] for name in study["searched"]}
        show(set=name, seconds=seconds, trials=len(study["trials"]), **recalls(run, test), **best)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--sets", nargs="+", default=["diginetica", "beauty", "retail"])
    parser.add_argument("--trainers", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--budget", type=float, default=sized(300, 1))
    run_parts(parser, defaults, config, tune)
