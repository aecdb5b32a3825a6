"""Mounted file systems: full, failing, or slow to show what another machine made."""

import builtins
import contextlib
import errno
import os
import shutil
from types import SimpleNamespace

import pytest

from helpers import bytes_of, report_of, snapshot, train_inline
from rayvec import RayvecError
from rayvec.runtime.inline import Inline
from rayvec_workers.errors import OutageError, warning_with
from rayvec_workers.storage import retries
from rayvec_workers.storage.location import Location


@pytest.fixture(scope="module")
def calm(corpus_file, tmp_path_factory):
    train_inline(corpus_file, folder := tmp_path_factory.mktemp("calm"))
    return bytes_of(folder)


@pytest.fixture
def clock(monkeypatch):
    """Waiting for storage takes no real time."""
    clock = SimpleNamespace(pauses=[])
    clock.sleep, clock.monotonic = clock.pauses.append, lambda: sum(clock.pauses)
    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setattr("rayvec.training.checkpointing.cancelled_by", contextlib.nullcontext)
    return clock


def fill_disk(monkeypatch, is_full):
    """As on a real one, a file can still be made, and only writing to it fails."""
    real = builtins.open

    def opening(path, mode="r", *rest, **options):
        file = real(path, mode, *rest, **options)
        if mode[0] in "wx" and is_full(str(path)):
            with real("/dev/full", "wb") as full:
                os.dup2(full.fileno(), file.fileno())
        return file

    monkeypatch.setattr(builtins, "open", opening)


@pytest.mark.parametrize("place", ["/checkpoint/", "/staged/output_vectors/"])
def test_a_full_disk_is_waited_for(place, calm, clock, corpus_file, tmp_path, monkeypatch, capsys):
    fill_disk(monkeypatch, lambda path: place in path and clock.monotonic() < 300)
    train_inline(corpus_file, tmp_path, checkpoint_seconds=0)
    assert bytes_of(tmp_path) == calm and clock.monotonic() >= 300
    (warning,) = capsys.readouterr().err.splitlines()
    assert "No space left on device. Make room there. Trying again for up to 600 s." in warning


