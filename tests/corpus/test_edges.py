"""Edge lists as people save them."""

import gzip
import json
import tempfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import edges_of, lines_of, prepare
from rayvec import RayvecError

WANTED = [("10", "20"), ("20", "30"), ("30", "007")]


FILES = {
    "plain.txt": "10 20\n20\t30\n  30   007",
    "snap.txt": "\ufeff# Directed\r\n# From\tTo\r\n10\t20\r\n\r\n20\t30\r\n30\t007\r\n",
    "konect.txt": "% asym unweighted\n10 20 # the first\n20 30 #x\n30 007\n",
    "networkx.txt": "10 20 {}\n20 30 {}\n30 007 {}\n",
    "named.csv": "source,target\n10,20\n20,30\n30,007\n",
    "excel.csv": "\ufeffsep=;\r\nfollower;followed;\r\n10;20;\r\n20;30;\r\n30;007;\r\n;;\r\n",
    "pandas.csv": ",a,b\n0,10,20\n1,20,30\n2,30,007\n",
    "gephi.csv": "Id,Target,Source,Type\n1,20,10,x\n2,30,20,x\n3,007,30,x\n",
    "bare.csv": "10,20\n20,30\n30,007\n",
    "snap.tsv": "# a comment\n10\t20\n20\t30\n30\t007\n",
    "objects.jsonl": '{"a":"10","b":"20"}\n{"b":"30","a":"20"}\n{"a":"30","b":"007"}\n',
    "lists.jsonl": '["10","20"]\n["20","30"]\n["30","007"]\n',
}


