"""What a release stored must open in every later one. Never edit a fixture: add a version."""

import json
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest

import rayvec
from helpers import ROOT, counts_of, flags, lines_of, report_of, train_inline
from rayvec.cli.main import main
from rayvec.store.manifests import VERSIONS
from rayvec.store.prepared import Corpus
from rayvec.store.workspace import claimants
from rayvec_workers.storage.location import Location

FIXTURES = ROOT / "tests/fixtures"
# What the fixtures were made from.
LINES = [["new", "york", "is", "big"], ["big", "is", "café"], ["new", "york"]] * 4
OPTIONS = {"dim": 3, "epochs": 3, "phrases": 1, "phrase_threshold": 1}


@pytest.fixture
def v1(tmp_path):
    return shutil.copytree(FIXTURES / "v1", tmp_path / "v1")


def test_every_current_format_has_a_fixture():
    manifests = [json.loads(path.read_text()) for path in FIXTURES.rglob("*.json")]
    stored = {(it.get("format"), it.get("format_version")) for it in manifests}
    assert {(f"rayvec {kind}", version) for kind, version in VERSIONS.items()} <= stored


def test_a_prepared_corpus_of_version_1(v1):
    corpus = Corpus.open(Location.of(v1 / "corpus"))
    assert counts_of(corpus) == {"big": 8, "is": 8, "new_york": 8, "café": 4}
    assert lines_of(corpus) == [["new_york", "is", "big"], ["big", "is", "café"], ["new_york"]] * 4
    assert train_inline(v1 / "corpus", v1 / "new").tokenize("new york") == ["new_york"]


def test_a_run_of_version_1(v1):
    vectors, expected = rayvec.load(v1 / "run"), rayvec.load(v1 / "run.txt")
    assert vectors.tokens == expected.tokens == ["big", "is", "new_york", "café"]
    assert (vectors.to_numpy() == expected.to_numpy()).all() and vectors.to_numpy("output").any()
    assert (rayvec.load(v1 / "run.safetensors").to_numpy() == expected.to_numpy()).all()
    assert (vectors.counts.tolist(), vectors.tokenize("new york")) == ([8, 8, 8, 4], ["new_york"])
    assert main(["report", str(v1 / "run")]) == 0
    assert (train_inline(LINES, v1 / "run", **OPTIONS).to_numpy() == expected.to_numpy()).all()
    assert "paris" in train_inline([["paris", "is"]], v1 / "more", init_from=v1 / "run", dim=3)


def test_an_unfinished_run_of_version_1_resumes(v1):
    vectors = train_inline(LINES, v1 / "unfinished", **OPTIONS)
    assert report_of(v1 / "unfinished")["resumed_from_round"] == 2
    # Its last round has today's arithmetic. Rows that were not loaded would be far further off.
    expected = rayvec.load(v1 / "run.txt").to_numpy()
    np.testing.assert_allclose(vectors.to_numpy(), expected, atol=abs(expected).max() / 50)


def test_a_checkpoint_of_version_1_resumes_on_several_trainers_and_shards(v1):
    vectors = train_inline(LINES, v1 / "unfinished", **OPTIONS, trainers=2, shards=3)
    report = report_of(v1 / "unfinished")
    assert (report["resumed_from_round"], report["rounds"], report["shards"]) == (2, 3, 3)
    expected = rayvec.load(v1 / "run.txt").to_numpy()
    np.testing.assert_allclose(vectors.to_numpy(), expected, atol=abs(expected).max() / 20)


def test_a_claim_of_version_1():
    assert claimants(Location.of(FIXTURES / "claim-v1")) == [Location("/runs/a")]


def test_a_corpus_that_version_1_put_in_a_work_dir_outlives_a_copy_of_its_run(v1, capsys):
    (inside,) = v1.glob("unfinished/work/corpus-*")
    outside = inside.rename(v1 / f"rayvec-{inside.name}")
    for path in v1.glob("unfinished/work/*.json"):
        path.write_text(path.read_text().replace(inside.name, str(outside)))
    shutil.copytree(v1 / "unfinished", v1 / "copy")
    train_inline(LINES, v1 / "copy", overwrite=True)
    assert (outside / "corpus.json").exists() and f"{outside} does not" in capsys.readouterr().err
    train_inline(LINES, v1 / "unfinished", **OPTIONS)
    assert report_of(v1 / "unfinished")["resumed_from_round"] == 2


@pytest.fixture
def v2(tmp_path):
    return shutil.copytree(FIXTURES / "v2", tmp_path / "v2")


