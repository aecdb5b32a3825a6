"""The verbs that read a model. None starts Ray."""

from __future__ import annotations

import argparse
import dataclasses
import json
from typing import Any

from rayvec.cli.parser import SESSION_OPTIONS
from rayvec.progress import Quiet, showing_progress
from rayvec.vectors.export import export
from rayvec.vectors.loading import load, open_model
from rayvec.vectors.model import Neighbors
from rayvec_workers.errors import RayvecError, printable, shown
from rayvec_workers.storage.location import Location


def _as_json(neighbors: Neighbors, name: str = "cosine") -> list[dict[str, Any]]:
    return [{"token": token, name: score} for token, score in neighbors]


def _show(title: str, neighbors: Neighbors) -> None:
    print(printable(title))
    for token, cosine in neighbors:
        print(f"  {cosine:6.3f}  {printable(token)}")


def _check_tokens_or_all(parsed: argparse.Namespace) -> None:
    if parsed.all != bool(parsed.output) or parsed.all == bool(parsed.tokens):
        raise RayvecError("Give some tokens, or else --all with --output FILE.parquet.")


def run_recommend(parsed: argparse.Namespace) -> None:
    _check_tokens_or_all(parsed)
    vectors = load(parsed.model)
    if parsed.all:
        from rayvec.vectors.answer_tables import export_recommendations

        with showing_progress() as progress:
            path = Location.of(parsed.output)
            export_recommendations(vectors._stored, path, parsed.topn, progress)
        return
    rows = vectors._index.find(parsed.tokens)
    if rows.max() < 0:
        vectors._index.rows(parsed.tokens)  # which says so, and suggests close spellings
    if unknown := [shown(it) for it, row in zip(parsed.tokens, rows, strict=True) if row < 0]:
        Quiet().warn(f"Passed over what is not in the vocabulary: {', '.join(unknown)}.")
    answers = vectors.recommend(parsed.tokens, parsed.topn)
    if parsed.json:
        print(json.dumps(_as_json(answers, "score")))
    else:
        _show(f"after {' '.join(parsed.tokens)}", answers)


def run_neighbors(parsed: argparse.Namespace) -> None:
    _check_tokens_or_all(parsed)
    vectors = load(parsed.model)
    if parsed.all:
        from rayvec.vectors.answer_tables import export_neighbors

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
    limit, depths = parsed.restrict_vocab, parsed.topn or [10]
    scores = vectors._scores(parsed.files, limit, parsed.kind, depths, parsed.train, options)
    if parsed.json:
        print(json.dumps([dataclasses.asdict(score) for score in scores]))
        return
    for score in scores:
        print(*map(printable, score.lines()), sep="\n")


def run_export(parsed: argparse.Namespace) -> None:
    export(
        open_model(Location.of(parsed.model)),
        Location.of(parsed.file),
        parsed.vectors,
        parsed.escape,
        parsed.format,
    )


def run_report(parsed: argparse.Namespace) -> None:
    from rayvec.report.page import write_report

    print(printable(write_report(Location.of(parsed.run))))
