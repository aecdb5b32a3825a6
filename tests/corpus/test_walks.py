"""Random walks, against the transition probabilities of node2vec's paper."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from scipy import stats

import rayvec
from helpers import bytes_of, lines_of, prepare, report_of, train_inline, write_lines
from rayvec import RayvecError
from rayvec.cli.main import main
from rayvec.store.account import GraphAccount
from rayvec.store.prepared import Corpus
from rayvec_workers.storage.location import Location

RNG = np.random.default_rng(0)
# With repeats, self-loops, edges of weight 0, and (if directed) a dead end.
EDGES = [(*RNG.integers(7, size=2).tolist(), float(RNG.integers(6))) for _ in range(24)]
EDGES += [(0, 7, 2.5), (3, 3, 1.0)]


def weights_of(weighted, directed):
    graph = defaultdict(Counter)
    for a, b, weight in EDGES:
        for source, target in {(a, b)} if directed else {(a, b), (b, a)}:
            graph[source][target] = graph[source][target] + weight if weighted else 1
    return {node: +edges for node, edges in graph.items()}


def p_value(walks, graph, p, q):
    """Pearson's test of all steps at once, by the two nodes before each."""
    seen = defaultdict(Counter)
    for walk in walks:
        for before, node, after in zip([None, *walk], walk, walk[1:], strict=False):
            seen[before, node][after] += 1
    statistic = freedom = 0
    for (before, node), counts in seen.items():
        assert counts.keys() <= graph[node].keys()
        bias = [
            1 if before is None else 1 / p if it == before else 1 if it in graph[before] else 1 / q
            for it in graph[node]
        ]
        chances = np.array(list(graph[node].values())) * bias
        wanted, got = (
            chances / chances.sum() * counts.total(),
            np.array([counts[it] for it in graph[node]]),
        )
        assert got[wanted < 5].sum() <= 6 + 3 * wanted[wanted < 5].sum()
        statistic += ((got - wanted) ** 2 / wanted)[wanted >= 5].sum()
        freedom += max(0, (wanted >= 5).sum() - 1)
    return stats.chi2.sf(statistic, freedom)


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("p", "q"), [(1, 1), (0.25, 4), (4, 0.25), (0.1, 0.5), (300, 100), (1, 1e-9), (1e9, 1e6)]
)
def test_walks_have_node2vecs_probabilities(tmp_path, p, q, weighted, directed):
    options = {
        "return_p": p,
        "explore_q": q,
        "directed": directed,
        "weight": "3" if weighted else None,
    }
    walks = lines_of(prepare(EDGES, tmp_path, edges=True, walks=1500, walk_length=12, **options))
    graph = weights_of(weighted, directed)
    assert Counter(walk[0] for walk in walks) == dict.fromkeys(range(8), 1500)
    assert all(len(walk) == 12 or not graph.get(walk[-1]) for walk in walks)
    assert p_value(walks, graph, p, q) > 1e-4


def test_that_test_notices_slightly_wrong_walks(tmp_path):
    walks = lines_of(prepare(EDGES, tmp_path, edges=True, walks=1500, walk_length=12))
    graph = weights_of(weighted=False, directed=False)
    assert max(p_value(walks, graph, 1.1, 1), p_value(walks, graph, 1, 1.1)) < 1e-6


def test_oddities_are_counted_and_every_node_gets_a_vector(tmp_path, capsys):
    edges = [
        ("a", "b", 1),
        ("b", "a", 1e308),
        ("a", "b", 1e308),
        ("c", "c", 2),
        ("a", "d", 0),
        ("b", "e", 1),
    ]
    options = {"edges": True, "weight": 3, "walks": 1, "dim": 4, "address": "none"}
    for directed, counts in ((False, (5, 6, 1, 2, 1, 1)), (True, (5, 6, 1, 1, 1, 2))):
        vectors = rayvec.train(edges, directed=directed, **options)
        assert vectors.report["input"]["graph"] == vars(GraphAccount(*counts))
        assert sorted(vectors) == list("abcde")
    said = "5 nodes, 6 edges, 1 self loop, 1 repeated edge, 1 zero weight, 2 dead ends"
    assert said in capsys.readouterr().err
    with pytest.raises(RayvecError, match="Every edge has the weight 0"):
        rayvec.train([(1, 2, 0)], **options)


