"""Training inside Ray's tasks and trials, and rayvec's own trials, on two nodes of two CPUs."""

import json
import threading

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import rayvec
from helpers import click_sessions, wait_for, write_lines

pytestmark = pytest.mark.timeout(300)
QUICK = {"dim": 8, "epochs": 2, "sample": 0, "quiet": True, "wait_seconds": 5}


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=2, include_dashboard=False, object_store_memory=2 * 10**8)
        ray.init(address=cluster.address, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("input") / "sessions", click_sessions(20_000))


def training(source, **options):
    """A function that says how a run went, and which CPUs were free during it."""
    options = {**QUICK, **options}

    def train(_=None):
        free = []
        report = rayvec.train(
            source,
            on_epoch=lambda *_: free.append(ray.available_resources().get("CPU", 0)),
            **options,
        ).report
        return {name: report[name] for name in ("runtime", "trainers", "threads")} | {
            "free": free[-1]
        }

    return train


def test_tasks_that_fill_the_cluster_train_on_their_own_cpus(cluster, sessions):
    task = ray.remote(training(sessions))
    found = ray.get([task.options(num_cpus=cpus).remote() for cpus in (2, 1, 1)])
    assert [(it["runtime"], it["threads"]) for it in found] == [("process", n) for n in (2, 1, 1)]


def test_a_placement_group_is_used_whole_and_nothing_beside_it(cluster, sessions):
    group = ray.util.placement_group([{"CPU": 1}] * 2, "STRICT_SPREAD")
    ray.get(group.ready())
    try:
        for captures, wanted in ((True, ("ray", 2, 1, 2)), (False, ("process", 1, 1, 2))):
            inside = PlacementGroupSchedulingStrategy(group, 0, captures)
            task = ray.remote(training(sessions)).options(scheduling_strategy=inside)
            assert tuple(ray.get(task.remote()).values()) == wanted
    finally:
        ray.util.remove_placement_group(group)


def test_trials_of_ray_tune_train_on_their_own_cpus(cluster, sessions, tmp_path):
    from ray import tune

    tuner = tune.Tuner(
        tune.with_resources(training(sessions), {"cpu": 2}),
        tune_config=tune.TuneConfig(num_samples=2),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    )
    found = [(it.metrics["runtime"], it.metrics["threads"]) for it in tuner.fit()]
    assert found == [("process", 2)] * 2


def test_our_trials_run_side_by_side_and_outlive_a_worker(cluster, sessions, tmp_path, capsys):
    wait_for(lambda: ray.available_resources().get("CPU") == 4)
    at_once = []

    def kill_a_trial():
        leases = wait_for(lambda: list(tmp_path.glob("_rayvec-tuning/trial-*/lease.json"))[1:])
        at_once.append(1 + len(leases))
        psutil.Process(json.loads(leases[0].read_text())["pid"]).kill()

    (killer := threading.Thread(target=kill_a_trial)).start()
    vectors = rayvec.tune(sessions, tmp_path, trials=4, **QUICK | {"epochs": 30, "quiet": False})
    killer.join()
    said, trials = capsys.readouterr().err, vectors.report["tuning"]["trials"]
    assert at_once == [2] and "2 trials at a time" in said and "lost its worker" in said
    assert len(trials) == 4 and {it["state"] for it in trials} <= {"finished", "poor", "diverged"}
    assert vectors.report["runtime"] == "ray"  # the winner has the whole cluster, and all the data