@pytest.fixture
def sessions():
    """What the runs of version 2 were made from."""
    return lines_of(Corpus.open(Location.of(FIXTURES / "v2/study/_rayvec-tuning/corpus")))


V2_OPTIONS = {"dim": 3, "epochs": 3, "context": "before", "holdout": 20}


def test_walks_of_version_2(v2):
    corpus = Corpus.open(Location.of(v2 / "corpus"))
    assert (corpus.account.graph.edges, corpus.options.walk_length) == (12, 4)
    assert sorted(walk[0] for walk in lines_of(corpus)) == sorted([*range(6)] * 2)
    assert sorted(train_inline(v2 / "corpus", v2 / "new")) == [*range(6)]


def test_a_run_and_a_pickle_of_version_2_keep_their_ranking(v2):
    pickled = pickle.loads((FIXTURES / "vectors-v2.pickle").read_bytes())
    for vectors in (rayvec.load(v2 / "run"), pickled):
        items, scores = zip(*vectors.recommend([1001, 1002], 3), strict=True)
        assert items == (1003, 1004, 1005)
        assert scores == pytest.approx([7.1451, 6.8775, 5.6217], abs=1e-4)
    assert main(["report", str(v2 / "run")]) == 0


def test_an_unfinished_run_of_version_2_resumes(v2, sessions):
    vectors = train_inline(sessions, v2 / "unfinished", **V2_OPTIONS)
    assert report_of(v2 / "unfinished")["resumed_from_round"] == 2
    expected = rayvec.load(v2 / "run").to_numpy()
    np.testing.assert_allclose(vectors.to_numpy(), expected, atol=abs(expected).max() / 10)


def test_a_study_of_version_1_resumes(v2, sessions):
    before = json.loads((v2 / "study/_rayvec-tuning/study.json").read_text())["trials"]
    options = {"trials": 2, "dim": 3, "epochs": 3, "address": "none", "quiet": True}
    first, second = rayvec.tune(sessions, output=v2 / "study", **options).report["tuning"]["trials"]
    assert (first["score"], first["seconds"]) == (before[0]["score"], before[0]["seconds"])
    assert (second["settings"], second["state"]) == (before[1]["settings"], "finished")


V3_OPTIONS = {"dim": 3, "epochs": 3, "subwords": "3-3", "buckets": 100}


@pytest.fixture
def v3(tmp_path):
    return shutil.copytree(FIXTURES / "v3", tmp_path / "v3")


def test_a_run_and_a_pickle_of_version_3_keep_their_features(v3):
    expected = rayvec.load(v3 / "expected.txt")  # seen, listed and unseen words
    pickled = pickle.loads((FIXTURES / "vectors-v3.pickle").read_bytes())
    for vectors in (rayvec.load(v3 / "run"), pickled):
        np.testing.assert_allclose(vectors[expected.tokens], expected.to_numpy(), atol=1e-6)
        assert "paris" in vectors.tokens and "paris" not in vectors
        assert "paris" in dict(vectors.recommend("is"))
    options = {"init_from": v3 / "run", "attributes": v3 / "attributes.csv", "lr": 1e-9}
    new = train_inline(LINES, v3 / "new", dim=3, **options)
    np.testing.assert_allclose(new[expected.tokens], expected.to_numpy(), atol=1e-5)


def test_an_unfinished_run_of_version_3_resumes(v3):
    vectors = train_inline(LINES, v3 / "unfinished", attributes=v3 / "attributes.csv", **V3_OPTIONS)
    assert report_of(v3 / "unfinished")["resumed_from_round"] == 2
    expected = rayvec.load(v3 / "expected.txt")
    tolerance = abs(expected.to_numpy()).max() / 10
    seen = [token for token in expected if token in vectors]  # a listed one is fitted at the end
    np.testing.assert_allclose(vectors[seen], expected[seen], atol=tolerance)
    assert seen and vectors["paris"].any()


@pytest.fixture
def v4(tmp_path):
    return shutil.copytree(FIXTURES / "v4", tmp_path / "v4")


@pytest.fixture
def clicks():
    """What the folders of version 4 were made from; for the run, its parent."""
    (corpus := Corpus.open(Location.of(FIXTURES / "v4/corpus"))).check()
    return lines_of(corpus)


