"""Subwords from end to end."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rayvec
from helpers import (
    MODES,
    bytes_of,
    interrupted,
    make_config,
    purity,
    report_of,
    topic_lines,
    train_inline,
)
from rayvec import RayvecError
from rayvec.cli.main import main
from rayvec.model.subwords import Subwords

LINES = topic_lines(3000)
OPTIONS = {"subwords": "2-4", "buckets": 50_000}


def plain_buckets(word, shortest, longest, buckets):
    marked, found = f"<{word}>", []
    for start in range(len(marked) * (word != "</s>")):
        for length in range(shortest, min(longest, len(marked) - start) + 1):
            if length > 1 or 0 < start < len(marked) - 1:
                code = 2166136261
                for byte in marked[start : start + length].encode():
                    code = (code ^ (byte - 256 * (byte > 127)) % 2**32) * 16777619 % 2**32
                found.append(code % buckets)
    return found


@given(
    st.lists(st.text("aab<>é語😀", max_size=9) | st.just("</s>"), min_size=1, max_size=8),
    st.integers(1, 4),
    st.integers(0, 4),
)
def test_buckets_are_those_of_the_plain_loop(words, shortest, more):
    settings = (shortest, shortest + more, 2_000_003)
    starts, buckets = Subwords(*settings).buckets_of(pa.array(["x", *words])[1:])
    found = [it.tolist() for it in np.split(buckets, starts[1:-1])]
    assert found == [plain_buckets(word, *settings) for word in words]


@pytest.mark.parametrize("shape", [{}, {"trainers": 4, "shards": 3}])
@pytest.mark.parametrize(("architecture", "loss"), MODES)
def test_an_unseen_word_lands_among_its_kin(architecture, loss, shape, tmp_path):
    vectors = train_inline(
        LINES, tmp_path, architecture=architecture, loss=loss, **OPTIONS, **shape
    )
    assert purity(vectors) > 0.95 and "t3wx" not in vectors
    assert [token[:2] for token, _ in vectors.most_similar("t3wx", topn=5)] == ["t3"] * 5


def test_the_torch_backend_trains_subwords(tmp_path):
    vectors = train_inline(LINES, tmp_path, backend="torch", epochs=1, trainers=2, **OPTIONS)
    assert vectors.most_similar("t3wx")[0][0][:2] == "t3"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train_inline(LINES, folder := tmp_path_factory.mktemp("subwords"), **OPTIONS)
    return folder


def test_only_used_buckets_are_stored_and_planned(run, tmp_path, capsys):
    vectors = rayvec.load(run)
    used = {bucket for word in vectors for bucket in plain_buckets(word, 2, 4, 50_000)}
    stored = rayvec.load(run / "subwords")
    assert set(stored) == used and vectors.report["features"]["buckets"] == len(used)
    assert (rayvec.load(run / "vectors").to_numpy() == vectors.to_numpy()).all()
    grams = plain_buckets("t3wx", 2, 4, 50_000)
    expected = stored[[it for it in grams if it in used]].sum(axis=0) / len(grams)
    np.testing.assert_allclose(vectors["t3wx"], expected, atol=1e-6)

    (tmp_path / "a.txt").write_text("\n".join(map(" ".join, LINES)))
    options = ["--subwords=2-4", "--buckets=50000", "--min-count=1", "--address=none", "--json"]
    assert main(["plan", str(tmp_path / "a.txt"), *options]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["feature_rows"], plan["table_bytes"]) == (len(used), 400 * (400 + len(used)))


def test_a_run_without_features_stores_nothing_of_them(tmp_path):
    train_inline(LINES[:50], tmp_path)
    manifest = (tmp_path / "run.json").read_text()
    assert "buckets" not in manifest
    assert sorted(it.name for it in tmp_path.iterdir() if it.is_dir()) == [
        "output_vectors",
        "vectors",
    ]


def test_queries_embed_and_pickles_know_unseen_words(run):
    for vectors in (rayvec.load(run), pickle.loads(pickle.dumps(rayvec.load(run)))):
        both = vectors[["t3wx", "t3w1"]]
        np.testing.assert_allclose(vectors.embed(["t3wx 語語 t3w1"])[0], both.mean(0), atol=1e-6)
        assert vectors.similarity("t3wx", "t3w1") > vectors.similarity("t3wx", "t4w1")
        assert not vectors["語語"].any()
        for query in (lambda: vectors.most_similar("語語"), lambda: vectors[None, 1.5]):  # noqa: B023
            with pytest.raises(KeyError, match="not in the vocabulary"):
                query()


def test_coverage_counts_unseen_words_apart(run, tmp_path):
    (pairs := tmp_path / "pairs.txt").write_text(
        "t1w1 t1w2 9\nT1WX t1w3 8\nt1w1 t2wx 1\n語 t1w1 3\n"
    )
    (analogies := tmp_path / "a.txt").write_text(": s\nt1wx t1w1 t2w2 t2w1\nt1w2 t1w1 t2w2 t2wx\n")
    vectors = rayvec.load(run)
    score = vectors.evaluate(pairs)
    assert (score["questions"], score["covered"], score["unseen"]) == (4, 3, 2)
    assert score["metrics"]["pearson"] > 0.9 and vectors.evaluate(pairs, 200)["covered"] == 1
    assert [vectors.evaluate(analogies)[it] for it in ("covered", "unseen")] == [1, 1]

    seen = []
    again = rayvec.train(
        LINES,
        eval=pairs,
        on_epoch=lambda _, it: seen.append(it),
        address="none",
        epochs=1,
        **OPTIONS,
    )
    (last,) = again.report["epochs"][-1]["eval"]
    assert (
        last["metrics"] == pytest.approx(again.evaluate(pairs)["metrics"]) and last["unseen"] == 2
    )
    np.testing.assert_allclose(seen[0][["t1wx", "t1w1"]], again[["t1wx", "t1w1"]], atol=1e-6)


def test_a_resumed_run_has_the_bytes_of_a_straight_one(tmp_path):
    interrupted(LINES, tmp_path / "a", **OPTIONS)
    for name in "ab":
        train_inline(LINES, tmp_path / name, trainers=2, **OPTIONS)
    assert report_of(tmp_path / "a")["resumed_from_round"] > 0
    assert bytes_of(tmp_path / "a") == bytes_of(tmp_path / "b")
    train_inline(LINES, tmp_path / "a", overwrite=True)
    assert not list(tmp_path.glob("a/subwords/*"))


def test_on_ray_it_gives_the_vectors_of_one_process(on_ray, tmp_path):
    options = {"trainers": 2, "shards": 2, "threads": 1, "dim": 16, "epochs": 1, "min_count": 1}
    ours = rayvec.train(LINES, tmp_path / "ray", sample=0, **options, **OPTIONS)
    inline = train_inline(LINES, tmp_path / "inline", **options, **OPTIONS)
    assert ours.report["runtime"] == "ray"
    np.testing.assert_allclose(ours[["t1wx", "t2w1"]], inline[["t1wx", "t2w1"]], atol=1e-3)


NEW = [[*line, f"{line[0][:2]}w99"] for line in topic_lines(400, seed=1)]


@pytest.mark.parametrize("shape", [{}, {"trainers": 2}])
def test_a_frozen_refresh_keeps_old_vectors_to_the_bit(run, tmp_path, shape):
    old, new = rayvec.load(run), train_inline(NEW, tmp_path, init_from=run, freeze=True, **shape)
    assert new[old.tokens].tobytes() == old.to_numpy().tobytes()
    assert (new["t3wx"] == old["t3wx"]).all() and new.most_similar("t3w99")[0][0][:2] == "t3"


def test_a_refresh_starts_at_the_old_vectors_whatever_their_features(run, tmp_path):
    old, still = rayvec.load(run), {"lr": 1e-9}
    old.export(tmp_path / "a.bin", format="fasttext")
    old.export(tmp_path / "a.vec")
    cases = {"run": {}, "a.bin": {}, "a.vec": OPTIONS, "none": {"subwords": "none"}}
    for name, options in cases.items():
        source = tmp_path / name if "." in name else run
        new = train_inline(NEW, tmp_path / f"new-{name}", init_from=source, **still, **options)
        np.testing.assert_allclose(new[old.tokens], old.to_numpy(), atol=1e-4)
        if not options:
            np.testing.assert_allclose(new["t3wx"], old["t3wx"], atol=1e-5)
    with pytest.raises(RayvecError, match="has --subwords '2-4', not '3-6'"):
        train_inline(NEW, tmp_path / "other", init_from=run, subwords=(3, 6))


def test_a_refresh_blends_vectors_and_subwords_by_their_counts(run, tmp_path):
    old = rayvec.load(run)
    new, whole = (
        train_inline(NEW, tmp_path / str(decay), init_from=run, count_decay=decay)
        for decay in (1, 0.01)
    )
    for word in ("t3w0", "t3wx"):
        moved, unblended = (np.linalg.norm(it[word] - old[word]) for it in (new, whole))
        assert 0 < moved < unblended / 2


@pytest.mark.parametrize("value", ["6-3", "0-3", "a", "3-99", 2.5])
def test_bad_lengths_are_refused(value):
    with pytest.raises(RayvecError, match="--subwords must be MIN-MAX"):
        make_config({"subwords": value})
