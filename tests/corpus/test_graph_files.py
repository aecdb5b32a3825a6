"""Graph files as the field has them: whose ends are known or asked for, and whose cures cure."""

import re
import shlex
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import rayvec
from helpers import edges_of, lines_of, prepare, train_inline
from rayvec import RayvecError
from rayvec.cli.parser import given_by, parse

PATH = [("ash", "elm"), ("elm", "fir"), ("fir", "yew")]
NUMBERED = [("1", "2"), ("2", "3"), ("3", "4")]


def lines(header, row, edges=PATH):
    rows = (row.format(a=a, b=b, n=n, id=70 + n) for n, (a, b) in enumerate(edges))
    return "".join(f"{line}\n" for line in [*filter(None, [header]), *rows])


def read(folder, name, text, part_bytes=2**20, **options):
    (path := folder / name).write_text(text)
    return edges_of(path, Path(tempfile.mkdtemp(dir=folder)), part_bytes, **options)


KNOWN = {
    "triples": ("a.tsv", lines("Head\tRelation\tTail", "{a}\tnear\t{b}")),
    "statements": ("a.csv", lines("id,object,predicate,subject", "e{n},{b},near,{a}")),
    "neo4j": ("a.csv", lines(":TYPE,:END_ID,at:int,:START_ID", "R,{b},{id},{a}")),
    "neo4j's id spaces": ("a.csv", lines("x,:START_ID(Tree),:END_ID(Tree)", "y,{a},{b}")),
    "ids": ("a.csv", lines("edgeId,fromNodeId,toNodeId,note", "{id},{a},{b},x")),
    "KGTK": ("a.tsv", lines("id\tnode1\tlabel\tnode2", "e{n}\t{a}\tP1\t{b}")),
    "a span of time": ("a.csv", lines("a,b,start,end", "{a},{b},{id},9{id}")),
    "properties": ("a.csv", lines("who,whom,edge_type,created_date", "{a},{b},x,{id}")),
    "RecBole": ("a.kg", lines("head_id:token\trelation_id:token\ttail_id:token", "{a}\tr\t{b}")),
    "a header in text": ("a.txt", lines("gene1 gene2 s t u v", "{a} {b} 0 1 2 {n}")),
    "one over names alone": ("a.txt", lines("gene1 gene2", "{a} {b}")),
    "a header in a comment": ("a.txt", lines("# Source Target Kind", "{a} {b} x")),
    "NetworkX": ("a.txt", lines("", "{a} {b} {{'note': 'x y #z', 'n': {n}}}")),
    "dates": ("a.txt", lines("", "{a} {b} 2024-01-0{n} {n}.5")),
    "numbers after a tab": ("a.txt", lines("", "{a} {b}\t{n}.5")),
    "commas under any name": ("a.edges", lines("% trees", "{a},{b}")),
    "fields": ("a.jsonl", lines("", '{{"k": "x", "to": "{b}", "from": "{a}"}}')),
    "lists of neighbours": ("a.jsonl", lines("", '{{"node": "{a}", "next": ["{b}"]}}')),
    "printed ones": ("a.csv", lines("node,next", "{a},['{b}']")),
    "R's row names": ("a.txt", "from to\n1 ash elm\n2 elm fir\n3 fir yew\n"),
    "those in a table": ("a.tsv", 'x\ty\n"1"\tash\telm\n"2"\telm\tfir\n"3"\tfir\tyew\n'),
    "quotes between tabs": ("a.txt", lines("", '"{a}"\t"{b}"')),
    "a count first": ("a.txt", lines("3", "{a} {b} {n}")),
    "a table's header in a comment": (
        "a.tsv",
        lines("# Row No\tTree ID\tNext ID\tsource\ttarget", "{n}\tx\ty\t{a}\t{b}"),
    ),
    "times with telling names": ("a.csv", lines("from,to,origin,dest", "9:0{n},9:1{n},{a},{b}")),
    "stations": (
        "a.csv",
        lines("start_lat,end_lat,start station id,end station id", "1,2,{a},{b}"),
    ),
    "a repeated name": ("a.csv", lines("Tree.id|Tree.id|date", "{a}|{b}|2024-01-1{n}")),
    "NetworkX in a table": ("a.csv", lines("", "{a},{b},{{'n': {n}}}")),
    "NetworkX's adjacency": (
        "a.adjlist",
        "#make.py trees\n# GMT Mon\n# \nash elm\nelm fir\nfir yew\n",
    ),
    "adjacency": ("a.adjlist", "# nodes\nash elm\nelm: fir\nfir -> yew\nyew\n"),
}


