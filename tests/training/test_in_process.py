"""Jobs in this process: when that is chosen, and that it does what Ray does."""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

import rayvec
from helpers import (
    MODES,
    RAYVEC,
    SMALL,
    bytes_of,
    flags,
    make_config,
    report_of,
    topic_lines,
    train_inline,
)
from rayvec.input.sources import RayDataset, source_of
from rayvec.jobs import connecting
from rayvec.runtime import machine
from rayvec.runtime.in_process import InProcess
from rayvec_workers.errors import OutageError
from rayvec_workers.storage.retries import retry

HERE = SMALL | {"address": "none"}


@pytest.fixture
def no_cluster(monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))


def test_where_a_job_runs(no_cluster, tmp_path, monkeypatch):
    def address(source, **options):
        return connecting.address_for(source, make_config(options))

    def file(name, size):
        with open(tmp_path / name, "wb") as sparse:
            sparse.truncate(size)
        return source_of(tmp_path / name)

    small, large = file("a.txt", 2**30), file("b.txt", 2**30 + 1)
    assert [address(it) for it in (small, large, source_of([["a"]]))] == ["none", "local", "none"]
    assert [address(file("a", n), tokenizer=str.split) for n in (2**26, 2**26 + 1)] == [
        "none",
        "local",
    ]
    assert address(file("a.csv", 2**30)) == "none"
    assert address(large, address="none", trainers=4) == "none"
    for options in ({"trainers": 2}, {"shards": 2}, {"device": "cuda"}, {"tokenizer": str.split}):
        assert address(small, **options) == "local"
    assert address(small, address="local") == address(RayDataset(None)) == "local"
    monkeypatch.setattr(connecting, "SMALL_BYTES", 10)
    assert address(source_of(pa.table({"text": ["a b c d e f g"]}))) == "local"

    with socket.create_server(("127.0.0.1", 0)) as head:
        (tmp_path / "ray").mkdir()
        at = f"127.0.0.1:{head.getsockname()[1]}"
        (tmp_path / "ray/ray_current_cluster").write_text(at)
        assert address(source_of([["a"]])) == at
    assert address(source_of([["a"]])) == "none"  # only its file is left
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert address(source_of([["a"]])) == "auto"


def test_a_containers_limit_bounds_the_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for limit, cpus in [("max 100000", 64), ("350000 100000", 3), ("20000 100000", 1)]:
        (tmp_path / "cpu.max").write_text(limit)
        assert machine.usable_cpus() == cpus


