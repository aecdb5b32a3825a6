"""The lease's conditional put on every kind of storage, S3's uploads, and Azure's addresses."""

import contextlib
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from helpers import bytes_of, train_inline
from rayvec import RayvecError
from rayvec.progress import SILENT
from rayvec.store import lease
from rayvec_workers.storage import clients, object_stores
from rayvec_workers.storage.location import Location
from stores import GCS, S3, Azurite, Seaweed


@pytest.fixture(scope="module", params=[None, S3, GCS, Seaweed, Azurite])
def server(request):
    with request.param() if request.param else contextlib.nullcontext() as server:
        yield server


@pytest.fixture
def root(server, monkeypatch, tmp_path):
    """An empty folder on that storage."""
    if not server:
        return Location.of(tmp_path)
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    object_stores.bucket.cache_clear()
    if isinstance(server, Azurite):
        server.sign_in()
    return Location.of(f"{server.root}/{tmp_path.name}")


on_s3 = pytest.mark.parametrize("server", [S3, Seaweed], indirect=True)


def test_a_swap_writes_only_over_what_it_expects(root):
    path = root / "a b+ü.json"
    tries = [(b"0", b"1"), (None, b"2"), (None, b"3"), (b"1", b"4"), (b"2", b"5")]
    assert [path.swap(*pair) for pair in tries] == [False, True, False, False, True]
    assert path.read() == b"5"


@pytest.mark.parametrize("is_left_behind", [False, True])
def test_of_commands_that_start_together_one_gets_the_lease(is_left_behind, root, monkeypatch):
    """All have read the lease before any writes it. The winner stays until all have heard."""
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.1)
    if is_left_behind:
        (old := lease.Lease(root)).acquire(SILENT)
        old.path.write_json(old.path.read_json() | {"pid": 2**30})  # its process has ended
    have_read, have_heard, swap = threading.Barrier(4), threading.Barrier(4), Location.swap
    wins = []

    def together(path, old, new):
        if json.loads(new)["renewals"] > 1:
            return swap(path, old, new)
        have_read.wait(30)
        wins.append(has_won := swap(path, old, new))
        return has_won

    def command(_):
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lease.leased(root, SILENT))
                return "holds"
            except RayvecError as error:
                return "refused" if "in use by another rayvec" in str(error) else str(error)
            finally:
                have_heard.wait(30)

    monkeypatch.setattr(Location, "swap", together)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(command, range(4))) == ["holds", *["refused"] * 3]
    assert sum(wins) == 1


@pytest.mark.parametrize("server", [S3, GCS, Seaweed, Azurite], indirect=True)
def test_a_renewal_that_arrives_late_does_not_undo_a_takeover(root, monkeypatch):
    (path := root / "lease.json").write(b"first")
    client = object_stores.bucket(*root.uri.replace("://", "/").split("/")[:2]).client
    put = client.put_if

    def overtaken(*arguments):
        path.write(b"second")
        put(*arguments)

    monkeypatch.setattr(client, "put_if", overtaken)
    assert not path.swap(b"first", b"first again") and path.read() == b"second"


@pytest.mark.parametrize("server", [Seaweed, Azurite], indirect=True)
def test_a_run_on_a_real_server_gives_the_bytes_of_one_on_disk(root, corpus_file, tmp_path):
    train_inline(corpus_file, tmp_path / "here", trainers=2)
    train_inline(corpus_file, root.uri, trainers=2, checkpoint_seconds=0)
    parts = [file.path for file in root.files() if file.path.name.endswith(".parquet")]
    assert [part.read() for part in parts] == bytes_of(tmp_path / "here")
    assert len(root.files()) == len(parts) + 2  # with the manifest and the report


@pytest.mark.parametrize(
    "address",
    [
        "abfs://box@acme.dfs.core.windows.net/a/b",
        "abfs://acme.blob.core.windows.net/box/a/b",
        "abfss://acme@azure.example/box/a/b",
    ],
)
def test_azures_container_may_be_before_the_account_or_in_the_path(address):
    assert Location.of(address).retried("read", lambda _, path: path) == "box/a/b"