@pytest.mark.parametrize("part_bytes", [16, 2**20])
@pytest.mark.parametrize("name", KNOWN)
def test_ends_that_are_known(name, part_bytes, tmp_path):
    assert read(tmp_path, *KNOWN[name], part_bytes)[0] == PATH


def test_numbers_beside_numbered_nodes_are_passed_over_if_they_can_be_no_nodes(tmp_path):
    for row in ("{a} {b} 1", "{a} {b} 0.{id}", "{a} {b} 1 17000000{id}"):
        assert read(tmp_path, "a.txt", lines("", row, NUMBERED))[0] == NUMBERED
    konect = lines("% sym positive", "{a} {b} {b}", NUMBERED)
    assert read(tmp_path, "out.x", konect)[0] == NUMBERED


def kinds(first, second):
    return [(f"{first}:{a}", f"{second}:{b}") for a, b in NUMBERED]


SPACED = [("ash tree", "elm"), ("elm", "Flat #5")]
# A file, the cure that its message must offer first, and the edges once that is followed.
ASKED = {
    "bare triples": ("a.txt", lines("", "{a} near {b}"), "--edge-columns 1,3", PATH),
    "numbered ones": ("a.tsv", lines("", "{a}\t9\t{b}", NUMBERED), "--edge-columns 1,3", NUMBERED),
    "an id first": ("a.csv", lines("", "{id},{a},{b}", NUMBERED), "--edge-columns 2,3", NUMBERED),
    "odd names": (
        "a.csv",
        lines("no,it's,the other", "{id},{a},{b}"),
        """--edge-columns 'it'"'"'s,the other'""",
        PATH,
    ),
    "a time first": ("a.txt", lines("", "0.{id} {a} {b}"), "--edge-columns 2,3", PATH),
    "pandas's header": ("a.csv", lines("0,1", "{a},{b}"), "--edge-columns 0,1", PATH),
    "users and films": (
        "a.csv",
        lines("student,course,score", "{a},{b},{n}", NUMBERED),
        "--bipartite",
        kinds("student", "course"),
    ),
    "KONECT": ("out.x", lines("% bip unweighted", "{a} {b}", NUMBERED), "--bipartite", kinds(1, 2)),
    "KONECT with commas": (
        "a.edges",
        lines("% bip x", "{a},{b}", NUMBERED),
        "--bipartite",
        kinds(1, 2),
    ),
    "kinds in a comment": (
        "a.tsv",
        lines("# userId\tmovieId", "{a}\t{b}", NUMBERED),
        "--bipartite",
        kinds("userId", "movieId"),
    ),
    "neighbours after a tab": (
        "a.txt",
        "1\t2 3\n2\t3\n",
        "--input-format adjacency",
        [("1", "2"), ("1", "3"), ("2", "3")],
    ),
    "a wide matrix": (
        "a.mtx",
        lines("%%MatrixMarket matrix coordinate pattern general\n3 4 3", "{a} {b}", NUMBERED),
        "--bipartite",
        kinds(1, 2),
    ),
    "neighbours": (
        "a.txt",
        "a b c\nb c\nc\n",
        "--input-format adjacency",
        [("a", "b"), ("a", "c"), ("b", "c")],
    ),
    "ones with commas": (
        "a.adjlist",
        "1\t2,3\n2\t3\n",
        "--separator ','",
        [("1", "2"), ("1", "3"), ("2", "3")],
    ),
    "quotes": ("a.txt", lines('"from" "to"', '"{a}" "{b}"', SPACED), "--separator ' '", SPACED),
    "JSON": ("a.txt", lines("", '{{"a": "{a}", "b": "{b}"}}'), "--input-format jsonl", PATH),
    "spaces in a .csv": ("a.csv", lines("", "{a} {b}"), "--input-format text", PATH),
    "tags and tabs": ("a.txt", "#a\tb c\n#a\tb\n", "--separator tab", [("#a", "b"), ("#a", "b c")]),
}


