"""Tables as people export them: one id is one id, missing is missing, and nothing is silent."""

import csv
import decimal
import gzip
import io
import json
import re
import sys
import tarfile
import tempfile
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from hypothesis import given, settings
from hypothesis import strategies as st

import rayvec
from helpers import attributes_in, command, counts_of, lines_of, make_config, prepare, train_inline
from rayvec import RayvecError
from rayvec.input.bytes.compression import zstd
from rayvec.input.tables.formats import json_lines
from rayvec.options.sections import InputOptions

E = {"group_by": "session", "order_by": "time", "column": "item"}
BY_NUMBER = {"group_by": "1", "order_by": "2", "column": "3", "no_header": True}
S = [[11, 12, 13], [12, 14]]


def write(folder, files):
    for name, content in files.items():
        (path := folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / "in"


def read(folder, files, size=2**20, **options):
    checked = vars(make_config({"min_count": 1, **options}).input)
    corpus = prepare(write(folder, files), folder / "corpus", size, **checked)
    return sorted(lines_of(corpus)), corpus.account


def events(first="1", second="2", third="3", separator=",", header="session,time,item\n"):
    rows = [(7, third, 13), (8, second, 14), (7, first, 11), (8, first, 12), (7, second, 12)]
    return header + "".join(separator.join(map(str, row)) + "\n" for row in rows)


def tarred(files, mode="w:gz"):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def long_window(data):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 30})
    return packer.compress(data) + packer.flush()


LIVE = {"session": [7, 7, 7, 8, 8], "time": [1, 2, 3, 1, 2], "item": [11, 12, 13, 12, 14]}
SEVEN = "session,time,item\n7,1,11\n7,2,12\n8,1,12\n"
SAME_SESSIONS = {
    "floats in text": (
        {"a.csv": SEVEN, "b.csv": "session,time,item\n7.0,3.0,13.00\n8.00E+00,2,1.4E1\n"},
        E,
    ),
    "floats in Parquet": (
        {
            "a.csv": SEVEN,
            "b.parquet": {"session": [7.0, 8.0], "time": [3, 2], "item": np.float32([13, 14])},
        },
        E,
    ),
    "decimals and uint64": (
        {
            "a.parquet": LIVE
            | {
                "session": np.uint64(LIVE["session"]),
                "item": [decimal.Decimal(f"{it}.00") for it in LIVE["item"]],
            }
        },
        E,
    ),
    "names in another case": ({"a.csv": events(header="Title\n SESSION,Time,ITEM\n")}, E),
    "JSON keys in another case": (
        {
            "a.jsonl": pd.DataFrame(LIVE)
            .rename(columns=str.title)
            .to_json(orient="records", lines=True)
        },
        E,
    ),
    "no header, any name": ({"a.dat": "\n" + events(separator="\t", header="")}, BY_NUMBER),
    "a long separator": ({"a": events(separator="::", header="")}, BY_NUMBER | {"separator": "::"}),
    "spaces": ({"a.log": events(separator="  ", header="")}, BY_NUMBER | {"separator": " "}),
    "BigQuery's times": (
        {
            "a.csv": events(
                "2024-10-01 00:00:01 UTC", "2024-10-01 00:00:01.5 UTC", "2024-10-01 03:00:00 +0200"
            )
        },
        E,
    ),
    "a time format": (
        {"a.csv": events("12/31/2024 9:26:00.5", "12/31/2024 10:26:00.25", "1/2/2025 0:00:00.0")},
        E | {"time_format": "%m/%d/%Y %H:%M:%S.%f"},
    ),
    "partitions": (
        {
            "day=1/Session=7/a.parquet": {"time": [2, 1], "item": [12, 11]},
            "day=2/Session=7/a.jsonl": '{"time": 3, "item": 13}',
            "day=2/Session=8/a.csv": "time,item\n1,12\n2,14\n",
            "day=2/Session=__HIVE_DEFAULT_PARTITION__/a.csv": "time,item\n1,99\n",
            "day=2_$folder$": "",
        },
        E,
    ),
    "own markers": (
        {
            "a.csv": events() + "-1,1,5\n7,?,5\n",
            "b.parquet": {"session": [-1], "time": [2], "item": [6]},
        },
        E | {"null_values": ["-1", "?"]},
    ),
    "a tar of packed files": (
        {"a.tgz": tarred({"./x/a.csv.gz": gzip.compress(events().encode()), "x/._a": b"\0"})},
        E,
    ),
    "a plain tar": ({"a.tar": tarred({"a.csv": events().encode()}, "w")}, E),
    "zstd --long": ({"a.csv.zst": long_window(events().encode())}, E),
    "NumPy's lists": ({"a.csv": 'user,items\n7,"[11. 12.\n 13.]"\n8,[12 14]\n9,nan\n'}, {}),
    "NumPy's scalars": (
        {"a.csv": 'items\n"[np.int64(11), np.int64(12), 13]"\n"[12, nan, 14]"\n'},
        {},
    ),
}