def uploads(root):
    client = object_stores.bucket("s3", "bucket").s3
    prefix = root.uri.removeprefix("s3://bucket/")
    return client.call("list_multipart_uploads", Bucket="bucket", Prefix=prefix).get("Uploads", [])


def test_ten_thousand_parts_hold_the_largest_object_that_s3_takes():
    sizes = [clients.part_bytes(number) for number in range(10_000)]
    assert sum(sizes) > 5 * 2**40 and min(sizes) >= 5 * 2**20 and max(sizes) <= 5 * 2**30


@on_s3
def test_an_upload_whose_parts_grow_is_whole(root, monkeypatch):
    for name, value in {"PART_BYTES": 5 * 2**20, "EQUAL_PARTS": 1, "PARTS_OF_A_SIZE": 1}.items():
        monkeypatch.setattr(clients, name, value)
    data = np.random.default_rng(0).bytes(16 * 2**20)
    cuts = [0, 0, 7, 5 * 2**20, 5 * 2**20 + 1, len(data)]
    (root / "a").write_with(lambda it: [it.write(data[a:b]) for a, b in pairwise(cuts)])
    head = object_stores.bucket("s3", "bucket").s3.call(
        "head_object", Bucket="bucket", Key=f"{root.name}/a"
    )
    assert (root / "a").read() == data and head["ETag"].endswith('-3"')  # 5, 10 and 1 MiB


@on_s3
def test_a_failed_upload_is_aborted_and_leaves_the_old_object(root):
    def fill(file):
        file.write(bytes(11 * 2**20))
        assert uploads(root)
        raise KeyboardInterrupt

    (root / "a").write(b"old")
    with pytest.raises(KeyboardInterrupt):
        (root / "a").write_with(fill)
    assert (root / "a").read() == b"old" and not uploads(root)


@on_s3
def test_the_upload_of_a_killed_writer_goes_with_its_folder(root):
    for key in ("work/a", "work-of-another/a"):
        object_stores.bucket("s3", "bucket").s3.call(
            "create_multipart_upload", Bucket="bucket", Key=f"{root.name}/{key}"
        )
    (root / "work").remove()
    assert [upload["Key"] for upload in uploads(root)] == [f"{root.name}/work-of-another/a"]


on_moto = pytest.mark.parametrize("server", [S3], indirect=True)


@on_moto
def test_credentials_that_were_not_found_at_first_are_looked_for_again(root, server, monkeypatch):
    (root / "a").exists()  # Arrow has its own
    with monkeypatch.context() as hiding:
        hiding.setattr("boto3.Session.get_credentials", lambda _: None)
        assert object_stores.bucket("s3", "bucket").s3
    monkeypatch.setattr(server, "fault", lambda it: None if "Authorization" in it.headers else 403)
    (root / "a").write(b"signed")
    assert (root / "a").read() == b"signed"


@on_moto
def test_a_store_that_takes_a_tag_only_without_its_quotes(root, server, monkeypatch):
    monkeypatch.setattr(
        server, "fault", lambda it: 412 if '"' in it.headers.get("If-Match", "") else None
    )
    (path := root / "a").write(b"1")
    assert path.swap(b"1", b"2") and path.read() == b"2"


@on_moto
def test_a_lease_that_is_neither_there_nor_free_is_refused(root, server, monkeypatch):
    monkeypatch.setattr(lease, "time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setattr(server, "fault", lambda it: 412 if "If-None-Match" in it.headers else None)
    with pytest.raises(RayvecError, match="both that it is there and that it is not"):
        lease.Lease(root).acquire(SILENT)


@on_moto
def test_a_node_without_the_stores_client_is_told_what_to_install(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(RayvecError, match=r"pip install 'boto3>=1.36'` on every node"):
        (root / "a").write(b"1")