def options_in(cure):
    return given_by(parse(["train", "input", *shlex.split(cure)])).flags


@pytest.mark.parametrize("name", ASKED)
def test_a_doubt_is_a_question_whose_cure_cures(name, tmp_path):
    file, text, cure, edges = ASKED[name]
    with pytest.raises(RayvecError, match=re.escape(file)) as error:
        read(tmp_path, file, text)
    assert cure in str(error.value)
    assert read(tmp_path, file, text, **options_in(cure))[0] == edges


def test_names_with_spaces_lie_between_tabs(tmp_path):
    assert read(tmp_path, "a.txt", lines("", "{a}\t{b}", SPACED))[0] == SPACED
    even = [("ash tree", "1"), ("elm wood", "2")]
    assert read(tmp_path, "a.txt", lines("", "{a}\t{b}\t0.5", even), weight="3")[0] == even
    late = [(f"n{n}", "m") for n in range(250)] + SPACED
    assert read(tmp_path, "a.txt", lines("", "{a}\t{b}\t1.5", late), 900)[0] == sorted(late)


def test_walks_are_never_offered_as_lists_of_neighbours_nor_those_as_walks(tmp_path):
    for text, right, wrong in (
        ("1 2 1 3 1\n2 1 2\n", "--no-edges", "adjacency"),
        ("1 2 3 4\n2 1\n3 1\n", "adjacency", "--no-edges"),
    ):
        with pytest.raises(RayvecError, match=right) as error:
            read(tmp_path, "a.txt", text)
        assert wrong not in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        '<?xml version="1.0"?>\n<graphml>\n',
        "graph [\n node [ id 1 ]\n]\n",
        "digraph G {\n a -> b\n}\n",
        '*Vertices 2\n1 "a"\n2 "b"\n*Edges\n1 2\n',
        "c x y\np edge 2 1\ne 1 2\n",
    ],
)
def test_other_formats_are_refused_by_name(text, tmp_path):
    with pytest.raises(RayvecError, match=r"does not read.*write_edgelist"):
        read(tmp_path, "a.txt", text)


@pytest.mark.parametrize(
    ("header", "edges", "is_asked"),
    [
        ("user_id,friend_id", NUMBERED, False),
        ("caller,callee", NUMBERED, False),
        ("id,parent_id", NUMBERED, False),
        ("person,admires", PATH, False),
        ("user,item", [("u1", "i1"), ("u2", "i1")], False),
        ("user,artist", PATH, True),
        ("u,i", NUMBERED, True),
        ("user_code,item_code", NUMBERED, True),
        ("product_id,producer_id", NUMBERED, True),
        ("drug_id,target_id", NUMBERED, True),
        (":START_ID(User),:END_ID(Shop)", NUMBERED, True),
    ],
)
def test_two_kinds_are_asked_about_only_where_they_would_merge(header, edges, is_asked, tmp_path):
    text = lines(header, "{a},{b}", edges)
    if is_asked:
        with pytest.raises(RayvecError, match=r"--bipartite.*--no-bipartite"):
            read(tmp_path, "a.csv", text)
    assert read(tmp_path, "a.csv", text, bipartite=False if is_asked else None)[0] == edges