@pytest.mark.parametrize("size", [30, 2**20])
@pytest.mark.parametrize("name", SAME_SESSIONS)
def test_every_export_gives_the_same_sessions(name, size, tmp_path):
    files, options = SAME_SESSIONS[name]
    assert read(tmp_path, files, size, **options)[0] == S


def test_other_ids_stay_apart_and_exact(tmp_path):
    spelled = ["007", "7", "7.5", "07.0", "12e5", "1e+05", str(2**64 - 1)]
    text = "session,item\n" + "".join(f"s,{it}\n" for it in spelled)
    key, item = uuid.UUID(int=5), uuid.UUID(int=6)
    files = {
        "a.csv": f"{text}{key},x\n",
        "b.parquet": {"session": ["s"], "item": np.uint64([2**64 - 1])},
        "c.parquet": {
            "session": pa.array([key.bytes], pa.uuid()),
            "item": pa.array([item.bytes], pa.uuid()),
        },
        "d.jsonl": f'{{"session": "s", "item": {2**63}}}',
    }
    first = ["007", "7", "7.5", "07.0", "12e5", "100000", *[str(2**64 - 1)] * 2, str(2**63)]
    assert read(tmp_path, files, group_by="session", column="item")[0] == [first, ["x", str(item)]]


@pytest.mark.parametrize("marker", ["NA", "nan", "#N/A", "<NA>", "None"])
def test_markers_are_missing_in_events_and_words_elsewhere(marker, tmp_path):
    text = events() + f"{marker},1,5\n{marker},2,6\n7,{marker},5\n7,9,{marker}\n"
    lines, account = read(tmp_path / "a", {"a.csv": text}, **E)
    assert (lines, account.null_rows) == (S, 4) and f"'{marker}' in column" in account.warnings[0]
    kept = read(
        tmp_path / "b",
        {"a.csv": f"session,item\n{marker},a\n{marker},{marker}\n"},
        group_by="session",
        null_values="",
    )
    assert kept[0] == [["a", marker]]
    words = {"a.csv": f"text\n{marker}\n", "b.csv": f"tokens\n\"['{marker}', 'a']\"\n"}
    assert read(tmp_path / "c", words)[0] == [[marker], [marker, "a"]]


@pytest.mark.parametrize(
    ("files", "options", "lines"),
    [
        (
            {"a.csv": 'sep=,\nrye bread, jam,,\n"salt, fine",5" pan\n\njam\n'},
            {"input_format": "text", "token_separator": ","},
            [["jam"], ["rye bread", "jam"], ["salt, fine", '5" pan']],
        ),
        ({"a.csv": 'u,items\n7,"a b | c"\n'}, {"token_separator": "|"}, [["a b", "c"]]),
        ({"a.csv": "n,t\n1,a b,\n2,c,\n"}, {}, [["a", "b"], ["c"]]),
        ({"a.csv": "tea\nrye bread\n"}, {"no_header": True}, [["rye", "bread"], ["tea"]]),
        ({"a.csv": "t\n['a b' \"it's\" 'c']\n"}, {}, [["a b", "it's", "c"]]),
        (
            {"a.csv": 'n,t\n1,"a \\"b\\""\n2,"c:\\\\"\n3,d\\e\n'},
            {},
            [["a", '"b"'], ["c:\\"], ["d\\e"]],
        ),
        ({"a.csv": 'n,t\n1,"a b\\"\n2,"c \\""d"""\n'}, {}, [["a", "b\\"], ["c", '\\"d"']]),
        ({"a": 'n::t\n1::"a::b c"\n'}, {"separator": "::"}, [["a::b", "c"]]),
    ],
)
def test_text_and_baskets(files, options, lines, tmp_path):
    found, account = read(tmp_path, files, **options)
    assert (found, account.warnings) == (lines, [])