def test_train_prepare_and_plan_never_import_ray(no_cluster, corpus_file, tmp_path):
    script = f"""
import sys
from rayvec.cli.main import main
for verb, folder in (("train", "a"), ("prepare", "b")):
    assert main([verb, "{corpus_file}", "--output", folder]) == 0
for options in ([], ["--trainers=4"], ["--address=local"]):
    assert main(["plan", "{corpus_file}", "--json", *options]) == 0
assert "ray" not in sys.modules and "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stderr.startswith(b"starting in this process, without Ray\n")
    plan, report = json.loads(done.stdout.splitlines()[2]), report_of(tmp_path / "a")
    assert report["runtime"] == "process" and report["threads"] == machine.usable_cpus()
    assert [plan[key] for key in ("threads", "rounds", "traffic_bytes")] == [
        report[key] for key in ("threads", "rounds", "pulled_bytes")
    ]


@pytest.mark.parametrize(
    ("architecture", "loss", "backend"),
    [
        *((*mode, "numba") for mode in MODES),
        (*MODES[0], "torch"),
        *(pytest.param(*mode, "torch", marks=pytest.mark.slow) for mode in MODES[1:]),
    ],
)
def test_borrowed_rows_train_as_copied_ones(architecture, loss, backend, corpus_file, tmp_path):
    options = {"architecture": architecture, "loss": loss, "dim": 11, "backend": backend}
    options |= {"checkpoint_seconds": 0, "validation": corpus_file}
    rayvec.train(corpus_file, tmp_path / "here", **HERE | options)
    train_inline(corpus_file, tmp_path / "copied", **options)
    assert bytes_of(tmp_path / "here") == bytes_of(tmp_path / "copied")
    assert report_of(tmp_path / "here")["epochs"] == report_of(tmp_path / "copied")["epochs"]


def test_there_is_one_copy_of_the_model(tmp_path):
    lines = [list(range(start, start + 10)) for start in range(0, 60_000, 10)]
    options = HERE | {"dim": 500, "epochs": 1, "checkpoint_seconds": 0, "trainer_memory": "1MiB"}
    rayvec.train(lines[:9], **options)
    tracemalloc.start()
    gc.disable()
    try:
        rayvec.train(lines, tmp_path, **options | {"epochs": 2})
        left, peak = tracemalloc.get_traced_memory()
    finally:
        gc.enable()
        tracemalloc.stop()
    # A table is allocated again with padding, before any page of the old one is touched.
    assert 1 < peak / (2 * 60_000 * 500 * 4) < 1.6 and left < peak / 20


def test_calls_may_overlap(corpus_file, tmp_path):
    both = threading.Barrier(2)

    def train(name):
        rayvec.train(corpus_file, tmp_path / name, on_epoch=lambda *_: both.wait(60), **HERE)
        return bytes_of(tmp_path / name)

    train_inline(corpus_file, tmp_path / "alone")
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, "ab")) == [bytes_of(tmp_path / "alone")] * 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_checkpoints(number, corpus_file, tmp_path):
    options = HERE | {"quiet": False, "epochs": 20_000, "threads": 2}
    arguments = [*RAYVEC, "train", corpus_file, *flags(**options, output=tmp_path)]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if " left" in line)
        process.send_signal(number)
        assert process.communicate()[1].endswith("The same command resumes.\n")
    assert process.returncode == 1 and list(tmp_path.glob("work/checkpoint/*/checkpoint.json"))


def test_tasks_keep_their_order_and_end_with_the_first_error():
    runtime, waiting = InProcess(), threading.Event()
    runtime.node = type(runtime.node)("process", 3, 2**30)
    assert list(runtime.map(lambda n, by: time.sleep(n % 3 / 100) or n * by, range(20), 2)) == list(
        range(0, 40, 2)
    )

    def outage():
        waiting.set()
        raise OutageError("down")

    def task(number):
        if number:
            retry(OutageError, outage)  # it would wait for ten minutes
        waiting.wait(30)
        raise KeyboardInterrupt

    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        list(runtime.map(task, range(100)))
    assert threading.active_count() <= threads


def test_a_users_tokenizer_is_never_called_twice_at_once(tmp_path):
    busy = threading.Lock()

    def tokenizer(line):
        assert busy.acquire(blocking=False)
        time.sleep(0.001)
        busy.release()
        return line.split()

    for name in range(600):  # several tasks' worth
        (tmp_path / f"{name}.txt").write_text("a b c\n")
    assert rayvec.train(tmp_path, tokenizer=tokenizer, **HERE).counts.tolist() == [600] * 3


def test_ctrl_c_does_not_wait_for_a_slow_tokenizer(corpus_file, request):
    # A shell starts a background job with SIGINT ignored.
    before, calls = signal.signal(signal.SIGINT, signal.default_int_handler), []
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def tokenizer(line):
        if len(calls) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        calls.append(time.sleep(0.01))
        return line.split()

    with pytest.raises(KeyboardInterrupt):
        rayvec.train(corpus_file, tokenizer=tokenizer, **HERE)
    assert 3 < len(calls) < 1000  # of 6,000


class TestOnEpoch:
    def test_it_gets_each_record_and_vectors_that_stay(self, tmp_path):
        class History(list):  # it is false at first
            def __call__(self, *given):
                self.append(given)

        seen, lines = History(), [*topic_lines(), *[["new", "york"]] * 50]
        options = HERE | {"epochs": 3, "phrases": 1}
        final = rayvec.train(lines, on_epoch=seen, **options)
        records, vectors = zip(*seen, strict=True)
        assert list(records) == [
            {"epoch": number, **it} for number, it in enumerate(final.report["epochs"], 1)
        ]
        same = [(it.to_numpy("mean") == final.to_numpy("mean")).all() for it in vectors]
        assert same == [False, False, True] and vectors[0].tokenize("new york") == ["new_york"]
        assert (rayvec.train(lines, **options).to_numpy() == final.to_numpy()).all()
        for _ in range(2):
            vectors[0].export(tmp_path / "first.bin")
        assert rayvec.load(tmp_path / "first.bin").tokens == final.tokens

    def test_an_error_in_it_loses_no_work(self, corpus_file, tmp_path):
        with pytest.raises(ZeroDivisionError):
            rayvec.train(corpus_file, tmp_path / "a", on_epoch=lambda *_: 1 / 0, **HERE)
        assert rayvec.train(corpus_file, tmp_path / "a", **HERE).report["resumed_from_round"] == 1
        train_inline(corpus_file, tmp_path / "b")
        assert bytes_of(tmp_path / "a") == bytes_of(tmp_path / "b")
