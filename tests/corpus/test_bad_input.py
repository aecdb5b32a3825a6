"""Each error names the file, the place and the cure."""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import prepare
from rayvec import RayvecError
from rayvec.store.prepared import Corpus
from rayvec_workers.storage.location import Location

TEXT = " ".join(map(str, np.random.default_rng(0).integers(10**6, size=3000))).encode()


def archive(kind):
    data = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(data, "w") as file:
            file.writestr("a.txt", TEXT)
    elif kind == "tar":
        with tarfile.open(fileobj=data, mode="w:gz") as file:
            file.addfile(tarfile.TarInfo("a.txt"))
    else:
        pq.write_table(pa.table(kind), data)
    return data.getvalue()


BAD_FILES = [
    ("a.gz", gzip.compress(TEXT)[:-20], {}, "truncated or damaged gzip"),
    ("a.bz2", bz2.compress(TEXT)[:-20], {}, "truncated or damaged bzip2"),
    ("a.xz", lzma.compress(TEXT)[:-20], {}, "truncated or damaged xz"),
    ("a.zst", pa.compress(TEXT, "zstd", asbytes=True)[:-20], {}, "truncated or damaged zstd"),
    ("a.zip", archive("zip")[:-30], {}, "truncated or damaged zip"),
    (
        "second.bz2",
        bz2.compress(TEXT) + b"BZh9 damaged" + bz2.compress(TEXT)[12:],
        {},
        "damaged bzip2",
    ),
    ("second.xz", lzma.compress(TEXT) + b"damaged" + lzma.compress(TEXT)[7:], {}, "damaged xz"),
    ("a.gz.gz", gzip.compress(gzip.compress(TEXT)), {}, "compressed twice"),
    ("a.tar.gz", archive("tar")[:-20], {}, "truncated or damaged gzip"),
    ("a.parquet", archive({"t": ["a b"]})[:-5], {}, "damaged Parquet"),
    ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", {}, "binary file.*byte 8"),
    ("a.txt", "a b".encode("utf-16-le"), {}, "--encoding utf-16-le"),
    ("a.txt", b"ab " * 2000 + b"caf\xe9 x", {}, r"byte 6,003 \(0xe9\).*--encoding latin-1"),
    ("a.txt.gz", gzip.compress(b"ab " * 2000 + b"caf\xc3"), {}, r"byte 6,003 \(0xc3\)"),
    ("a.txt", b"", {}, "is empty"),
    ("a.txt", b" \n\n", {}, "is empty"),
    ("a.txt", b"a b " + b"x" * 300_000, {}, "token of more than 65,536 bytes"),
    ("a.txt.gz", gzip.compress(b"a b " + b"x" * 300_000), {}, "token of more than 65,536 bytes"),
    ("a.txt", b"a b", {"column": "t"}, "plain text, which has no columns"),
    ("a.jsonl", b'{"t": "a b"}\n{"t": "c\n', {}, "line at byte 13"),
    ("a.json", b'[{"t": "a b"}]', {}, "not JSON Lines"),
    ("a.jsonl", b'{"t": ["a", 1]}', {}, "all strings or all integers"),
    ("a.jsonl", b'{"t": [1, 18446744073709551616]}', {}, "integers of 64 bits"),
    ("a.jsonl", b'{"t": "a b", "u": "c"}', {}, "--column: 't', 'u'"),
    ("a.jsonl", b'{"t": "a \\ud800"}', {}, "byte 0 .*half of a character"),
    ("a.jsonl", b'{"t": "a b"}', {"column": "text"}, "no column 'text'"),
    ("a.tsv", b"id\tt\n" + b"1\ta b\n" * 300 + b'2\t"c\n3\td"\n', {}, "line 302 .*tsv-unquoted"),
    ("a.csv", b'id,t\n1,"[a, b]"\n', {}, "as JSON"),
    ("a.parquet", archive({"t": ["a"]}), {"column": "text"}, "no column 'text'.*'t'"),
    ("a.parquet", archive({"u": [1], "i": [2]}), {}, "--group-by"),
    ("a.parquet", archive({"t": [[1.5]]}), {"column": "t"}, "strings or integers"),
    ("a.csv", b"id,text\n1,a b\n" * 20 + b"2,c, d\n", {"column": "text"}, "line 41 .*3 fields"),
    ("a.csv", b'id,text\n1,"a b\n2,c d\n', {}, "line 2 .*Quote"),
    ("a.csv", b"the first line\nthe second line\n", {}, "no header"),
    (
        "a.csv",
        b"s,t,i\n1,01/02/2024,x\n",
        {"group_by": "s", "order_by": "t"},
        "Cannot order by.*01/02/2024",
    ),
]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"), BAD_FILES, ids=[row[3] for row in BAD_FILES]
)
@pytest.mark.parametrize("size", [1000, 2**20])
def test_bad_files(name, content, options, message, size, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RayvecError, match=message) as error:
        prepare(tmp_path / name, tmp_path / "corpus", size, **options)
    assert str(tmp_path / name) in str(error.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.txt", "'missing.txt' does not exist"),
        ("*.nothing", "matches no file"),
        ("empty", "holds no files"),
        ("pipe", "a pipe or a device"),
        ("the cat sat", r"does not exist.*line\.split\(\)"),
        (["the cat sat", "on the mat"], r"does not exist.*line\.split\(\)"),
        ("word " * 100, r"not a path.*line\.split\(\)"),
        ([["a", "b"], "the cat"], "Sentence 2 is 'the cat', not a list"),
        ([1, 2], "Sentence 1 is 1"),
        ([["a", 1]], "all strings or all integers"),
        ([[1.5, 2.5]], "strings or integers"),
        ({"a": ["b"]}, "Cannot train on a dict"),
        ([], "is empty"),
        ([["a", "a"]], "vocabulary has 1 word"),
    ],
)
def test_bad_sources(source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("empty")
    os.mkfifo("pipe")
    with pytest.raises(RayvecError, match=message):
        prepare(source, tmp_path / "corpus")


def test_a_broken_link_in_a_folder_is_not_passed_over(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_text("a b")
    (tmp_path / "in/b.txt").symlink_to(tmp_path / "gone.txt")
    with pytest.raises(RayvecError, match=r"b\.txt"):
        prepare(tmp_path / "in", tmp_path / "corpus")


def test_a_failing_tokenizer_is_named(tmp_path):
    with pytest.raises(RayvecError, match=r"tokenizer failed on the line 'a b'.*returned a string"):
        prepare(pa.table({"t": ["a b"]}), tmp_path, tokenizer=str.lower)


def test_a_later_format_is_refused(tmp_path):
    prepare([["a", "b"]], tmp_path)
    path = tmp_path / "corpus.json"
    path.write_text(path.read_text().replace('"format_version": 3', '"format_version": 99'))
    with pytest.raises(RayvecError, match=r"format version 99.*Upgrade"):
        Corpus.open(Location.of(tmp_path))


def test_files_must_agree_on_their_column(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a b", "error": null}')
    (tmp_path / "b.jsonl").write_text('{"text": null, "error": "timed out"}')
    (tmp_path / "c.jsonl").write_text('{"id": 2}')
    with pytest.raises(RayvecError, match=r"but another does.*--column"):
        prepare(str(tmp_path / "[ab].jsonl"), tmp_path / "corpus")
    account = prepare(str(tmp_path / "*.jsonl"), tmp_path / "corpus", column="text").account
    assert (account.tokens_read, account.null_rows) == (2, 2) and "c.jsonl" in account.warnings[0]


def test_a_name_that_is_not_utf_8_is_an_error(tmp_path):
    (path := tmp_path / os.fsdecode(b"caf\xe9")).write_text("a b")
    for source in (path, tmp_path):
        with pytest.raises(RayvecError, match="Rename that file"):
            prepare(source, tmp_path / "corpus")
