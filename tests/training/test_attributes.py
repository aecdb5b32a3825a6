"""Items with attributes, some of which have no events."""

import json
import pickle

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import rayvec
from helpers import MODES, bytes_of, interrupted, train_inline, write_lines
from rayvec import RayvecError
from rayvec.cli.main import main

# Item 100k + n is of brand k, a session keeps to one brand, and items 100k + 19 have no events.
RNG = np.random.default_rng(0)
SESSIONS = [(100 * k + RNG.choice(19, 4, False)).tolist() for k in RNG.integers(1, 9, 2500)]
ITEMS = [100 * k + n for k in range(1, 9) for n in range(20)]
TABLE = pd.DataFrame(
    {
        "item": ITEMS,
        "brand": [f"b{item // 100}" for item in ITEMS],
        "tags": [[f"t{item % 3}", "all"][: item % 4] for item in ITEMS],
    }
)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    TABLE.to_parquet(path := tmp_path_factory.mktemp("table") / "items.parquet")
    return path


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    train_inline(SESSIONS, folder := tmp_path_factory.mktemp("run"), attributes=table, holdout=200)
    return folder


@pytest.mark.parametrize("trainers", [1, 3])
@pytest.mark.parametrize(("architecture", "loss"), MODES)
def test_a_new_item_has_a_vector_and_starts_a_history(
    architecture, loss, trainers, table, tmp_path
):
    mode = {"architecture": architecture, "loss": loss, "trainers": trainers, "epochs": 4}
    vectors = train_inline(SESSIONS, tmp_path, attributes=table, **mode)
    assert 319 not in vectors and 318 in vectors and vectors.counts[vectors.tokens.index(319)] == 0
    for answers in (vectors.most_similar(319, topn=5), vectors.recommend([319], 5)):
        assert [item // 100 for item, _ in answers] == [3] * 5
    offered = {
        item for its in vectors.recommend_batch(ITEMS) for item, _ in its if item % 100 == 19
    }
    assert bool(offered) == (loss == "ns")


@pytest.mark.parametrize("trainers", [1, 3])
def test_a_device_composes_both_tables_and_keeps_frozen_rows(trainers, table, run, tmp_path):
    options = {"backend": "torch", "trainers": trainers}
    vectors = train_inline(SESSIONS, tmp_path / "a", attributes=table, epochs=4, **options)
    assert [item // 100 for item, _ in vectors.recommend([319], 5)] == [3] * 5
    more = [[319, *session] for session in SESSIONS if session[0] // 100 == 3]
    frozen = train_inline(more, tmp_path / "b", init_from=run, freeze=True, **options)
    old = rayvec.load(run)
    assert frozen[318].tobytes() == old[318].tobytes() and (frozen[319] != old[319]).any()


def test_new_items_get_their_share_of_the_answers_in_their_own_brand(run, tmp_path):
    vectors = rayvec.load(run)
    seen = [item for item in ITEMS if item in vectors]
    pairs = zip(seen, vectors.recommend_batch(seen), strict=True)
    new = [
        item // 100 == asked // 100 for asked, its in pairs for item, _ in its if item % 100 == 19
    ]
    assert len(new) / len(seen) / 10 == pytest.approx(1.5 / 20, abs=0.015) and np.mean(new) > 0.95
    counts = {"attributes": 12, "tokens_with_attributes": 152, "tokens_listed_only": 8}
    assert counts.items() <= vectors.report["features"].items()

    scores = vectors.to_numpy("items") @ vectors.query_vectors([[301, 419]])[0]
    expected = sorted(zip(-scores, vectors.tokens, strict=True))
    expected = [item for _, item in expected if item not in (301, 419)][:30]
    for model in (vectors, pickle.loads(pickle.dumps(vectors))):
        assert [
            item for item, _ in model.recommend([301, 419], 30)
        ] == expected and 319 not in model
    assert main(["recommend", str(run), "--all", "--output", str(tmp_path / "a.parquet")]) == 0
    assert len(pq.read_table(tmp_path / "a.parquet")) == len(ITEMS)
    score = vectors.evaluate(write_lines(tmp_path / "a.txt", [[301, 319], [301, 302], [1, 2]]))
    assert (score["covered"], score["unseen"]) == (2, 1) and main(["report", str(run)]) == 0


def test_every_form_of_the_table_gives_the_same_run(run, tmp_path):
    shuffled = TABLE.sample(frac=1, random_state=0)
    shuffled.to_csv(tmp_path / "a.csv", index=False)
    shuffled.to_json(tmp_path / "a.jsonl.gz", orient="records", lines=True)
    shuffled.explode("tags").to_csv(tmp_path / "long.tsv", index=False, sep="\t")
    for path in list(tmp_path.iterdir()):
        train_inline(
            SESSIONS, folder := tmp_path / f"{path.name}-run", attributes=path, holdout=200
        )
        assert bytes_of(folder) == bytes_of(run)


def test_a_table_of_other_tokens_is_refused_and_leaves_nothing_in_the_way(table, tmp_path):
    TABLE[["brand", "tags"]].to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(RayvecError, match=r"No token .*a\.csv: its column 'brand' holds 'b1'"):
        train_inline(SESSIONS, tmp_path / "run", attributes=path)
    assert 319 in train_inline(SESSIONS, tmp_path / "run", attributes=table).tokens
    TABLE[["item"]].to_csv(path, index=False)
    with pytest.raises(RayvecError, match="holds no attributes"):
        train_inline(SESSIONS, tmp_path / "other", attributes=path)


def test_listed_tokens_that_get_no_vector_are_mentioned(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("item,brand\n101,a\n900,b\nsku-1,a\n901,a\n")
    vectors = train_inline(SESSIONS[:200], tmp_path / "run", attributes=path)
    assert vectors.tokens[-1] == 901 and "get no vector (2)" in capsys.readouterr().err


def test_a_run_resumes_only_with_the_same_table(table, tmp_path):
    interrupted(SESSIONS * 4, tmp_path / "a", attributes=table)
    TABLE[1:].to_parquet(tmp_path / "b.parquet")
    with pytest.raises(RayvecError, match="the table of --attributes has changed"):
        train_inline(SESSIONS * 4, tmp_path / "a", attributes=tmp_path / "b.parquet")
    for name in "ab":
        train_inline(SESSIONS * 4, tmp_path / name, attributes=table, trainers=2)
    assert bytes_of(tmp_path / "a") == bytes_of(tmp_path / "b")


def test_a_refresh_keeps_the_table_and_trains_an_item_that_now_has_events(run, tmp_path):
    old, more = (
        rayvec.load(run),
        [[319, *session] for session in SESSIONS if session[0] // 100 == 3],
    )
    new = train_inline(more, tmp_path / "a", init_from=run, lr=1e-9)
    seen = [item for item in ITEMS if item in old]
    assert 319 in new and 419 not in new and new.report["refresh"]["tokens_added"] == 1
    np.testing.assert_allclose(new[[*seen, 419]], old[[*seen, 419]], atol=1e-4)
    frozen = train_inline(more, tmp_path / "b", init_from=run, freeze=True)
    assert frozen[seen].tobytes() == old[seen].tobytes()


def test_attributes_and_subwords_together_and_in_a_search(tmp_path):
    lines = [[f"sku{item}" for item in session] for session in SESSIONS]
    rows = ({"id": f"SKU{item}", "maker": {"name": item // 100}} for item in ITEMS)
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"attributes": path, "subwords": "4", "lowercase": True, "dim": 16, "epochs": 3}
    vectors = rayvec.tune(lines, trials=2, address="none", quiet=True, **options)
    for token in ("sku319", "sku3x"):
        assert vectors.most_similar(token)[0][0][:4] == "sku3"
    assert "listed" in vectors.__getstate__()["ranking"]