def test_ratings_without_a_header_are_asked_about_too(tmp_path):
    text = "".join(f"{n % 7}::{n}::{n % 5 + 1}::9783007{n:02}\n" for n in range(40))
    with pytest.raises(RayvecError, match=r"looks like users' ratings.*--bipartite"):
        read(tmp_path, "ratings.dat", text, separator="::")


def test_a_bipartite_run_takes_attributes_and_a_refresh(tmp_path):
    frame = pd.DataFrame({"user": np.arange(40) % 9, "item": np.arange(40) % 7})
    (tmp_path / "items.csv").write_text("size,item\n" + "".join(f"{n % 2},{n}\n" for n in range(8)))
    options = {"edges": True, "bipartite": True, "walks": 3, "attributes": tmp_path / "items.csv"}
    vectors = train_inline(frame, tmp_path / "a", **options)
    assert (len(vectors), vectors.tokens[-1]) == (9 + 8, "item:7")
    assert vectors.report["features"]["tokens_with_attributes"] == 7
    assert "user:9" in train_inline(frame + 1, tmp_path / "b", init_from=tmp_path / "a")
    with pytest.raises(RayvecError, match="Give its columns the same names"):
        train_inline([(1, 2)], tmp_path / "c", init_from=tmp_path / "a")


def test_edges_in_memory_are_asked_about_in_pythons_words(tmp_path):
    triples = [(a, "near", b) for a, b in PATH]
    with pytest.raises(RayvecError, match='as in edge_columns="1,3"'):
        rayvec.train(triples, edges=True, address="none")
    nested = pa.table({"edge": [{"x": a, "y": b} for a, b in PATH]})
    records = [{"n": 1, "target": b, "source": a} for a, b in PATH]
    indexed = pd.DataFrame(records).set_index("source")
    sources = [(triples, "1,3"), (nested, "edge.x,edge.y"), (records, None), (indexed, None)]
    for number, (source, columns) in enumerate(sources):
        assert edges_of(source, tmp_path / str(number), edge_columns=columns)[0] == PATH


def shares(tmp_path, source, **options):
    """How often a walk from `a` goes to `b`, and not to `c`."""
    options |= {"edges": True, "directed": True, "walks": 2000, "walk_length": 2}
    walks = lines_of(prepare(source, tmp_path / "out", **options))
    return np.mean([walk[1] == "b" for walk in walks if walk[0] == "a"])


@pytest.mark.parametrize(
    ("name", "text", "weight"),
    [
        ("a.txt", "a b {'weight': 1.5}\na c {'x': 9, 'weight': np.float64(4.5)}\n", "3"),
        ("a.tsv", "a\tb\t{'x': {'weight': 9}, 'weight': '0,5'}\na\tc\t{'weight': '1,5'}\n", "3"),
        ("a.txt", "a b {'weight': 9, 'cost': 1}\na c {'cost': 3}\n", "cost"),
        ("a.csv", "a;b;0,5\na;c;1,500\n", "3"),
        ("a.csv", "from;to;w\na;b;400,1\na;c;1.200,3\n", "w"),
        ("a.tsv", "a\tb\t400.1\na\tc\t1,200\n", "3"),
        ("a.tsv", "a\tb\t400\na\tc\t1 200\n", "3"),
    ],
)
def test_weights_as_they_are_written(name, text, weight, tmp_path):
    (tmp_path / name).write_text(text)
    assert shares(tmp_path, tmp_path / name, weight=weight) == pytest.approx(0.25, abs=0.03)


def test_networkxs_edges_in_memory(tmp_path):
    edges = [("a", "b", {"weight": 1}), ("a", "c", {"weight": 3, "x": "y"})]
    for name in ("3", "weight"):
        assert shares(tmp_path / name, edges, weight=name) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    ("weights", "message"),
    [(["2", "1,200"], "'1,200', whose comma may part"), (["1,5", "2.5"], "2.5|in one way")],
)
def test_weights_that_could_be_read_in_two_ways_are_refused(weights, message, tmp_path):
    with pytest.raises(RayvecError, match=message):
        read(tmp_path, "a.csv", "".join(f"a;b;{weight}\n" for weight in weights), weight="3")


