"""A refresh of a model of sessions: what it is scored on, its ranking, and its catalogue."""

import gzip
import json
import shutil

import numpy as np
import pytest

import rayvec
from helpers import ROOT, write_lines
from rayvec.cli.main import main

HERE = {"address": "none", "quiet": True, "threads": 1}


def sessions(count, seed):
    """A session keeps to one of 30 groups of 100 items. A model can learn little more than that,
    but it can remember a session."""
    rng = np.random.default_rng(seed)
    return [
        (100 * group + rng.choice(100, rng.integers(2, 7), replace=False)).tolist()
        for group in rng.integers(30, size=count)
    ]


FIRST, SECOND, THIRD = sessions(3000, 0), sessions(2000, 1), sessions(1500, 2)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    rayvec.train(FIRST, folder := tmp_path_factory.mktemp("old"), config="sessions", dim=32, **HERE)
    return folder


def ranking_of(run):
    return json.loads((run / "run.json").read_text()).get("ranking")


def printed(vectors):
    (score,) = vectors.report["epochs"][-1]["eval"]
    return score


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_an_overlapping_window_is_scored_on_its_new_sessions(is_shuffled, old, tmp_path):
    """The last window overlaps only the grandparent's."""
    window = [*FIRST, *THIRD]
    if is_shuffled:
        np.random.default_rng(0).shuffle(window)
    rayvec.train(SECOND, tmp_path / "a", init_from=old, epochs=20, **HERE)
    vectors = rayvec.train(window, tmp_path / "b", init_from=tmp_path / "a", epochs=20, **HERE)
    later = vectors.evaluate(write_lines(tmp_path / "later", sessions(3000, 3)))["recall"][0]
    score, remembered = printed(vectors), vectors.evaluate(write_lines(tmp_path / "seen", FIRST))
    assert 140 <= score["questions"] <= 150
    assert score["recall"][0]["low"] < later["recall"] < score["recall"][0]["high"]
    assert score["recall"][0]["high"] < remembered["recall"][0]["recall"]
    assert "counts" not in [it["method"] for it in score["recall"]]


def test_with_nothing_new_no_recall_is_printed_and_the_ranking_stays(old, tmp_path, capsys):
    vectors = rayvec.train(
        FIRST[1000:], tmp_path, init_from=old, epochs=2, **HERE | {"quiet": False}
    )
    assert "eval" not in vectors.report["epochs"][-1] and ranking_of(tmp_path) == ranking_of(old)
    assert "No session is surely new" in capsys.readouterr().err


def test_a_window_that_cuts_the_starts_off_sessions_has_nothing_new(old):
    vectors = rayvec.train([session[1:] for session in FIRST], init_from=old, epochs=1, **HERE)
    assert "eval" not in vectors.report["epochs"][-1]


def test_sessions_that_have_lost_their_rare_items_give_no_recall(tmp_path):
    options = {"config": "sessions", "min_count": 5, "epochs": 2, "dim": 8, **HERE}
    first = rayvec.train(FIRST, tmp_path / "a", **options)
    second = rayvec.train([*FIRST, *SECOND], init_from=tmp_path / "a", **options)
    assert all("eval" not in it.report["epochs"][-1] for it in (first, second))
    assert ranking_of(tmp_path / "a") and "ranking" not in second.report["epochs"][-1]


def test_a_short_session_that_recurs_by_chance_on_a_new_day_still_counts(tmp_path):
    """Half of all sessions are the same easy pair, so the true recall is over a half."""
    options = {"config": "sessions", "dim": 8, "epochs": 5, **HERE}
    days = [[it for own in lines for it in (own, [5000, 5001])] for lines in (FIRST, SECOND)]
    rayvec.train(days[0], tmp_path / "a", **options)
    vectors = rayvec.train(days[1], tmp_path / "b", init_from=tmp_path / "a", **options)
    assert printed(vectors)["recall"][0]["recall"] > 0.45


