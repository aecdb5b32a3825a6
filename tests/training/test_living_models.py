"""A model before its run ends, and after: checkpoints that load, stopping early, today's catalogue,
and --align-to."""

import numpy as np
import pandas as pd
import pytest

import rayvec
from helpers import (
    MODES,
    SMALL,
    bytes_of,
    click_sessions,
    interrupted,
    report_of,
    topic_lines,
    train_inline,
    user_item_edges,
    write_lines,
)
from rayvec import RayvecError
from rayvec.cli.main import main
from rayvec.cli.submit import job_arguments

LINES, SESSIONS = topic_lines(2000), click_sessions(1500)


def catalogue(path, items, **more):
    columns = {"item": items, "kind": [f"k{item % 120 // 10}" for item in items], **more}
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


class StopError(Exception):
    pass


@pytest.mark.parametrize("kind", ["plain", "prepared", "subwords", "attributes", "graph", "frozen"])
def test_an_unfinished_run_loads_as_it_was_at_its_checkpoint(kind, tmp_path):
    source, options, asked = LINES, {"trainers": 2, "shards": 3}, "t0w1"
    if kind == "prepared":
        source = rayvec.prepare(LINES, tmp_path / "corpus", min_count=1)
        options |= {"max_vocab": 150, "loss": "hs"}
    elif kind == "attributes":
        source, asked = SESSIONS, 1121
        options |= {"attributes": catalogue(tmp_path / "a.csv", range(1000, 1125))}
    elif kind == "graph":
        source, asked = user_item_edges(50, 40, 5), "u1"
        options |= {"edges": True, "walks": 3}
    elif kind in ("subwords", "frozen"):
        options |= {"subwords": "2-3"}
    if kind == "frozen":
        train_inline(LINES[:50], tmp_path / "old", subwords="2-3")
        options |= {"init_from": tmp_path / "old", "freeze": True}
    seen = []

    def fail(_, vectors):
        seen.append(vectors)
        raise StopError

    with pytest.raises(StopError):
        rayvec.train(source, tmp_path / "run", on_epoch=fail, **SMALL | options)
    with pytest.warns(UserWarning, match="not finished.* after 50% of the training"):
        loaded = rayvec.load(tmp_path / "run")
    assert loaded.tokens == seen[0].tokens and (loaded.to_numpy() == seen[0].to_numpy()).all()
    assert loaded.recommend(asked) == seen[0].recommend(asked)
    assert (loaded.embed(["t0wx"]) == seen[0].embed(["t0wx"])).all()
    with pytest.raises(RayvecError, match="not finished"):
        rayvec.train(source, init_from=tmp_path / "run")
    finished = rayvec.train(source, tmp_path / "run", **SMALL | options)
    assert (loaded.to_numpy() == seen[0].to_numpy()).all() and finished.report["resumed_from_round"]
    assert not (tmp_path / "run/work").exists()


@pytest.mark.parametrize("checkpoints", [None, 0])
def test_the_report_shows_a_run_while_it_trains(checkpoints, tmp_path):
    pages, page = [], tmp_path / "input/run/report.html"
    page.parent.parent.mkdir()
    write_lines(tmp_path / "input/a.txt", LINES)

    def look(record, _):
        if record["epoch"] == 2:
            assert main(["report", str(page.parent)]) == 0
            pages.append(page.read_text())
            if len(pages) == 1:
                raise StopError

    options = SMALL | {"on_epoch": look, "checkpoint_seconds": checkpoints}
    with pytest.raises(StopError):
        rayvec.train(tmp_path / "input", page.parent, **options)
    assert "This run is not finished" in pages[0] and "Words a second" in pages[0]
    assert ("<canvas" in pages[0]) == (checkpoints == 0)
    rayvec.train(tmp_path / "input", page.parent, **options)  # the page is not taken for input
    assert not page.exists() and main(["report", str(page.parent)]) == 0
    assert "not finished" not in page.read_text()


