"""--init-from, --eval and --validation."""

import contextlib
import json
from collections import Counter

import numpy as np
import pytest

import rayvec
from helpers import bytes_of, prepare, purity, report_of, topic_lines, train_inline
from rayvec import RayvecError
from rayvec.jobs.train import run_training
from rayvec.options.given import Given
from rayvec.runtime.inline import Inline

OLD = [*topic_lines(topics=6), *[["t0dead", "t0w0"]] * 8]
NEW = [*topic_lines(seed=1, topics=8)[:3000], ["t1w0", "rare"]]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    train_inline(OLD, folder, min_count=5, architecture="cbow", lowercase=True)
    return folder


def count(lines):
    return Counter(token for line in lines for token in line)


@pytest.mark.parametrize("prepared", [False, True])
def test_old_tokens_stay_new_ones_come_and_counts_merge(old, prepared, tmp_path):
    source = prepare(NEW, tmp_path / "c", min_count=5, lowercase=True).folder if prepared else NEW
    vectors = train_inline(source, tmp_path / "run", init_from=old, min_count=5)
    assert dict(zip(vectors, vectors.counts.tolist(), strict=True)) == count(OLD) + count(
        NEW[:-1]
    ) + Counter(["t1w0"])
    assert purity(vectors) > 0.98
    report, before = report_of(tmp_path / "run"), rayvec.load(old)
    assert report["settings"]["architecture"] == "cbow" and report["settings"]["lowercase"]
    drift = report["refresh"]
    assert (drift["tokens_kept"], drift["tokens_added"], drift["tokens_retired"]) == (151, 50, 0)
    moved = drift["most_drifted"][0]
    a, b = before[moved["token"]], vectors[moved["token"]]
    assert moved["drift"] == pytest.approx(
        1 - a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-5
    )
    assert 0 < drift["mean_drift"] < 0.2


@pytest.mark.parametrize("options", [{}, {"trainers": 3, "shards": 2}, {"backend": "torch"}])
def test_frozen_rows_are_unchanged_to_the_bit(old, options, tmp_path):
    before = rayvec.load(old)
    after = train_inline(NEW, tmp_path, init_from=old, freeze=True, min_count=5, **options)
    rows = [after.tokens.index(token) for token in before]
    for table in ("input", "output"):
        assert after.to_numpy(table)[rows].tobytes() == before.to_numpy(table).tobytes()
    assert all(near.startswith("t7") for near, _ in after.most_similar("t7w0"))


@pytest.mark.parametrize("decay", [1, 0.5])
def test_a_row_ends_between_its_old_and_trained_values_by_their_counts(
    old, decay, tmp_path, monkeypatch
):
    options = {"init_from": old, "count_decay": decay, "shards": 2}
    before, blended = rayvec.load(old), train_inline(NEW, tmp_path / "a", **options)
    monkeypatch.setattr("rayvec.training.inherited.Inherited.blend", lambda *_: None)
    trained = train_inline(NEW, tmp_path / "b", **options)
    for token, table in [("t2w3", "input"), ("t0w0", "output"), ("t0dead", "output")]:
        a, b, got = (
            it.to_numpy(table)[it.tokens.index(token)] for it in (before, trained, blended)
        )
        weights = [int(count(OLD)[token] * decay + 0.5), count(NEW)[token]]
        assert np.abs(a - b).max() > 1e-3
        np.testing.assert_allclose(got, np.average([a, b], 0, weights), atol=1e-6)
    assert (blended["t7w0"] == trained["t7w0"]).all()


def test_decay_retires_dead_tokens_and_spares_those_still_seen(old, tmp_path):
    vectors = train_inline(NEW, tmp_path / "a", init_from=old, count_decay=0.5, min_count=5)
    assert "t0dead" not in vectors and report_of(tmp_path / "a")["refresh"]["tokens_retired"] == 1
    assert (
        vectors.counts[vectors.tokens.index("t2w3")]
        == (count(OLD)["t2w3"] + 1) // 2 + count(NEW)["t2w3"]
    )
    assert "t0dead" in train_inline(
        [*NEW, ["t0dead"]], tmp_path / "b", init_from=old, count_decay=0.5, min_count=5
    )


def test_the_old_runs_settings_are_kept_unless_others_are_given(tmp_path, capsys):
    own = {"window": 2, "sample": 0.01, "epochs": 1, "negative": 3, "lr": 0.03, "min_lr": 0.02}

    def refresh(name, old, **options):
        options |= {"init_from": tmp_path / old, "address": "none", "count_decay": 0.5}
        return rayvec.train(NEW, tmp_path / name, **options).report["settings"]

    rayvec.train(OLD, tmp_path / "a", address="none", **own)
    assert own.items() <= refresh("b", "a").items()
    told = capsys.readouterr().err
    assert "150 tokens kept, 50 added, 1 retired; with its window 2, negative 3, sample" in told
    changed = {"window": 5, "lr": 0.01}
    assert (own | changed | {"min_lr": 0.01}).items() <= refresh("c", "b", **changed).items()
    with pytest.raises(RayvecError, match="`window` was 5 and is now 2"):
        refresh("c", "b", lr=0.01)


