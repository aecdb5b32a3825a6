"""Runs on S3 and on GCS, with their actors in this process."""

import gzip
import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest

import rayvec
from helpers import Interrupted, bytes_of, counts_of, prepare, train_inline, vectors_of
from rayvec import RayvecError
from rayvec.cli.main import main
from rayvec.input.sources import source_of
from rayvec_workers.storage import object_stores
from rayvec_workers.storage.location import Location
from stores import GCS, S3

on_s3 = pytest.mark.parametrize("store", [S3], indirect=True)


@pytest.fixture(params=[S3, GCS])
def store(request, monkeypatch):
    with request.param() as store:
        for name, value in store.variables.items():
            monkeypatch.setenv(name, value)
        object_stores.bucket.cache_clear()
        yield store


@pytest.fixture(scope="module")
def calm(corpus_file, tmp_path_factory):
    train_inline(corpus_file, folder := tmp_path_factory.mktemp("calm"), trainers=2)
    return bytes_of(folder)


def stored_bytes(store):
    return [store.get(key) for key in store.sizes() if key.endswith(".parquet")]


def test_a_stopped_run_resumes_and_leaves_only_its_result(store, calm, corpus_file):
    store.put("in/a.txt", corpus_file.read_bytes())
    source, run = f"{store.root}/in", f"{store.root}/run"
    with pytest.raises(KeyboardInterrupt):
        train_inline(source, run, Interrupted(), trainers=2, checkpoint_seconds=0)
    assert len([key for key in store.sizes() if key.endswith("checkpoint.json")]) == 1
    train_inline(source, run, trainers=2)
    assert json.loads(store.get("run/report.json"))["resumed_from_round"] == 3
    assert stored_bytes(store) == calm
    store.put("run/vectors/notes.txt", b"mine")
    assert train_inline(source, run, dim=4, epochs=1, overwrite=True).to_numpy().shape == (200, 4)
    assert [key for key in store.sizes() if not key.endswith("/")] == [
        "in/a.txt",
        "run/output_vectors/part-00000.parquet",
        "run/report.json",
        "run/run.json",
        "run/vectors/notes.txt",
        "run/vectors/part-00000.parquet",
    ]
    assert "run/work/" not in store.sizes()


def test_an_unfinished_run_is_shown_and_served_from_a_store(store, corpus_file):
    store.put("in/a.txt", corpus_file.read_bytes())
    source, run, out = (f"{store.root}/{name}" for name in ("in", "run", "out"))
    with pytest.raises(KeyboardInterrupt):
        train_inline(source, run, Interrupted(), trainers=2, checkpoint_seconds=0)
    assert main(["report", run]) == 0 and b"not finished" in store.get("run/report.html")
    assert main(["embed", run, source, f"--output={out}/a.parquet"]) == 0
    assert len(pq.read_table(pa.BufferReader(store.get("out/a.parquet")))) == 6000
    for _ in range(2):
        assert main(["export", run, f"{out}/static", "--format=model2vec"]) == 0
    assert len([key for key in store.sizes() if key.startswith("out/") and key[-1] != "/"]) == 5


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("in/**/*.txt", ["a.txt", "x/b.txt", "x/y/c.txt"]),
        ("in/*/*.txt", ["x/b.txt"]),
        ("i?/x/*", ["x/b.txt", "x/y/c.txt", "x/y/d.log"]),
        ("in", ["a.txt", "x/b.txt", "x/y/c.txt", "x/y/d.log"]),
    ],
)
def test_patterns_find_the_files_in_folders_that_have_no_marker(store, pattern, names):
    for name in ("a.txt", "x/b.txt", "x/y/c.txt", "x/y/d.log", "x/_SUCCESS", ".old/e.txt"):
        store.put(f"in/{name}", b"a b")
    found = source_of(f"{store.root}/{pattern}").entries
    assert [entry.path.uri for entry in found] == [f"{store.root}/in/{name}" for name in names]


@pytest.mark.parametrize("store", [GCS], indirect=True)
def test_the_emulator_hides_folders_from_arrow_as_gcs_does(store):
    store.put("in/a.txt", b"a")
    store.put("in/x/b.txt", b"b")
    listed = pafs.FileSystem.from_uri(store.root)[0].get_file_info(pafs.FileSelector("bucket/in"))
    assert [info.path for info in listed] == ["bucket/in/a.txt"]


def test_every_kind_of_file_is_read_and_an_export_replaced(store, tmp_path):
    pq.write_table(pa.table({"text": ["a b", "c"]}), tmp_path / "t.parquet")
    store.put("in/t.parquet", (tmp_path / "t.parquet").read_bytes())
    store.put("in/u.gz", gzip.compress(b"a b\n" * 3))
    store.put("in/v.txt", b"")
    corpus = prepare(f"{store.root}/in", f"{store.root}/corpus", phrases=1)
    assert counts_of(corpus) == {"a": 4, "b": 4, "c": 1}
    for value in (1, 2):
        vectors_of(tmp_path / "v.parquet", ["a"], [[value]]).export(f"{store.root}/v.bin")
        assert rayvec.load(f"{store.root}/v.bin")["a"] == [value]
    assert not [key for key in store.sizes() if "partial" in key]


