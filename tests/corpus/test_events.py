"""Events with keys of several columns, nested fields and pauses; and JSON Lines' two parsers."""

import datetime
import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import lines_of, make_config, prepare
from rayvec import RayvecError
from rayvec.cli.main import main
from rayvec.cli.parser import given_by, parse


def read(folder, rows, name="a.jsonl", size=2**20, **options):
    if name.endswith(".jsonl"):
        (folder / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    elif name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), folder / name)
    else:
        (folder / name).write_text(rows)
    checked = vars(make_config({"min_count": 1, **options}).input)
    return sorted(lines_of(prepare(folder / name, tempfile.mkdtemp(dir=folder), size, **checked)))


def test_a_key_of_several_columns(tmp_path):
    text = "user,visit,item\n1,12,a\n11,2,b\n1,12,c\n1,2,d\n,2,e\n"
    command = ["train", "a", "--group-by", "user", "--group-by=visit"]
    options = given_by(parse(command)).flags
    assert read(tmp_path, text, "a.csv", **options) == [["a", "c"], ["b"], ["d"]]
    with pytest.raises(RayvecError, match="give it once for each"):
        read(tmp_path, text, "a.csv", group_by="user,visit")


@pytest.mark.parametrize("flag", ["--column", "--order-by", "--attributes", "--config"])
def test_a_second_name_is_refused(flag, capsys):
    assert main(["train", "input", flag, "a", flag, "b"]) == 2
    assert f"{flag} is given twice, as 'a' and 'b'" in capsys.readouterr().err


def test_a_second_setting_wins_with_a_warning():
    with pytest.warns(match="given twice") as said:
        parsed = parse(["train", "a", "--dim=8", "--dim=8", "--edges", "--no-edges", "--dim=9"])
    assert (parsed.dim, parsed.edges, len(said)) == ("9", False, 2)


VISITS = [
    {"who": {"id": 1}, "at": 2, "cart": {"lines": [{"sku": "c", "t": 2}, {"sku": "b", "t": 1}]}},
    {"who": {"id": 2}, "at": 1, "cart": {"lines": []}},
    {"who": {"id": 1}, "at": 1, "cart": {"lines": [{"sku": "a", "t": 3}, {"sku": None, "t": 4}]}},
    {"who": {"id": 2}, "at": 2, "cart": None},
]


@pytest.mark.parametrize(("name", "size"), [("a.jsonl", 2**20), ("a.jsonl", 60), ("a.parquet", 99)])
@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ({}, [["a"], ["c", "b"]]),
        ({"group_by": "who.id", "order_by": "at"}, [["a", "c", "b"]]),
        ({"group_by": "Who.ID", "order_by": "cart.lines.t"}, [["b", "c", "a"]]),
    ],
)
def test_a_dot_reaches_into_structs_and_lists(name, size, options, lines, tmp_path):
    assert read(tmp_path, VISITS, name, size, column="cart.lines.sku", **options) == lines


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("options", [{}, {"column": "cart"}, {"column": "cart.lines.id"}])
def test_a_message_lists_the_fields(name, options, tmp_path):
    with pytest.raises(RayvecError, match=r"'cart\.lines\.sku' \(string\)"):
        read(tmp_path, VISITS, name, **options)


def test_fields_off_the_path_may_hold_anything_and_a_name_may_hold_a_dot(tmp_path):
    rows = [{"e": [{"id": 1, "x": 1}, {"id": 2, "x": {"y": "z"}}], "e.x": ["a", "b"]}]
    assert read(tmp_path, rows, column="e.id") == [[1, 2]]
    assert read(tmp_path, rows, column="e.x") == [["a", "b"]]


def test_a_row_may_hold_several_items(tmp_path):
    text = "user,day,items:token_seq,more\n1,2,c d,\"['z', 'y']\"\n1,1,a b,['x']\n"
    options = {"group_by": "user", "order_by": "day"}
    assert read(tmp_path, text, "a.csv", column="items", **options) == [list("abcd")]
    assert read(tmp_path, text, "a.csv", column="more", **options) == [list("xzy")]
    with pytest.raises(RayvecError, match=r"Line 3 .* another length"):
        read(tmp_path, text, "a.csv", column="items", group_by="more")


START, MINUTES = 1_700_000_000, [0, 29, 59, 60, 200]


@pytest.mark.parametrize(
    ("spelled", "gap"),
    [
        (lambda s: datetime.datetime.fromtimestamp(s, datetime.UTC).isoformat(), "30m"),
        (lambda s: f"{datetime.datetime.fromtimestamp(s, datetime.UTC):%Y/%m/%d %T}", "30m"),
        (lambda s: s, "0.5h"),
        (lambda s: s + 0.5, datetime.timedelta(minutes=30)),
        (lambda s: f"{s},5", "29m 60s"),
        (lambda s: s * 10**3, "1800s"),
        (lambda s: s * 10**6, "30 minutes"),
        (lambda s: s * 10**9, "30m"),
        (lambda s: (s - START) // 60, 30),
    ],
)
def test_a_pause_ends_a_session(spelled, gap, tmp_path):
    rows = [
        f"7;{spelled(START + 60 * at)};{item}" for item, at in zip("abcde", MINUTES, strict=True)
    ]
    text = "\n".join(["user;time;item", *rows[::-1], f"8;{spelled(START + 1)};f"])
    found = read(
        tmp_path,
        text,
        "a.csv",
        60,
        group_by="user",
        order_by="time",
        column="item",
        session_gap=gap,
    )
    assert found == [["a", "b"], ["c", "d"], ["e"], ["f"]]


@pytest.mark.parametrize(
    ("time", "gap", "cure"),
    [
        (5, "30m", "--session-gap 1800"),
        (2024013109, "1h", "--time-format %Y%m%d%H\\."),
        ("2024-01-31", 30, "a unit"),
    ],
)
def test_a_gap_whose_unit_is_unknown_is_refused(time, gap, cure, tmp_path):
    with pytest.raises(RayvecError, match=cure):
        read(tmp_path, [{"u": 1, "t": time, "i": "a"}], group_by="u", order_by="t", session_gap=gap)


ODD_LINES = ["", " ", '{"s": null}', '{"i": 7, "s": 1, "x": [1, "a"]}', '{"s": 1, "i": "\\u00e9"}']


@given(
    st.lists(st.tuples(st.integers(0, 120), st.sampled_from(ODD_LINES)), max_size=3),
    st.integers(500, 5000),
)
def test_json_lines_give_what_pythons_parser_finds(odd, size):
    lines = [json.dumps({"s": n % 3, "i": f"2024-01-{n % 9 + 1:02}"}) for n in range(120)]
    for at, line in odd:
        lines.insert(at, line)
    rows = [json.loads(line) for line in lines if line.strip()]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.jsonl").write_text("\n".join(lines) + "\n")
        corpus = prepare(f"{folder}/a.jsonl", f"{folder}/out", size, group_by="s", column="i")
        found = sorted([str(token) for token in line] for line in lines_of(corpus))
    assert found == sorted([str(row["i"]) for row in rows if row["s"] == s] for s in range(3))
    assert corpus.account.null_rows == sum(row["s"] is None for row in rows)


@pytest.mark.parametrize(
    "broken", ['{"t": "a"} {"t": "b"}', '{"t":\n"a"}', '{"t": "a", "x": tru}', "{"]
)
def test_a_late_line_that_is_no_object_is_refused(broken, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"t": "a b"}\n' * 150 + broken + "\n")
    with pytest.raises(RayvecError, match="not JSON Lines: see the line at byte 1,950"):
        prepare(tmp_path / "a.jsonl", tmp_path / "out", column="t")