def test_a_refresh_that_got_the_usual_settings_still_matches_its_command(old, tmp_path, capsys):
    options = {"init_from": old, "address": "none"}
    rayvec.train(NEW, tmp_path, **options, epochs=5, sample=1e-4)
    manifest = json.loads((tmp_path / "run.json").read_text())
    manifest["recipe"]["defaulted"] = ["lr", "min_lr"]  # as format version 1 first had it
    del manifest["recipe"]["origins"]
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    rayvec.train(NEW, tmp_path, **options)
    assert "already finished" in capsys.readouterr().err


def test_a_vector_file_can_be_continued(old, tmp_path):
    rayvec.load(old).export(tmp_path / "old.bin")
    after = train_inline(NEW, tmp_path / "run", init_from=tmp_path / "old.bin", freeze=True)
    assert after["t0dead"].tobytes() == rayvec.load(old)["t0dead"].tobytes() and "t7w0" in after


def test_without_decay_every_old_token_stays(old, tmp_path):
    assert "t0dead" in train_inline(NEW, tmp_path, init_from=old, min_count=50)


def test_old_phrases_apply_to_new_data_and_to_validation(tmp_path):
    (tmp_path / "held.txt").write_text("t0w0 new york\n")
    train_inline([*OLD, *[["new", "york"]] * 9], tmp_path / "a", phrases=1, phrase_threshold=500)
    vectors = train_inline(
        [*NEW, ["new", "york", "new"]],
        tmp_path / "b",
        init_from=tmp_path / "a",
        validation=tmp_path / "held.txt",
    )
    counts = dict(zip(vectors, vectors.counts.tolist(), strict=True))
    assert (counts["new_york"], counts["new"], vectors.tokenize("new york")) == (
        10,
        1,
        ["new_york"],
    )
    assert report_of(tmp_path / "b")["epochs"][0]["validation_loss"] > 0


def test_what_cannot_be_continued_is_refused(old, tmp_path):
    with pytest.raises(RayvecError, match="has --dim 16, not 8"):
        train_inline(NEW, tmp_path / "a", init_from=old, dim=8)
    with pytest.raises(RayvecError, match="same folder"):
        train_inline(NEW, old, init_from=old)
    train_inline(OLD, tmp_path / "hs", loss="hs")
    with pytest.raises(RayvecError, match="another Huffman tree"):
        train_inline(NEW, tmp_path / "a", init_from=tmp_path / "hs")


@pytest.mark.parametrize("trainers", [1, 3])
def test_each_epoch_is_scored_and_training_is_not_disturbed(trainers, corpus_file, tmp_path):
    rng = np.random.default_rng(0)
    held, pairs = tmp_path / "held.txt", tmp_path / "pairs.txt"
    held.write_text("\n".join(map(" ".join, topic_lines(2000, seed=2))))
    pairs.write_text(
        "".join(
            f"t{a}w{n} t{b}w0 {int(a == b)}\n"
            for n in range(1, 9)
            for a, b in rng.integers(3, size=(9, 2))
        )
    )
    options = {"trainers": trainers, "shards": 2, "epochs": 3}
    vectors = train_inline(corpus_file, tmp_path / "a", eval=pairs, validation=held, **options)
    assert (
        vectors.to_numpy() == train_inline(corpus_file, tmp_path / "b", **options).to_numpy()
    ).all()
    epochs = report_of(tmp_path / "a")["epochs"]
    assert epochs[-1]["eval"] == [vectors.evaluate(pairs)]
    assert all(epoch["eval"][0]["metrics"]["spearman"] > 0.7 for epoch in epochs)
    assert (
        epochs[0]["validation_loss"]
        > epochs[-1]["validation_loss"]
        == pytest.approx(epochs[-1]["loss"], rel=0.05)
    )


def test_a_prepared_corpus_may_have_a_lower_min_count_than_the_old_model(old, tmp_path):
    lines = [*NEW, ["t0dead", "t0w0"]]  # rare here, and kept since it is old
    corpus = prepare(lines, tmp_path / "c", min_count=1, lowercase=True).folder
    for name, source in {"prepared": corpus, "direct": lines}.items():
        config = Given.of("train", {"init_from": old, "output": tmp_path / name, "threads": 1})
        run_training(source, config, lambda *_: contextlib.nullcontext(Inline()))
    assert bytes_of(tmp_path / "prepared") == bytes_of(tmp_path / "direct")
    vectors = rayvec.load(tmp_path / "prepared")
    assert "rare" not in vectors and vectors.counts[vectors.tokens.index("t0dead")] == 9


def test_a_prepared_corpus_may_have_a_higher_min_count_than_the_old_model(old, tmp_path):
    corpus = prepare(NEW, tmp_path / "c", min_count=9, lowercase=True).folder
    config = Given.of("train", {"init_from": old, "output": tmp_path / "run", "epochs": 1})
    run_training(corpus, config, lambda *_: contextlib.nullcontext(Inline()))
    assert {"t0dead", "t7w0"} <= set(rayvec.load(tmp_path / "run"))


def test_the_last_validation_loss_is_that_of_the_blended_rows(old, corpus_file, tmp_path):
    options = {"validation": corpus_file, "epochs": 1, "count_decay": 1}
    train_inline(NEW, tmp_path / "a", init_from=old, **options)
    # Frozen, the same rows are measured again. The negatives follow the counts, which stay close.
    train_inline(
        [["t0w0", "t0w1"]], tmp_path / "b", init_from=tmp_path / "a", freeze=True, **options
    )
    last, again = (report_of(tmp_path / name)["epochs"][-1]["validation_loss"] for name in "ab")
    assert last == pytest.approx(again, rel=1e-3)
