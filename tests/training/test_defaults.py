"""The settings that follow from the kind of input and from its size; and baskets."""

import json

import numpy as np
import pyarrow as pa
import pytest

import rayvec
from helpers import bytes_of, click_sessions, purity, topic_lines, user_item_edges, write_lines
from rayvec import RayvecError
from rayvec.cli.main import main
from rayvec.options.sections import ModelOptions
from rayvec.training.defaults import Extent, fitted_to

HERE = {"address": "none", "quiet": True, "threads": 1, "dim": 16}
BY_SESSION = {"group_by": "session", "column": "item"}


def events(sessions):
    rows = [(number, item) for number, session in enumerate(sessions) for item in session]
    return pa.table(list(zip(*rows, strict=True)), ["session", "item"])


@pytest.mark.parametrize(
    ("source", "options", "config"),
    [
        (events(click_sessions(600)), BY_SESSION, "sessions"),
        (events(click_sessions(600)), BY_SESSION | {"window": "all"}, "baskets"),
        (user_item_edges(30, 20, 3), {"edges": True}, "graph"),
    ],
)
def test_events_and_edges_choose_their_config(source, options, config, tmp_path):
    rayvec.train(source, tmp_path / "named", config=config, **options, **HERE)
    rayvec.train(source, tmp_path / "plain", **options, **HERE)
    reading = {name: it for name, it in options.items() if name != "window"}
    corpus = rayvec.prepare(source, tmp_path / "corpus", address="none", **reading)
    training = {name: it for name, it in options.items() if name == "window"}
    rayvec.train(corpus, tmp_path / "prepared", **training, **HERE)
    assert bytes_of(tmp_path / "named") == bytes_of(tmp_path / "plain")
    assert bytes_of(tmp_path / "named") == bytes_of(tmp_path / "prepared")


def test_given_options_win_and_chosen_epochs_are_told_from_given_ones(tmp_path):
    source, options = events(click_sessions(300)), BY_SESSION | HERE
    settings = rayvec.train(source, tmp_path, negative=3, epochs=5, **options).report["settings"]
    assert (settings["negative"], settings["epochs"], settings["context"]) == (3, 5, "before")
    with pytest.raises(RayvecError, match="`epochs` was 5 and is now 'auto'"):
        rayvec.train(source, tmp_path, negative=3, **options)


