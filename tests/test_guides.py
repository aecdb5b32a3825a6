"""The guides' commands and Python lines run as they are written, from raw files to answers."""

import re
import shlex

import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import rayvec
from helpers import ROOT, click_sessions, topic_lines, user_item_edges, write_lines
from rayvec.cli.main import main


def for_sessions(folder):
    sessions = [[1203, 4417, 90], *click_sessions(500)]
    rows = [(f"s{n}", at, item) for n, line in enumerate(sessions) for at, item in enumerate(line)]
    events = pd.DataFrame(rows, columns=["session", "time", "item"])
    for name, part in (("clicks", events[:1800]), ("clicks-next-day", events[1800:])):
        (folder / name).mkdir()
        part.to_parquet(folder / name / "a.parquet")
    events.rename(columns={"session": "order"}).to_csv(folder / "orders.csv", index=False)
    pd.DataFrame({"item": range(1000, 1130), "brand": "a"}).to_csv(folder / "catalogue.csv")
    write_lines(folder / "plays.txt", sessions), write_lines(folder / "baskets.txt", sessions)
    write_lines(folder / "in-stock.txt", zip(in_stock := range(1000, 1050)))
    write_lines(folder / "recalled.txt", [[1001]])
    return {"in_stock": in_stock}, {"for-sessions.parquet": events[1800:]["session"].nunique()}


def for_graphs(folder):
    names = ["ada", "bob", "cy", *(f"n{n}" for n in range(17))]
    edges = [(name, names[(at + step) % 20]) for at, name in enumerate(names) for step in (1, 2)]
    write_lines(folder / "edges.txt", edges[3:]), write_lines(folder / "held-out.txt", edges[:3])
    ratings = [(user[1:], item[1:]) for user, item in user_item_edges(20, 30, 4)]
    pd.DataFrame(ratings, columns=["user", "item"]).to_csv(folder / "ratings.csv", index=False)
    write_lines(folder / "in-stock.txt", zip(range(20)))
    given = {"labelled_nodes": names[:4], "labels": [0, 0, 1, 1]}
    return given, {"links.parquet": 20, "for-users.parquet": 20}


def for_vectors(folder):
    words = ["King", "queen", "man", "woman", "Russian", "river", "cat", "dog", "New", "York"]
    lines = [*topic_lines(300), *[words] * 9]
    write_lines(folder / "corpus.txt", lines), write_lines(folder / "tuesday.txt", lines[::2])
    texts = list(map(" ".join, lines[:8]))
    pd.DataFrame({"id": range(8), "title": "a", "body": texts}).to_csv(folder / "documents.csv")
    write_lines(folder / "people.txt", zip(words[:4])), write_lines(folder / "seen.txt", [["man"]])
    return {"texts": texts, "labels": [0, 1] * 4}, {"documents.parquet": 8}


@pytest.mark.parametrize("make", [for_sessions, for_graphs, for_vectors])
def test_a_guide_runs(make, tmp_path, monkeypatch):
    import joblib

    monkeypatch.chdir(tmp_path)
    names, tables = make(tmp_path)
    imported = LogisticRegression, make_pipeline, FunctionTransformer, joblib, rayvec
    names |= {thing.__name__: thing for thing in imported}
    page = (ROOT / f"docs/{make.__name__.removeprefix('for_')}.md").read_text()
    for language, code in re.findall(r"(?s)```(sh|python)\n(.*?)```", page):
        if language == "python":
            exec(code, names)
            continue
        for line in code.replace("\\\n", "").replace("-seconds 300", "-seconds 1").splitlines():
            program, *words = shlex.split(line, comments=True)
            assert program == "pip" or (program == "rayvec" and main(words) == 0), line
    assert {name: len(pq.read_table(name)) for name in tables} == tables
