"""Serving a run: filters, a million histories, `embed` beside model2vec, and small exports."""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rayvec
from common import RAYVEC, arguments, corpus_of, measure, run_parts, scores, show, sized, train
from neighbors import best_product_seconds

ITEMS, HISTORIES, LENGTH = sized(100_000, 300), sized(1_000_000, 500), 5


def in_turn(times: int, *calls: Callable[[], object]) -> list[float]:
    """Returns each call's median seconds. They take turns, as the machine's speed drifts."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _, (call, taken) in itertools.product(range(times), zip(calls, seconds, strict=True)):
        began = time.perf_counter()
        call()
        taken.append(time.perf_counter() - began)
    return list(map(statistics.median, seconds))


def drawn_sessions(count: int, seed: int) -> np.ndarray:
    """Each session stays near its first item, and low numbers are the more frequent."""
    rng = np.random.default_rng(seed)
    firsts = (ITEMS * rng.random((count, 1)) ** 2).astype(np.int64)
    return (firsts + rng.integers(20, size=(count, LENGTH))) % ITEMS


def catalogue_run(given: argparse.Namespace) -> Path:
    """A run of `--config sessions` on all the items."""
    if not (run := given.work / f"catalogue-{ITEMS}").exists():
        sessions = [*drawn_sessions(3 * ITEMS, 0).tolist(), *np.arange(ITEMS).reshape(-1, 2)]
        rayvec.train(sessions, run, config="sessions", epochs=5, address="none", quiet=True)
    return run


def filters(given: argparse.Namespace) -> None:
    vectors, asked = rayvec.load(catalogue_run(given)), drawn_sessions(2000, 1).tolist()
    queries = {
        "recommend": lambda **only: vectors.recommend(asked[0], **only),
        "most_similar": lambda **only: vectors.most_similar(asked[0][0], **only),
        "recommend_batch": lambda **only: vectors.recommend_batch(asked, **only),
        "most_similar_batch": lambda **only: vectors.most_similar_batch(asked, **only),
    }
    order = np.random.default_rng(0).permutation(ITEMS).tolist()
    cases = {
        "allow half": {"allow": order[: ITEMS // 2]},
        "allow 99%": {"allow": order[: ITEMS * 99 // 100]},
        "allow half, as a set": {"allow": set(order[: ITEMS // 2])},
        "allow half, as a frozenset": {"allow": frozenset(order[: ITEMS // 2])},
        "allow half, as an array": {"allow": np.array(order[: ITEMS // 2])},
        "deny 100": {"deny": order[:100]},
    }
    for name, query in queries.items():
        calls = [lambda only=only, query=query: query(**only) for only in ({}, *cases.values())]
        plain, *filtered = in_turn(5 if "batch" in name else sized(200, 3), *calls)
        ratios = {case: seconds / plain for case, seconds in zip(cases, filtered, strict=True)}
        show(query=name, ms=1e3 * plain, **ratios)


def histories(given: argparse.Namespace) -> None:
    """The whole command on a shuffled log of events. The product is timed on a tenth of the
    histories, before and after."""
    vectors = rayvec.load(run := catalogue_run(given))
    items, log = vectors.to_numpy("items"), given.work / "histories.parquet"
    queries = vectors.query_vectors(drawn_sessions(HISTORIES // 10, 1).tolist())
    bare = [best_product_seconds(queries, items)]
    for count in (HISTORIES // 10, HISTORIES):
        events = {"user": np.arange(count).repeat(LENGTH), "item": drawn_sessions(count, 1).ravel()}
        order = np.random.default_rng(0).permutation(count * LENGTH)
        pq.write_table(pa.table(events).take(order), log, row_group_size=2**17)
        reading = "--group-by=user", "--column=item", "--address=none"
        output = f"--output={given.work / 'answers.parquet'}"
        measured = measure([*RAYVEC, "recommend", run, f"--histories={log}", *reading, output])
        show(histories=count, seconds=measured.seconds, peak_mb=measured.peak)
    bare.append(best_product_seconds(queries, items))
    product = 10 * statistics.mean(bare)
    show(columns=items.shape[1], product_seconds=product, ratio=measured.seconds / product)


def text_run(given: argparse.Namespace) -> Path:
    if not (run := given.work / "serving-text").exists():
        train(corpus_of(given), run)
    return run


def embed(given: argparse.Namespace) -> None:
    from model2vec import StaticModel

    vectors = rayvec.load(text_run(given))
    vectors.export(folder := given.work / "model2vec", format="model2vec")
    peer = StaticModel.from_pretrained(folder)
    with corpus_of(given).open() as file:
        paragraphs = list(itertools.islice(file, sized(20_000, 200)))
    short = [" ".join(line.split()[:12]) for line in paragraphs]
    ours, theirs = vectors.embed(paragraphs), peer.encode(paragraphs)
    show(largest_difference=float(abs(ours - theirs).max()))
    turns = itertools.cycle(short)
    cases = {
        "one new sentence": (1000, lambda: [next(turns)]),
        "1,000 sentences": (30, lambda: short[:1000]),
        "20,000 sentences": (5, lambda: short),
        "20,000 paragraphs": (3, lambda: paragraphs),
    }
    for name, (times, texts) in cases.items():
        calls = [lambda f=f, texts=texts: f(texts()) for f in (vectors.embed, peer.encode)]
        own, other = in_turn(times, *calls)
        show(texts=name, ms=1e3 * own, model2vec_ms=1e3 * other, times_as_fast=other / own)


def exports(given: argparse.Namespace) -> None:
    """`--whole` in each precision: its size over the run's, and its scores."""
    source, test = (given.data / f"sessions/{given.set}.{it}.txt.gz" for it in ("train", "test"))
    train(source, sessions := given.work / "serving-sessions", config="sessions")

    def recall(path: Path) -> dict[str, float]:
        return {"recall": 100 * rayvec.load(path).evaluate(test)["recall"][0]["recall"]}

    for run, score in ((text_run(given), lambda it: scores(it, given.data)), (sessions, recall)):
        size = sum(file.stat().st_size for file in run.rglob("*") if file.is_file())
        show(run=run.name, mb=size / 1e6, **score(run))
        for precision in ("float32", "float16", "int8"):
            path = given.work / "whole.safetensors"
            rayvec.load(run).export(path, whole=True, precision=precision)
            show(precision=precision, of_the_runs_size=path.stat().st_size / size, **score(path))


