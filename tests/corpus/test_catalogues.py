"""Tables of attributes as people have them, and one spelling for a token wherever it stands."""

import json
import unicodedata

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayvec
from helpers import attributes_in, counts_of, prepare, train_inline, write_lines
from rayvec import RayvecError
from rayvec.options.sections import InputOptions

ITEMS = ["1", "2", "3", "4"]


def found(folder, name, text, vocabulary=ITEMS, **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return attributes_in(folder / name, vocabulary, **options)


def rows(header, *columns):
    return "\n".join([header, *map(",".join, zip(*columns, strict=True))])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (rows("user,film", "2299", "1234"), {}),
        (rows("time,sku", "9876", "1234"), {}),
        (rows("sku,similar", "1234", "4321"), {}),
        (rows("index,film", "4321", "1234"), {}),
        (rows("n,sku", "4321", "1234"), {"column": "cart.SKU"}),
        (rows("user,film", "4321", "1234"), {"attribute_key": "Film"}),
        (rows("user,film", "4321", "1234"), {"attribute_key": 2}),
    ],
)
def test_the_key_is_the_column_that_matches(text, options, tmp_path):
    header, first, *_ = (line.split(",") for line in text.splitlines())
    other = int(header[0] == "sku")
    assert found(tmp_path, "a.csv", text, **options)["1"] == [f"{header[other]}={first[other]}"]


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        (rows("userId,film id", "1234", "4321"), "'userId' has 4, 'film id' has 4.*key 'film id'"),
        (rows("id,item_id", "1234", "4321"), "as in --attribute-key item_id"),
        (rows("sku,stars", "abcd", "1191"), "Of the input's 4, 'stars' has 1"),
    ],
)
def test_a_key_in_doubt_is_asked_for(text, cure, tmp_path):
    with pytest.raises(RayvecError, match=cure):
        found(tmp_path, "a.csv", text)
    with pytest.raises(RayvecError, match=r"no column 'x'.*--attribute-key one of"):
        found(tmp_path, "a.csv", text, attribute_key="x")


WANTED = {"1": ["2=é", "3=a", "3=b"], "2": ["2=x, y", "3=a"]}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("1::é::a|b\n2::x, y::a\n", {}),
        ("1::é::a|b\n2::x, y::a\n".encode("latin-1"), {"encoding": "latin-1"}),
        ("1\té\ta|b\n2\tx, y\ta\n", {"separator": "::", "encoding": "latin-1"}),
        ("1^é^a|b\n2^x, y^a\n", {"separator": "^", "input_format": "text"}),
        ('{"2": "é", "3": ["a", ["b"]], "id": 1}\n{"id": "2", "2": "x, y", "3": "a"}', {}),
        ("{'id': 1.0, '2': 'é', '3': ('a', 'b'), 'z': None}\n{'id': 2, '2': 'x, y', '3': 'a'}", {}),
    ],
)
def test_a_table_has_its_own_dialect(text, options, tmp_path):
    assert found(tmp_path, "items.dat", text, **options) == WANTED


def test_the_tables_separator_leaves_the_input_as_it_is(tmp_path):
    (tmp_path / "events.csv").write_text("user,item\n1,a\n1,b\n")
    (tmp_path / "edges.txt").write_text("# a^b\na b\n")
    for number, (file, options) in enumerate(
        [
            (write_lines(tmp_path / "a.txt", ["ab"]), {}),
            (tmp_path / "events.csv", {"group_by": "user", "column": "item"}),
            (tmp_path / "edges.txt", {"edges": True}),
        ]
    ):
        corpus = prepare(file, tmp_path / str(number), separator="^", **options)
        assert set(counts_of(corpus)) == {"a", "b"}


def test_mixed_types_sequences_and_maps(tmp_path):
    cells = [9.5, "from 4", True, {"max": 7.0, "min": 1e-7}]
    text = "\n".join(json.dumps({"id": id, "Price": cell}) for id, cell in enumerate(cells, 1))
    names = [["price=9.5"], ["price=from 4"], ["price=true"], ["price.max=7", "price.min=1e-7"]]
    assert list(found(tmp_path, "a.jsonl", text).values()) == names
    text = "id:token\tname:token\tkind:token_seq\n1\ta b\tc d\n"
    assert found(tmp_path, "a.item", text) == {
        "1": ["kind:token_seq=c", "kind:token_seq=d", "name:token=a b"]
    }
    maps = pa.array([[("size", "L")], None], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"id": [1, 2], "of": maps}), tmp_path / "a.parquet")
    assert attributes_in(tmp_path / "a.parquet", ITEMS) == {"1": ["of.size=L"], "2": []}