@pytest.mark.parametrize("name", FILES)
def test_files_give_the_same_edges_and_no_warning(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    edges, account = edges_of(tmp_path / name, tmp_path / "out")
    assert (edges, account.graph.edges, account.warnings) == (WANTED, 3, [])


def test_tables_and_pairs_in_memory(tmp_path):
    frame = pd.DataFrame({"w": [1, 0, 2], "a": [1, 2, 3], "b": ["2", "x", "4"]}, index=[7, 8, 10])
    frame.to_parquet(tmp_path / "a.parquet")
    triples = ((1, 2, 1), (2, 9, 0.0), [3, 4, 2])
    sources = [(frame, "w"), (tmp_path / "a.parquet", "1"), (iter(triples), "3")]
    for number, (source, weight) in enumerate([*sources, (np.array([[1, 2], [3, 4]]), None)]):
        assert edges_of(source, tmp_path / str(number), weight=weight)[0] == [
            ("1", "2"),
            ("3", "4"),
        ]


@pytest.mark.parametrize(
    ("name", "text", "options", "edges", "warning"),
    [
        ("a.txt", "source target\nx y\n", {}, 1, "took 'source target' for a header"),
        ("a.txt", "u v w\n1 2 3\n", {"weight": "w"}, 1, "took 'u v w' for a header"),
        ("a.txt", "1 2 0.5\n2 3 1\n", {}, 2, "If it holds weights, pass --weight 3"),
        ("a.csv", "a,b,Weight\n1,2,3\n", {}, 1, "pass --weight Weight"),
        ("a.csv", "ann,bob\ncy,dee\n", {}, 1, "If that is an edge, pass --no-header"),
        ("a.csv", "a,b\n1,2\n3,\n", {}, 1, "rows that lack a node"),
        ("a.csv", "ann,bob\nbob,cy\n", {}, 2, None),
        ("a.csv", "ann,bob\ncy,dee\n", {"no_header": True}, 2, None),
        ("a.tsv", "New York\tLos Angeles\t2\n", {"weight": "3"}, 1, None),
        ("a.txt", "user1 item1\nuser2 item2\n", {}, 2, None),
    ],
)
def test_what_is_passed_over_is_said(tmp_path, name, text, options, edges, warning):
    (tmp_path / name).write_text(text)
    _, account = edges_of(tmp_path / name, tmp_path / "out", **options)
    assert account.graph.edges == edges
    assert [warning in it for it in account.warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.txt", "1 2\n\n3\n", {}, "line 3 is not an edge: '3'"),
        ("a.txt", "1,2\n", {"input_format": "text"}, "line 1 is not an edge.*--input-format csv"),
        ("a.txt", "1, 2\n2, 3\n", {"input_format": "text"}, "line 1 is not an edge.*format csv"),
        ("a.txt", "1 2 3 4\n2 1\n", {}, "line 2 is not an edge.*same number of fields"),
        ("a.txt", "1 2\n2 1 3\n", {}, "line 2 is not an edge"),
        ("a.txt", "1 2 3 4 5 6 7\n", {}, "Nothing tells which two columns.*--no-edges"),
        ("a.txt", "1 2 3\n", {"weight": "w"}, "no column 'w'. Give --weight one of: .*'3'"),
        ("a.txt", "# nothing\n", {}, "holds no edges"),
        ("a.csv", "0,1\n1,2\n", {}, "may be an edge or pandas's header"),
        ("a.csv", "a b\n1 2\n", {}, "needs two columns.*--input-format text"),
        ("a.csv", "a,b\n1,2\n", {"weight": "w"}, "no column 'w'. Give --weight one of: 'a'.*, 'b'"),
        ("a.jsonl", "[1,2,3,4]\n", {}, "is not an edge"),
    ],
)
def test_what_is_no_edge_list_is_refused(tmp_path, name, text, options, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(RayvecError, match=message):
        edges_of(tmp_path / name, tmp_path / "out", **options)


@pytest.mark.parametrize("weight", ["-1", "", "nan", "inf", "heavy"])
@pytest.mark.parametrize("kind", ["txt", "txt.gz", "csv", "jsonl", "parquet", "table"])
def test_a_bad_weight_is_an_error_that_names_its_row(tmp_path, kind, weight):
    rows = [[f"n{n}", f"n{n + 1}", weight if n == 700 else "1.5"] for n in range(1, 1001)]
    source, place = tmp_path / f"edges.{kind}", "line 701"
    table = pa.table(list(zip(*rows, strict=True)), ["a", "b", "w"])
    texts = {
        "txt": ["# edges", *map(" ".join, rows)],
        "csv": ["a,b,w", *map(",".join, rows)],
        "jsonl": ["", *map(json.dumps, rows)],
    }
    if lines := texts.get(kind.removesuffix(".gz")):
        data = "\r\n".join(lines).encode()
        source.write_bytes(gzip.compress(data) if kind.endswith(".gz") else data)
    else:
        pq.write_table(table, source, row_group_size=128)
        source, place = source if kind == "parquet" else pq.read_table(source), "row 700"
    has = f"the weight '{weight}'" if weight else "no weight"
    with pytest.raises(RayvecError, match=f"In {place} of .* from 'n700' to 'n701' has {has}"):
        edges_of(source, tmp_path / "out", 1000, weight="3")


NODES = st.text("abé漢1_", min_size=1, max_size=3).map("n{}".format)


@given(
    st.lists(
        st.tuples(NODES, NODES, st.sampled_from(["", "\n", "\n# a b c"])), min_size=1, max_size=8
    ),
    st.sampled_from([" ", "\t", "  "]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(3, 50),
)
def test_any_split_of_a_file_gives_its_edges(rows, space, end, part_bytes):
    rows = [("first", "n1", ""), *rows]
    text = "".join(f"{a}{space}{b}{more}\n" for a, b, more in rows)
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/a", "wb") as file:
            file.write(text.replace("\n", end).encode())
        edges, account = edges_of(f"{folder}/a", f"{folder}/out", part_bytes, walks=200)
    assert edges == sorted({row[:2] for row in rows})
    assert (account.graph.edges, account.empty_lines) == (len(rows), text.count("\n") - len(rows))


def test_events_without_a_header_have_columns_by_number(tmp_path):
    (tmp_path / "a.csv").write_text("s,2,b\ns,1,a\n")
    options = {"no_header": True, "group_by": "1", "order_by": "2", "column": "3"}
    assert lines_of(prepare(tmp_path / "a.csv", tmp_path / "out", **options)) == [["a", "b"]]


MARKED = [("#ai", "#ml"), ("#ml", "%x"), ("% fat", "#"), ("#", "a")]


@pytest.mark.parametrize("part_bytes", [20, 2**20])
@pytest.mark.parametrize("header", ["", "source,target\n"])
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_a_tables_node_may_begin_as_a_comment_does(tmp_path, name, separator, header, part_bytes):
    rows = "".join(f"{a},{b}\n# a remark\n" for a, b in MARKED)
    text = f"# nodes: 6, edges: 4\n%%graph\n{header}{rows}"
    (tmp_path / name).write_text(text.replace(",", separator))
    edges, account = edges_of(tmp_path / name, tmp_path / "out", part_bytes)
    assert (edges, account.warnings) == (sorted(MARKED), [])


@pytest.mark.parametrize("text", ["#ai #ml\nx y\n", "x y\n#2020 x\n", "#ai x\nx y\n"])
def test_in_plain_text_such_a_line_is_asked_about(tmp_path, text):
    (path := tmp_path / "a.txt").write_text(f"# hashtags\n{text}")
    with pytest.raises(RayvecError, match=r"may be a comment or an edge.*--separator ' '"):
        edges_of(path, tmp_path / "a")
    edges, _ = edges_of(path, tmp_path / "b", separator=" ", no_header=True)
    assert edges == sorted(tuple(line.split()) for line in text.splitlines())


def test_a_header_and_an_edge_may_be_commented_out(tmp_path):
    (tmp_path / "a.txt").write_text("#FromNode ToNode\n10 20\n#1 2\n20 30\n30 007\n")
    assert edges_of(tmp_path / "a.txt", tmp_path / "out")[0] == WANTED


@pytest.mark.parametrize("separator", [",", "^", "::"])
def test_a_first_row_may_look_like_a_comment_and_any_separator_parts_a_row(tmp_path, separator):
    edges = [("# 1 fan", "b"), ("#a", "b"), ("b", "c")]
    (tmp_path / "a").write_text("".join(f"{a}{separator}{b}\n" for a, b in edges))
    assert (
        edges_of(tmp_path / "a", tmp_path / "out", separator=separator, no_header=True)[0] == edges
    )


def test_a_remark_among_a_tables_rows_that_could_be_an_edge_is_asked_about(tmp_path):
    (tmp_path / "a.csv").write_text("source,target\na,b\n# added Monday, by Bob\nb,c\n")
    with pytest.raises(RayvecError, match="may be a comment or a row"):
        edges_of(tmp_path / "a.csv", tmp_path / "out")


@pytest.mark.parametrize("separator", ";\t|")
@pytest.mark.parametrize(
    ("header", "third"),
    [("source;target;weight\n", "1,5"), ("", "1,5"), ("source;target;by\n", "Lee, A")],
)
def test_a_comma_in_every_row_does_not_make_it_the_separator(tmp_path, header, third, separator):
    text = header + f"a;b;{third}\nb;c;{third}\nc;a;{third}\n"
    (tmp_path / "a.csv").write_text(text.replace(";", separator))
    corpus = prepare(tmp_path / "a.csv", tmp_path / "corpus", edges=True)
    assert sorted(corpus.tokens().to_pylist()) == ["a", "b", "c"]
