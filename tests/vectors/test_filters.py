"""`allow` and `deny` give the answers of a full scan, on every kind of query."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayvec
from helpers import click_sessions, train_inline, vectors_of, write_lines
from rayvec import RayvecError
from rayvec.cli.main import main
from rayvec.model.rows import HeldRows
from rayvec.model.search import Queries, nearest

SESSIONS = click_sessions(1500)
ALLOW, DENY = list(range(1000, 1120, 3)), list(range(1000, 1120, 4))


def passes(token):
    return token in ALLOW and token not in DENY


@pytest.fixture(scope="module", params=["ns", "hs"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train_inline(SESSIONS, folder, loss=request.param, context="before", holdout=200)
    return folder


def assert_same(found, wanted):
    assert [[token for token, _ in row] for row in found] == [[t for t, _ in row] for row in wanted]
    scores = ([score for row in rows for _, score in row] for rows in (found, wanted))
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("share", [0.0, 0.0003, 0.3, 0.99])
@pytest.mark.parametrize("count", [1, 10, 300])
def test_the_scan_gives_what_sorting_all_scores_gives(queries, share, count):
    """Whole numbers make ties, which go to the earlier row."""
    rng = np.random.default_rng(0)
    rows, vectors = (rng.integers(-9, 9, (n, 5)).astype(np.float32) for n in (19_000, queries))
    offered, barred = rng.random(len(rows)) < share, rng.integers(len(rows), size=queries)
    asked = Queries(vectors, np.arange(queries), barred, False, offered=offered)
    ids, scores = nearest(HeldRows(rows), asked, count)
    whole = np.where(offered, vectors @ rows.T, -np.inf)
    whole[np.arange(queries), barred] = -np.inf
    order = np.argsort(-whole, axis=1, kind="stable")[:, :count]
    assert (scores == np.take_along_axis(whole, order, axis=1)).all()
    assert (ids == order)[scores > -np.inf].all()


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("histories", [SESSIONS[:2], [*SESSIONS[:100], []]], ids=["few", "many"])
def test_recommendations_are_the_first_that_pass(run, histories, repeats):
    vectors = rayvec.load(run)
    full = vectors.recommend_batch(histories, len(vectors), repeats=repeats)
    found = vectors.recommend_batch(histories, allow=set(ALLOW), deny=DENY, repeats=repeats)
    assert_same(found[:100], [[it for it in row if passes(it[0])][:10] for row in full[:100]])
    assert all(len(row) == 10 and all(passes(token) for token, _ in row) for row in found)


def test_neighbours_are_the_first_that_pass(run):
    vectors = rayvec.load(run)
    full = vectors.most_similar_batch(vectors.tokens, topn=len(vectors))
    wanted = [[it for it in row if passes(it[0])][:10] for row in full]
    assert_same(vectors.most_similar_batch(vectors.tokens, allow=ALLOW, deny=DENY), wanted)
    assert_same([vectors.most_similar(vectors.tokens[0], allow=ALLOW, deny=DENY)], wanted[:1])
    assert all(passes(it) for it, _ in vectors.analogy(1001, 1002, 1003, allow=ALLOW, deny=DENY))
    first = vectors.most_similar_batch(vectors.tokens, restrict_vocab=50, topn=3, allow=ALLOW)
    assert {token for row in first for token, _ in row} <= set(vectors.tokens[:50]) & set(ALLOW)


@pytest.mark.parametrize("form", [tuple, np.array, pd.Series, pa.array, iter, dict.fromkeys])
def test_a_filter_may_be_any_collection(form, run):
    vectors = rayvec.load(run)
    wanted = vectors.recommend([1001], allow=[*map(str, ALLOW), "unknown"])
    assert vectors.recommend([1001], allow=form(ALLOW)) == wanted


@pytest.mark.parametrize("form", [list, set, np.array])
def test_a_long_list_that_changes_is_read_again(form, tmp_path):
    vectors = vectors_of(tmp_path / "a.parquet", list(range(900)), np.eye(900)[:, :9] + 1)
    stock = form(range(400, 900))
    best = vectors.most_similar(0, allow=stock)[0][0]
    if form is set:
        stock ^= {best, 5}
    else:
        stock[best - 400] = 5
    assert best not in dict(vectors.most_similar(0, allow=stock, topn=900))


def test_a_filter_that_leaves_nothing_or_holds_no_tokens(run):
    vectors = rayvec.load(run)
    assert vectors.recommend([1001], allow=[]) == []
    assert [token for token, _ in vectors.recommend([1001], allow=1007)] == [1007]
    with pytest.warns(UserWarning, match="No allowed token"):
        assert vectors.most_similar(1001, allow=["shoe"]) == []
    for wrong in (np.ones(len(vectors), bool), [[1001], [1002]], [1001.5]):
        with pytest.raises(RayvecError, match="A filter holds strings or integers"):
            vectors.recommend([1001], deny=wrong)


LISTS = {
    "a.txt": "1004\n1005\n\n1009\n",
    "windows.txt": "\ufeff1004 \r\n1005\r\n1009.0",
    "bare.csv": "1004\n1005\n1009\n",
    "named.csv": "in stock\n1004\n1005\n1009\n",
    "wide.csv": "count;item_id\n1010;1004\n1011;1005\n1012;1009\n",
    "index.csv": ",a\n0,1004\n1,1005\n2,1009\n",
    "a.jsonl": '{"token": 1004}\n{"token": "1005"}\n{"token": 1009}\n',
}


@pytest.mark.parametrize("name", LISTS)
def test_a_file_of_tokens_as_people_save_it(name, run, tmp_path, capsys):
    (tmp_path / name).write_text(LISTS[name], newline="")
    assert main(["recommend", str(run), "1001", f"--allow={tmp_path / name}", "--json"]) == 0
    assert {row["token"] for row in json.loads(capsys.readouterr().out)} == {1004, 1005, 1009}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1004,1005\n", "which column"),
        ("x\ny\n", "none of the tokens"),
        ("item\n", "none of the tokens"),
        ("", "none of the tokens"),
    ],
)
def test_a_wrong_file_is_refused(content, message, run, tmp_path, capsys):
    (tmp_path / "a.csv").write_text(content)
    assert main(["neighbors", str(run), "1001", f"--allow={tmp_path / 'a.csv'}"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("first", "denied", "warns"),
    [
        ("117.0", "117", False),
        ("movie", "movie", False),
        ("token", None, False),
        ("word", None, True),
    ],
)
def test_a_first_row_is_not_lost_as_a_header(first, denied, warns, tmp_path, capsys):
    tokens = ["a", "117", "118", "movie", "word", "token"]
    train_inline([tokens] * 9, run := tmp_path / "run")
    (path := tmp_path / "a.csv").write_text(f"{first}\n{'118.0' if first[0] == '1' else '118'}\n")
    assert main(["neighbors", str(run), "a", f"--deny={path}", "--json"]) == 0
    out, err = capsys.readouterr()
    assert {row["token"] for row in json.loads(out)["a"]} == {*tokens} - {"a", "118", denied}
    assert ("for a header" in err) == warns


def test_a_filter_is_neither_replaced_nor_half_ignored_in_silence(run, tmp_path, capsys):
    pq.write_table(pa.table({"id": [1004, 7], "name": ["a", "b"]}), path := tmp_path / "a.parquet")
    assert main(["recommend", str(run), "--all", f"--deny={path}", f"--output={path}"]) == 2
    assert main(["recommend", str(run), "1001", f"--deny={path}"]) == 0
    said = capsys.readouterr().err
    assert all(part in said for part in ("file of --deny", "its column 'id'", "1 of the 2 tokens"))


@pytest.mark.parametrize("verb", ["recommend", "neighbors"])
def test_the_tables_of_all_tokens_are_filtered(verb, run, tmp_path):
    files = [write_lines(tmp_path / name, zip(it)) for name, it in (("a", ALLOW), ("d", DENY))]
    flags = [f"--allow={files[0]}", f"--deny={files[1]}", f"--output={tmp_path / 'a.parquet'}"]
    assert main([verb, str(run), "--all", *flags]) == 0
    answers = pq.read_table(tmp_path / "a.parquet")[1].to_pylist()
    assert len(answers) == 120 and all(len(row) == 10 and all(map(passes, row)) for row in answers)


@pytest.mark.parametrize("depth", [5, 110])
def test_eval_scores_the_filtered_answers(run, depth, tmp_path):
    vectors, cases = (
        rayvec.load(run),
        [it for it in click_sessions(200, 1) if it[-1] not in it[:-1]],
    )
    file, only = write_lines(tmp_path / "a.txt", cases), {"allow": ALLOW, "deny": DENY}
    score = vectors.evaluate(file, kind="sessions", topn=depth, train=SESSIONS, **only)
    recall = {row["method"]: row["recall"] * len(cases) for row in score["recall"]}
    answers = vectors.recommend_batch([it[:-1] for it in cases], depth, **only)
    hits = sum(case[-1] in dict(row) for case, row in zip(cases, answers, strict=True))
    assert recall["recommend"] == pytest.approx(hits)
    popular = [token for token in vectors.tokens if passes(token)]
    hits = sum(it[-1] in [item for item in popular if item not in it[:-1]][:depth] for it in cases)
    assert recall["popularity"] == pytest.approx(hits)
    offered = sum(passes(case[-1]) for case in cases)
    for method in ("counts", "cosine"):
        assert (0.3 if depth == 5 else 0.999) * offered < recall[method] < 1.001 * offered


def test_eval_filters_analogies_and_refuses_rated_pairs(run, tmp_path):
    vectors = rayvec.load(run)
    (first, _), (second, _) = vectors.analogy(1001, 1002, 1003, topn=2)
    file = write_lines(tmp_path / "a.txt", [[":", "all"], [1001, 1002, 1003, second]])
    assert vectors.evaluate(file)["metrics"]["accuracy"] == 0
    assert vectors.evaluate(file, deny=[first])["metrics"]["accuracy"] == 1
    with pytest.raises(RayvecError, match="no answers to filter"):
        vectors.evaluate(write_lines(file, [[1001, 1002, 0.5]]), kind="similarity", deny=[first])