def alignment(given: argparse.Namespace) -> None:
    """Two seeds, the second with and without --align-to. One thread, so that those two agree."""
    source, test = (given.data / f"sessions/{given.set}.{it}.txt.gz" for it in ("train", "test"))
    runs = [given.work / name for name in ("first", "second", "aligned")]
    for run, options in zip(runs, ({}, {"seed": 1}, {"seed": 1, "align_to": runs[0]}), strict=True):
        train(source, run, config="sessions", threads=1, **options)
    first, second, aligned = map(rayvec.load, runs)

    def cosine(other: rayvec.Vectors, count: int) -> float:
        a, b = (it[first.tokens[:count]] for it in (first, other))
        return float(
            np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))
        )

    for count in (1000, 10_000, len(first)):
        show(most_frequent=count, before=cosine(second, count), after=cosine(aligned, count))
    answers = [
        [[token for token, _ in row] for row in it.recommend_batch(first.tokens)]
        for it in (second, aligned)
    ]
    recalls = [it.evaluate(test)["recall"][0]["recall"] for it in (second, aligned)]
    show(
        lists=len(first),
        that_differ=sum(a != b for a, b in zip(*answers, strict=True)),
        recalls=recalls,
    )


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--set", default="diginetica", help="the sessions to train on")
    run_parts(parser, filters, histories, embed, exports, alignment)
