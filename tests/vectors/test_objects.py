"""Vectors as ordinary objects: pickling, `embed`, `report` and weighted terms."""

import copy
import pickle
import shutil
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import threadpoolctl
from hypothesis import given
from hypothesis import strategies as st

import rayvec
from helpers import ROOT, report_of, topic_lines, train_inline, vectors_of
from rayvec import RayvecError
from rayvec.model import search
from rayvec.model.rows import HeldRows
from rayvec.vectors import embedding

LINES = [*topic_lines(1500), *[["New", "York", "t0w0"], ["t1w1", "new", "york"]] * 30]


@pytest.fixture(scope="module")
def phrased(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phrased")
    return train_inline(LINES, folder, phrases=1, lowercase=True, tokenizer="words"), folder


def test_a_pickle_holds_everything(phrased, tmp_path):
    vectors = rayvec.load(shutil.copytree(phrased[1], tmp_path / "run"))
    data = pickle.dumps(vectors)
    shutil.rmtree(tmp_path / "run")
    original = phrased[0]
    for again in (pickle.loads(data), copy.deepcopy(pickle.loads(data))):
        assert again.tokens == original.tokens and (again.counts == original.counts).all()
        assert (again.to_numpy("mean") == original.to_numpy("mean")).all()
        assert again.report == report_of(phrased[1])
        assert again.tokenize("New York!") == ["new_york", "!"]
        assert again.most_similar("t0w0") == original.most_similar("t0w0")
        again.export(tmp_path / "a.bin")
        again["t0w0"][:] = 0  # a copy
        assert again["t0w0"].any()


def test_vectors_in_memory_do_not_replace_their_corpus(tmp_path):
    (corpus := tmp_path / "a.txt").write_text("a b\n" * 9)
    with pytest.raises(RayvecError, match="is the input of"):
        pickle.loads(pickle.dumps(rayvec.train(corpus, address="none"))).export(corpus)


def test_the_report_is_never_that_of_a_later_run(tmp_path):
    trained = rayvec.train(LINES, tmp_path, address="none", window=3)
    loaded = rayvec.load(tmp_path)
    rayvec.train(LINES, tmp_path, address="none", overwrite=True)
    assert trained.report["settings"]["window"] == 3
    with pytest.raises(RayvecError, match="has changed since"):
        print(loaded.report)


def test_a_pickle_of_version_1_loads():
    vectors = pickle.loads((ROOT / "tests/fixtures/vectors-v1.pickle").read_bytes())
    run = rayvec.load(ROOT / "tests/fixtures/v1/run")
    assert (vectors.to_numpy("mean") == run.to_numpy("mean")).all() and vectors.report == run.report
    assert vectors.tokenize("new york is") == ["new_york", "is"]


def test_a_vector_file_of_ids_pickles_and_embeds(tmp_path):
    vectors = pickle.loads(pickle.dumps(vectors_of(tmp_path / "a.parquet", [7, 3], np.eye(2))))
    assert vectors.report is None and vectors.counts is None
    assert vectors.embed([[7, 3, 3, 99], "7 x", []]) == pytest.approx(
        np.array([[1 / 3, 2 / 3], [1, 0], [0, 0]])
    )
    assert vectors.embed(np.array([[3, 3], [7, 7]])).tolist() == [[0, 1], [1, 0]]


def at_commas(line):
    return line.split(",")


def test_a_users_tokenizer_stays_with_the_vectors_if_it_can(tmp_path, monkeypatch):
    module = types.ModuleType(at_commas.__module__)
    module.at_commas = at_commas
    monkeypatch.setitem(sys.modules, module.__name__, module)
    vectors = rayvec.train(pd.Series(["a b,c"] * 9), tmp_path, tokenizer=at_commas, address="none")
    data = pickle.dumps(vectors)
    for own in (vectors, pickle.loads(data)):
        assert (own.embed(["a b"]) == vectors["a b"]).all()
    module.at_commas = str.split
    assert (copy.deepcopy(vectors).embed(["a b"]) == vectors["a b"]).all()
    namesake = pickle.loads(data)
    del module.at_commas
    for other in (namesake, pickle.loads(data), rayvec.load(tmp_path)):
        assert (other.embed([["a b"]]) == vectors["a b"]).all()
        with pytest.raises(RayvecError, match="pass lists of tokens"):
            other.embed(["a b"])


WORDS = st.lists(st.sampled_from(["new", "York", "t0w0", "t1w1", "unknown", "!"]), max_size=9)


@given(st.lists(st.none() | WORDS | WORDS.map(" ".join), max_size=12))
def test_embed_is_the_mean_of_the_known_tokens(phrased, texts):
    vectors, texts = phrased[0], [*texts, "t0w0"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(embedding, "TEXTS_AT_ONCE", 5)
        found = vectors.embed(texts)
    assert found.dtype == np.float32 and found.shape == (len(texts), 16)
    for text, row in zip(texts, found, strict=True):
        known = [token for token in vectors.tokenize(text or "") if token in vectors]
        assert row == pytest.approx(vectors[known].mean(axis=0) if known else 0, abs=1e-6)


def test_embed_takes_columns_and_refuses_what_it_would_misread(phrased):
    vectors, texts = phrased[0], ["in New York", None, "t0w0 " * 5000]
    expected = np.stack([vectors["new_york"], np.zeros(16), vectors["t0w0"]])
    columns = [pd.Series(texts), pd.Series(texts, dtype="string"), pl.Series(texts), iter(texts)]
    tables = [kind({"a": texts}) for kind in (pd.DataFrame, pl.DataFrame, pa.table)]
    for form in (*columns, *tables, np.array(texts), np.array(texts)[:, None]):
        assert vectors.embed(form) == pytest.approx(expected, abs=1e-4)
    assert vectors.embed([]).shape == (0, 16)
    for wrong in ("t0w0", [3.5], pd.DataFrame({"a": texts, "b": texts})):
        with pytest.raises(RayvecError, match="embed takes"):
            vectors.embed(wrong)
    with pytest.warns(UserWarning, match="None of these texts has a known token"):
        vectors.embed([["t0w0 t1w1"]] * 2)


def test_the_pipeline_of_the_docs_works_in_a_new_process(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "none")
    example = ROOT / "docs/examples/classify.py"
    shown = (ROOT / "docs/vectors.md").read_text()
    assert all(line in shown for line in example.read_text().splitlines()[-3:-1])
    (tmp_path / "a.tsv").write_text(
        "".join(f"{it[0][:2]}\t{' '.join(it)}\n" for it in LINES[:1500])
    )
    subprocess.run([sys.executable, example, "a.tsv", "a.joblib"], cwd=tmp_path, check=True)
    script = "import joblib; print(*joblib.load('a.joblib').predict(['t3w0 t3w2', 'x t6w1 t6w4']))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"t3 t6\n"


def test_weighted_terms_agree_with_gensim(phrased):
    vectors = phrased[0]
    positive, negative = [("t0w0", 2), "t1w0", (vectors["t2w0"] * 0 + 0.25, 0.5)], [("t3w0", -0.3)]
    tokens, cosines = zip(*vectors.to_gensim().most_similar(positive, negative), strict=True)
    for taken in (negative, [("t3w0", 0.3)], ("t3w0", 0.3)):
        ours = dict(vectors.most_similar(positive, taken))
        assert tuple(ours) == tokens and list(ours.values()) == pytest.approx(cosines, abs=1e-5)
    with pytest.raises(RayvecError, match="finite"):
        vectors.most_similar([("t0w0", float("nan"))])


def test_a_pair_of_ids_is_still_two_terms(tmp_path):
    vectors = vectors_of(tmp_path / "a.parquet", [1, 2, 3], [[1, 0], [0, 1], [1, 1]])
    assert vectors.most_similar((1, 2)) == [(3, pytest.approx(1))]
    assert [token for token, _ in vectors.most_similar([(1, 2)])] == [3, 2]


@given(st.integers(0, 99), st.integers(1, 70), st.booleans())
def test_the_search_agrees_with_a_full_sort(seed, count, rising):
    rng = np.random.default_rng(seed)
    values = np.eye(4, dtype=np.float32)[rng.integers(4, size=60)] * rng.integers(-1, 2, (60, 1))
    values = np.float32(values[np.argsort(values[:, 0])] if rising else values)  # with many ties
    own = rng.integers(60, size=9)
    queries = search.Queries.barring(np.float32(rng.normal(size=(9, 4))), own)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "ROWS_AT_ONCE", 25)
        patch.setattr(search, "SCORES_AT_ONCE", 100)
        ids, cosines = search.nearest(HeldRows(values), queries, count)
    scores = queries.vectors @ values.T
    scores[np.arange(9), own] = -np.inf
    best = np.argsort(-scores, axis=1, kind="stable")[:, : min(count, 59)]
    assert (ids[:, :59] == best).all() and (cosines[:, 59:] == -np.inf).all()


def test_overlapping_searches_agree_and_leave_blas_its_threads(monkeypatch):
    monkeypatch.setattr(search, "ROWS_AT_ONCE", 25)
    monkeypatch.setattr(search, "SCORES_AT_ONCE", 100)
    values = np.float32(np.random.default_rng(0).normal(size=(200, 4)))
    queries = search.Queries.barring(values, np.arange(200))
    scores = queries.vectors @ queries.vectors.T - 9 * np.eye(200)
    with threadpoolctl.threadpool_limits(3, "blas"), ThreadPoolExecutor(4) as pool:
        before = threadpoolctl.threadpool_info()
        found = list(pool.map(lambda _: search.nearest(HeldRows(values), queries, 1), range(8)))
        assert threadpoolctl.threadpool_info() == before
    assert all((ids[:, 0] == scores.argmax(axis=1)).all() for ids, _ in found)
