"""One corpus in every source and form must give the same pieces."""

import bz2
import csv
import gzip
import io
import json
import lzma
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayvec
from helpers import bytes_of, counts_of, lines_of, prepare, topic_lines, train_inline

LINES = [[*line, "café", "東京"] for line in topic_lines(700)] + [
    [f"t0w{n % 25}" for n in range(4500)]
]
TEXTS = [" ".join(line) for line in LINES]
TEXT = "\n".join(TEXTS) + "\n"
DATA = TEXT.encode()
HALVES = DATA[: DATA.index(b"\n", 9000) + 1], DATA[DATA.index(b"\n", 9000) + 1 :]


def zipped(**members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def parquet(column, **settings):
    pq.write_table(
        pa.table({"id": range(len(column)), "body": column}), data := io.BytesIO(), **settings
    )
    return data.getvalue()


def delimited(cells, separator=",", above=""):
    writer = csv.writer(text := io.StringIO(), delimiter=separator)
    writer.writerows([("id", "body"), *enumerate(cells)])
    return (above + text.getvalue()).encode()


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


FILES = {
    "gzip, misnamed.txt": gzip.compress(DATA),
    "members.gz": b"".join(map(gzip.compress, HALVES)),
    "members.bz2": b"".join(map(bz2.compress, HALVES)),
    "members.xz": b"".join(map(lzma.compress, HALVES)),
    "frames.zst": b"".join(map(zstd, HALVES)),
    "plain, misnamed.gz": DATA,
    "text8.zip": zipped(text8=DATA),
    "several.zip": zipped(a=HALVES[0], b=HALVES[1], _SUCCESS=b"x", **{"__MACOSX/._a": b"\0"}),
    "dotted.zip": zipped(**{"./a.txt": DATA}),
    "mark.txt": b"\xef\xbb\xbf" + DATA,
    "marks of joined files.txt": b"".join(b"\xef\xbb\xbf" + half for half in HALVES),
    "utf16.txt": TEXT.encode("utf-16"),
    "utf16be.txt.gz": gzip.compress(("\ufeff" + TEXT).encode("utf-16-be")),
    "utf32.txt": TEXT.encode("utf-32"),
    "crlf.txt": DATA.replace(b"\n", b"\r\n"),
    "cr.txt": DATA.replace(b"\n", b"\r"),
    "blank lines.txt": b"\n" + DATA.replace(b"\n", b"\n \n\n"),
    "tabs.txt": DATA.replace(b" ", b"\t  "),
    "no-break spaces.txt": TEXT.replace(" ", "\xa0").encode(),
    "ideographic spaces.txt": TEXT.replace(" ", "\u3000").encode(),
    "spaces that others take for line ends.txt": TEXT.replace(" ", "\u2028\f\x85").encode(),
    "decomposed.txt": unicodedata.normalize("NFD", TEXT).encode(),
    "unended.txt": DATA[:-1],
    "[a]*.txt": DATA,
    "text.parquet": parquet(TEXTS, row_group_size=100),
    "lists.parquet": parquet(LINES),
    "large lists, no extension": parquet(pa.array(LINES, pa.large_list(pa.large_string()))),
    "dictionary.parquet": parquet(pa.array(TEXTS).dictionary_encode()),
    "packed.parquet.gz": gzip.compress(parquet(TEXTS)),
    "text.jsonl": json_lines({"n": n, "body": text} for n, text in enumerate(TEXTS)),
    "lists.jsonl.zst": zstd(json_lines({"body": line, "meta": {"a": 1}} for line in LINES)),
    "bare lists.ndjson": json_lines(LINES).replace(b"\n", b"\r\n"),
    "commas.csv": delimited(TEXTS),
    "semicolons.csv": delimited(TEXTS, ";"),
    "bars.csv.gz": gzip.compress(delimited(TEXTS, "|")),
    "declared.csv": delimited(TEXTS, ";", "sep=;\r\n"),
    "title.csv": delimited(TEXTS, ",", "Export of May\r\n\r\n"),
    "padded title.csv": delimited(TEXTS, ",", "Export of May,\r\n,\r\n"),
    "line breaks in cells.csv": delimited(text.replace(" ", "\n", 1) for text in TEXTS),
    "excel.tsv": delimited(TEXTS, "\t").decode().encode("utf-16"),
    "json lists.csv": delimited(map(json.dumps, LINES)),
    "python lists.csv": delimited(LINES),
    "one column.csv": b"text\n" + DATA,
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    (folder / "clean.txt").write_bytes(DATA)
    corpus = prepare(folder / "clean.txt", folder / "corpus")
    assert lines_of(corpus) == [
        *LINES[:-1],
        LINES[-1][:2000],
        LINES[-1][2000:4000],
        LINES[-1][4000:],
    ]
    train_inline(folder / "clean.txt", folder / "run")
    return corpus, bytes_of(folder / "run")


def check(make_source, clean, tmp_path, **options):
    corpus = prepare(make_source(), tmp_path / "corpus", part_bytes=5000, **options)
    assert counts_of(corpus) == counts_of(clean[0])
    assert (corpus.digest, corpus.account.lines) == (clean[0].digest, len(LINES))
    train_inline(make_source(), tmp_path / "run", **options)
    assert bytes_of(tmp_path / "run") == clean[1]
    return corpus.account


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_file(name, clean, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    account = check(lambda: tmp_path / name, clean, tmp_path)
    assert bool(account.warnings) == ("title" in name)
    assert account.empty_lines == (2 * len(LINES) + 1 if name == "blank lines.txt" else 0)


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16-le"])
def test_named_encodings(encoding, clean, tmp_path):
    (tmp_path / "a.txt").write_bytes(TEXT.encode(encoding))
    check(lambda: tmp_path / "a.txt", clean, tmp_path, encoding=encoding)


@pytest.mark.parametrize("pattern", ["in", "in/**/part-*", "in/*/*"])
def test_folders_and_globs(pattern, clean, tmp_path):
    files = {"a/part-0": HALVES[0][:-1], "a/part-1": b"", "b/part-2.gz": gzip.compress(HALVES[1])}
    hidden = ["_SUCCESS", "a/.part-0.crc", ".git/part-9", "_temporary/part-3"]
    for name, data in (files | dict.fromkeys(hidden, b"\0hidden")).items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(data)
    assert (
        check(lambda: [str(tmp_path / pattern), tmp_path / "in/a/part-0"], clean, tmp_path).files
        == 3
    )


def refilled():
    row = []
    for line in LINES:
        row[:] = line
        yield row


IN_MEMORY = {
    "lists": lambda: LINES,
    "a generator that refills one list": refilled,
    "tuples and iterators": lambda: (
        iter(line) if n % 2 else tuple(line) for n, line in enumerate(LINES)
    ),
    "arrays": lambda: [np.array(line) for line in LINES],
    "table of text": lambda: pa.table({"body": pa.chunked_array([TEXTS[:5], TEXTS[5:]])}),
    "table of lists": lambda: pa.table({"n": range(len(LINES)), "body": LINES}),
    "record batch reader": lambda: pa.table({"body": TEXTS}).to_reader(50),
    "pandas text": lambda: pd.Series([*TEXTS, None], index=range(len(TEXTS), -1, -1)),
    "pandas text as objects": lambda: pd.Series([np.nan, *TEXTS], dtype=object),
    "pandas lists": lambda: pd.Series([np.nan, *LINES]),
    "polars text": lambda: pl.DataFrame({"n": range(len(TEXTS) + 1), "body": [None, *TEXTS]}),
    "polars lists": lambda: pl.DataFrame({"body": [None, *LINES]}),
    "polars categories": lambda: pl.Series(LINES).cast(pl.List(pl.Categorical)),
    "polars text as categories": lambda: pl.Series(TEXTS).cast(pl.Categorical),
    "a polars column": lambda: pl.Series(TEXTS),
    "data frame": lambda: pa.table({"body": LINES}).to_pandas().assign(mixed=[1, *TEXTS[1:]]),
}


@pytest.mark.parametrize("name", IN_MEMORY)
def test_every_source_in_memory(name, clean, tmp_path):
    check(IN_MEMORY[name], clean, tmp_path)


@pytest.mark.parametrize("series", [pd.Series, pl.Series])
def test_a_series_of_paths_names_files(series, clean, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a b.txt").write_bytes(DATA)
    check(lambda: series(["*.txt"]), clean, tmp_path)
    with pytest.raises(rayvec.RayvecError, match=r"'typo\.txt' does not exist"):
        prepare(series(["a b.txt", "typo.txt"]), tmp_path / "typo")
    text = series(["corpus", "a b"]).rename("body")  # there is a folder of that name
    assert lines_of(prepare(text, tmp_path / "text", column="body")) == [["corpus"], ["a", "b"]]


def test_events_from_polars(tmp_path):
    events = pl.DataFrame(
        {"user": ["u", "v", "u", None], "item": list("abcd"), "t": ["2", "5", "1", "1"]}
    )
    for name, frame in {"plain": events, "coded": events.cast(pl.Categorical)}.items():
        corpus = prepare(frame, tmp_path / name, column="item", group_by="user", order_by="t")
        assert sorted(lines_of(corpus)) == [["b"], ["c", "a"]] and corpus.account.null_rows == 1


def test_through_ray_data(on_ray, clean, tmp_path):
    import ray.data

    (tmp_path / "a.txt").write_bytes(DATA)
    tables = [pa.table({"body": part}) for part in (LINES[:300], LINES[300:])]
    sources = [
        tmp_path / "a.txt",
        ray.data.from_arrow(tables),
        ray.data.from_items(TEXTS, override_num_blocks=7),
    ]
    for number, source in enumerate(sources):
        assert prepare(source, tmp_path / f"{number}", 5000, on_ray).digest == clean[0].digest
    rayvec.train(sources[1], tmp_path / "run", dim=16, sample=0, epochs=2, threads=1, min_count=1)
    assert bytes_of(tmp_path / "run") == clean[1]


def test_walks_of_one_length_from_ray_data(on_ray, tmp_path):
    import ray.data

    walks = np.arange(40).reshape(10, 4) % 7
    assert lines_of(prepare(ray.data.from_numpy(walks), tmp_path, runtime=on_ray)) == walks.tolist()
