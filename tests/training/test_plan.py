"""Placement, memory and refusals, on clusters that are only described."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import prepare, report_of, topic_lines, train_inline
from rayvec import RayvecError
from rayvec.cluster.needs import Workload
from rayvec.cluster.placement import place_trainers
from rayvec.cluster.plan import make_plan
from rayvec.options import ClusterOptions, ModelOptions
from rayvec.runtime import Node, Placement
from rayvec.runtime.inline import Inline

GB = 10**9
HEAD = Node("head", 0, 4 * GB)


def workload(words=10**5, dim=100, tokens=10**10):
    counts = np.maximum(5, tokens // 15 // np.arange(1, words + 1))
    return Workload.of(ModelOptions(dim=dim, sample=0), counts, tokens, tokens // 2000)


def test_defaults_come_from_the_cluster():
    plan = make_plan(
        workload(), [HEAD, Node("a", 16, 64 * GB), Node("b", 8, 64 * GB)], ClusterOptions()
    )
    assert plan.trainers == [Placement("a", 16, 16), Placement("b", 8, 8)]
    assert sorted(place.node for place in plan.shards) == ["a", "b"]
    first, second = plan.schedule.shares(10**6)
    assert len(first) == pytest.approx(2 * len(second), abs=2)


def test_shards_go_by_memory_or_by_label():
    nodes = [Node("a", 4, 30 * GB), Node("b", 4, 10 * GB, labels={"market": "on-demand"})]
    assert sorted(
        s.node for s in make_plan(workload(), nodes, ClusterOptions(shards=4)).shards
    ) == list("aaab")
    pinned = ClusterOptions(shards=3, shard_labels={"market": "on-demand"})
    assert {place.node for place in make_plan(workload(), nodes, pinned).shards} == {"b"}
    with pytest.raises(RayvecError, match=r"labelled market=spot.*have market=on-demand"):
        make_plan(workload(), nodes, ClusterOptions(shard_labels={"market": "spot"}))


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 4)), min_size=1, max_size=4),
    st.integers(1, 70),
    st.booleans(),
)
def test_any_number_of_trainers_can_be_scheduled(sizes, trainers, gpus):
    nodes = [Node(f"{n}", cpus, GB, gpus=count + (n == 0)) for n, (cpus, count) in enumerate(sizes)]
    places = place_trainers(
        nodes, ClusterOptions(trainers=trainers, device="cuda" if gpus else "cpu"), 1
    )
    assert len(places) == trainers and all(bool(place.gpus) == gpus for place in places)
    for node in nodes:
        for claim, there in (("cpus", node.cpus), ("gpus", node.gpus)):
            claims = [getattr(place, claim) for place in places if place.node == node.id]
            assert sum(claims) <= there + 1e-9 and all(c < 1 or c == int(c) for c in claims)
            if claims and 0 < claims[0] < 1:  # Ray takes a fraction from one unit
                assert len(claims) <= there * int(1 / claims[0] + 1e-9)


def test_a_model_beyond_one_node_is_spread_and_rounds_are_shortened():
    big, nodes = workload(10**7, 600), [Node(f"{n}", 8, 20 * GB) for n in range(4)]
    assert big.model.table_bytes > 2**33 * 4
    plan = make_plan(big, nodes, ClusterOptions())
    assert len(plan.shards) == 4 and plan.trainer_memory + plan.shard_memory < 20 * GB
    assert (
        plan.schedule.longest < make_plan(workload(), nodes, ClusterOptions()).schedule.longest / 10
    )
    with pytest.raises(RayvecError, match=r"does not fit.* on a node that has 20 GB.*take 48 GB"):
        make_plan(big, nodes[:2], ClusterOptions())


@pytest.mark.parametrize(
    ("runtime", "options", "message"),
    [
        (Inline(), {"device": "cuda", "backend": "torch"}, "needs a GPU.*0 GPUs free"),
        (Inline(cpus=0), {}, "needs a free CPU"),
        (Inline(memory=10**8), {}, "does not fit"),
    ],
)
def test_what_cannot_run_is_refused(runtime, options, message, corpus_file, tmp_path):
    with pytest.raises(RayvecError, match=message):
        train_inline(corpus_file, tmp_path, runtime, **options)
    assert len(train_inline(corpus_file, tmp_path, dim=4)) == 200  # the cure needs no --overwrite


def test_a_missing_torch_names_the_extra(corpus_file, tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None if name == "torch" else name)
    with pytest.raises(RayvecError, match=r"needs torch.*rayvec\[torch\]"):
        train_inline(corpus_file, tmp_path, backend="torch")


@pytest.mark.parametrize("loss", ["ns", "hs"])
def test_rounds_and_traffic_are_as_planned(loss, tmp_path):
    corpus = prepare(topic_lines(20_000, topics=4, words=3000), tmp_path / "corpus")
    options = ModelOptions(dim=16, loss=loss, sample=0, epochs=2)
    load = Workload.of(options, corpus.counts, corpus.account.tokens_kept, corpus.pieces)
    plan = make_plan(load, Inline().nodes(), ClusterOptions(trainers=4, threads=1))
    train_inline(tmp_path / "corpus", tmp_path / "run", trainers=4, loss=loss)
    report = report_of(tmp_path / "run")
    assert report["rounds"] == len(list(plan.schedule.rounds()))
    assert plan.traffic() == pytest.approx(report["pulled_bytes"] + report["pushed_bytes"], rel=0.3)