def test_nested_maps_printed_records_and_spaces(tmp_path):
    maps = pa.array(
        [[("a", ["x", "y"]), ("b", ["z"])]], pa.map_(pa.string(), pa.list_(pa.string()))
    )
    pq.write_table(pa.table({"id": [1], "of": maps}), tmp_path / "a.parquet")
    assert attributes_in(tmp_path / "a.parquet", ITEMS) == {"1": ["of.a=x", "of.a=y", "of.b=z"]}
    assert found(tmp_path, "a.csv", "id,of\n1,[{'a': 'x'}]\n") == {"1": ["of.a=x"]}
    assert found(tmp_path, "a.txt", "node of\n1 of\n2 x\n") == {"1": ["of=of"], "2": ["of=x"]}


def test_a_first_row_of_data_that_passes_for_a_header_is_told(tmp_path, capsys):
    (table := tmp_path / "a.csv").write_text("fig,red\nyam,pale\n")
    train_inline([["fig", "yam"]] * 9, tmp_path / "a", attributes=table)
    assert "took the row of 'fig' for a header" in capsys.readouterr().err


def test_a_run_keeps_its_key_and_lends_it(tmp_path):
    (table := tmp_path / "a.csv").write_text(rows("n,sku", "9912", "1234"))
    input, options = write_lines(tmp_path / "a.txt", [ITEMS] * 9), {"attributes": table}
    first = train_inline(input, tmp_path / "a", **options).report
    assert train_inline(input, tmp_path / "a", **options).report == first
    table.write_text(rows("n,sku", "4312", "1234"))
    with pytest.raises(RayvecError, match="the table of --attributes has changed"):
        train_inline(input, tmp_path / "a", **options)
    train_inline(input, tmp_path / "b", init_from=tmp_path / "a")
    assert (
        json.loads((tmp_path / "b/run.json").read_text())["recipe"]["source"]["attribute_key"]
        == "sku"
    )


COMPOSED, APART = "caf\u00e9", "cafe\u0301"


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ([[COMPOSED, "b"], [APART, "b"]], {}),
        (
            pd.DataFrame({APART: [COMPOSED, APART, APART], "i": [COMPOSED, APART, "b"]}),
            {"group_by": COMPOSED},
        ),
        ([(COMPOSED, "b"), ("b", APART)], {"edges": True}),
        (pa.table({"t": [f"{COMPOSED} b {APART}"]}), {}),
    ],
)
def test_a_token_has_one_spelling(source, options, tmp_path):
    (table := tmp_path / "a.csv").write_text(f"id,kind\n{APART},{APART}\nb,{COMPOSED}\n")
    vectors = train_inline(source, tmp_path / "a", attributes=table, **options)
    assert sorted(vectors) == ["b", COMPOSED] and APART in vectors
    assert vectors.tokenize([APART]) == [COMPOSED]
    counts = {"attributes": 1, "tokens_with_attributes": 2, "tokens_listed_only": 0}
    assert counts.items() <= vectors.report["features"].items()


def test_a_run_stored_before_keeps_its_spellings(tmp_path, monkeypatch):
    lines = [[APART, COMPOSED, unicodedata.normalize("NFD", "thé")]] * 5
    with monkeypatch.context() as earlier_release:
        of = InputOptions.of
        earlier_release.setattr(InputOptions, "of", lambda it: of({**it, "tokenizer_version": 2}))
        train_inline(lines, tmp_path / "a")
    for vectors in (
        rayvec.load(tmp_path / "a"),
        train_inline(lines, tmp_path / "b", init_from=tmp_path / "a"),
    ):
        assert set(vectors) == set(lines[0]) and "thé" in vectors
        assert (
            vectors[APART].tolist()
            == vectors.embed([[APART]])[0].tolist()
            != vectors[COMPOSED].tolist()
        )
