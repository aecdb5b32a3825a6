"""A cluster as KubeRay makes it: a head without CPUs, and workers that come and go."""

import json
import time

import numpy as np
import psutil
import pyarrow as pa
import pytest
import ray
from ray._private.ray_constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL
from ray.cluster_utils import Cluster
from ray.data._internal.cluster_autoscaler import get_or_create_autoscaling_coordinator
from ray.experimental.internal_kv import _internal_kv_get

from helpers import SMALL, drain, make_config, prepare, report_of, train_inline, wait_for
from rayvec.cluster.checks import admit_nodes
from rayvec.cluster.shared_files import SharedFiles
from rayvec.jobs.plan import forecast
from rayvec.options.given import Given
from rayvec.progress import showing_progress
from rayvec.runtime import Placement
from rayvec.runtime.on_ray import OnRay
from rayvec_workers.storage.location import Location

STORE = 80 * 2**20  # about the least that Ray takes
LIMIT = psutil.virtual_memory().total


@pytest.fixture(scope="module")
def cluster():
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    cluster = Cluster()
    try:
        cluster.add_node(
            num_cpus=0, include_dashboard=False, object_store_memory=STORE, _system_config=quick
        )
        cluster.first = cluster.add_node(num_cpus=2, object_store_memory=STORE, memory=LIMIT)
        ray.init(address=cluster.address, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def join(cluster):
    """Adds a worker for the length of a test."""

    def join(**options):
        return cluster.add_node(**{"num_cpus": 2, "object_store_memory": STORE} | options)

    yield join
    for node in cluster.worker_nodes - {cluster.first}:
        cluster.remove_node(node, allow_graceful=False)
    wait_for(lambda: sum(node["Alive"] for node in ray.nodes()) == 2)


def requested():
    """The CPUs of each bundle that Ray's autoscaler is asked for."""
    bundles = json.loads(_internal_kv_get(AUTOSCALER_RESOURCE_REQUEST_CHANNEL) or "[]")
    return [bundle["CPU"] for bundle in bundles if bundle.get("CPU")]


def make_whereabouts():
    def whereabouts(_):
        time.sleep(0.05)
        return pa.table({"node": [ray.get_runtime_context().get_node_id()]})

    return whereabouts


def nodes_of(tables):
    return {table["node"][0].as_py() for table in tables}


def test_ray_datas_own_actor_starts_beside_the_driver(cluster):
    (runtime := OnRay()).ready_to_load([], int)
    runtime.loader(make_whereabouts())
    stats = ray.get_actor("datasets_stats_actor", namespace="_dataset_stats_actor")
    home = stats.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
    assert ray.get(home) == ray.get_runtime_context().get_node_id() != cluster.first.node_id


def test_a_containers_whole_limit_is_not_taken_for_free(cluster):
    (worker,) = (node for node in OnRay().nodes() if node.can_work)
    assert worker.store == STORE and LIMIT / 4 < worker.memory <= 0.95 * LIMIT - STORE


def test_the_request_for_trainers_outlasts_ray_data_and_ends_with_the_run(
    cluster, join, corpus_file, tmp_path, monkeypatch, capsys
):
    seen = []

    class Watched(OnRay):
        def call(self, actor, method, *arguments):
            if method == "commit" and not seen:
                # By now the stream has run. This is what the coordinator does every 20 s.
                wait_for(requested, 20)
                ray.get(get_or_create_autoscaling_coordinator()._tick.remote())
                seen.append(requested())
                join()
            return super().call(actor, method, *arguments)

        def have_ended(self, futures):  # or the run would be over before the node is ready
            self.get(futures)
            return super().have_ended(futures)

    monkeypatch.setattr("rayvec.cluster.actors.SECONDS_BETWEEN_LOOKS", 0)
    train_inline(corpus_file, tmp_path, Watched(), trainers=2, threads=None, epochs=1, quiet=False)
    assert seen == [[2, 2]] and requested() == []
    plans = [it for it in capsys.readouterr().err.splitlines() if it.startswith("training with")]
    assert (
        "on 1 node" in plans[0] and "2 trainers of 2 threads and 2 shards on 2 nodes" in plans[-1]
    )


def test_without_the_coordinator_the_request_is_made_again_and_again(cluster, monkeypatch):
    monkeypatch.delattr(
        "ray.data._internal.cluster_autoscaler.get_or_create_autoscaling_coordinator"
    )
    (runtime := OnRay()).request([{"CPU": 5}], {})
    wait_for(lambda: requested() == [5], 20)
    ray.autoscaler.sdk.request_resources(bundles=[])
    wait_for(lambda: requested() == [5], 20)
    runtime.close()
    assert requested() == []


def test_data_tasks_keep_off_the_head_and_off_an_unused_node(
    cluster, join, tmp_path, monkeypatch, capsys
):
    def stamps(files):
        return [None if ray.get_runtime_context().get_node_labels().get("disk") else (0,)]

    monkeypatch.setattr("rayvec.cluster.shared_files.stamps_of", stamps)
    runtime, task = OnRay(), make_whereabouts()
    with showing_progress(quiet=True):
        admit_nodes(SharedFiles([], [Location.of(tmp_path)]), make_config({}), runtime, trains=True)
    good, _ = join(num_cpus=1), join(labels={"disk": "none"})
    used = {cluster.first.node_id, good.node_id}
    assert nodes_of(runtime.map(task, range(30))) == used
    loader = runtime.loader(task)
    (made,) = runtime.on_nodes(lambda: loader(range(6), 1).result(), [good.node_id]).values()
    assert nodes_of(made) == {good.node_id}  # a stream is made where it is used
    assert capsys.readouterr().err.count("A new node is left unused") == 1


def test_a_lost_nodes_tasks_go_to_another(cluster, join):
    node, runtime, task = join(), OnRay(), make_whereabouts()
    results = runtime.map(task, range(40))
    tables = [next(results) for _ in range(4)]
    cluster.remove_node(node, allow_graceful=False)
    tables += results
    assert len(tables) == 40 and nodes_of(tables) == {node.node_id, cluster.first.node_id}


def test_a_draining_node_is_given_no_task_and_uses_up_no_retry(cluster, join, monkeypatch):
    monkeypatch.setattr("rayvec.runtime.tasks.RETRIES", 0)
    node, runtime, task = join(), OnRay(), make_whereabouts()
    runtime.wait_until_started([holder := runtime.start(dict, Placement(node.node_id))], 60)

    def items():
        yield from range(6)
        monkeypatch.setattr("rayvec.runtime.nodes.FRESH_SECONDS", 999)  # it hears by refusals
        drain(cluster, node)
        wait_for(lambda: not runtime.on_nodes(lambda: 0, [node.node_id]))
        yield from range(14)

    assert nodes_of(list(runtime.map(task, items()))[6:]) == {cluster.first.node_id}
    assert list(runtime.on_nodes(lambda: 0, [node.node_id, cluster.first.node_id])) == [
        cluster.first.node_id
    ]
    assert runtime.notices().seconds_left.keys() == {node.node_id}
    runtime.stop(holder)


def spilled(cluster):
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    return get_memory_info_reply(
        get_state_from_address(cluster.address)
    ).store_stats.spilled_bytes_total


@pytest.mark.slow
def test_a_run_that_the_plan_accepts_on_small_stores_does_not_spill(cluster, join, tmp_path):
    """Unshortened, the two legs of a stream would be larger than a store."""
    join()
    ids = np.random.default_rng(0).integers(15_000, size=2_000_000)
    lines = pa.ListArray.from_arrays(np.arange(0, len(ids) + 1, 20, dtype=np.int32), ids)
    prepare(pa.table({"tokens": lines}), tmp_path / "corpus")
    options = {"trainers": 2, "dim": 8, "epochs": 50, "window": 1, "negative": 1}
    found = forecast([str(tmp_path / "corpus")], Given.of("plan", SMALL | options))
    assert STORE / 2 < found.store_bytes < found.store_size_bytes == STORE
    assert "object store" in str(found)
    train_inline(tmp_path / "corpus", tmp_path / "run", OnRay(), **options)
    assert report_of(tmp_path / "run")["rounds"] == found.rounds and spilled(cluster) == 0
