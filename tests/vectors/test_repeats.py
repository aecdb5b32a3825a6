"""--repeats: a history's own items may come next."""

import json
import pickle

import numpy as np
import pytest

import rayvec
from helpers import click_sessions, train_inline, write_lines
from rayvec.cli.main import main


def returning(count, seed):
    """Half of the sessions end by going back to their first item."""
    return [row + row[: n % 2] for n, row in enumerate(click_sessions(count, seed, items=400))]


SESSIONS, HELD_OUT = returning(3000, 0), returning(300, 1)
OPTIONS = {"repeats": True, "holdout": 300, "context": "before", "epochs": 8}


@pytest.fixture(scope="module", params=["ns", "hs"])
def run(request, tmp_path_factory):
    write_lines((folder := tmp_path_factory.mktemp("repeats")) / "held-out", HELD_OUT)
    train_inline(SESSIONS, folder / "run", loss=request.param, **OPTIONS)
    return folder / "run"


def test_a_repeat_scores_its_bonus_more(run):
    vectors, history = rayvec.load(run), [1003, 1005, 1003, 1006]
    weights = json.loads((run / "run.json").read_text())["ranking"]["repeat"]
    terms = {1003: [1, np.log(2), np.log(4), 0.7 + 0.7**3, 0], 1006: [1, 0, np.log(4), 1, 1]}
    scores, others = (dict(vectors.recommend(history, 999, repeats=it)) for it in (None, False))
    assert scores.keys() - others.keys() == set(history) and others.items() <= scores.items()
    assert dict(pickle.loads(pickle.dumps(vectors)).recommend(history, 999)) == scores
    if vectors.report["settings"]["loss"] == "ns":
        products = vectors.to_numpy("items") @ vectors.query_vectors([history])[0]
        for item, values in terms.items():
            product = products[vectors.tokens.index(item)]
            assert scores[item] == pytest.approx(product + np.dot(values, weights), abs=1e-4)


@pytest.mark.parametrize("repeats", [True, False])
def test_recall_at_any_depth_is_that_of_the_answers(run, repeats):
    vectors, depths = rayvec.load(run), [3, 100, 150, 10**4]
    cases = [row for row in HELD_OUT if repeats or row[-1] not in row[:-1]]
    file = write_lines(run.parent / "cases", cases)
    score = vectors.evaluate(file, topn=depths, repeats=repeats)
    answers = vectors.recommend_batch([row[:-1] for row in cases], 10**4, repeats=repeats)
    found = [[item for item, _ in row] for row in answers]
    wanted = [np.mean([c[-1] in f[:k] for c, f in zip(cases, found, strict=True)]) for k in depths]
    assert [r["recall"] for r in score["recall"] if r["method"] == "recommend"] == wanted


def test_it_beats_both_counts_and_the_history_alone(run):
    score = rayvec.load(run).evaluate(run.parent / "held-out", train=SESSIONS, topn=[1, 10])
    recall = {(row["method"], row["k"]): row["recall"] for row in score["recall"]}
    latest = np.mean([row[-1] == row[-2] for row in HELD_OUT])
    frequent = np.mean([row[-1] == max(row[-2::-1], key=row[:-1].count) for row in HELD_OUT])
    assert recall["history", 1] == max(latest, frequent) and score["questions"] == 300
    assert recall["recommend", 10] > max(recall["counts", 10], recall["history", 10])


@pytest.mark.parametrize("options", [{}, {"window": "all"}])
def test_a_small_run_offers_repeats_when_it_or_the_command_says_so(options, tmp_path, capsys):
    lines = [["tea", "jam", "tea", "bun"], ["jam", "tea", "tea"]] * 20
    for name, repeats, flags in (("a", True, []), ("b", False, ["--repeats"])):
        train_inline(lines, tmp_path / name, repeats=repeats, holdout=3, **options)
        assert main(["recommend", str(tmp_path / name), "tea", "jam", "--json", *flags]) == 0
        assert {row["token"] for row in json.loads(capsys.readouterr().out)} == {
            "tea",
            "jam",
            "bun",
        }
    assert [token for token, _ in rayvec.load(tmp_path / "b").recommend(["tea", "jam"])] == ["bun"]