CROWD = "session,item\n" + "".join(f"{n % 40 * (n < 120)},{n % 9}\n" for n in range(300))


@pytest.mark.parametrize(
    ("files", "options", "warning"),
    [
        ({"a.csv": 's,i\n1,"4,417"\n1,5\n'}, {"group_by": "s"}, "thousands separators.*'4,417'"),
        ({"a.csv": CROWD}, {"group_by": "session"}, r"One session, '0', holds 183 of the 300"),
        ({"a": "x y", "b": " \n", "c.zip.csv": "text\n"}, {}, r"no tokens: \S+/b, \S+/c.zip.csv\."),
        (
            {"README.md": "x y", "d/a.parquet": {"t": ["a b"]}},
            {},
            r"mixed formats.*README.*\*\.parquet",
        ),
        (
            {"u.data": "7\t502\t4\t881250902\n8\t5\t4\t881250903\n"},
            {},
            "looks like a table.*--separator",
        ),
        ({"a.csv": 'u,t\n7,"501, 502"\n8,"5, 6"\n'}, {"column": "t"}, "--token-separator ','"),
        ({"a.txt": "oat milk;jam\njam;tea\n"}, {}, "--token-separator ';'"),
        (
            {"a.txt": "oat milk;jam\njam;tea\n", "b.txt": "jam,tea"},
            {"token_separator": ","},
            "separated by ';', and never",
        ),
        ({"a.csv": "tea\nrye bread\n"}, {}, "took 'tea' for a header.*--no-header"),
    ],
)
def test_what_may_be_mistaken_is_said(files, options, warning, tmp_path, capsys):
    train_inline(write(tmp_path, files), tmp_path / "run", **options)
    assert re.search(warning, capsys.readouterr().err)


LATE = "session,time,item\n" + "7,1,5\n\n" * 300


@pytest.mark.parametrize("size", [500, 2**20])
@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.csv": LATE + "7,1,9007199254740993.0\n"}, E, "Line 602 of column 'item'.*too large"),
        ({"a.csv": LATE + "1.23457E+11,1,5\n"}, E, "Line 602 of column 'session'.*'1.23457E.11'"),
        ({"a.parquet": LIVE | {"item": np.float32([1, 2, 2**24, 3, 4])}}, E, "Row 3 .*too large"),
        ({"a.parquet": {"t": [[1.0], None, [2.0, 2.5]]}}, {}, "Row 3 of column 't'.* 2.5"),
        ({"a.csv": LATE + "7,soon,5\n"}, E, "line 602 holds 'soon'.*--time-format"),
        (
            {"a.csv": events("2024-01-01", "2024-02-30", "2024-03-01")},
            E,
            "line 3 holds '2024-02-30'",
        ),
        (
            {"a.csv": events("1/2/2024", "2/30/2024", "3/1/2024")},
            E | {"time_format": "%m/%d/%Y"},
            "Line 3 of column 'time'.*'2/30/2024'",
        ),
        ({"a.txt": "['a', 'b']\n['c']\n"}, {}, "printed lists.*--input-format tsv --no-header"),
        ({"a.parquet": {"t": ["[1 2 3]", "[4 5]"]}}, {}, "printed lists in column 't'"),
        ({"a.jsonl": '{"t": ["a"]}\n\n{"t": ["b", 1]}\n'}, {}, r"Line 3 of column 't'.*\['b', 1\]"),
        ({"a.parquet": {"t": [b"a", None, b"\xff"]}}, {}, "Row 3 .*not UTF-8"),
        ({"a.csv": "t\n[1 2]\n[1 2 ... 8 9]\n"}, {}, "Line 3 .*NumPy shortened"),
        ({"a.csv": "a b,c,d\nc,e\na b\nd,e,f,c\n", "b.csv": "t\nx y\n"}, {}, "--token-separator"),
        ({"a.csv": "Item,ITEM\na,b\n"}, {"column": "item"}, "several columns named 'item'"),
        ({"a.csv": events(header="")}, BY_NUMBER | {"no_header": False}, "--no-header"),
        ({"wiki_00": '{"id": "1", "text": "a b"}\n'}, {}, "is JSON Lines.*--input-format jsonl"),
        ({"a.json.gz": gzip.compress(b'[\n {"t": "a"},')}, {}, "one array of rows.*jq"),
        (
            {"a.parquet": LIVE, "_delta_log/00000000000000000010.json": "{}"},
            E,
            "a Delta table.*read_delta",
        ),
        ({"data/a.parquet": LIVE, "metadata/v1.metadata.json": "{}"}, E, "an Iceberg table"),
        ({"a.tar": tarred({"a": b"x y", "b": b"z"}, "w")[:1100]}, {}, "damaged tar"),
    ],
)
def test_errors_blame_the_right_value_and_row(files, options, message, size, tmp_path):
    with pytest.raises(RayvecError, match=message) as error:
        read(tmp_path, files, size, **options)
    assert str(tmp_path / "in") in str(error.value)


