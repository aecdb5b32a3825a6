"""The verbs that read a model. None starts Ray."""

from __future__ import annotations

import argparse
import dataclasses
import json
from typing import Any

from rayvec.cli.parser import given_by
from rayvec.model.loading import open_model
from rayvec.model.tokens import TokenIndex
from rayvec.progress import showing_progress
from rayvec.vectors.answer_tables import export_neighbors, export_recommendations
from rayvec.vectors.export import export
from rayvec.vectors.model import Neighbors, Vectors, load
from rayvec_workers.errors import RayvecError, printable, shown, warn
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
    model = open_model(Location.of(parsed.model))
    repeats = getattr(parsed, "repeats", bool(model.spec and model.spec.model.repeats))
    if parsed.all:
        with showing_progress() as progress:
            return export_recommendations(
                model, Location.of(parsed.output), parsed.topn, repeats, progress
            )
    rows = (index := TokenIndex(model.tokens, model.input_options)).find(parsed.tokens)
    if rows.max() < 0:
        raise index.unknown(parsed.tokens[0])
    if unknown := [shown(token) for token, row in zip(parsed.tokens, rows, strict=True) if row < 0]:
        warn(f"Passed over what is not in the vocabulary: {', '.join(unknown)}.")
    answers = Vectors(model).recommend(parsed.tokens, parsed.topn, repeats=repeats)
    if parsed.json:
        print(json.dumps(_as_json(answers, "score")))
    else:
        _show(f"after {' '.join(parsed.tokens)}", answers)


def run_neighbors(parsed: argparse.Namespace) -> None:
    _check_tokens_or_all(parsed)
    vectors = Vectors(model := open_model(Location.of(parsed.model)))
    if parsed.all:
        with showing_progress() as progress:
            return export_neighbors(model, Location.of(parsed.output), parsed.topn, progress)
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
    from rayvec.evaluation.files import score_files

    model, given = open_model(Location.of(parsed.model)), given_by(parsed)
    limit, depths = parsed.restrict_vocab, parsed.topn or [10]
    scores = score_files(model, parsed.files, parsed.kind, limit, depths, parsed.train, given)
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
