"""A run's folder: finishing, resuming, refusing and replacing."""

import errno
import os
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayvec
from helpers import (
    bytes_of,
    interrupted,
    prepare,
    purity,
    report_of,
    snapshot,
    topic_lines,
    train_inline,
)
from rayvec import RayvecError
from rayvec.corpus.prepare import Preparer
from rayvec.options.sections import TUNED_RATES
from rayvec.progress import SILENT
from rayvec.runtime.inline import Inline
from rayvec.store import lease
from rayvec_workers.storage.location import Location


def test_a_finished_run_is_as_documented(corpus_file, tmp_path):
    train_inline(corpus_file, tmp_path, min_count=100, sample=3e-3)
    assert sorted(os.listdir(tmp_path)) == ["output_vectors", "report.json", "run.json", "vectors"]
    table, report = pq.read_table(tmp_path / "vectors"), report_of(tmp_path)
    assert table.schema.types == [pa.string(), pa.int64(), pa.list_(pa.float32(), 16)]
    counts, account = table["count"].to_pylist(), report["input"]
    assert counts == sorted(counts, reverse=True) and len(counts) == report["vocabulary_size"]
    assert report["tokens_read"] == len(corpus_file.read_text().split())
    assert (account["files"], account["lines"]) == (1, 6000)
    assert 0 < account["tokens_dropped_rare"] == report["tokens_read"] - sum(counts)
    for epoch in report["epochs"]:
        assert 0 < epoch["tokens_subsampled"] == sum(counts) - epoch["tokens_trained"]
    assert 0 < report["train_seconds"] < report["total_seconds"]
    assert report["words_per_second"] == pytest.approx(
        report["tokens_read"] * 2 / report["train_seconds"]
    )


@pytest.mark.parametrize("in_memory", [False, True])
def test_the_same_command_does_nothing_and_another_is_refused(in_memory, corpus_file, tmp_path):
    source = topic_lines() if in_memory else corpus_file
    train_inline(source, tmp_path)
    before = snapshot(tmp_path)
    train_inline(source, tmp_path, trainers=3, overwrite=True)
    with pytest.raises(RayvecError, match=r"--dim was 16 and is now 8.*--overwrite"):
        train_inline(source, tmp_path, dim=8)
    with pytest.raises(RayvecError, match="the input has changed"):
        train_inline(topic_lines(seed=1), tmp_path)
    assert snapshot(tmp_path) == before
    assert train_inline(source, tmp_path, dim=8, overwrite=True).dim == 8


def test_a_changed_file_is_named(tmp_path):
    (path := tmp_path / "a.txt").write_text(" ".join(map(" ".join, topic_lines())))
    interrupted(path, tmp_path / "run")
    os.utime(path, (1, 1))
    with pytest.raises(RayvecError, match=r"unfinished run.*a\.txt has changed"):
        train_inline(path, tmp_path / "run")


def test_resuming_neither_counts_again_nor_takes_a_new_default(corpus_file, tmp_path, monkeypatch):
    train_inline(corpus_file, tmp_path / "calm", trainers=2)
    interrupted(corpus_file, tmp_path / "run", work_dir=tmp_path / "scratch")
    with pytest.warns(UserWarning, match="not finished"):
        rayvec.load(tmp_path / "run")
    monkeypatch.delattr(Preparer, "prepare")
    monkeypatch.setitem(TUNED_RATES["skipgram"], "ns", 0.001)
    train_inline(corpus_file, tmp_path / "run", trainers=2)
    assert bytes_of(tmp_path / "run") == bytes_of(tmp_path / "calm")
    assert report_of(tmp_path / "run")["resumed_from_round"] == 3
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize(
    "options", [{"trainers": 5, "shards": 3}, {"threads": 2}, {"backend": "torch"}]
)
def test_a_run_resumes_on_other_actors(options, tmp_path):
    interrupted(topic_lines(), tmp_path)
    assert purity(train_inline(topic_lines(), tmp_path, **options)) > 0.98
    report = report_of(tmp_path)
    assert report["resumed_from_round"] == 3
    assert {epoch["tokens_trained"] for epoch in report["epochs"]} == {report["tokens_read"]}


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_lost_work_dir_is_made_again(in_memory, corpus_file, tmp_path):
    source = topic_lines() if in_memory else corpus_file
    train_inline(source, tmp_path / "calm", trainers=2)
    interrupted(source, tmp_path / "run", work_dir=tmp_path / "scratch")
    Location.of(tmp_path / "scratch").remove()
    train_inline(source, tmp_path / "run", trainers=2)
    assert bytes_of(tmp_path / "run") == bytes_of(tmp_path / "calm")