@pytest.mark.parametrize("pattern", ["", "/**/*.parquet"])
def test_a_delta_table_gives_its_live_rows(pattern, tmp_path, monkeypatch):
    table = pa.table(LIVE | {"day": ["a b"] * 5})
    for _ in range(3):
        write_deltalake(tmp_path / "in", table, mode="overwrite", partition_by="day")
    DeltaTable(tmp_path / "in").create_checkpoint()
    (tmp_path / "in/_delta_log" / f"{0:020}.json").unlink()
    assert sorted(lines_of(prepare(f"{tmp_path}/in{pattern}", tmp_path / "out", **E))) == S
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(RayvecError, match=r"Delta table .*in needs deltalake"):
        prepare(f"{tmp_path}/in{pattern}", tmp_path / "other", **E)


def test_one_long_array_is_refused_before_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_ARRAY_BYTES", 1000)
    damaged = gzip.compress(json.dumps([str(n) for n in range(10**6)]).encode())[:-20]
    with pytest.raises(RayvecError, match=r"line of more than 1,000 bytes.*jq"):
        read(tmp_path, {"a.json.gz": damaged}, 500)


CELLS = st.text('ab ,;"\n', max_size=5)


@settings(max_examples=120)
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=12),
    st.integers(8, 200),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_split_of_a_csv_gives_its_cells(rows, size, quoting, end):
    rows = [("x y", ""), *rows]
    csv.writer(text := io.StringIO(), quoting=quoting, lineterminator=end).writerows(
        [("t", "n"), *rows]
    )
    with tempfile.TemporaryDirectory() as folder:
        lines, _ = read(Path(folder), {"a.csv": text.getvalue()}, size, column="t")
    assert lines == sorted(cell.split() for cell, _ in rows if cell.split())


def test_standard_input_and_held_out_sessions_take_the_options(tmp_path):
    options = ["--no-header", "--separator=::", "--group-by=1", "--order-by=2", "--column=3"]
    text, run = events(separator="::", header=""), tmp_path / "run"
    done = command(
        "train", "-", "--output", run, "--min-count=1", "--address=none", *options, input=text
    )
    assert done.returncode == 0 and sorted(rayvec.load(run)) == [11, 12, 13, 14]
    (tmp_path / "next.dat").write_text(text)
    (score,) = json.loads(command("eval", run, tmp_path / "next.dat", "--json", *options).stdout)
    assert (score["kind"], score["covered"]) == ("sessions", 2)


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": "id,tags\n1,a|b\n2.0,NA\n3,b\n"},
        {"a.csv": ",ID,Tags\n0,1,['a' 'b']\n1,2,[]\n2,3,['b']\n"},
        {"a.txt": "id;tags\n1;a\n1;b\n2;\n3;b\n"},
        {"tags=a/x.csv": "id\n1\n", "tags=b/x.csv": "id\n1\n3\n", "y.csv": "id\n2\n"},
    ],
)
def test_respellings_of_attributes(files, tmp_path):
    found = attributes_in(write(tmp_path, files), ["1", "2", "3"])
    assert list(found.items()) == [("1", ["tags=a", "tags=b"]), ("2", []), ("3", ["tags=b"])]


FLAG, SCIENTIST, HEART = (
    "\U0001f1eb\U0001f1f7",
    "\U0001f469\U0001f3fd\u200d\U0001f52c",
    "\u2764\ufe0f",
)
SIGMA = "\u03a4\u0397\u03a3"


