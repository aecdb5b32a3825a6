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

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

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


def repeats(given: argparse.Namespace) -> None:
    """The last tenth of the training sessions is held out, as the test files have no repeats."""
    for name, source, _ in sets(given):
        with gzip.open(source, "rt") as file:
            lines = list(file)
        first, last, cut = given.work / "first.txt", given.work / "last.txt", len(lines) * 9 // 10
        first.write_text("".join(lines[:cut])), last.write_text("".join(lines[cut:]))
        train(first, run := given.work / f"{name}-repeats", config="sessions", repeats=True)
        show(set=name, cases=len(lines) - cut, **recalls(run, last, train=first))


def whole_taste(given: argparse.Namespace) -> None:
    """A random fifth of each user's items is held out. Each tool has its defaults."""
    from implicit.als import AlternatingLeastSquares

    for name, source, _ in sets(given):
        rng = np.random.default_rng(given.seed)
        with gzip.open(source, "rt") as file:
            users = [rng.permutation(sorted({*map(int, line.split())})).tolist() for line in file]
        held = [items[: round(len(items) / 5)] for items in users]
        kept = [items[round(len(items) / 5) :] for items in users]
        items, starts = np.concatenate(kept), np.cumsum([0, *map(len, kept)])
        table = sparse.csr_matrix((np.ones(len(items), np.float32), items, starts))
        with threadpool_limits(1, "blas"):  # as implicit asks
            (peer := AlternatingLeastSquares(random_state=given.seed)).fit(
                table, show_progress=False
            )
            answers = {"ALS": peer.recommend(np.arange(len(kept)), table, N=10)[0].tolist()}
        popular = np.argsort(-np.bincount(items))[:500].tolist()
        answers["popularity"] = [[item for item in popular if item not in it][:10] for it in kept]
        options = {"seed": given.seed, "address": "none", "quiet": True}
        rows = rayvec.train(kept, config="baskets", **options).recommend_batch(kept)
        answers["--config baskets"] = [[item for item, _ in row] for row in rows]
        edges = [(f"u{user}", str(item)) for user, its in enumerate(kept) for item in its]
        graph = rayvec.train(edges, edges=True, **options, **sized({}, {"walks": 1}))
        rows = graph.recommend_batch([f"u{user}" for user in range(len(kept))])
        answers["--config graph"] = [[int(item) for item, _ in row] for row in rows]
        for method, rows in answers.items():
            shares = [
                len({*row} & {*it}) / len(it) for row, it in zip(rows, held, strict=True) if it
            ]
            show(
                set=name,
                method=method,
                recall=100 * np.mean(shares),
                users_with_a_hit=100 * np.mean(np.array(shares) > 0),
            )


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
    run_parts(parser, defaults, config, repeats, whole_taste, tune)