def test_a_result_that_cannot_be_written_leaves_a_checkpoint(
    calm, clock, corpus_file, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(RayvecError, match="Gave up after 600 s"):
        fill_disk(patch, lambda path: "/staged/" in path)
        train_inline(corpus_file, tmp_path)
    train_inline(corpus_file, tmp_path)
    report = report_of(tmp_path)
    assert bytes_of(tmp_path) == calm and report["resumed_from_round"] == report["rounds"]


def test_a_finished_run_says_so_on_a_full_disk(corpus_file, tmp_path, monkeypatch, capsys):
    train_inline(corpus_file, tmp_path)
    before = snapshot(tmp_path)
    fill_disk(monkeypatch, lambda path: path.startswith(str(tmp_path)))
    train_inline(corpus_file, tmp_path, quiet=False)
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(RayvecError, match="No space left"):
        train_inline(corpus_file, tmp_path, dim=4, overwrite=True)
    assert snapshot(tmp_path) == before


def test_room_is_checked_before_training(corpus_file, tmp_path, monkeypatch, capsys):
    usage = SimpleNamespace(total=10**9, free=20_000)  # the tables take 25,600 bytes
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(RayvecError, match=r"has 20 kB free, and the vectors take 29 kB"):
        train_inline(corpus_file, tmp_path, quiet=False)
    assert "training with" not in capsys.readouterr().err
    usage.free = 40_000
    train_inline(corpus_file, tmp_path)
    assert "A checkpoint takes as much again" in capsys.readouterr().err


def test_pauses_grow_and_end_at_the_limit(clock, monkeypatch):
    def failing():
        raise OutageError("Down.")

    monkeypatch.setenv("RAYVEC_STORAGE_SECONDS", "100")
    told = []
    with warning_with(show=told.append), pytest.raises(RayvecError, match="Gave up after 100 s"):
        retries.retry(OutageError, lambda: retries.retry(OutageError, failing))
    assert sum(clock.pauses) == pytest.approx(100) and len(told) == 1
    assert clock.pauses[0] < 1 and 7 < max(clock.pauses) <= 15
    monkeypatch.setenv("RAYVEC_STORAGE_SECONDS", "ten minutes")
    with pytest.raises(RayvecError, match="RAYVEC_STORAGE_SECONDS must be a number"):
        Location("/").exists()


def test_a_mount_that_is_away_is_waited_for(calm, clock, corpus_file, tmp_path, monkeypatch):
    def fsync(descriptor):
        if clock.monotonic() < 120:
            raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(os, "fsync", fsync)
    train_inline(corpus_file, tmp_path)
    assert bytes_of(tmp_path) == calm


def test_a_stream_that_fails_leaves_a_checkpoint(calm, corpus_file, tmp_path):
    class Cut(Inline):
        received = 0

        def call(self, actor, method, *arguments):
            self.received += method == "receive"
            if self.received == 2 and method == "receive":
                raise RayvecError("The scratch disk is gone.")
            return super().call(actor, method, *arguments)

    with pytest.raises(RayvecError, match="scratch disk"):
        train_inline(corpus_file, tmp_path, Cut())
    train_inline(corpus_file, tmp_path)
    assert bytes_of(tmp_path) == calm and report_of(tmp_path)["resumed_from_round"] == 1


def test_the_driver_makes_every_folder_that_workers_write_to(corpus_file, tmp_path, monkeypatch):
    """NFS would hide from the driver, for a minute, one that it had looked for in vain."""

    class Apart(Inline):
        in_worker = False

        def apart(self, work):
            before, self.in_worker = self.in_worker, True  # a trainer calls the shards
            try:
                return work()
            finally:
                self.in_worker = before

        def map(self, task, items, *shared):
            return (self.apart(lambda item=item: task(item, *shared)) for item in items)

        def call(self, actor, method, *arguments, **_):
            return self.apart(lambda: getattr(actor, method)(*arguments))

    runtime, mkdir, made = Apart(), os.mkdir, {}

    def noting(path, *rest):
        mkdir(path, *rest)
        made[path] = runtime.in_worker

    monkeypatch.setattr(os, "mkdir", noting)
    options = {"checkpoint_seconds": 0, "validation": corpus_file}
    train_inline(corpus_file, tmp_path / "a", runtime, phrases=2, **options)
    train_inline(corpus_file, tmp_path / "b", runtime, init_from=tmp_path / "a", **options)
    made = {path: by_worker for path, by_worker in made.items() if path.startswith(str(tmp_path))}
    assert f"{tmp_path}/a/work/staged/vectors" in made
    assert [path for path, by_worker in made.items() if by_worker] == []


@pytest.mark.parametrize("changes", [{}, {b"t1": b"t2"}, {b"t1": b"t"}])
def test_a_nodes_own_copy_of_the_input_must_be_the_same(changes, calm, corpus_file, tmp_path):
    (path := tmp_path / "in.txt").write_bytes(text := corpus_file.read_bytes())
    for old, new in changes.items():
        text = text.replace(old, new)
    (tmp_path / "copy").write_bytes(text)
    shutil.copystat(path, tmp_path / "copy")

    class OwnDisk(Inline):
        is_local = False

        def on_nodes(self, task, nodes, names):
            own = {Location.of(path): Location.of(tmp_path / "copy")}
            return super().on_nodes(task, nodes, [own.get(name, name) for name in names])

    if changes:
        with pytest.raises(RayvecError, match=r"in\.txt has other content than on the driver's"):
            train_inline(path, tmp_path / "run", OwnDisk())
    else:
        train_inline(path, tmp_path / "run", OwnDisk())
        assert bytes_of(tmp_path / "run") == calm