@pytest.mark.parametrize("trainers", [1, 3])
def test_on_epoch_ends_a_run_early_and_keeps_it(trainers, tmp_path):
    epochs, options = [], SMALL | {"epochs": 9, "holdout": 200, "trainers": trainers}

    def enough(record, _):
        epochs.append(record["epoch"])
        return np.float32(record["epoch"]) == 3 or record  # no other value stops it

    vectors = rayvec.train(SESSIONS, tmp_path, on_epoch=enough, **options)
    report = vectors.report
    assert epochs == [1, 2, 3] and len(report["epochs"]) == 3
    assert report["share_trained"] == pytest.approx(1 / 3)
    assert report["history"][-1]["words"] == 3 * report["tokens_read"]
    assert report["epochs"][-1]["ranking"] and report["epochs"][-1]["eval"][0]["recall"]
    assert rayvec.train(SESSIONS, tmp_path, **options).report == report
    assert main(["report", str(tmp_path)]) == 0


@pytest.mark.parametrize("flags", ["", "--freeze"])
@pytest.mark.parametrize("had_attributes", [True, False])
def test_zero_epochs_add_todays_catalogue_and_move_nothing(
    had_attributes, flags, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    options = (
        {"attributes": catalogue("old.csv", [*range(1000, 1120), 1200])} if had_attributes else {}
    )
    old = train_inline(SESSIONS, "a", holdout=200, context="before", epochs=6, **options)
    items = [*range(1000, 1120), 1125, 1175]
    catalogue("new.csv", items, colour=[f"c{item % 120 // 5}" for item in items])
    command = f"train --init-from a --epochs 0 --attributes new.csv --output b {flags}".split()
    assert main(command) == 0 and main(["report", "b"]) == 0
    new, seen = rayvec.load("b"), old.tokens[:120]
    assert new.tokens == [*seen, 1125, 1175] and (new.counts[:120] == old.counts[:120]).all()
    for table in ("input", "output"):
        np.testing.assert_allclose(new.to_numpy(table)[:120], old.to_numpy(table)[:120], atol=1e-5)
    before, after = (dict(it.recommend([1001], allow=seen)) for it in (old, new))
    assert after == pytest.approx(before, abs=1e-3)
    assert all(abs(item - 1055) < 8 for item, _ in new.most_similar(1175, topn=3))
    report = report_of("b")
    assert main(command) == 0 and report_of("b") == report and not report["epochs"]
    assert rayvec.train(SESSIONS, init_from="b", quiet=True).report["settings"]["epochs"] == 6


def test_a_frozen_refresh_gives_new_items_their_place_and_moves_no_bit(tmp_path):
    old = train_inline(SESSIONS, tmp_path / "a", epochs=6)
    table = catalogue(tmp_path / "a.csv", [*range(1000, 1120), 1175])
    new = train_inline(
        SESSIONS, tmp_path / "b", init_from=tmp_path / "a", freeze=True, attributes=table
    )
    assert (new[old.tokens] == old[old.tokens]).all()
    assert all(abs(item - 1055) < 8 for item, _ in new.most_similar(1175, topn=3))


def test_zero_epochs_pass_on_how_a_prepared_input_was_read(tmp_path):
    events = (f"{n}::{at}::{item}\n" for n, it in enumerate(SESSIONS) for at, item in enumerate(it))
    (path := tmp_path / "a.dat").write_text("".join(events))
    reading = {
        "separator": "::",
        "no_header": True,
        "group_by": "1",
        "order_by": "2",
        "column": "3",
    }
    old = train_inline(rayvec.prepare(path, tmp_path / "corpus", **reading), tmp_path / "a")
    rayvec.train(init_from=tmp_path / "a", output=tmp_path / "b", epochs=0, quiet=True)
    assert {*rayvec.train(path, init_from=tmp_path / "b", quiet=True)} == {*old}


def test_zero_epochs_keep_phrases_subwords_and_a_graphs_edges(tmp_path):
    lines = [[*line, "new", "york"] for line in LINES]
    old = train_inline(lines, tmp_path / "a", subwords="2-3", phrases=1, phrase_threshold=2)
    new = rayvec.train(init_from=tmp_path / "a", epochs=0, quiet=True)
    np.testing.assert_allclose(*(it.embed(["new york t0wx"]) for it in (old, new)), atol=1e-5)
    edges = user_item_edges(50, 40, 5)
    old = train_inline(edges, tmp_path / "b", edges=True, bipartite=True, walks=3)
    new = rayvec.train(init_from=tmp_path / "b", epochs=0, quiet=True)
    assert dict(new.recommend("1:u1", 99)) == pytest.approx(dict(old.recommend("1:u1", 99)))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --output b", "Name an input"),
        ("train --epochs 0 --output b", "needs --init-from"),
        ("train --epochs 0 --init-from a --eval a.txt --output b", "drop --eval"),
        ("train --epochs 0 --init-from a/vectors --output b", "input vectors only"),
        ("train --epochs 0 --init-from a --subwords 2-3 --output b", "must be trained"),
        ("tune a.txt --epochs 0 --output b", "needs --init-from"),
        ("plan a.txt --epochs 0 --init-from a", "nothing to plan"),
        ("train a.txt --align-to a --output b", "pass --dim 16"),
        ("train a.txt --align-to a --init-from a --freeze --output b", "drop --align-to"),
        ("train other.txt --align-to a --dim 16 --output b", "none of its frequent ones"),
    ],
)
def test_what_cannot_be_done_is_refused(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train_inline(write_lines(tmp_path / "a.txt", LINES[:99]), "a")
    write_lines(tmp_path / "other.txt", [["x", "y"]] * 9)
    assert main(words.split()) == 2 and message in capsys.readouterr().err


def test_a_job_without_an_input_is_refused_before_it_is_sent():
    with pytest.raises(RayvecError, match="Name an input"):
        job_arguments(["train", "--output", "/b"])
    assert "--epochs=0" in job_arguments(["train", "--output=/b", "--init-from=/a", "--epochs=0"])


def mean_cosine(first, second):
    a, b = first[first.tokens], second[first.tokens]
    return np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))