def test_emoji_stay_whole_and_words_lose_invisible_characters(tmp_path):
    text = f"{HEART}cats {FLAG}{FLAG}{SCIENTIST}! 1\ufe0f\u20e3 "
    text += f"ca\xadts\u200b \u200ecats\ufe0f cats\u200d {SIGMA}.{SIGMA}"
    corpus = prepare(pa.table({"t": [text]}), tmp_path, tokenizer="words", lowercase=True)
    greek = [SIGMA.lower(), ".", SIGMA.lower()]
    assert lines_of(corpus) == [
        [HEART, "cats", FLAG, FLAG, SCIENTIST, "!", "1\ufe0f\u20e3", *["cats"] * 3, *greek]
    ]
    assert counts_of(prepare([[SIGMA, "a"]], tmp_path / "b", lowercase=True)) == {
        "a": 1,
        SIGMA.lower(): 1,
    }


def test_a_run_stored_before_splits_as_it_was_trained(tmp_path, monkeypatch):
    table, options = (
        pa.table({"t": [f"{SIGMA} {HEART}a"]}),
        {"tokenizer": "words", "lowercase": True},
    )
    with monkeypatch.context() as earlier_release:
        of = InputOptions.of
        earlier_release.setattr(InputOptions, "of", lambda it: of({**it, "tokenizer_version": 1}))
        train_inline(table, tmp_path / "run", **options)
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    assert manifest["recipe"]["settings"].pop("tokenizer_version") == 1
    (tmp_path / "run/run.json").write_text(json.dumps(manifest))
    old = ["\u03c4\u03b7\u03c3", "\u2764", "\ufe0fa"]
    for vectors in (
        train_inline(table, tmp_path / "run", **options),  # it is finished, and stays
        train_inline(table, tmp_path / "next", init_from=tmp_path / "run"),
    ):
        assert vectors.tokenize(f"{SIGMA} {HEART}a") == old
        assert set(old) <= set(vectors)


def test_vector_files_with_repeated_blank_and_spaced_tokens(tmp_path, recwarn):
    (tmp_path / "a.vec").write_text("5 2\nRoute 66 1 0\n 0 1\nb 2 2\nOld Town 3 3\nb 4 4\n")
    vectors = rayvec.load(tmp_path / "a.vec")
    assert vectors.tokens == ["Route 66", "", "b", "Old Town"] and "repeats tokens" in str(
        recwarn[0].message
    )
    assert vectors.to_numpy().tolist() == [[1, 0], [0, 1], [2, 2], [3, 3]]


CODES = ["38", "38.0", "38.00", "39.0"]


@pytest.mark.parametrize("size", [200, 2**20])
def test_a_column_that_tells_decimals_apart_keeps_them_wherever_it_does(size, tmp_path):
    floats = "".join(f"{n},1,39.0\n" for n in range(100, 300))
    codes = "".join(f"7,{n},{code}\n" for n, code in enumerate(CODES))
    lines, _ = read(tmp_path, {"a.csv": f"session,time,item\n{floats}{codes}"}, size, **E)
    assert lines == [CODES, *[["39.0"]] * 200]
    sessions = {"b.csv": "session,time,item\n7,1,a\n7.0,2,b\n7,3,c\n"}
    assert read(tmp_path / "b", sessions, size, **E)[0] == [["a", "c"], ["b"]]


def test_such_codes_stay_apart_in_attributes_scores_and_refreshes(tmp_path):
    rows = "".join(f"{s},{n},{code}\n" for s in range(9) for n, code in enumerate(CODES))
    floats = "session,time,item\n1,1,38.0\n1,2,39.0\n"
    files = {"codes.csv": f"session,time,item\n{rows}", "floats.csv": floats}
    files["items.csv"] = "id,version\n38,1\n38.0,1.0\n38.00,1.00\n39.0,2.0\n"
    folder, options = write(tmp_path, files), E | {"holdout": 0}
    vectors = train_inline(
        folder / "codes.csv", tmp_path / "a", attributes=folder / "items.csv", **options
    )
    assert vectors.tokens == CODES
    assert {"attributes": 4, "tokens_with_attributes": 4}.items() <= vectors.report[
        "features"
    ].items()
    assert vectors.evaluate(folder / "floats.csv", **E)["covered"] == 1
    refreshed = train_inline(
        folder / "floats.csv", tmp_path / "b", init_from=tmp_path / "a", **options
    )
    assert sorted(refreshed.tokens) == CODES
    assert train_inline(folder / "floats.csv", tmp_path / "c", **options).tokens == [38, 39]
    with pytest.raises(RayvecError, match=r"took 38\.0 for 38"):
        train_inline(folder / "codes.csv", tmp_path / "d", init_from=tmp_path / "c", **options)