def test_a_large_history_is_sampled_and_still_never_scored(old, tmp_path, monkeypatch):
    monkeypatch.setattr("rayvec.corpus.seen.KEPT_PRINTS", 4000)
    options = {"config": "sessions", "dim": 8, "epochs": 1, **HERE}
    rayvec.train(FIRST, tmp_path / "a", **options)
    assert (tmp_path / "a/seen.u64").stat().st_size == 8 * 4000
    same = rayvec.train(FIRST, tmp_path / "b", init_from=tmp_path / "a", **options)
    new = rayvec.train(SECOND, tmp_path / "c", init_from=tmp_path / "b", **options)
    assert "eval" not in same.report["epochs"][-1] and 20 < printed(new)["questions"] < 100


def test_an_ancestor_without_a_record_leaves_nothing_to_score(tmp_path):
    parent = shutil.copytree(ROOT / "tests/fixtures/v2/run", tmp_path / "v2")
    for name, lines in (("a", FIRST), ("b", SECOND)):
        vectors = rayvec.train(lines, tmp_path / name, init_from=parent, **HERE)
        assert "eval" not in vectors.report["epochs"][-1]
        parent = tmp_path / name
        assert ranking_of(parent) == ranking_of(tmp_path / "v2")


@pytest.mark.parametrize("count", [100, 2000])
def test_the_ranking_stays_unless_a_new_one_is_clearly_better(count, old, tmp_path):
    rayvec.train(SECOND[:count], tmp_path, init_from=old, epochs=10, **HERE)
    assert ranking_of(tmp_path) == ranking_of(old)


def test_a_bad_ranking_is_replaced(old, tmp_path):
    manifest = json.loads((shutil.copytree(old, tmp_path / "old") / "run.json").read_text())
    manifest["ranking"] |= {"last": [-1, 0, 0, 0], "history": [0, 0, 0, 0]}
    (tmp_path / "old/run.json").write_text(json.dumps(manifest))
    rayvec.train([*SECOND, *THIRD], tmp_path / "new", init_from=tmp_path / "old", epochs=10, **HERE)
    assert sum(ranking_of(tmp_path / "new")["history"]) > 0


@pytest.mark.parametrize(("decay", "days_kept"), [(0.999, 8), (0.9, 6), (0.6, 1)])
def test_an_item_retires_when_its_exact_count_has_decayed(decay, days_kept, tmp_path):
    options = {"config": "sessions", "dim": 2, "epochs": 1, **HERE}
    rayvec.train([["once", "b"], *[["often", "b"]] * 10], tmp_path / "0", **options)
    for day in range(1, 9):
        options |= {"init_from": tmp_path / str(day - 1), "count_decay": decay}
        vectors = rayvec.train([["a", "b"]], tmp_path / str(day), **options)
        counts = dict(zip(vectors, vectors.counts.tolist(), strict=True))
        assert ("once" in counts) == (day <= days_kept)
        assert counts.get("often", 0) == round(10 * decay**day)


def test_the_first_figure_of_eval_counts_cases_with_unknown_items(old, tmp_path, capsys):
    figures = []
    for name, more in (("known", []), ("half", [[1, 9999]] * 500)):
        assert main(["eval", str(old), str(write_lines(tmp_path / name, FIRST[:500] + more))]) == 0
        first = capsys.readouterr().out.split("%")[0]
        figures.append(float(first.split()[-1]))
    assert figures[1] == pytest.approx(figures[0] / 2, abs=0.1) and figures[1] > 10


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_new_days_of_real_sessions_keep_up_with_training_afresh(data, tmp_path):
    """benchmarks/refresh.py has ten days, on more sessions."""
    with gzip.open(data / "sessions/diginetica.train.txt.gz", "rt") as file:
        lines = [line.split() for line in file]
    options, later = (
        {"config": "sessions", **HERE},
        write_lines(tmp_path / "later", lines[24_000:34_000]),
    )
    afresh = rayvec.train(lines[:24_000], **options).evaluate(later)["recall"][0]["recall"]
    rayvec.train(lines[:12_000], tmp_path / "0", **options)
    for day in range(1, 5):
        today = lines[9000 + 3000 * day : 12_000 + 3000 * day]
        options = {"init_from": tmp_path / str(day - 1), "count_decay": 0.9, **HERE}
        vectors = rayvec.train(today, tmp_path / str(day), **options)
    assert vectors.evaluate(later)["recall"][0]["recall"] > afresh - 0.01