@pytest.mark.parametrize(("architecture", "loss"), MODES)
@pytest.mark.parametrize("more", [{}, {"trainers": 3, "shards": 2, "subwords": "2-3"}])
def test_alignment_makes_runs_comparable_and_changes_no_answer(architecture, loss, more, tmp_path):
    options = {"architecture": architecture, "loss": loss, **more}
    old = train_inline(LINES, tmp_path / "a", **options)
    plain = train_inline(LINES, tmp_path / "b", seed=1, **options)
    turned = train_inline(LINES, tmp_path / "c", seed=1, align_to=tmp_path / "a", **options)
    assert mean_cosine(old, plain) < 0.5 and mean_cosine(old, turned) > 0.9
    assert turned.report["alignment"]["mean_cosine"] > 0.9
    for ask in ("recommend", "most_similar"):
        answers = (dict(getattr(it, ask)("t0w1", topn=999)) for it in (plain, turned))
        assert next(answers) == pytest.approx(next(answers), abs=1e-4)
    if more:
        assert turned.similarity("t0wx", "t1w1") == pytest.approx(
            plain.similarity("t0wx", "t1w1"), abs=1e-5
        )


def test_a_run_aligns_to_the_one_that_it_replaces_and_resumes(tmp_path):
    train_inline(LINES, tmp_path / "a").export(tmp_path / "a.parquet")
    options = {"seed": 1, "align_to": tmp_path / "a"}
    train_inline(LINES, tmp_path / "b", trainers=2, **options)
    interrupted(LINES, tmp_path / "a", overwrite=True, **options)
    new = train_inline(LINES, tmp_path / "a", trainers=2, overwrite=True, **options)
    assert bytes_of(tmp_path / "a") == bytes_of(tmp_path / "b")
    assert mean_cosine(rayvec.load(tmp_path / "a.parquet"), new) > 0.9
    assert train_inline(LINES, tmp_path / "a", **options).report == new.report


def test_only_a_finished_run_depends_on_the_model_that_it_is_aligned_to(tmp_path):
    source, options = write_lines(tmp_path / "a.txt", LINES), {"align_to": tmp_path / "a"}
    train_inline(source, tmp_path / "a", seed=1)
    train_inline(source, tmp_path / "finished", **options)
    interrupted(source, tmp_path / "unfinished", **options)
    other = train_inline(source, tmp_path / "a", seed=2, overwrite=True)
    with pytest.raises(RayvecError, match="model of --align-to has changed"):
        train_inline(source, tmp_path / "finished", **options)
    assert mean_cosine(other, train_inline(source, tmp_path / "unfinished", **options)) > 0.9


def test_an_abandoned_job_does_not_hide_the_finished_runs_report(tmp_path):
    train_inline(LINES, tmp_path)
    interrupted(LINES, tmp_path, seed=1, overwrite=True)
    assert main(["report", str(tmp_path)]) == 0
    assert "not finished" not in (tmp_path / "report.html").read_text()