@pytest.mark.parametrize(
    ("items", "count", "epochs"),
    [(40_000, 20, 50), (500, 2000, 10), (10**6, 20, 16), (10**7, 100, 5)],
)
def test_a_larger_log_gets_fewer_epochs(items, count, epochs):
    extent = Extent(np.broadcast_to(count, items), items * count, items * count // 5)
    assert fitted_to(extent, ModelOptions(context="before"), ["epochs"]).epochs == epochs


def test_plan_follows_the_data_as_train_does(tmp_path, capsys):
    source = write_lines(tmp_path / "a.txt", user_item_edges(30, 20, 3))
    corpus = rayvec.prepare(
        source, tmp_path / "corpus", edges=True, directed=True, walks=40, address="none"
    )
    assert main(["plan", corpus, "--address=none", "--json"]) == 0
    rounds = json.loads(capsys.readouterr().out)["rounds"]
    assert rounds == rayvec.train(corpus, **HERE).report["rounds"] > 50


@pytest.mark.parametrize(("ring", "options"), [(0, {}), (400, {}), (0, {"walks": 40})])
def test_a_directed_graph_from_users_to_items_gives_their_groups(ring, options):
    """Also beside a ring of other nodes, whose walks never end."""
    edges = user_item_edges(600, 200, 14) + [(f"r{n}", f"r{(n + 1) % ring}") for n in range(ring)]
    vectors = rayvec.train(edges, config="graph", directed=True, **options, **HERE)
    for kind in "ui":
        nodes = [node for node in vectors.tokens if node[0] == kind]
        answers = zip(nodes, vectors.most_similar_batch(nodes, topn=5), strict=True)
        assert np.mean([near[-1] == node[-1] for node, its in answers for near, _ in its]) > 0.85


def test_subsampling_leaves_a_small_vocabulary_enough_to_learn_from(capsys):
    vectors = rayvec.train(topic_lines(1000, words=10), **HERE)
    assert purity(vectors) > 0.98 and not capsys.readouterr().err


def baskets(count, seed):
    """Each is of one of ten themes, with some popular items, and is listed by item number."""
    rng, made = np.random.default_rng(seed), []
    for theme in rng.integers(10, size=count):
        own = 10 * rng.choice(30, rng.integers(2, 7), replace=False) + theme
        made.append(sorted([*own.tolist(), *(300 + rng.choice(5, rng.integers(2)))]))
    return [list(map(int, basket)) for basket in made]


def shuffled(lines):
    rng = np.random.default_rng(0)
    return [rng.permutation(line).tolist() for line in lines]


@pytest.mark.parametrize("mode", [{}, {"architecture": "skipgram"}, {"loss": "hs"}])
def test_nothing_depends_on_the_order_of_a_basket(mode, tmp_path):
    lines, later, options = baskets(6000, 0), baskets(4000, 1), {"epochs": 8, **mode, **HERE}
    listed = rayvec.train(lines, tmp_path / "a", config="sessions", window="all", **options)
    mixed = rayvec.train(shuffled(lines), tmp_path / "b", config="baskets", **options)
    assert bytes_of(tmp_path / "a") == bytes_of(tmp_path / "b")
    (printed,) = listed.report["epochs"][-1]["eval"]
    assert [printed] == mixed.report["epochs"][-1]["eval"]

    history = [*range(0, 300, 10), *range(1, 300, 10), *range(2, 100, 10)]
    forwards, backwards = (dict(listed.recommend(it)) for it in (history, history[::-1]))
    assert forwards == pytest.approx(backwards, abs=1e-4)
    files = [
        write_lines(tmp_path / name, it) for name, it in (("c", later), ("d", shuffled(later)))
    ]
    scored, again = (listed.evaluate(it, train=lines)["recall"] for it in files)
    assert scored == again

    cases = shuffled(later)
    answers = listed.recommend_batch([case[:-1] for case in cases])
    recall = np.mean([case[-1] in dict(its) for case, its in zip(cases, answers, strict=True)])
    by_method = {it["method"]: it["recall"] for it in scored}
    assert printed["recall"][0]["low"] < recall < printed["recall"][0]["high"]
    assert by_method["recommend"] > 0.9 * by_method["counts"] > 2 * by_method["popularity"]


def test_baskets_refuse_what_would_give_them_an_order():
    for option in ({"window": 5}, {"context": "before"}):
        with pytest.raises(RayvecError, match="takes each basket whole"):
            rayvec.train([[1, 2]], config="baskets", **option, **HERE)


def test_a_model_of_another_architecture_can_be_refreshed_as_baskets(tmp_path):
    options = {"config": "sessions", "epochs": 1, **HERE}
    rayvec.train(baskets(300, 0), tmp_path / "a", **options)
    new = rayvec.train(baskets(300, 1), init_from=tmp_path / "a", window="all", **options)
    assert {"architecture": "skipgram", "context": "both"}.items() <= new.report["settings"].items()


@pytest.mark.parametrize(
    ("words", "options"),
    [(4, {}), (4, {"context": "before"}), (10, {"window": 16, "fixed_window": True})],
)
def test_the_default_rate_suits_a_handful_of_words_with_many_negatives(words, options):
    rng = np.random.default_rng(0)
    lines = (
        2 * rng.integers(words // 2, size=(2000, 40)) + rng.integers(2, size=(2000, 1))
    ).tolist()
    vectors = rayvec.train(lines, negative=20, sample=0, epochs=3, **options, **HERE)
    assert all(vectors.most_similar(word, topn=1)[0][0] % 2 == word % 2 for word in range(words))
