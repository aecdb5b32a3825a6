"""Placement, memory and refusals, on clusters that are only described."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import Interrupted, make_config, prepare, report_of, topic_lines, train_inline
from rayvec import RayvecError
from rayvec.cluster.advice import advise
from rayvec.cluster.costs import MEASURED, Cost, Costs, project
from rayvec.cluster.needs import Workload
from rayvec.cluster.placement import place_trainers, trainer_bundles
from rayvec.cluster.plan import make_plan
from rayvec.options.sections import ClusterOptions, ModelOptions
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


def test_a_missing_torch_names_the_package(corpus_file, tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None if name == "torch" else name)
    with pytest.raises(RayvecError, match=r"needs torch.*`pip install torch`"):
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
    assert project(plan).traffic == pytest.approx(
        report["pulled_bytes"] + report["pushed_bytes"], rel=0.3
    )


def sixteen_cores(count, on_demand=0):
    markets = ["on-demand"] * on_demand + ["spot"] * (count - on_demand)
    return [Node(f"{n:02}", 16, 64 * GB, labels={"market": it}) for n, it in enumerate(markets)]


def test_the_busiest_node_is_the_one_with_the_shards():
    load, nodes = workload(tokens=10**9), sixteen_cores(8, on_demand=1)
    spread = project(make_plan(load, nodes, ClusterOptions()))
    pinned = project(make_plan(load, nodes, ClusterOptions(shard_labels={"market": "on-demand"})))
    # A trainer's bytes and a shard's, less those between the two; or those of all other trainers.
    assert spread.busiest_node == pytest.approx(spread.traffic / 8 * 2 * 7 / 8, rel=0.05)
    assert pinned.busiest_node == pytest.approx(pinned.traffic * 7 / 8, rel=0.05)
    assert 0 < spread.exchange_share < pinned.exchange_share < 1


def test_the_model_adds_compute_and_the_links_time():
    free = {name: Cost(0, 0) for name in vars(MEASURED)} | {"spread": 0.0, "background": 0.0}
    costs = Costs(**free | {"trained_token": Cost(0, 800)})
    plan = make_plan(workload(tokens=10**8), sixteen_cores(2), ClusterOptions())
    found, compute = project(plan, costs, link=10**6), 5 * 10**8 * 800e-9 / 32
    assert found.compute_seconds == pytest.approx(compute)
    # Half of each trainer's bytes cross the link, and the two trainers' cross at the same time.
    together = compute + found.traffic / 4 / 10**6
    # In the opening one trainer does the work of both, which takes twice as long.
    opening, first = (
        plan.schedule.opening,
        plan.workload.traffic(plan.schedule.opening, plan.bits(0)),
    )
    alone = compute * opening / plan.schedule.end + (first.received + first.sent) / 4 / 10**6
    assert opening and found.seconds == pytest.approx(together + alone, rel=0.05)


def test_the_plan_advises_other_placements_only_where_they_are_faster():
    def advice(load, nodes, **options):
        return advise(make_plan(load, nodes, its := ClusterOptions(**options)), nodes, its)

    large, nodes = workload(2 * 10**6), sixteen_cores(32, on_demand=2)
    assert advice(large, nodes) == advice(large, nodes[:1]) == []
    assert (
        "leave out --shard-labels." in advice(large, nodes, shard_labels={"market": "on-demand"})[0]
    )
    assert "leave out --shards." in advice(large, nodes, shards=1)[0]
    (fewer,) = advice(workload(tokens=10**7), nodes)
    assert "in place of 32, training would be" in fewer


def test_the_shipped_cluster_config_spreads_the_shards():
    options = make_config({}, "cluster").cluster
    plan = make_plan(workload(), sixteen_cores(32, on_demand=2), options)
    assert len({place.node for place in plan.shards}) == 32


def test_shards_are_replaced_only_for_clearly_more_nodes_with_room():
    def succeeding(load, before, after):
        old = make_plan(load, before, ClusterOptions()).shards
        return len(make_plan(load, after, ClusterOptions()).succeeding(old, old, after, {}).shards)

    nodes = sixteen_cores(10)
    assert [succeeding(workload(), nodes[:8], nodes[:n]) for n in (8, 9, 10)] == [8, 8, 10]
    assert succeeding(workload(10**7, 1200), nodes[:2], nodes[:3]) == 2  # 48 GB and 32 GB


def test_when_nodes_leave_only_their_shards_move_and_spread_again_later():
    def after(old, nodes, load=None):
        plan = make_plan(load or workload(), nodes, ClusterOptions())
        return plan.succeeding(old, old, nodes, {}).shards

    def moved(old, new):
        return sum(before != now for before, now in zip(old, new, strict=True))

    nodes = sixteen_cores(10)
    first = make_plan(workload(), nodes[:8], ClusterOptions()).shards
    second = after(first, nodes[2:8])
    third = after(second, nodes[2:])
    assert moved(first, second) == moved(second, third) == 2
    assert len({it.node for it in second}) == 6 and len({it.node for it in third}) == 8
    assert len(after(first, nodes[:3])) == 3  # eight would cost messages for nothing


def test_shards_keep_a_copy_for_checkpoints_only_where_it_fits():
    nodes = sixteen_cores(2)
    small, large = (
        make_plan(load, nodes, ClusterOptions()).with_copies(nodes)
        for load in (workload(), workload(10**7, 1200))
    )
    assert small.copies_rows and small.shard_memory > small.workload.model.table_bytes
    assert not large.copies_rows and not large.overfull(nodes)


def test_early_pushes_and_a_lone_trainers_get_more_bits():
    one, two = (make_plan(workload(), sixteen_cores(n), ClusterOptions()) for n in (1, 2))
    late = two.schedule.end // 10
    assert (two.bits(0), two.bits(late), one.bits(late)) == ((6, 6), (6, 4), (8, 8))


def test_an_autoscaler_is_asked_for_whole_nodes_unless_threads_are_given():
    def sizes(nodes, **options):
        return trainer_bundles(ClusterOptions(trainers=3, **options), [HEAD, *nodes])

    nodes = [Node("a", 0, GB, busy=True, all_cpus=8), Node("b", 16, GB, all_cpus=16)]
    assert sizes(nodes) == [{"CPU": 16}, {"CPU": 8}, {"CPU": 16}]
    assert sizes(nodes, threads=4) == [{"CPU": 4}] * 3
    assert sizes(nodes, threads=64) == [{"CPU": 16}] * 3  # a larger one might never come
    assert sizes([]) == [{"CPU": 1}] * 3 and sizes(nodes, device="cuda") == [{"GPU": 1}] * 3


def test_small_object_stores_shorten_the_stream_and_the_rounds_or_are_refused():
    def on_stores(size, **options):
        nodes = [dataclasses.replace(it, store=size) for it in sixteen_cores(8, on_demand=1)]
        return make_plan(workload(2 * 10**6), [HEAD, *nodes], ClusterOptions(**options))

    roomy, tight = on_stores(19 * GB), on_stores(GB)
    unlimited = make_plan(workload(2 * 10**6), sixteen_cores(8), ClusterOptions())
    assert roomy.schedule == unlimited.schedule and max(roomy.stores.values()) > 2 * GB
    assert (
        tight.longest_round < roomy.longest_round / 2
        and tight.flows[0].ahead < roomy.flows[0].ahead
    )
    assert 0.4 * GB < max(tight.stores.values()) <= 0.8 * GB and "head" not in tight.stores
    pinned = on_stores(19 * GB, shard_labels={"market": "on-demand"})
    tables = pinned.workload.model.table_bytes
    assert pinned.shard_memory > tables + 2 * GB  # one node holds every push
    with pytest.raises(RayvecError, match=r"store has 20 MB\. Raise Ray's --object-store-memory"):
        on_stores(GB // 50)


def test_most_cores_stream_for_a_gpu():
    nodes = [HEAD, Node("cpus", 16, 64 * GB), Node("gpu", 8, 64 * GB, gpus=1)]
    (flow,) = make_plan(workload(), nodes, ClusterOptions(device="cuda")).flows
    assert flow.tasks == 6 and flow.ahead >= 4 * flow.tasks * workload().file_pieces
    assert [it.tasks for it in make_plan(workload(), nodes, ClusterOptions()).flows] == [4, 2]


def test_a_refused_run_keeps_its_encoded_corpus(corpus_file, tmp_path, capsys):
    with pytest.raises(RayvecError, match="does not fit"):
        train_inline(corpus_file, tmp_path, Inline(memory=10**8))
    with pytest.raises(KeyboardInterrupt):
        train_inline(corpus_file, tmp_path, Interrupted(), trainers=2, quiet=False)
    assert "training with" in (said := capsys.readouterr().err) and "counting" not in said
    with pytest.raises(RayvecError, match="--overwrite"):  # now it has trained
        train_inline(corpus_file, tmp_path, dim=4)


def test_an_unusable_device_is_found_before_the_corpus_is_read(corpus_file, tmp_path, capsys):
    with pytest.raises(RayvecError, match="cannot use --device xpu"):
        train_inline(corpus_file, tmp_path, device="xpu", quiet=False)
    assert "counting" not in capsys.readouterr().err and not (tmp_path / "work").exists()
