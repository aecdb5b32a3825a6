"""The verbs that read a corpus."""

from __future__ import annotations

import argparse
import dataclasses
import json

from rayvec.cli.parser import given_by
from rayvec.options.sections import flag
from rayvec.progress import counted
from rayvec.store.runs import REPORT
from rayvec_workers.errors import needed, printable


def run_train(parsed: argparse.Namespace) -> None:
    from rayvec.jobs.train import run_training
    from rayvec.report.record import Report

    folder = run_training(parsed.input or None, given_by(parsed))
    report = Report.model_validate(content := (folder / REPORT).read_json())
    figures = [f"{report.vocabulary_size:,} vectors of {report.settings['dim']} dimensions"]
    if report.features and report.features.tokens_listed_only:
        figures.append(f"{report.features.tokens_listed_only:,} more from attributes alone")
    if report.epochs:
        figures += [f"loss {report.epochs[-1].loss:.4f}", f"{report.words_per_second:,.0f} words/s"]
    if report.alignment:
        figures.append(f"aligned to a mean cosine of {report.alignment.mean_cosine:.2f}")
    summary = f"{folder}: {', '.join(figures)}, {report.total_seconds:.0f} s in all"
    print(json.dumps(content) if parsed.json else printable(summary))


def run_tune(parsed: argparse.Namespace) -> None:
    needed("optuna", "Tuning")
    from rayvec.report.record import Report
    from rayvec.tuning.job import run_tuning

    folder = run_tuning(parsed.input, given_by(parsed))
    report = Report.model_validate(content := (folder / REPORT).read_json())
    if parsed.json:
        print(json.dumps(content))
        return
    study = report.tuning
    assert study and study.best
    settings = " ".join(f"{flag(name)} {value}" for name, value in study.best.settings.items())
    trials = f"{counted(len(study.trials), 'trial')} in {study.seconds:.0f} s"
    print(printable(f"{folder}: the best of {trials} has {settings or 'the given settings'}"))
    for score in report.epochs[-1].eval or []:
        print(*map(printable, score.lines()), sep="\n")


def run_prepare(parsed: argparse.Namespace) -> None:
    from rayvec.jobs.prepare import run_preparation

    corpus = run_preparation(parsed.input, given_by(parsed))
    account = corpus.account
    summary = (
        f"{corpus.folder}: {account.tokens_read:,} tokens in {counted(account.lines, 'line')} of "
        f"{counted(account.files, 'file')}; {corpus.words:,} words in the vocabulary; "
        f"{account.tokens_dropped_rare:,} rare tokens dropped"
    )
    content = {"vocabulary_size": corpus.words, **account.to_json()}
    print(json.dumps(content) if parsed.json else printable(summary))


def run_plan(parsed: argparse.Namespace) -> None:
    from rayvec.jobs.plan import forecast

    found = forecast(parsed.input, given_by(parsed))
    print(json.dumps(dataclasses.asdict(found)) if parsed.json else found)
