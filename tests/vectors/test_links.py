"""Graphs as they are served: a user's new items, and scores on held-out edges."""

import gzip
import json
import pickle

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import rayvec
from helpers import train_inline, user_item_edges, write_lines
from rayvec import RayvecError
from rayvec.cli.main import main
from rayvec.input.meaning.graphs.names import has_items_first

EDGES = user_item_edges(150, 100, 8)
WALKS = {"edges": True, "walks": 8, "walk_length": 20, "lr": 0.05}


def items_of(user, edges=EDGES):
    return {item for other, item in edges if other == user}


def offered(vectors, user):
    return {token for token, _ in vectors.recommend(user, len(vectors))}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    train_inline(EDGES, folder := tmp_path_factory.mktemp("shop"), **WALKS)
    return folder


def test_a_user_is_offered_every_item_that_is_new_and_nothing_else(shop, tmp_path):
    vectors, items = rayvec.load(shop), {item for _, item in EDGES}
    vectors.export(tmp_path / "a.safetensors", whole=True)
    for model in (
        vectors,
        pickle.loads(pickle.dumps(vectors)),
        rayvec.load(tmp_path / "a.safetensors"),
    ):
        assert offered(model, "u7") == items - items_of("u7")
        assert offered(model, "i7") == items - {"i7"}
    assert {token for token, _ in vectors.recommend("u7", 999, repeats=True)} == items
    best = vectors.recommend_batch([f"u{user}" for user in range(150)], 1)
    assert np.mean([int(row[0][0][1:]) % 10 == user % 10 for user, row in enumerate(best)]) > 0.7


@pytest.mark.parametrize("columns", [["user", "item"], ["item", "user"]])
@pytest.mark.parametrize("way", ["plain", "hs", "prepared", "rare"])
def test_the_items_are_known_however_the_run_was_made(columns, way, tmp_path):
    table = pd.DataFrame([(int(u[1:]), int(i[1:])) for u, i in EDGES], columns=["user", "item"])
    source, options = table[columns], WALKS | {"bipartite": True}
    if way in ("prepared", "rare"):
        reading = {
            name: options.pop(name) for name in ("edges", "bipartite", "walks", "walk_length")
        }
        source = rayvec.prepare(source, tmp_path / "walks", **reading)
    options |= {"hs": {"loss": "hs"}, "rare": {"max_vocab": 220}}.get(way, {})
    vectors = train_inline(source, tmp_path / "run", **options)
    user = next(token for token in vectors if token.startswith("user:"))
    had = {f"item:{item[1:]}" for item in items_of(f"u{user[5:]}")}
    assert offered(vectors, user) == {it for it in vectors if it.startswith("item:")} - had


@pytest.mark.parametrize(
    ("ends", "is_turned"),
    [
        *[(ends, True) for ends in ("venue,user", "job_id,UserId", "product,store", "sku,buyer")],
        *[(ends, False) for ends in ("video_viewer,video_id", "album,track", "a,b", "user,user2")],
    ],
)
def test_both_names_tell_which_end_is_the_items(ends, is_turned):
    assert has_items_first(ends.split(",")) == is_turned


@pytest.mark.parametrize("start", ["run", "vectors.parquet"])
def test_a_bipartite_refresh_knows_the_sides_by_their_names(start, tmp_path, capsys):
    table = pd.DataFrame(EDGES, columns=["fan", "band"])
    old = train_inline(table, tmp_path / "run", bipartite=True, quiet=False, **WALKS)
    assert "users such as 'fan:u" in capsys.readouterr().err
    old.export(tmp_path / "vectors.parquet")
    new = pd.DataFrame({"band": ["i3", "i999"], "fan": ["u999", "u999"]})
    new = new if start == "run" else new[["fan", "band"]]
    vectors = train_inline(new, tmp_path / "a", init_from=tmp_path / start, bipartite=True, **WALKS)
    assert offered(vectors, "fan:u999") == {f"band:{item}" for _, item in EDGES} - {"band:i3"}


@pytest.mark.parametrize("step", [1, -1])
def test_a_refresh_remembers_the_old_edges_with_the_new(step, shop, tmp_path, capsys):
    new = [("u7", "i3"), ("u7", "i999"), ("u999", "i3")]
    vectors = train_inline([edge[::step] for edge in new], tmp_path / "a", init_from=shop)
    items = {item for _, item in EDGES + new}
    for user in ("u7", "u8", "u999"):
        assert offered(vectors, user) == items - items_of(user, EDGES + new)
    mixed = train_inline([("i3", "i4")], tmp_path / "b", init_from=shop)
    assert "u8" in offered(mixed, "u7") and capsys.readouterr().err.count("two-sided no more") == 1