def test_parts_that_the_driver_cannot_see_are_never_published(corpus_file, tmp_path, monkeypatch):
    train_inline(corpus_file, tmp_path)
    before = bytes_of(tmp_path)
    monkeypatch.setattr("rayvec.training.results.write_part", lambda *_: None)
    with pytest.raises(RayvecError, match="does not share"):
        train_inline(corpus_file, tmp_path, dim=8, overwrite=True)
    assert bytes_of(tmp_path) == before


@pytest.mark.parametrize(
    "pattern", ["checkpoint/*/input*", "checkpoint/*/*.json", "corpus*/encoded/*"]
)
def test_damage_is_detected_not_loaded(pattern, corpus_file, tmp_path):
    interrupted(corpus_file, tmp_path)
    (path,) = (tmp_path / "work").glob(pattern)
    data = path.read_bytes()
    path.write_bytes(
        data.replace(b'"cursor": ', b'"cursor": 1', 1)
        if "json" in pattern
        else data[:99] + b"\xff" + data[100:]
    )
    with pytest.raises(RayvecError, match=f"{path.name} is damaged"):
        train_inline(corpus_file, tmp_path)


def test_a_full_disk_leaves_the_last_checkpoint_whole(corpus_file, tmp_path, monkeypatch):
    train_inline(corpus_file, tmp_path / "calm", trainers=2)
    interrupted(corpus_file, tmp_path / "run")
    before, calls = snapshot(tmp_path / "run"), iter(range(2))

    def fsync(_):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as patch, pytest.raises(RayvecError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        patch.setenv("RAYVEC_STORAGE_SECONDS", "0.3")
        train_inline(corpus_file, tmp_path / "run", trainers=2, checkpoint_seconds=0)
    assert snapshot(tmp_path / "run") == before
    train_inline(corpus_file, tmp_path / "run", trainers=2)
    assert bytes_of(tmp_path / "run") == bytes_of(tmp_path / "calm")


@pytest.mark.parametrize(
    "options",
    [{}, {"trainers": 3}, {"architecture": "cbow", "loss": "hs"}, {"epochs": 1, "lr": 1e30}],
)
def test_divergence_is_an_error_that_harms_nothing(options, corpus_file, tmp_path):
    train_inline(corpus_file, tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(RayvecError, match=r"diverged.*--lr"):
        train_inline(
            corpus_file, tmp_path, **{"lr": 5, "overwrite": True, "checkpoint_seconds": 0} | options
        )
    assert snapshot(tmp_path) == before


def test_old_vectors_stay_until_the_new_are_whole(corpus_file, tmp_path):
    old = train_inline(corpus_file, tmp_path).to_numpy()
    interrupted(corpus_file, tmp_path, dim=8, overwrite=True)
    assert (rayvec.load(tmp_path).to_numpy() == old).all()
    assert train_inline(corpus_file, tmp_path, dim=8).dim == 8


@pytest.mark.parametrize("moves", range(4))
def test_an_interrupted_replacement_is_finished_by_the_next_command(
    moves, corpus_file, tmp_path, monkeypatch
):
    train_inline(corpus_file, tmp_path, phrases=1)
    move, allowed = Location.move_to, iter(range(moves))

    def failing(source, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        move(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Location, "move_to", failing)
        train_inline(corpus_file, tmp_path, dim=8, overwrite=True)
    with pytest.raises(RayvecError, match="not finished"):
        rayvec.load(tmp_path)
    assert train_inline(corpus_file, tmp_path, dim=8).to_numpy("mean").shape == (200, 8)
    assert sorted(os.listdir(tmp_path)) == ["output_vectors", "report.json", "run.json", "vectors"]


@pytest.mark.parametrize(
    "name", ["vectors/mine.txt", "work/mine.txt", "report.json", "run.json", "lease.json"]
)
def test_other_peoples_files_are_never_replaced(name, corpus_file, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = snapshot(tmp_path)
    with pytest.raises(RayvecError, match="Move it away"):
        train_inline(corpus_file, tmp_path, overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("output", ["run", "."])
def test_a_run_may_lie_in_its_input_folder_beside_other_files(output, corpus_file, tmp_path):
    (tmp_path / "a.txt").write_bytes(corpus_file.read_bytes())
    (tmp_path / "run").mkdir()
    (tmp_path / "run/b.txt").write_text("mine")
    interrupted(tmp_path, tmp_path / output)
    for _ in range(2):
        assert len(train_inline(tmp_path, tmp_path / output)) == 201
    assert (tmp_path / "run/b.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("output", "message"),
    [("file", "is a file"), ("file/run", "Cannot write"), ("/proc/run", "Cannot write")],
)
def test_an_unwritable_output_is_an_error(output, message, corpus_file, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(RayvecError, match=message):
        train_inline(corpus_file, tmp_path / output)
    assert snapshot(tmp_path) == {tmp_path / "file": b"mine"}


def test_a_failed_start_leaves_nothing_in_the_way(tmp_path):
    with pytest.raises(RayvecError, match=r"vocabulary has 0 words.*--min-count"):
        train_inline([["a", "b"]], tmp_path / "run", min_count=5)
    assert not (tmp_path / "run").exists()
    with pytest.raises(RayvecError, match="Nothing was learned"):
        train_inline([["a"], ["b"]], tmp_path / "run", trainers=3)
    assert not (tmp_path / "run").exists()


def test_a_prepared_corpus_trains_as_its_input_and_may_be_narrowed(corpus_file, tmp_path):
    prepare(corpus_file, tmp_path / "corpus", min_count=2)
    before = snapshot(tmp_path / "corpus")
    for name, options in {
        "same": {"min_count": 2},
        "fewer": {"min_count": 150, "max_vocab": 99},
    }.items():
        train_inline(tmp_path / "corpus", tmp_path / name, **options)
        train_inline(corpus_file, tmp_path / f"direct {name}", **options)
        assert bytes_of(tmp_path / name) == bytes_of(tmp_path / f"direct {name}")
        assert (
            report_of(tmp_path / name)["input"] == report_of(tmp_path / f"direct {name}")["input"]
        )
    with pytest.raises(
        RayvecError, match="--lowercase was False and is now True; --min-count was 2"
    ):
        train_inline(tmp_path / "corpus", tmp_path / "run", lowercase=True)
    assert snapshot(tmp_path / "corpus") == before


@pytest.fixture
def quick_leases(monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2.0)


def test_a_second_live_run_is_refused(quick_leases, corpus_file, tmp_path):
    with lease.leased(Location.of(tmp_path), SILENT) as first:
        with pytest.raises(RayvecError, match=f"in use by another rayvec .process {os.getpid()}"):
            train_inline(corpus_file, tmp_path)
        first.check()
    assert len(train_inline(corpus_file, tmp_path)) == 200


def test_a_silent_holder_loses_its_lease_and_learns_of_it(quick_leases, tmp_path):
    frozen = lease.Lease(Location.of(tmp_path))
    frozen.acquire(SILENT)
    with lease.leased(Location.of(tmp_path), SILENT) as second:
        with pytest.raises(RayvecError, match="in use"):
            frozen.check()
        (idle := threading.Thread(target=int)).start()
        frozen.release(idle)
        assert second.path.exists()


def test_a_silent_holder_learns_of_a_successor_that_has_finished(quick_leases, tmp_path):
    frozen = lease.Lease(Location.of(tmp_path))
    frozen.acquire(SILENT)
    with lease.leased(Location.of(tmp_path), SILENT):
        pass
    with pytest.raises(RayvecError, match="another rayvec has had the folder"):
        frozen.check()


def test_a_run_that_lost_its_lease_leaves_its_successors_result(corpus_file, tmp_path):
    class Overtaken(Inline):
        def call(self, actor, method, *arguments, **options):
            if method == "flush":
                (tmp_path / "lease.json").unlink()
                train_inline(corpus_file, tmp_path, dim=4, overwrite=True)
            return super().call(actor, method, *arguments, **options)

    with pytest.raises(RayvecError, match="another rayvec has had the folder"):
        train_inline(corpus_file, tmp_path, Overtaken())
    assert rayvec.load(tmp_path).dim == 4 and not (tmp_path / "work").exists()
