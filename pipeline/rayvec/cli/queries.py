"""The verbs that read a model. None starts Ray."""

from __future__ import annotations

import argparse
import dataclasses
import json
from typing import Any

from rayvec.cli.parser import SESSION_OPTIONS
from rayvec.progress import printable, showing_progress
from rayvec.vectors.export import export, export_neighbors
from rayvec.vectors.loading import load, open_model
from rayvec.vectors.model import Neighbors
from rayvec_workers.errors import RayvecError
from rayvec_workers.storage.location import Location


def _as_json(neighbors: Neighbors) -> list[dict[str, Any]]:
    return [{"token": token, "cosine": cosine} for token, cosine in neighbors]


def _show(title: str, neighbors: Neighbors) -> None:
    print(printable(title))
    for token, cosine in neighbors:
        print(f"  {cosine:6.3f}  {printable(token)}")


def run_neighbors(parsed: argparse.Namespace) -> None:
    if parsed.all != bool(parsed.output) or parsed.all == bool(parsed.tokens):
        raise RayvecError("Give some tokens, or else --all with --output FILE.parquet.")
    vectors = load(parsed.model)
    if parsed.all:
        with showing_progress() as progress:
            path = Location.of(parsed.output)
            export_neighbors(vectors._stored, vectors._rows, path, parsed.topn, progress)
        return
    queries = [parsed.tokens] if parsed.sum else [[token] for token in parsed.tokens]
    titles = [" + ".join(query) for query in queries]
    answers = dict(zip(titles, vectors.most_similar_batch(queries, topn=parsed.topn), strict=True))
    if parsed.json:
        print(json.dumps({title: _as_json(neighbors) for title, neighbors in answers.items()}))
        return
    for title, neighbors in answers.items():
        _show(title, neighbors)


def run_analogy(parsed: argparse.Namespace) -> None:
    neighbors = load(parsed.model).analogy(parsed.a, parsed.b, parsed.c, parsed.topn)
    if parsed.json:
        print(json.dumps(_as_json(neighbors)))
    else:
        _show(f"{parsed.a} is to {parsed.b} as {parsed.c} is to", neighbors)


def run_eval(parsed: argparse.Namespace) -> None:
    vectors = load(parsed.model)
    options = {name: getattr(parsed, name) for name in SESSION_OPTIONS if hasattr(parsed, name)}
    scores = [
        vectors._score(file, parsed.restrict_vocab, parsed.kind, options) for file in parsed.files
    ]
    if parsed.json:
        print(json.dumps([dataclasses.asdict(score) for score in scores]))
        return
    for score in scores:
        print(printable(score))
        for section in score.sections:
            print(f"  {printable(section)}")


def run_export(parsed: argparse.Namespace) -> None:
    export(
        open_model(Location.of(parsed.model)),
        Location.of(parsed.file),
        parsed.vectors,
        parsed.escape,
    )


def run_report(parsed: argparse.Namespace) -> None:
    from rayvec.report.page import write_report

    print(printable(write_report(Location.of(parsed.run))))