def test_walks_follow_from_the_seed_alone(tmp_path, on_ray, monkeypatch):
    monkeypatch.setattr("rayvec.corpus.walks.file_tokens", lambda _: 3000)
    options = {"edges": True, "weight": "3", "walks": 30, "explore_q": 0.5}
    first = prepare(write_lines(tmp_path / "a", EDGES), tmp_path / "1", **options)
    shuffled = write_lines(tmp_path / "b", EDGES[::-1])
    second = prepare(shuffled, tmp_path / "2", 40, on_ray, **options)
    assert len(first.files) > 3 and first.digest == second.digest

    rayvec.prepare(shuffled, tmp_path / "3", seed=1, **options)
    with pytest.raises(RayvecError, match="`seed` was 1 and is now 2"):
        rayvec.prepare(shuffled, tmp_path / "3", seed=2, **options)
    for name, source, seed in (("x", shuffled, 1), ("y", tmp_path / "3", 1), ("z", shuffled, 2)):
        train_inline(source, tmp_path / name, seed=seed, **options)
    assert bytes_of(tmp_path / "x") == bytes_of(tmp_path / "y")
    assert lines_of(first) != lines_of(Corpus.open(Location.of(tmp_path / "3")))


def test_the_graph_config_finds_communities(tmp_path, capsys):
    rng = np.random.default_rng(1)
    edges = rng.integers(20, size=(600, 2)) + 20 * rng.integers(4, size=(600, 1))
    source = write_lines(tmp_path / "edges", [*edges, (0, 20), (20, 40), (40, 60)])
    common = [str(source), "--config=graph", "--address=none"]
    assert main(["train", *common, f"--output={tmp_path / 'run'}", f"--validation={source}"]) == 0
    vectors, report = rayvec.load(tmp_path / "run"), report_of(tmp_path / "run")
    near = vectors.most_similar_batch(range(80), topn=5)
    assert all(
        int(it) // 20 == node // 20 for node in range(80) if node % 20 for it, _ in near[node]
    )
    assert (
        report["epochs"][0]["validation_loss"] > 0 and main(["report", str(tmp_path / "run")]) == 0
    )
    capsys.readouterr()
    assert main(["plan", *common]) == 0
    assert f"about {report['tokens_read']:,}" in capsys.readouterr().out


def test_a_refresh_adds_nodes(tmp_path):
    train_inline([(1, 2), (2, 3)], tmp_path / "old", edges=True)
    new = train_inline([(3, 4)], tmp_path / "new", edges=True, init_from=tmp_path / "old")
    assert sorted(new) == [1, 2, 3, 4]


def test_what_cannot_fit_is_refused_before_any_walk(tmp_path, monkeypatch):
    with pytest.raises(RayvecError, match=r"need up to .* of disk.* Lower --walks"):
        prepare(EDGES, tmp_path, edges=True, walks=2**30, walk_length=2000)
    monkeypatch.setattr("rayvec.corpus.driver_memory.ALWAYS_FITS_BYTES", 0)
    monkeypatch.setattr("rayvec.corpus.driver_memory.available_memory", lambda: 100)
    with pytest.raises(RayvecError, match="does not fit the driver: 8 nodes and 26 edges"):
        prepare(EDGES, tmp_path, edges=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"walks": 3}, "`walks` needs `edges`"),
        ({"edges": True, "column": "a"}, "takes its columns from"),
        ({"edges": True, "phrases": 1}, "no `phrases`"),
        ({"edges": True, "return_p": 0}, "`return_p` must be"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(RayvecError, match=message):
        rayvec.train(EDGES, **options)


@pytest.mark.parametrize("weight", [None, "3"])
def test_steps_from_a_hub_under_an_extreme_q(weight, tmp_path):
    """Rejection seldom ends here, so nearly every step is weighed."""
    edges = [(0, leaf, leaf % 3 + 0.5) for leaf in range(1, 300)] + [(1, 2, 1.5), (1, 299, 1.5)]
    graph = defaultdict(Counter)
    for a, b, value in edges:
        graph[a][b] = graph[b][a] = value if weight else 1
    options = {"explore_q": 300, "return_p": 2, "weight": weight, "walk_length": 3}
    walks = lines_of(prepare(edges, tmp_path, edges=True, walks=300, **options))
    for walk, chance in (([1, 0, 299], 1), ([1, 0, 1], 0.5)):
        biases = {1: 0.5, 2: 1, 299: 1}
        total = sum(value * biases.get(node, 1 / 300) for node, value in graph[0].items())
        asked = sum(it[:2] == [1, 0] for it in walks)
        wanted = chance * graph[0][walk[2]] / total
        assert stats.binomtest(walks.count(walk), asked, wanted).pvalue > 1e-3
    far = Counter(it[2] for it in walks if it[1] == 0 and it[2] != it[0] and 2 < it[0] < 299)
    wanted = np.array([graph[0][node] for node in range(1, 300)])
    found = np.array([far[node] for node in range(1, 300)])
    assert stats.chisquare(found, wanted / wanted.sum() * found.sum()).pvalue > 1e-4
