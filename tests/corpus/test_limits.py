"""Input whose cost could outgrow its size. benchmarks/odd_inputs.py times such input."""

import json
import tracemalloc
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import attributes_in, lines_of, make_config, prepare
from rayvec import RayvecError
from rayvec.input.tables.cells import parse_lists
from rayvec.input.tables.formats import delimited, parquet
from rayvec.input.tables.labels import ColumnLabel

DEEP = "[" * 65 + "1" + "]" * 65


@pytest.mark.parametrize(
    ("name", "text"), [("a.jsonl", f'{{"t": {DEEP}}}\n'), ("a.csv", f"t\n{DEEP}\n")]
)
def test_deep_nesting_is_refused(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(RayvecError, match=rf"{name} nests .* over 64 deep"):
        prepare(tmp_path / name, tmp_path / "out")


def test_brackets_in_text_are_text(tmp_path):
    texts = ["[Music] hello, all [Applause]", f"[{'a, ' * 30_000}b", "{" * 99]
    (tmp_path / "a.csv").write_text("text\n" + "".join(f'"{text}"\n' for text in texts[:2]))
    (tmp_path / "b.jsonl").write_text(json.dumps({"text": texts[2]}))
    corpus = prepare([tmp_path / "a.csv", tmp_path / "b.jsonl"], tmp_path / "out")
    assert [token for line in lines_of(corpus) for token in line] == " ".join(texts).split()


@given(
    st.lists(st.lists(st.text("a,'\"[] \\", max_size=3), max_size=3), min_size=1, max_size=3)
    | st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=3), min_size=1, max_size=3),
    st.sampled_from([str, json.dumps]),
)
def test_printed_lists_give_their_items(lists, printed):
    cells = pa.array(["", *map(printed, lists)])[1:]
    assert parse_lists(cells, ColumnLabel("a", "b")).to_pylist() == lists


def test_sparse_attributes_cost_what_they_hold(tmp_path):
    rows = (json.dumps({"id": n, f"k{n}": 1, "of": {f"k{n}": 2}}) for n in range(3000))
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    tracemalloc.start()
    try:
        found, peak = (
            attributes_in(tmp_path / "a.jsonl", attribute_key="id"),
            tracemalloc.get_traced_memory()[1],
        )
    finally:
        tracemalloc.stop()
    assert found["7"] == ["k7=1", "of.k7=2"] and peak < 30e6


def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BETWEEN_ROWS", replace(delimited.BETWEEN_ROWS, reach=2**17))
    (tmp_path / "a.csv").write_text("id,text\n1," + "a " * 2**18)
    with pytest.raises(RayvecError, match=r"a\.csv has a line of more than 131,072 bytes"):
        prepare(tmp_path / "a.csv", tmp_path / "out", 2**16)


@pytest.mark.parametrize(
    ("cells", "uses_dictionary"),
    [(["a b " * 2**11] * 2**10, True), (["a b " * 2**20], False), ([[1, 1] * 2**19], True)],
)
def test_parquet_that_unpacks_past_the_limit_is_refused(
    cells, uses_dictionary, tmp_path, monkeypatch
):
    monkeypatch.setattr(parquet, "MAX_ROW_BYTES", 2**16)
    style = {"compression": "brotli", "use_dictionary": uses_dictionary}
    pq.write_table(pa.table({"t": cells}), tmp_path / "a.parquet", **style)
    with pytest.raises(RayvecError, match=r"a\.parquet unpacks to over"):
        prepare(tmp_path / "a.parquet", tmp_path / "out")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"a: &a [1]\nb: [{'*a,' * 9}]", "over 8 aliases"),
        ("dim: " + "[" * 5000, "over 8 levels"),
        ("#" * 2**19, "over 262,144 bytes"),
        ("window: 2147483647", "less than or equal to 1000000, or must be 'all'"),
    ],
    ids=["aliases", "nesting", "size", "window"],
)
def test_a_config_past_a_limit_is_refused(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(RayvecError, match=message):
        make_config({}, tmp_path / "a.yaml")
