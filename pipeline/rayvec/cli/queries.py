"""The verbs that read a model. Only those that answer a whole input may start Ray."""

from __future__ import annotations

import argparse
import dataclasses
import json
from typing import Any

from rayvec.cli.parser import given_by
from rayvec.model.filters import NO_FILTER, TokenFilter
from rayvec.model.loading import open_model
from rayvec.model.trained import TrainedModel
from rayvec.options.sections import flag
from rayvec.progress import showing_progress
from rayvec.vectors.answer_tables import export_neighbors, export_recommendations
from rayvec.vectors.export import ExportOptions, export
from rayvec.vectors.model import Neighbors, Vectors
from rayvec_workers.errors import RayvecError, printable, shown, warn
from rayvec_workers.storage.location import Location


def _as_json(neighbors: Neighbors, name: str = "cosine") -> list[dict[str, Any]]:
    return [{"token": token, name: score} for token, score in neighbors]


def _show(title: str, neighbors: Neighbors) -> None:
    print(printable(title))
    for token, cosine in neighbors:
        print(f"  {cosine:6.3f}  {printable(token)}")


def _filter_of(parsed: argparse.Namespace, model: TrainedModel) -> TokenFilter:
    if not (parsed.allow or parsed.deny):
        return NO_FILTER
    from rayvec.cli.filters import read_filter  # it loads the readers

    return read_filter(parsed, model)


def run_recommend(parsed: argparse.Namespace) -> None:
    if sum(map(bool, (parsed.tokens, parsed.all, parsed.histories))) != 1 or (
        bool(parsed.output) == bool(parsed.tokens)
    ):
        raise RayvecError(
            "Give some tokens; or else --histories INPUT or --all, with --output FILE.parquet."
        )
    model, given = open_model(Location.of(parsed.model)), given_by(parsed)
    repeats = given.values.get("repeats", bool(model.spec and model.spec.model.repeats))
    only = _filter_of(parsed, model)
    if parsed.histories:
        if parsed.json:
            raise RayvecError("The answers to --histories are written as Parquet. Drop --json.")
        from rayvec.jobs.answering import Question, write_answers
        from rayvec.vectors.answerers import Recommendations

        question = Question.of(model, parsed.histories, parsed.keep, given, parsed.output)
        answerer = Recommendations(model, question.config.input, parsed.topn, repeats, only)
        with showing_progress(question.config.run.quiet) as progress:
            return write_answers(question, answerer, progress)
    if odd := sorted(given.values.keys() - {"repeats", "quiet"}) + ["keep"] * bool(parsed.keep):
        raise RayvecError(f"{flag(odd[0])} is for the input of --histories. Leave it out.")
    if parsed.all:
        with showing_progress(given.values.get("quiet", False)) as progress:
            output = Location.of(parsed.output)
            return export_recommendations(model, output, parsed.topn, repeats, only, progress)
    rows = (index := model.index()).find(parsed.tokens)
    if rows.max() < 0:
        raise index.unknown(parsed.tokens[0])
    if unknown := [shown(token) for token, row in zip(parsed.tokens, rows, strict=True) if row < 0]:
        warn(f"Passed over what is not in the vocabulary: {', '.join(unknown)}.")
    answers = Vectors(model).recommend(parsed.tokens, parsed.topn, repeats=repeats, **vars(only))
    if parsed.json:
        print(json.dumps(_as_json(answers, "score")))
    else:
        _show(f"after {' '.join(parsed.tokens)}", answers)


def run_embed(parsed: argparse.Namespace) -> None:
    from rayvec.jobs.answering import Question, write_answers
    from rayvec.vectors.answerers import Embeddings

    model, given = open_model(Location.of(parsed.model)), given_by(parsed)
    if model.spec and model.spec.input.edges:  # a node has a vector; a row of nodes gets their mean
        given = dataclasses.replace(given, flags={**given.flags, "edges": False})
    question = Question.of(model, parsed.files, parsed.keep, given, parsed.output)
    answerer = Embeddings(model, question.config.input, parsed.weighting)
    with showing_progress(question.config.run.quiet) as progress:
        write_answers(question, answerer, progress)


def run_neighbors(parsed: argparse.Namespace) -> None:
    if parsed.all != bool(parsed.output) or parsed.all == bool(parsed.tokens):
        raise RayvecError("Give some tokens, or else --all with --output FILE.parquet.")
    model = open_model(Location.of(parsed.model))
    only = _filter_of(parsed, model)
    if parsed.all:
        with showing_progress() as progress:
            return export_neighbors(model, Location.of(parsed.output), parsed.topn, only, progress)
    queries = [parsed.tokens] if parsed.sum else [[token] for token in parsed.tokens]
    titles = [" + ".join(query) for query in queries]
    found = Vectors(model).most_similar_batch(queries, topn=parsed.topn, **vars(only))
    answers = dict(zip(titles, found, strict=True))
    if parsed.json:
        print(json.dumps({title: _as_json(neighbors) for title, neighbors in answers.items()}))
        return
    for title, neighbors in answers.items():
        _show(title, neighbors)


def run_analogy(parsed: argparse.Namespace) -> None:
    only = _filter_of(parsed, model := open_model(Location.of(parsed.model)))
    neighbors = Vectors(model).analogy(parsed.a, parsed.b, parsed.c, parsed.topn, **vars(only))
    if parsed.json:
        print(json.dumps(_as_json(neighbors)))
    else:
        _show(f"{parsed.a} is to {parsed.b} as {parsed.c} is to", neighbors)


def run_eval(parsed: argparse.Namespace) -> None:
    from rayvec.evaluation.scoring import Asked, score_files

    model, given = open_model(Location.of(parsed.model)), given_by(parsed)
    depths, only = parsed.topn or [10], _filter_of(parsed, model)
    asked = Asked(parsed.kind, parsed.restrict_vocab, depths, parsed.train, only)
    scores = score_files(model, parsed.files, asked, given)
    if parsed.json:
        print(json.dumps([dataclasses.asdict(score) for score in scores]))
        return
    for score in scores:
        print(*map(printable, score.lines()), sep="\n")


def run_export(parsed: argparse.Namespace) -> None:
    values = (getattr(parsed, field.name) for field in dataclasses.fields(ExportOptions))
    export(open_model(Location.of(parsed.model)), Location.of(parsed.file), ExportOptions(*values))


def run_report(parsed: argparse.Namespace) -> None:
    from rayvec.report.page import write_report

    print(printable(write_report(Location.of(parsed.run))))
