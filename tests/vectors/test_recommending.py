"""Recommendations and their baselines, against brute force."""

import json
import math
import pickle
from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayvec
from helpers import click_sessions, lines_of, prepare, report_of, train_inline, write_lines
from rayvec import RayvecError
from rayvec.cli.main import main
from rayvec.corpus.holdout import Holdout
from rayvec.corpus.stream import EncodedText
from rayvec.evaluation import baselines
from rayvec.evaluation.questions import NextItems
from rayvec.model import rows as model_rows
from rayvec.model import search
from rayvec.model.formats import parquet
from rayvec.model.loading import open_model
from rayvec.options.sections import ModelOptions
from rayvec.recommend import recommender, tree_search
from rayvec.recommend.histories import Cases
from rayvec.recommend.recall import Recall, verdict
from rayvec.runtime.inline import Inline
from rayvec_workers.method.huffman import huffman_tree
from rayvec_workers.storage.location import Location
from reference import path_of

SESSIONS, HELD_OUT = click_sessions(), click_sessions(300, seed=1, items=130)
KINDS = {
    "ns": {},
    "cbow": {"architecture": "cbow", "ns_exponent": 0.3},
    "hs": {"loss": "hs"},
    "blend": {"holdout": 200, "context": "before", "epochs": 10},
    "fitted hs": {"holdout": 200, "loss": "hs"},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    write_lines(folder / "held-out", HELD_OUT)
    source = write_lines(folder / "sessions", SESSIONS)
    for name, options in KINDS.items():
        train_inline(source, folder / name, **options)
    return folder


def brute_force(run, history):
    """Every item's score, from the stored files and the documented formulas."""
    manifest, words = json.loads((run / "run.json").read_text()), pq.read_table(run / "vectors")
    settings, tokens = manifest["recipe"]["settings"], words["token"].to_pylist()
    v, counts = np.array(words["vector"].to_pylist()), words["count"].to_numpy()
    u = np.array(pq.read_table(run / "output_vectors")["vector"].to_pylist())
    own = {"last": [0.5, 0, 0, 0], "history": [0.5, 0, 0, 0], "popularity": settings["ns_exponent"]}
    ranking = manifest.get("ranking", own)
    rows = [tokens.index(str(item)) for item in history if str(item) in tokens]
    fading = 0.7 ** np.arange(len(rows))[::-1]
    means = {"last": np.eye(len(rows))[-1], "history": fading / fading.sum()}
    if settings["loss"] == "hs":
        h, tree = sum(ranking[k][0] * means[k] @ v[rows] for k in means), huffman_tree(counts)
        paths = [path_of(word, tree) for word in range(len(v))]
        scores = [-sum(np.logaddexp(0, -sign * u[n] @ h) for n, sign in path) for path in paths]
        assert np.exp(scores).sum() == pytest.approx(1)
    else:
        scores = ranking["popularity"] * np.log(counts)
        for name, mean in means.items():
            item_v, item_u = mean @ v[rows], mean @ u[rows]
            scores += np.dot(ranking[name], [u @ item_v, v @ item_u, v @ item_v, u @ item_u])
    others = [(tokens[row], scores[row]) for row in range(len(v)) if row not in rows]
    return sorted(others, key=lambda pair: -pair[1])


@pytest.fixture
def in_small_pieces(monkeypatch):
    """As if the model were far larger than memory."""
    monkeypatch.setattr(model_rows, "ALWAYS_CACHED_BYTES", 0)
    monkeypatch.setattr(model_rows, "room_for_rows", lambda: 0)
    monkeypatch.setattr(parquet, "GROUP_BYTES", 1500)
    monkeypatch.setattr(search, "ROWS_AT_ONCE", 7)
    monkeypatch.setattr(tree_search, "SCORES_AT_ONCE", 500)
    monkeypatch.setattr(recommender, "HISTORIES_AT_ONCE", 11)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("topn", [3, 1000])
def test_recommendations_match_brute_force(runs, kind, topn, in_small_pieces):
    histories = [[1001, "unknown", *it, it[0]] for it in HELD_OUT[:15]] + [[1005], [1, 1002] * 90]
    answers = rayvec.load(runs / kind).recommend_batch(histories, topn)
    for history, answer in zip(histories, answers, strict=True):
        wanted = brute_force(runs / kind, history)
        np.testing.assert_allclose([s for _, s in answer], [s for _, s in wanted[:topn]], atol=1e-4)
        assert dict(answer) == pytest.approx({it: dict(wanted)[it] for it, _ in answer}, abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle_recommends_the_same(runs, kind):
    vectors = rayvec.load(runs / kind)
    assert pickle.loads(pickle.dumps(vectors)).recommend([1003, 1004]) == vectors.recommend(
        [1003, 1004]
    )


@pytest.mark.parametrize("kind", ["ns", "hs", "blend"])
def test_without_a_known_token_the_most_frequent_are_recommended(runs, kind):
    vectors = rayvec.load(runs / kind)
    with pytest.warns(UserWarning, match="No token of .* is known"):
        answer = vectors.recommend("nothing", 3)
    assert [token for token, _ in answer] == vectors.tokens[:3]
    assert vectors.recommend_batch([[], None, ["x"]], 3) == [answer] * 3
    assert vectors.recommend_batch([]) == []


def test_histories_come_in_any_usual_form(runs):
    vectors = rayvec.load(runs / "ns")
    wanted = vectors.recommend_batch([["1001", "1002"]])
    for histories in (np.array([[1001, 1002]]), pa.array([[1001, 1002]]), iter([(1001, "1002")])):
        assert vectors.recommend_batch(histories) == wanted
    for wrong, message in (([[[1001]]], "holds strings or integers"), ([[1001.0]], "not 1001.0")):
        with pytest.raises(RayvecError, match=message):
            vectors.recommend_batch(wrong)
    with pytest.raises(RayvecError, match="topn must be"):
        vectors.recommend([1001], 0)


@pytest.mark.parametrize("kind", ["ns", "blend"])
def test_an_inner_product_index_gives_the_same_scores(runs, kind, tmp_path):
    vectors = rayvec.load(runs / kind)
    assert main(["export", str(runs / kind), str(tmp_path / "a.parquet"), "--vectors=items"]) == 0
    index = rayvec.load(tmp_path / "a.parquet")
    products = index.to_numpy() @ vectors.query_vectors([[1007, 1009]])[0]
    for token, score in vectors.recommend([1007, 1009]):
        assert products[index.tokens.index(token)] == pytest.approx(score, abs=1e-4)
    with pytest.raises(RayvecError, match="holds the input vectors only"):
        index.recommend([1007])
    with pytest.raises(RayvecError, match="no inner product"):
        rayvec.load(runs / "hs").query_vectors([[1007]])


@pytest.mark.parametrize("kind", ["hs", "blend"])
def test_the_command_and_its_table_for_all_items(runs, kind, tmp_path, capsys):
    run, vectors = str(runs / kind), rayvec.load(runs / kind)
    assert main(["recommend", run, "1003", "zz", "1004", "--topn=2", "--json"]) == 0
    out, err = capsys.readouterr()
    assert [tuple(it.values()) for it in json.loads(out)] == vectors.recommend([1003, 1004], 2)
    assert "not in the vocabulary: 'zz'" in err and main(["recommend", run, "zz"]) == 2
    assert main(["recommend", run, "--all", "--output", str(tmp_path / "all.parquet")]) == 0
    table = pq.read_table(tmp_path / "all.parquet").to_pydict()
    wanted = vectors.recommend_batch(vectors.tokens)
    assert table["token"] == vectors.tokens
    assert table["recommendations"] == [[token for token, _ in it] for it in wanted]
    assert table["scores"] == [[score for _, score in it] for it in wanted]


def counted_places(lines, tokens, cases, both_ways, fade):
    """The baselines with dictionaries. A `fade` of None gives popularity."""
    pairs, counts = defaultdict(Counter), Counter(item for line in lines for item in line)
    for line in lines:
        for gap in (1, 2, 3):
            for a, b in zip(line, line[gap:], strict=False):
                pairs[a][b] += (a != b) * 6 // gap
                pairs[b][a] += (a != b and both_ways) * 6 // gap
    for *history, target in cases:
        known, scores = [item for item in history if item in tokens], Counter()
        for back, item in enumerate([] if fade is None else known[::-1]):
            for other, count in pairs[item].items():
                scores[other] += fade**back * count / max(1, pairs[item].total())
        order = sorted(tokens, key=lambda it: (-round(scores[it], 12), -counts[it]))
        order = [item for item in order if item not in known]
        yield order.index(target) + 1 if target in order else math.inf


@pytest.mark.parametrize("held", [0, 40])
def test_the_baselines_match_brute_force(tmp_path, monkeypatch, held):
    monkeypatch.setattr("rayvec.corpus.encode.file_tokens", lambda _: 2000)
    monkeypatch.setattr(baselines, "CELLS_AT_ONCE", 500)
    rng = np.random.default_rng(0)
    sessions = [(rng.zipf(1.2, rng.integers(1, 9)) % 900).tolist() for _ in range(1500)]
    corpus = prepare(sessions, tmp_path)
    holdout, lines, tokens = (
        Holdout.of(corpus, ModelOptions(holdout=held)),
        lines_of(corpus),
        corpus.tokens(),
    )
    assert len(corpus.files) > 2 and len(holdout) == held
    for session in np.split(tokens.take(holdout.items).to_numpy(), holdout.starts[1:])[:-1]:
        lines[lines.index(session.tolist())].pop()
    asked = [list(dict.fromkeys(rng.zipf(1.2, 5) % 1000)) for _ in range(100)]
    edges = np.cumsum([0, *map(len, asked)])
    cases = NextItems.of("", pa.array(np.concatenate(asked)), edges).cases(tokens)
    asked = [case for case in asked if case[1:]]
    found = baselines.baseline_ranks(corpus, holdout, cases, Inline())
    ways = [(False, 0), (False, 0.7), (True, 0), (True, 0.7), (False, None)]
    for places, way in zip(found.values(), ways, strict=True):
        assert places.tolist() == list(counted_places(lines, tokens.to_pylist(), asked, *way))


def test_a_case_ends_with_the_last_item_that_is_new_to_its_session():
    sessions = NextItems.of("", pa.array(list("abcab" + "dd" + "ex")), np.array([0, 5, 7, 9]))
    cases = sessions.cases(pa.array(list("abcde")))
    assert (cases.histories.items.tolist(), cases.targets.tolist()) == ([0, 1, 4], [2, -1])
    assert (sessions.previous.to_pylist(), sessions.last.to_pylist()) == (["a", "e"], ["b", "x"])


def test_evaluation_counts_every_case(runs, capsys):
    vectors = rayvec.load(runs / "ns")
    score = vectors.evaluate(
        runs / "held-out", kind="sessions", topn=[1, 3], train=runs / "sessions"
    )
    recall = {(it["method"], it["k"]): it["recall"] for it in score["recall"]}
    assert score["covered"] < score["questions"] == 300
    assert list(score["metrics"]) == ["hit_rate_at_1", "hit_rate_at_10", "mrr"]
    cases = [list(map(str, case)) for case in HELD_OUT if len(set(case)) == len(case)]
    assert len(cases) == 300
    lines = [list(map(str, line)) for line in SESSIONS]
    counts = [
        np.array(list(counted_places(lines, vectors.tokens, cases, both, fade)))
        for both in (False, True)
        for fade in (0, 0.7)
    ]
    for k in (1, 3):
        answers = vectors.recommend_batch([case[:-1] for case in cases], k)
        hits = [case[-1] in dict(it) for case, it in zip(cases, answers, strict=True)]
        assert recall["recommend", k] == np.mean(hits)
        assert recall["counts", k] == max(np.mean(places <= k) for places in counts)
        near = 0
        for *history, target in cases:
            for last in [item for item in history if item in vectors][-1:]:
                others = [it for it, _ in vectors.most_similar(last, topn=20) if it not in history]
                near += target in others[:k]
        assert recall["cosine", k] == near / 300
    assert score["verdict"].startswith("Co-occurrence counts beat `recommend` here: recall@1 is")
    files = [str(runs / name) for name in ("ns", "held-out")]
    assert main(["eval", *files, "--topn=1", "--train", str(runs / "sessions")]) == 0
    assert score["verdict"] in capsys.readouterr().out


def test_the_interval_is_wilsons_and_the_verdict_knows_chance():
    found = Recall.of("counts", 1, np.array([1] * 81 + [2] * 182))
    assert (found.low, found.high) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe, 1998
    own, close = np.array([1] * 50 + [9] * 50), np.array([9] * 48 + [1] * 52)
    assert verdict({"recommend": own, "counts: a": own}, 1) is None
    assert verdict({"recommend": own, "counts: a": close}, 1).endswith("chance could explain.")
    assert verdict({"cosine": own, "popularity": np.ones(100)}, 1) == (
        "Popularity beats the cosine here: recall@1 is 100.0% against 50.0%."
    )


def test_held_out_items_never_reach_a_trainer(tmp_path):
    corpus = prepare([[0, 1, 2 + n] for n in range(3000)], tmp_path)
    holdout = Holdout.of(corpus, ModelOptions(holdout=1000))
    held = set(Cases.of(holdout.items, holdout.starts).targets.tolist())
    rows = EncodedText.of(corpus, ModelOptions(sample=0), holdout).read(range(corpus.pieces))
    lines = [line for piece in rows["lines"].to_pylist() for line in piece]
    assert len(held) == 300  # a tenth at most
    assert {item for line in lines for item in line} == set(range(corpus.words)) - held


def test_a_fitted_ranking_is_scored_reported_and_lent(runs, tmp_path):
    last = report_of(runs / "blend")["epochs"][-1]
    recall = {it["method"]: it["recall"] for it in last["eval"][0]["recall"]}
    assert recall["recommend"] > 0.85 > recall["popularity"] and recall["counts"] > 0.85
    assert (last["tokens_held_out"], last["tokens_subsampled"]) == (200, 0)
    assert last["ranking"] == json.loads((runs / "blend/run.json").read_text())["ranking"]
    assert main(["report", str(runs / "blend")]) == 0
    assert "The next item: held-out sessions" in (runs / "blend/report.html").read_text()
    train_inline(runs / "sessions", tmp_path, init_from=runs / "blend", holdout=0)
    assert json.loads((tmp_path / "run.json").read_text())["ranking"] == last["ranking"]


def test_fitting_finds_what_the_default_ranking_lacks(runs, tmp_path):
    """Only the last item matters in these sessions, and the default also heeds the others."""
    vectors = rayvec.load(runs / "blend")
    unfitted = rayvec.Vectors(
        open_model(Location.of(runs / "blend")).with_details(ranking=lambda: None)
    )
    held_out = write_lines(tmp_path / "more", click_sessions(2000, seed=2))
    fitted, own = (it.evaluate(held_out, topn=2)["recall"][0] for it in (vectors, unfitted))
    assert fitted["low"] > own["high"]


@pytest.mark.parametrize("loss", ["ns", "hs"])
def test_each_epoch_can_recommend(runs, loss):
    answers = []
    vectors = rayvec.train(
        SESSIONS,
        **{"address": "none", "dim": 8, "epochs": 2, "sample": 0, "loss": loss, "holdout": 100},
        eval=runs / "held-out",
        on_epoch=lambda _, vectors: answers.append(vectors.recommend([1001], 3)),
    )
    assert answers[0] != answers[1] and dict(answers[1]) == pytest.approx(
        dict(vectors.recommend([1001], 3)), abs=1e-3
    )
    stored = vectors.report["epochs"][-1]["eval"][0]["recall"]
    assert stored[:2] == vectors.evaluate(runs / "held-out")["recall"] and len(stored) == 4


@pytest.mark.parametrize(
    ("lines", "options", "advice"),
    [
        (SESSIONS, {}, 'config="sessions"'),
        ([[f"sku-{item}" for item in line] for line in SESSIONS], {}, 'config="sessions"'),
        ([line[:2] for line in SESSIONS], {"edges": True, "walks": 1}, None),
        (SESSIONS, {"sample": 1e-4}, None),
        ([["some", "plain", "words", "1984"]] * 9, {}, None),
    ],
)
def test_ids_with_the_settings_for_words_get_a_line(lines, options, advice, capsys):
    rayvec.train(lines, address="none", dim=4, epochs=1, **options)
    said = [line for line in capsys.readouterr().err.splitlines() if "made for words" in line]
    assert [advice in line for line in said] == ([True] if advice else [])


@pytest.mark.timeout(300)
def test_the_sessions_config_nears_the_counts_on_real_purchases(data):
    train, test = (data / f"sessions/beauty.{part}.txt.gz" for part in ("train", "test"))
    vectors = rayvec.train(train, config="sessions", address="none", quiet=True)
    recall = {it["method"]: it["recall"] for it in vectors.evaluate(test, train=train)["recall"]}
    assert recall["recommend"] > 0.9 * recall["counts"] > recall["cosine"]