# Each lasts longer than the clients' own retries, of 6 s a request.
@pytest.mark.parametrize(
    ("store", "method", "name", "seconds"),
    [
        (S3, "PUT", "/checkpoint/", 8),
        pytest.param(S3, "PUT", "/staged/vectors/", 8, marks=pytest.mark.slow),
        (GCS, "GET", "encoded.*alt=media", 9),
    ],
    indirect=["store"],
)
def test_an_outage_is_waited_out(store, method, name, seconds, calm, corpus_file, capsys):
    store.fail(method, name, seconds)
    train_inline(corpus_file, f"{store.root}/run", trainers=2, checkpoint_seconds=0)
    assert store.has_failed() and stored_bytes(store) == calm
    assert json.loads(store.get("run/report.json"))["failures"] == 0
    assert "Trying again for up to 600 s." in capsys.readouterr().err


@on_s3
def test_an_outage_inside_a_compressed_file_is_not_taken_for_damage(store, tmp_path):
    store.put("a.gz", gzip.compress(b"a b\n" * 2_000_000, compresslevel=0))

    def after_the_first_megabytes(request):
        if any(request.sent > 2**20 for request in store.requests):
            store.fail("GET", "a.gz", 7)
            return store.fault(request)

    store.fault = after_the_first_megabytes
    corpus = prepare(f"{store.root}/a.gz", tmp_path)
    assert store.has_failed() and counts_of(corpus) == {"a": 2_000_000, "b": 2_000_000}


@on_s3
def test_a_refusal_is_not_waited_for_and_a_failed_write_keeps_the_old_file(store):
    path = Location.of(f"{store.root}/job.json")
    path.write_json({"old": 1})
    store.fault = lambda request: 403 if request.method in ("PUT", "POST") else None
    with pytest.raises(
        RayvecError, match=r"Cannot write .*job\.json.*403.*Forbidden.*may write to"
    ):
        path.write_json({"new": 1})
    assert path.read_json() == {"old": 1}


@on_s3
def test_an_address_that_never_answered_is_not_waited_for(store, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(RayvecError, match=r"Cannot read s3://bucket/run.*NETWORK") as caught:
            rayvec.load("s3://bucket/run")
    lost = OSError(str(caught.value))
    assert object_stores.Bucket("s3", "bucket").is_outage(lost)  # in a worker


@on_s3
def test_ranged_reads_ask_for_a_files_size_once(store, corpus_file):
    prepare(corpus_file, f"{store.root}/corpus")
    spool = [it for it in store.requests if "/spool/" in it.path and "?" not in it.path]
    methods = Counter(request.method for request in spool)
    assert methods["HEAD"] == len({request.path for request in spool}) == 1 < methods["GET"]


def test_a_store_that_cannot_move_gets_its_result_by_copies(calm, corpus_file, tmp_path):
    class Flat:
        """As Azure's flat namespace."""

        def __getattr__(self, name):
            return getattr(pafs.LocalFileSystem(), name)

        def open_output_stream(self, path, compression):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            return pa.OSFile(path, "wb")

        def copy_file(self, source, target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            pafs.LocalFileSystem().copy_file(source, target)

        def move(self, source, target):
            raise pa.ArrowNotImplementedError("not implemented without hierarchical namespace")

    flat = object_stores.bucket("abfs", "flat")
    flat.opened, flat.client = (Flat(), str(tmp_path)), None
    train_inline(corpus_file, "abfs://flat/run", trainers=2)
    assert bytes_of(tmp_path / "run") == calm


EXPORT = """
import re, sys, rayvec
rayvec.load(sys.argv[1]).export(sys.argv[2])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@on_s3
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_an_export_to_a_slow_endpoint_holds_little_memory(store, tmp_path):
    rows, dim = 20_000, 4096  # 328 MB
    values = pa.FixedSizeListArray.from_arrays(np.ones(250 * dim, np.float32), dim)
    schema = pa.schema({"token": pa.int64(), "vector": values.type})
    with pq.ParquetWriter(tmp_path / "v.parquet", schema) as writer:
        for start in range(0, rows, 250):
            writer.write_table(pa.table([np.arange(start, start + 250), values], schema=schema))
    store.fault = lambda request: time.sleep(1 if request.method == "PUT" else 0)
    script = [sys.executable, "-c", EXPORT, tmp_path / "v.parquet", f"{store.root}/v.bin"]
    peak = 1024 * int(subprocess.check_output(script))
    assert store.sizes()["v.bin"] > 4 * rows * dim and peak < 200e6