def test_a_run_and_a_pickle_of_version_4(v4):
    pickled = pickle.loads((FIXTURES / "vectors-v4.pickle").read_bytes())
    for vectors in (rayvec.load(v4 / "run"), pickled):
        items, scores = zip(*vectors.recommend([1001, 1002], 3), strict=True)
        assert items == (1004, 1005, 1003)
        assert scores == pytest.approx([2.9833, 2.9223, 2.1920], abs=1e-4)
    assert main(["report", str(v4 / "run")]) == 0


def test_a_refresh_of_version_4_knows_its_ancestors_sessions_and_exact_counts(v4, clicks):
    old = rayvec.load(v4 / "run")
    new = train_inline(clicks, v4 / "new", init_from=v4 / "run", dim=3, count_decay=0.7)
    assert new.report["settings"]["holdout"] and "eval" not in new.report["epochs"][-1]
    exact = old.counts + np.fromfile(v4 / "run/remainders.f32", "<f4")
    today = Counter(item for line in clicks for item in line)
    wanted = {it: round(0.7 * count) + today[it] for it, count in zip(old, exact, strict=True)}
    assert dict(zip(new, new.counts.tolist(), strict=True)) == wanted


def test_an_unfinished_run_of_version_4_resumes(v4, clicks):
    options = {"dim": 3, "epochs": 3, "context": "before", "holdout": 10}
    vectors = train_inline(clicks, v4 / "unfinished", **options)
    assert (vectors.report["resumed_from_round"], len(vectors.report["epochs"])) == (2, 3)


def test_a_study_of_version_2_resumes(v4, clicks):
    before = json.loads((v4 / "study/_rayvec-tuning/study.json").read_text())["trials"]
    options = {"trials": 2, "dim": 3, "epochs": 3, "address": "none", "quiet": True}
    first, second = rayvec.tune(clicks, output=v4 / "study", **options).report["tuning"]["trials"]
    assert (first["parts"], second["settings"]) == (before[0]["parts"], before[1]["settings"])


def as_before_version_4(path, **changes):
    """Takes from a manifest what earlier versions lacked."""
    content = json.loads(path.read_text()) | changes
    content.pop("seals", None)
    if "recipe" in content:
        del content["recipe"]["origins"], content["recipe"]["also_read"]
        content["recipe"]["defaulted"] = ["min_lr"]
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("command", "once_meant"),
    [
        (["--config=sessions"], ["--epochs=50", "--lr=0.05"]),
        (
            [],
            [
                *flags(min_count=5, context="both", negative=5, ns_exponent=0.75, holdout=0),
                "--sample=1e-4",
                "--epochs=5",
            ],
        ),
    ],
)
def test_a_command_still_matches_the_run_that_it_made_with_older_defaults(
    command, once_meant, clicks, tmp_path, capsys
):
    rows = (f"{number},{item}\n" for number, line in enumerate(clicks) for item in line)
    (source := tmp_path / "a.csv").write_text("".join(["session,item\n", *rows]))
    reading = [str(source), "--group-by=session", "--address=none"]
    train = ["train", *reading, f"--output={tmp_path}/run", "--dim=3", *command]
    prepare = ["prepare", *reading, f"--output={tmp_path}/corpus"]
    assert main([*train, *once_meant]) == main([*prepare, "--min-count=5"]) == 0
    assert main(train) == main(prepare) == 2
    as_before_version_4(tmp_path / "run/run.json", format_version=2)
    as_before_version_4(tmp_path / "corpus/corpus.json", format_version=2)
    assert main(train) == main(prepare) == 0 and capsys.readouterr().err.count("is already") == 2


def test_a_checkpoint_loads_with_its_outline_and_its_live_report(tmp_path):
    folder = shutil.copytree(FIXTURES / "live-v1", tmp_path / "run")
    with pytest.warns(UserWarning, match="not finished"):
        vectors = rayvec.load(folder)
    whole = rayvec.load(FIXTURES / "whole-v2.safetensors")  # of the same checkpoint, in int8
    for model in (vectors, whole):
        assert {item for item, _ in model.recommend("ada")} == {"pen", "mug"}
        np.testing.assert_allclose(model["adas"], vectors["adas"], atol=0.01)
    assert vectors["adas"].any() and main(["report", str(folder)]) == 0


@pytest.mark.parametrize("version", ["v1", "v2", "v4"])
def test_an_unfinished_run_of_any_version_loads(version):
    with pytest.warns(UserWarning, match="not finished"):
        vectors = rayvec.load(FIXTURES / version / "unfinished")
    assert len(vectors.most_similar(vectors.tokens[0], topn=2)) == 2
