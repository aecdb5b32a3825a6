"""The page's sections."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from rayvec.evaluation.score import Score, shown_metric
from rayvec.model.loading import open_model
from rayvec.model.search import Queries, nearest, unit
from rayvec.model.trained import TrainedModel
from rayvec.model.unfinished import open_unfinished
from rayvec.options.sections import ModelOptions, flag
from rayvec.progress import duration, size
from rayvec.report.markup import bar, join, line_chart, short, table, tag
from rayvec.report.projection import project
from rayvec.report.record import HistoryPoint, Report
from rayvec.store.manifests import fields_of
from rayvec.store.runs import LEASE, PAGE, REPORT, Run
from rayvec.store.workspace import Workspace
from rayvec.store.written import is_page
from rayvec_workers.errors import RayvecError, printable, warning_with
from rayvec_workers.records import INPUT
from rayvec_workers.storage.location import Location

_MAPPED, _NEIGHBORS, _PHRASES = 1000, 10, 30
_LOW_COVERAGE = 0.75
_UNFINISHED = (
    "This run is not finished. Any map is of its last checkpoint. For news, run `rayvec report` "
    "again."
)


def write_report(folder: Location) -> Location:
    """Writes the page of the run that trains in the folder, or else of its finished one."""
    job, live = (work := Workspace(folder)).job(), work.live()
    if (folder / PAGE).exists() and not is_page(folder / PAGE):
        raise RayvecError(f"{folder / PAGE} exists and was not written by rayvec. Move it away.")
    if job and live and live.report and ((folder / LEASE).exists() or not work.finished()):
        options, model, content = job.spec.model, None, live.report
        # The page says that it is not finished, and can do without a map.
        with warning_with(show=lambda _: None), contextlib.suppress(RayvecError):
            model = open_unfinished(folder)
        sections = [tag("p", _UNFINISHED, class_="warning")]
    elif job and not work.finished():
        raise RayvecError(f"The run in {folder} has no figures yet. Try again once it trains.")
    else:
        options, model, sections = Run.open(folder).spec.model, open_model(folder), []
        content = (folder / REPORT).read_json()
    with fields_of(folder / REPORT):
        report = Report.model_validate(content)
        sections.append(_summary(report, options))
        sections += [_training(report, options), *_scores(report)] if report.epochs else []
        sections += [*[_map()] * bool(model), *_details(report, model)]
    style, script = (Path(__file__).with_name(name).read_text() for name in ("page.css", "map.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Inside a script element only < can end the data early, and JSON can spell it as an escape.
    data = json.dumps(model and _map_data(model), separators=(",", ":")).replace("<", "\\u003c")
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
        f"style-src 'unsafe-inline'; script-src 'sha256-{digest}'\">"
    )
    title = tag("title", f"{folder.name} · rayvec")
    if model:
        sections.append(tag("script", Markup(data), type="application/json", id="data"))
        sections.append(tag("script", Markup(script)))
    body = tag("body", tag("h1", folder.name), *sections)
    page = tag("html", tag("head", head, title, tag("style", Markup(style))), body, lang="en")
    (folder / PAGE).write(f"<!doctype html>\n{page}\n".encode())
    return folder / PAGE


def _section(title: str, *content: object) -> Markup:
    return tag("section", tag("h2", title), *content)


def _summary(report: Report, options: ModelOptions) -> Markup:
    architecture = {"skipgram": "Skip-gram", "cbow": "CBOW"}[options.architecture]
    loss = {"ns": "negative sampling", "hs": "hierarchical softmax"}[options.loss]
    figures = {
        "tokens read": short(report.tokens_read),
        "in the vocabulary": f"{report.vocabulary_size:,}",
        **({"trained": f"{report.share_trained:.0%}"} if report.share_trained < 1 else {}),
        **({"last epoch's loss": f"{report.epochs[-1].loss:.3f}"} if report.epochs else {}),
        "words a second": short(float(f"{report.words_per_second:.3g}")),
        "in all": duration(report.total_seconds),
    }
    tiles = [tag("div", tag("b", value), name) for name, value in figures.items()]
    text = f"{architecture} with {loss}, {options.dim} dimensions. rayvec {report.rayvec_version}."
    return join([tag("p", text), tag("div", *tiles, class_="figures")])


def _training(report: Report, options: ModelOptions) -> Markup:
    history, start = report.history, HistoryPoint(words=0, seconds=0, loss=0, lr=options.rates[0])
    speeds = [
        (after.seconds, (after.words - before.words) / max(1e-3, after.seconds - before.seconds))
        for before, after in itertools.pairwise([start, *history])
    ]
    rates = [(point.seconds, point.lr) for point in (start, *history)]
    charts = [
        line_chart("Loss", [(point.seconds, point.loss) for point in history], from_zero=False),
        line_chart("Learning rate", rates, from_zero=True),
        line_chart("Words a second", speeds, from_zero=True),
    ]
    return _section("Training", tag("div", *charts, class_="columns"))


def _epoch_charts(report: Report) -> Iterator[Markup]:
    lines: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for number, epoch in enumerate(report.epochs, 1):
        values = {("", "Held-out loss"): epoch.validation_loss}
        for score in epoch.eval or []:
            metric, value = score.headline
            values[score.name, f"{_named(score)}: {metric}"] = value
        for key, value in values.items():
            if value is not None:
                lines.setdefault(key, []).append((number, value))
    for (_, title), points in lines.items():
        if len(points) > 1 or len(report.epochs) == 1:
            yield line_chart(title, points, from_zero=False, unit="epochs")


def _named(score: Score) -> str:
    return Path(score.name).name + " (low coverage)" * _is_thin(score)


def _is_thin(score: Score) -> bool:
    return score.covered < _LOW_COVERAGE * score.questions


def _scores(report: Report) -> Iterator[Markup]:
    epochs = report.epochs
    held_out = any(epoch.validation_loss is not None for epoch in epochs)
    files = next((epoch.eval for epoch in reversed(epochs) if epoch.eval), [])
    header = ["epoch", "tokens trained", "loss", *["held-out loss"] * held_out]
    header += [f"{Path(score.name).name}: {score.headline[0]}" for score in files]
    rows = []
    for number, epoch in enumerate(epochs, 1):
        scored = {score.name: score.headline for score in epoch.eval or []}
        row = [number, f"{epoch.tokens_trained:,}", f"{epoch.loss:.4f}"]
        row += [shown_metric("loss", epoch.validation_loss)] * held_out
        rows.append(row + [shown_metric(*scored.get(score.name, ("", None))) for score in files])
    charts = tag("div", *_epoch_charts(report), class_="columns")
    yield _section("Epochs", charts, tag("div", table(rows, header), class_="long"))
    rows = []
    for score in files:
        for part in [score, *score.sections]:
            name = (
                tag("b", Path(part.name).name)
                if part is score
                else tag("span", part.name, class_="part")
            )
            coverage = f"{part.covered:,} of {part.questions:,}"
            coverage += f" ({part.unseen:,} with unseen tokens)" if part.unseen else ""
            if _is_thin(part):
                why = "The score is of the covered questions alone, which may be the easy ones."
                coverage = tag("span", f"{coverage}: low", class_="warning", title=why)
            rows.append([name, part.figures, bar(part.headline[1] or 0), coverage])
    hint = tag("p", "None: pass --eval FILE to rayvec train, or run rayvec eval.")
    yield _section("Scores", table(rows, ["", "score", "", "coverage"]) if rows else hint)
    yield from (_recall(score) for score in files if score.recall)


def _recall(score: Score) -> Markup:
    rows = [
        [
            row.method,
            row.k,
            f"{row.recall:.1%}",
            bar(row.recall),
            f"{row.low:.1%} to {row.high:.1%}",
        ]
        for row in score.recall
    ]
    how = f"Of all {score.questions:,} sessions. An unknown item is a miss."
    return _section(
        f"The next item: {Path(score.name).name}",
        *([tag("p", score.verdict, class_="warning")] if score.verdict else []),
        table(rows, ["method", "k", "recall at k", "", "95% interval"]),
        tag("p", how),
    )


def _map() -> Markup:
    search = Markup(
        '<input id="search" type="search" placeholder="Find a token" aria-label="Find a token">'
    )
    side = tag("div", search, tag("p", id="status"), tag("ol", id="neighbors"))
    hint = "By t-SNE. Scroll to zoom, drag to move, click for neighbours in the whole vocabulary."
    view = tag("div", tag("canvas", id="map"), side, class_="map")
    return _section("Map of the most frequent tokens", tag("p", hint), view)


def _map_data(model: TrainedModel) -> list[Any]:
    """For each token: its text, its place, and its neighbours.

    Ids are text, as JavaScript's numbers lose digits.
    """
    rows = model.tables[INPUT]
    mapped = np.arange(min(_MAPPED, rows.count))
    vectors = rows.take(mapped)
    ids, cosines = nearest(rows, Queries.barring(vectors, mapped), min(_NEIGHBORS, rows.count - 1))

    def texts(numbers: Any) -> list[str]:
        return [printable(token) for token in model.tokens.take(numbers).to_pylist()]

    places = project(unit(vectors)).astype(float).round(4).tolist()
    return [
        [token, *place, list(zip(texts(near), values.astype(float).round(3).tolist(), strict=True))]
        for token, place, near, values in zip(texts(mapped), places, ids, cosines, strict=True)
    ]


def _details(report: Report, model: TrainedModel | None) -> Iterator[Markup]:
    account, seconds = report.input.to_json(), report.seconds
    account = account.pop("graph", {}) | account
    account |= (
        {name: count for name, count in vars(report.features).items() if count}
        if report.features
        else {}
    )
    warnings = [tag("p", warning, class_="warning") for warning in account.pop("warnings")]
    counts = [(name.replace("_", " "), f"{value:,}") for name, value in account.items()]
    counts += [
        (f"{name} in the last epoch".replace("_", " "), f"{getattr(epoch, name):,}")
        for epoch in report.epochs[-1:] * (report.share_trained == 1)
        for name in ("tokens_subsampled", "tokens_trained")
    ]
    seconds = seconds | {
        "start, input and output": max(0, report.total_seconds - sum(seconds.values()))
    }
    times = [
        (name.replace("_", " "), f"{value:.1f} s", bar(value / sum(seconds.values())))
        for name, value in seconds.items()
    ]
    names = (
        *("trainers", "threads", "shards", "backend", "rounds"),
        *("failures", "preemptions", "resumed_from_round"),
    )
    cluster = [(name.replace("_", " "), getattr(report, name)) for name in names]
    cluster.insert(0, ("runtime", report.runtime))
    cluster.append(("traffic", size(report.pulled_bytes + report.pushed_bytes)))
    settings = [
        (flag(name), value, report.origins.get(name, ""))
        for name, value in report.settings.items()
        if value is not None
    ]
    timing = _section("Where the time went", table(times)), _section("Cluster", table(cluster))
    parts = [_section("Input", *warnings, table(counts)), tag("div", *timing)]
    parts.append(_section("Settings", table(settings)))
    phrases = sorted(model.phrases() if model else [], key=lambda phrase: -phrase.count)
    if phrases := phrases[:_PHRASES]:
        rows = [(p.phrase, f"{p.count:,}", f"{p.score:,.0f}", p.step) for p in phrases]
        parts.append(_section("Top phrases", table(rows, ["", "count", "score", "pass"])))
    if tuning := report.tuning:
        trials = [
            (
                trial.number,
                *trial.settings.values(),
                trial.state,
                shown_metric("", trial.score),
                f"{trial.seconds:.0f} s",
            )
            for trial in sorted(tuning.trials, key=lambda trial: -(trial.score or -1))
        ]
        header = ["trial", *map(flag, tuning.searched), "", "score", ""]
        yield _section("Tuning", tag("div", table(trials, header), class_="long"))
    if refresh := report.refresh:
        figures = [
            (name.replace("_", " "), f"{value:,.6g}")
            for name, value in refresh
            if name != "most_drifted"
        ]
        moved = [(row.token, f"{row.drift:.3f}") for row in refresh.most_drifted]
        parts.append(
            _section("Refresh", table(figures), table(moved, ["moved most", "1 − cosine"]))
        )
    if alignment := report.alignment:
        figures = [(name.replace("_", " "), f"{value:,.6g}") for name, value in alignment]
        parts.append(_section("Alignment", table(figures)))
    yield tag("div", *parts, class_="columns")