@given(
    st.sets(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=2, max_size=8),
    st.booleans(),
    st.sampled_from(["real", "integer", "pattern"]),
    st.integers(10, 200),
)
def test_any_matrix_gives_its_entries(cells, is_symmetric, kind, part_bytes):
    cells = cells | {(0, 1)}
    cells |= {(b, a) for a, b in cells if is_symmetric}
    matrix = scipy.sparse.coo_array(([2] * len(cells), tuple(zip(*cells, strict=True))), (6, 6))
    with tempfile.TemporaryDirectory() as folder:
        symmetry = "symmetric" if is_symmetric else "general"
        scipy.io.mmwrite(f"{folder}/a.mtx", matrix, "a note", kind, symmetry=symmetry)
        weight = None if kind == "pattern" else "3"
        edges, account = edges_of(
            f"{folder}/a.mtx", f"{folder}/o", part_bytes, weight=weight, walks=150
        )
    assert edges == sorted((str(a + 1), str(b + 1)) for a, b in cells) and not account.warnings


def test_a_matrix_that_is_cut_short_or_dense_is_told(tmp_path):
    _, account = read(tmp_path, "a.csv", "%MatrixMarket matrix coordinate\n3 3 5\n1 2\n2 3\n")
    assert "3 fewer entries" in account.warnings[0]
    with pytest.raises(RayvecError, match="no sparse matrix"):
        read(tmp_path, "a.mtx", "%%MatrixMarket matrix array real general\n2 1\n1\n2\n")


def test_an_adjacency_list_counts_an_edge_once_and_keeps_a_lone_node(tmp_path):
    _, account = read(tmp_path, "a.adjlist", "a b c\nb a\nc a\nd\n", directed=False)
    assert (account.graph.nodes, account.graph.edges, account.graph.repeated_edges) == (4, 2, 0)


def test_a_header_stays_one_though_a_node_begins_with_its_letters(tmp_path):
    edges = [("tom", "item1"), ("user1", "fromage")]
    for header in ("from to", "user item", "V1 V2"):
        assert read(tmp_path, "a.txt", lines(header, "{a} {b}", edges))[0] == edges


def test_a_kind_has_one_name_in_all_files(tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.csv").write_text("user,item\n1,2\n")
    for number, text in enumerate(("User,item\n1,3\n", "1,3\n")):
        (folder / "b.csv").write_text(text)
        with pytest.raises(RayvecError, match="Give all files the same header"):
            edges_of(folder, tmp_path / str(number), bipartite=True)


def test_attributes_go_to_the_kind_whose_ids_they_have(tmp_path):
    ratings, options = [(n % 12, n % 7) for n in range(84)], {"edges": True, "bipartite": True}
    options |= {"walks": 2, "attributes": (table := tmp_path / "films.dat")}
    table.write_text("".join(f"{n}::Drama\n" for n in [*range(7), 50]))
    assert train_inline(ratings, tmp_path / "a", **options).tokens[-1] == "2:50"
    table.write_text("".join(f"{n}::Drama\n" for n in range(9)))
    with pytest.raises(RayvecError, match="fit several kinds of node"):
        train_inline(ratings, tmp_path / "b", **options)


@pytest.mark.parametrize(
    ("row", "at", "warning"), [("Total,9,14", 5, "totals"), ("-,-,kg", 1, "units")]
)
def test_a_row_of_totals_or_units_is_told(row, at, warning, tmp_path):
    rows = ["source,target,mass", *(f"{n},{n + 1},2" for n in range(4))]
    text = "\n".join([*rows[:at], row, *rows[at:]])
    assert warning in read(tmp_path, "a.csv", text)[1].warnings[0]