def test_histories_of_a_graph_answer_for_each_user(shop, tmp_path):
    vectors, output = rayvec.load(shop), tmp_path / "a.parquet"
    (bought, _), *rest = vectors.recommend("u7", 4)
    file = write_lines(tmp_path / "a.txt", [("u7", bought), ("new", "i3"), ("new", "i13")])
    assert (
        main(["recommend", str(shop), f"--histories={file}", f"--output={output}", "--topn=3"]) == 0
    )
    found = {row["node"]: row["recommendations"] for row in pq.read_table(output).to_pylist()}
    wanted = {"u7": rest, "new": vectors.recommend(["i3", "i13"], 3)}
    assert found == {node: [token for token, _ in row] for node, row in wanted.items()}


def test_under_bipartite_items_need_no_prefix_and_columns_no_order(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame([(int(u[1:]), int(i[1:])) for u, i in EDGES], columns=["reader", "isbn"])
    table[50:].to_csv("a.csv", index=False)
    vectors = train_inline("a.csv", "run", bipartite=True, **WALKS)
    best = [token for token, _ in vectors.recommend("reader:9", 4)]
    ids = [int(token[5:]) for token in best[:2]]
    assert [token for token, _ in vectors.recommend("reader:9", 2, deny=ids)] == best[2:]
    for denied in (ids, best[:2]):
        write_lines(tmp_path / "deny.csv", zip(denied))
        capsys.readouterr()
        assert main(["recommend", "run", "reader:9", "--deny=deny.csv", "--topn=2", "--json"]) == 0
        assert [row["token"] for row in json.loads(capsys.readouterr().out)] == best[2:]
    scores, command = [], ["recommend", "run", "--histories=b.csv", "--output=b.parquet"]
    for columns in (["reader", "isbn"], ["isbn", "reader"]):
        table[columns][:50].to_csv("b.csv", index=False)
        assert main(command) == 0
        assert set(pq.read_table("b.parquet")["node"].to_pylist()) == {
            f"reader:{n}" for n in range(7)
        }
        scores.append(vectors.evaluate("b.csv", kind="links", train="a.csv"))
    assert scores[0] == scores[1] and scores[0]["covered"]
    table.rename(columns={"isbn": "book"}).to_csv("b.csv", index=False)
    assert main(command) == 2 and "none of the column 'book'" in capsys.readouterr().err
    assert main(["recommend", "run", "9"]) == 2 and "'reader:9'" in capsys.readouterr().err


def answers(run, file, *flags):
    output = file.parent / "answers.parquet"
    assert main(["recommend", str(run), f"--histories={file}", f"--output={output}", *flags]) == 0
    return pq.read_table(output).to_pydict()


def test_a_bare_id_is_of_its_columns_kind(tmp_path, capsys):
    table = pd.DataFrame([(int(u[1:]), int(i[1:])) for u, i in EDGES], columns=["user", "item"])
    vectors = train_inline(table, run := tmp_path / "run", bipartite=True, **WALKS)
    (file := tmp_path / "a.csv").write_text("user,item,other\n1,1,1\n2,2,2\n")
    for kind in ("user", "item"):
        wanted = vectors.recommend_batch([f"{kind}:1", f"{kind}:2"])
        found = answers(run, file, f"--column={kind}")["recommendations"]
        assert found == [[token for token, _ in row] for row in wanted]
    words = [f"--histories={file}", f"--output={tmp_path}/b.parquet", "--column=other"]
    assert main(["recommend", str(run), *words]) == 2
    assert "Write it as 'user:1' or 'item:1'" in capsys.readouterr().err


def test_a_node_is_one_key_in_any_case_and_is_never_its_own_answer(tmp_path):
    ring = pd.DataFrame({"a": range(30), "b": [*range(1, 30), 0]}).map("n{}".format).assign(w=2)
    train_inline(ring, run := tmp_path / "run", weight="w", lowercase=True, **WALKS)
    (file := tmp_path / "a.csv").write_text("a,b\nN1,n2\nn1,N0\n")  # and it needs no weights
    for flags, had in (([], {"n0", "n2"}), (["--repeats"], set())):
        found = answers(run, file, "--topn=99", *flags)
        assert sorted(found["node"]) == ["n0", "n1", "n2"]
        assert set(found["recommendations"][found["node"].index("n1")]) == {*ring.a} - {"n1"} - had


def reference(scores_of, nodes, trained, held, k=10):
    """scikit-learn's AUC for each source, weighted by its edges; and the hits at k."""
    known, targets, aucs, hits = {}, {}, [], []
    for source, target in trained + held:
        known.setdefault(source, {source}).add(target)
    for source, target in held:
        targets.setdefault(source, []).append(target)
    for source, wanted in targets.items():
        scores = scores_of(source)
        true, rivals = ([scores[n] for n in some] for some in (wanted, nodes - known[source]))
        aucs += [roc_auc_score([1] * len(true) + [0] * len(rivals), true + rivals)] * len(true)
        hits += [np.sum(np.array(rivals) >= score) < k for score in true]
    return pytest.approx({"auc": np.mean(aucs), f"hits_at_{k}": np.mean(hits)}, abs=1e-4)


def both_ways(edges):
    return edges + [edge[::-1] for edge in edges]


@pytest.mark.parametrize("options", [{}, {"directed": True}, {"loss": "hs"}])
def test_each_method_has_scikit_learns_auc(options, tmp_path, capsys):
    pairs = np.random.default_rng(0).integers(12, size=(700, 3))
    edges = list({(f"n{a}x{g % 5}", f"n{b}x{(g + (g > 9)) % 5}") for a, b, g in pairs if a < b})
    edges = sorted(edges)
    held, trained = edges[::10], [edge for at, edge in enumerate(edges) if at % 10]
    files = [write_lines(tmp_path / name, it) for name, it in (("a", trained), ("b", held))]
    vectors = train_inline(files[0], tmp_path / "run", **WALKS, **options)
    words = ["eval", tmp_path / "run", files[1], "--kind=links", "--train", files[0], "--json"]
    assert main(list(map(str, words))) == 0
    (score,) = json.loads(capsys.readouterr().out)
    near = {node: items_of(node, both_ways(trained)) for node in vectors}
    asked = (trained, held) if "directed" in options else (both_ways(trained), both_ways(held))
    methods = {
        "recommend": lambda node: dict(vectors.recommend(node, len(vectors))),
        "cosine": lambda node: dict(vectors.most_similar(node, topn=len(vectors))),
        "adamic-adar": lambda node: {
            other: round(sum(1 / np.log(max(2, len(near[z]))) for z in near[node] & near[other]), 9)
            for other in vectors
        },
        "degree": lambda _: {node: sum(end == node for _, end in asked[0]) for node in vectors},
    }
    found = {part["name"]: part["metrics"] for part in score["sections"]}
    assert found == {name: reference(it, set(vectors), *asked) for name, it in methods.items()}
    assert score["metrics"] == found["recommend"] and score["covered"] == len(asked[1])


def test_users_edges_are_ranked_among_the_offered_items(shop, tmp_path):
    vectors, deny = rayvec.load(shop), ["i1", "i2"]
    held = [(f"u{user}", f"i{(7 * user) % 100}") for user in range(60)]
    held = [edge for edge in held if edge not in EDGES]
    file = write_lines(tmp_path / "a.txt", [*held, EDGES[0], *[("u1", "x"), ("u1", "y")] * 3])
    score = vectors.evaluate(file, kind="links", train=EDGES, deny=deny)
    covered = [edge for edge in held if edge[1] not in deny]
    assert (score["questions"], score["covered"]) == (len(held) + 2, len(covered))
    nodes = {item for _, item in EDGES} - set(deny)
    wanted = reference(lambda user: dict(vectors.recommend(user, 999)), nodes, EDGES, covered)
    hits = score["metrics"]["hits_at_10"] * score["questions"] / score["covered"]
    assert score["metrics"] | {"hits_at_10": hits} == wanted
    assert [part["name"] for part in score["sections"]] == ["recommend", "cosine", "degree"]


def test_links_need_the_training_edges_and_some_new_ones(shop, tmp_path, capsys):
    vectors, file = rayvec.load(shop), write_lines(tmp_path / "a.txt", EDGES[:5])
    with pytest.raises(RayvecError, match="Give them with `train`"):
        vectors.evaluate(file, kind="links")
    with pytest.raises(RayvecError, match="Drop `repeats`"):
        vectors.evaluate(file, kind="links", train=EDGES, repeats=True)
    assert main(["eval", str(shop), str(file)]) == 0 and "--kind links" in capsys.readouterr().err
    with pytest.raises(RayvecError, match="Hold some out"):
        vectors.evaluate(file, kind="links", train=EDGES)
    with pytest.raises(RayvecError, match="both nodes of any edge"):
        vectors.evaluate(write_lines(file, [(1, 2)]), kind="links", train=EDGES)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_on_blogcatalog_the_auc_is_scikit_learns(data, tmp_path):
    with gzip.open(data / "graphs/blogcatalog.edges.txt.gz", "rt") as file:
        edges = [tuple(line.split()) for line in file]
    is_held = np.random.default_rng(0).random(len(edges)) < 0.1
    trained = [edge for edge, flag in zip(edges, is_held, strict=True) if not flag]
    vectors = rayvec.train(trained, edges=True, quiet=True)
    nodes = set(vectors)
    held = [edge for edge, flag in zip(edges, is_held, strict=True) if flag and nodes >= set(edge)]
    score = vectors.evaluate(write_lines(tmp_path / "a", held), kind="links", train=trained)
    items = vectors.to_numpy("items")

    def scores_of(node):
        return dict(
            zip(vectors.tokens, (items @ vectors.query_vectors([node])[0]).tolist(), strict=True)
        )

    assert score["metrics"] == reference(scores_of, nodes, both_ways(trained), both_ways(held))
