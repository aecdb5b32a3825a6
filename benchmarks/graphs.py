"""Node vectors from edges: score against time, beside pycleora and PecanPy; and large graphs.

PecanPy needs an older NumPy than rayvec does. Install it apart, and name its command in --pecanpy.
"""

from __future__ import annotations

import argparse
import gzip
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import rayvec
from common import RAYVEC, arguments, flags, fresh, measure, run_parts, show, sized, train

# PecanPy's defaults, and those of gensim that it leaves.
MATCHED = {"edges": True, "walks": 10, "walk_length": 80, "dim": 128, "window": 10, "epochs": 1}
MATCHED_TRAINING = {"sample": 1e-3, "lr": 0.025, "ns_exponent": 0.75, "threads": 2}

_PROPAGATE = """
import sys, pycleora, pyarrow as pa, pyarrow.parquet as pq
edges = map(str.strip, open(sys.argv[1]))
graph = pycleora.SparseMatrix.from_iterator(edges, "complex::reflexive::a")
rows = pycleora.embed(graph, 128, int(sys.argv[3]))
vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), 128)
pq.write_table(pa.table({"token": graph.entity_ids, "vector": vectors}), sys.argv[2])
"""


def f1_scores(model: Path, given: argparse.Namespace) -> dict[str, float]:
    """DeepWalk's protocol: half of the nodes teach a classifier for each label, and each other
    node is given as many labels as it has. The mean of three splits, in percent."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import f1_score
    from threadpoolctl import threadpool_limits

    lines = (given.data / "graphs/blogcatalog.labels.txt").read_text().splitlines()
    nodes = {node: labels for node, *labels in sorted(map(str.split, lines))}
    names = sorted({label for labels in nodes.values() for label in labels})
    truth = np.array([[name in labels for name in names] for labels in nodes.values()])
    features, found = rayvec.load(model)[list(nodes)].astype(float), []
    for split in range(3):
        order = np.random.default_rng(split).permutation(len(truth))
        taught, asked = order[: len(order) // 2], order[len(order) // 2 :]
        with threadpool_limits(1):
            fitted = [
                LogisticRegression(max_iter=200).fit(features[taught], it) for it in truth[taught].T
            ]
        odds = np.column_stack([it.decision_function(features[asked]) for it in fitted])
        least = np.sort(odds)[np.arange(len(asked)), -truth[asked].sum(axis=1)]
        guessed = odds >= least[:, None]
        found.append([f1_score(truth[asked], guessed, average=it) for it in ("micro", "macro")])
    return dict(zip(("micro_f1", "macro_f1"), np.round(100 * np.mean(found, 0), 1), strict=True))


def blogcatalog(given: argparse.Namespace) -> Path:
    packed, plain = given.data / "graphs/blogcatalog.edges.txt.gz", given.work / "blogcatalog.edg"
    plain.write_bytes(gzip.decompress(packed.read_bytes()))
    return plain


def config(given: argparse.Namespace) -> None:
    for seed in given.seeds:
        measured, _ = train(
            blogcatalog(given), run := given.work / "graph", config="graph", seed=seed
        )
        show(seed=seed, seconds=measured.seconds, **f1_scores(run, given))


def curve(given: argparse.Namespace) -> None:
    """Score against the whole command's time. Fewer walks get a higher rate."""
    edges, theirs, run = blogcatalog(given), given.work / "cleora.parquet", given.work / "curve"
    for iterations in sized((4, 10, 40), (4,)):
        seconds = measure([sys.executable, "-c", _PROPAGATE, edges, theirs, iterations]).seconds
        show(tool="pycleora", iterations=iterations, seconds=seconds, **f1_scores(theirs, given))
    train(edges, run, config="graph", walks=1, epochs=1)  # compiles
    for walks, epochs in sized(((10, 1), (20, 1), (10, 4), (40, 1), (80, 1)), ((10, 1),)):
        options = {"walks": walks, "epochs": epochs, "lr": 0.5 / (walks * epochs)}
        seconds = train(edges, run, config="graph", **options)[0].seconds
        show(tool="rayvec", **options, seconds=seconds, **f1_scores(run, given))


def peer(given: argparse.Namespace) -> None:
    edges, theirs, run = blogcatalog(given), given.work / "pecanpy.txt", given.work / "matched"
    train(edges, run, edges=True, walks=1, epochs=1, dim=128)  # compiles
    for mode, p, q in (("FirstOrderUnweighted", 1, 1), ("SparseOTF", 0.25, 0.25)):
        options = flags(input=edges, output=theirs, mode=mode, p=p, q=q, workers=2, delimiter=" ")
        seconds = measure([given.pecanpy, *options]).seconds
        show(tool="PecanPy", mode=mode, p=p, q=q, seconds=seconds, **f1_scores(theirs, given))
        ours = train(edges, run, return_p=p, explore_q=q, **MATCHED, **MATCHED_TRAINING)[0].seconds
        show(tool="rayvec", p=p, q=q, seconds=ours, ratio=seconds / ours, **f1_scores(run, given))


def large(given: argparse.Namespace) -> None:
    """`rayvec prepare` on text with skewed degrees: uniform walks, and weighted node2vec."""
    path, folder = given.work / "large.txt", given.work / "large"
    for edges in (given.edges // 10, given.edges):
        nodes, rng = edges // given.edges_per_node, np.random.default_rng(0)
        style = pyarrow.csv.WriteOptions(include_header=False, delimiter=" ")
        with path.open("wb") as file:
            for _ in range(edges // (block := min(edges, 10**6))):
                ends = (nodes * rng.random((2, block)) ** 2).astype(np.int64)
                rows = pa.table([*ends, rng.integers(1, 10, block)], list("abw"))
                pyarrow.csv.write_csv(rows, file, style)
        for options in ({"edge_columns": "1,2"}, {"weight": 3, "return_p": 0.5, "explore_q": 2}):
            settings = flags(edges=True, walks=10, address="none", output=fresh(folder), **options)
            measured = measure([*RAYVEC, "prepare", path, *settings])
            show(edges=edges, nodes=nodes, **options, seconds=measured.seconds, mb=measured.peak)
    path.unlink()
    shutil.rmtree(folder)


def links(given: argparse.Namespace) -> None:
    """`rayvec eval --kind links`, with a random tenth of the edges held out."""
    with gzip.open(given.data / "graphs/blogcatalog.edges.txt.gz", "rt") as file:
        edges = np.array(list(file))
    is_held = np.random.default_rng(0).random(len(edges)) < 0.1
    kept, held = given.work / "kept.txt", given.work / "held.txt"
    kept.write_text("".join(edges[~is_held])), held.write_text("".join(edges[is_held]))
    train(kept, run := given.work / "links", config="graph")
    measured = measure([*RAYVEC, "eval", run, held, "--kind=links", "--train", kept, "--json"])
    for part in json.loads(measured.output.splitlines()[-1])[0]["sections"]:
        show(method=part["name"], **part["metrics"], seconds_for_all=measured.seconds)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--pecanpy", default="pecanpy")
    parser.add_argument("--seeds", nargs="+", type=int, default=sized([0, 1, 2], [0]))
    parser.add_argument("--edges", type=int, default=sized(50_000_000, 10_000))
    parser.add_argument("--edges-per-node", type=int, default=50)
    run_parts(parser, config, curve, peer, large, links)
