"""Real actors on a real cluster of several nodes, and real deaths."""

import contextlib
import ctypes
import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pyarrow as pa
import pytest
import ray
from ray.cluster_utils import Cluster

import rayvec
from helpers import (
    SMALL,
    bytes_of,
    command,
    drain,
    flags,
    purity,
    report_of,
    train_inline,
    wait_for,
)
from rayvec import RayvecError
from rayvec.cluster.placement import UnschedulableError
from rayvec.runtime import Placement, WorkerLostError
from rayvec.runtime.hosting import DirectCaller, RayCaller
from rayvec.runtime.on_ray import OnRay
from rayvec_workers.wire import serve

TWO = {"trainers": 2, "shards": 2, "epochs": 4}
SAFE = {"shard_labels": "market=on-demand"}


@pytest.fixture(scope="module")
def cluster():
    quick = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 500,
        "health_check_failure_threshold": 4,
    }
    cluster = Cluster()
    try:
        cluster.add_node(
            num_cpus=1,
            num_gpus=2,
            labels={"market": "on-demand"},
            include_dashboard=False,
            _system_config=quick,
        )
        ray.init(address=cluster.address, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(scope="module")
def calm(corpus_file, tmp_path_factory):
    """The bytes of an undisturbed run, by number of trainers."""
    folder = tmp_path_factory.mktemp("calm")
    for trainers in (1, 2):
        train_inline(corpus_file, folder / f"{trainers}", **TWO | {"trainers": trainers})
    return {trainers: bytes_of(folder / f"{trainers}") for trainers in (1, 2)}


class Watched(OnRay):
    """Runs actions[method, n](actor) just after the nth call of that method is sent."""

    def __init__(self, actions):
        super().__init__()
        self.actions, self.calls = actions, {}

    def call(self, actor, method, *arguments, **options):
        result = super().call(actor, method, *arguments, **options)
        self.calls[method] = self.calls.get(method, 0) + 1
        if action := self.actions.pop((method, self.calls[method]), None):
            action(actor)
        return result

    def have_ended(self, futures):
        """Waits, as these runs would be over before a new node is ready."""
        self.calls["not ready"] = self.calls.get("not ready", 0) + (not super().have_ended(futures))
        self.get(futures)
        return super().have_ended(futures)


def kill(actor):
    os.kill(ray.get(actor.scheduled), signal.SIGKILL)


def test_trainers_and_shards_are_killed(cluster, calm, corpus_file, tmp_path, capsys):
    runtime = Watched({("train", 9): kill, ("commit", 13): kill})
    train_inline(corpus_file, tmp_path, runtime, checkpoint_seconds=0, **TWO)
    assert bytes_of(tmp_path) == calm[2] and report_of(tmp_path)["failures"] == 2
    warnings = capsys.readouterr().err
    assert "doing the round again" in warnings and "back to the last checkpoint" in warnings


def test_shares_received_beside_a_device_give_the_same_bytes(cluster, corpus_file, tmp_path):
    """Also after a death, which leaves the other trainer a share that is never trained."""
    options = TWO | {"backend": "torch", "epochs": 1}
    runtime = Watched({("train", 6): kill})
    train_inline(corpus_file, tmp_path / "ray", runtime, **options)
    train_inline(corpus_file, tmp_path / "here", **options)
    assert bytes_of(tmp_path / "ray") == bytes_of(tmp_path / "here")
    assert "receive" not in runtime.calls and report_of(tmp_path / "ray")["failures"] == 1


@pytest.fixture
def freeze():
    """Stops an actor's process, and checks afterwards that the run has ended it."""
    frozen = []

    def freeze(actor):
        frozen.append(psutil.Process(ray.get(actor.scheduled)))
        frozen[-1].suspend()

    freeze.processes = frozen
    yield freeze
    left = psutil.wait_procs(frozen, 20)[1]
    left = [process for process in left if process.status() != "zombie"]
    for process in left:
        process.kill()
    assert frozen and not left


def test_a_frozen_trainer_and_a_frozen_shard_are_named_and_replaced(
    cluster, calm, freeze, corpus_file, tmp_path, capsys
):
    runtime = Watched({("train", 7): freeze, ("commit", 13): freeze})
    train_inline(corpus_file, tmp_path, runtime, checkpoint_seconds=0, stall_seconds=3, **TWO)
    assert bytes_of(tmp_path) == calm[2]
    warnings = [line for line in capsys.readouterr().err.splitlines() if "no sign of life" in line]
    for line, name, process in zip(
        warnings, ["Trainer 1", "Shard 0"], freeze.processes, strict=True
    ):
        assert line.startswith(f"warning: {name} on ") and f"(process {process.pid})" in line


def test_sigterm_gets_its_checkpoint_while_a_trainer_is_frozen(
    cluster, freeze, corpus_file, tmp_path, monkeypatch
):
    def freeze_and_stop(actor):
        freeze(actor)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("rayvec.cluster.actors.STALL_SECONDS_WHEN_STOPPING", 2)
    runtime = Watched({("train", 5): freeze_and_stop})
    with pytest.raises(KeyboardInterrupt, match=r"Stopped after round [23]"):
        train_inline(corpus_file, tmp_path, runtime, stall_seconds=10_000, **TWO)
    assert list(tmp_path.glob("work/checkpoint/*/checkpoint.json"))


def test_a_long_call_or_a_slow_node_is_not_taken_for_a_frozen_one(cluster):
    class Slow:
        def sleep(self):
            time.sleep(7)

        def hold_the_gil(self):
            ctypes.PyDLL(None).sleep(7)

    runtime, warnings = OnRay(), []
    runtime.watch(lambda: 2, warnings.append)
    actors = [runtime.start(Slow, Placement(runtime.nodes()[0].id)) for _ in range(3)]
    try:
        runtime.wait_until_started(actors, 60)
        methods = ["sleep", "hold_the_gil", "sleep"]
        calls = [runtime.call(*pair) for pair in zip(actors, methods, strict=True)]
        starved = psutil.Process(ray.get(actors[2].scheduled))
        for _ in range(8):  # it gets a tenth of the time
            starved.suspend()
            time.sleep(0.72)
            starved.resume()
            time.sleep(0.08)
        assert runtime.get(calls) == [None] * 3 and not warnings
    finally:
        for actor in actors:
            runtime.stop(actor)


def test_a_frozen_task_of_the_stream_is_run_again(cluster, tmp_path, monkeypatch):
    def block(number):
        if number == 2 and not (tmp_path / "pid").exists():
            (tmp_path / "pid").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        return pa.table({"number": [number]})

    monkeypatch.setattr("rayvec.runtime.ray_data.LEAST_STALL_SECONDS", 5)
    (runtime := OnRay()).watch(lambda: 1, print)
    try:
        blocks = runtime.loader(block)(range(5), 1).result()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert pa.concat_tables(blocks)["number"].to_pylist() == list(range(5))


def test_rows_go_through_ray_where_no_line_can_be_had(
    cluster, calm, corpus_file, tmp_path, capsys, monkeypatch
):
    class Firewalled(OnRay):
        def direct_caller(self, actors):
            caller = super().direct_caller(actors)
            caller.addresses[:] = None, dataclasses.replace(caller.addresses[1], password=bytes(32))
            return caller

    train_inline(corpus_file, tmp_path, Firewalled(), **TWO)
    assert bytes_of(tmp_path) == calm[2]
    assert capsys.readouterr().err.count("travel through Ray") == 1
    runtime = OnRay()
    monkeypatch.setenv("RAY_USE_TLS", "1")
    assert isinstance(runtime.direct_caller([]), RayCaller)


def test_a_call_on_a_broken_line_is_made_again(cluster):
    def hang_up(_):
        calls.append(None)
        raise SystemExit  # which ends the line's thread

    runtime, calls = OnRay(), []
    actor = runtime.start(dict, Placement(runtime.nodes()[0].id), {"a": 1})
    caller = DirectCaller([actor.handle], [serve("127.0.0.1", hang_up)])
    for tries in (1, 2):  # the second has a new line
        assert list(caller.as_they_come([caller.call(0, "copy")])) == [(0, {"a": 1})]
        assert len(calls) == tries
    runtime.stop(actor)


def test_a_call_on_a_silent_line_ends_when_ray_gives_the_actor_up(cluster):
    runtime, never = OnRay(), threading.Event()
    actor = runtime.start(dict, Placement(runtime.nodes()[0].id))
    runtime.wait_until_started([actor], 60)
    caller = DirectCaller([actor.handle], [serve("127.0.0.1", lambda _: never.wait(60))])
    call = caller.call(0, "copy")
    runtime.stop(actor)
    with pytest.raises(WorkerLostError):
        list(caller.as_they_come([call]))
    never.set()


def test_our_errors_come_back_from_a_task(cluster):
    def refuse():
        raise UnschedulableError("Too few.", [{"GPU": 1.0}])

    with pytest.raises(UnschedulableError, match="Too few") as caught:
        OnRay().on_nodes(refuse, [OnRay().nodes()[0].id])
    assert caught.value.bundles == [{"GPU": 1.0}]


def test_a_node_that_dies_as_a_run_starts_is_left_out_of_its_checks(
    cluster, calm, corpus_file, tmp_path, monkeypatch
):
    doomed, on_nodes, asked = cluster.add_node(num_cpus=1), OnRay.on_nodes, []

    def dying_first(runtime, task, nodes, *arguments):
        if task.__name__ == "_missing" and not asked:
            asked.extend(nodes)
            cluster.remove_node(doomed, allow_graceful=False)
        return on_nodes(runtime, task, nodes, *arguments)

    monkeypatch.setattr(OnRay, "on_nodes", dying_first)
    rayvec.train(corpus_file, tmp_path, **SMALL | TWO)
    assert doomed.node_id in asked and bytes_of(tmp_path) == calm[2]


def test_tasks_answer_in_order_and_one_that_dies_is_run_again(cluster, tmp_path):
    def square(number, folder):
        if number == 1 and not (folder / "died").exists():
            (folder / "died").touch()
            os._exit(1)
        if number == 4:
            raise RayvecError("Four.")
        return number**2

    results = OnRay().map(square, range(1000), tmp_path)
    assert [next(results) for _ in range(4)] == [0, 1, 4, 9] and (tmp_path / "died").exists()
    with pytest.raises(RayvecError, match="Four"):
        next(results)


def test_a_task_that_always_dies_is_given_up(cluster):
    with pytest.raises(WorkerLostError):
        list(OnRay().map(os._exit, [1]))


def test_a_lone_trainer_is_killed(cluster, calm, corpus_file, tmp_path):
    runtime = Watched({("train_kept", 3): kill})
    train_inline(corpus_file, tmp_path, runtime, checkpoint_seconds=0, **TWO | {"trainers": 1})
    assert bytes_of(tmp_path) == calm[1] and report_of(tmp_path)["failures"] == 1


def test_a_node_with_a_trainer_and_a_shard_is_killed(cluster, calm, corpus_file, tmp_path):
    node = cluster.add_node(num_cpus=1)
    runtime = Watched({("train", 12): lambda _: cluster.remove_node(node, allow_graceful=False)})
    train_inline(corpus_file, tmp_path, runtime, checkpoint_seconds=0, **TWO)
    assert bytes_of(tmp_path) == calm[2] and report_of(tmp_path)["failures"] >= 1


def test_a_node_that_drains_hands_its_rows_over(cluster, calm, corpus_file, tmp_path):
    node = cluster.add_node(num_cpus=1)
    runtime = Watched({("train", 12): lambda _: drain(cluster, node)})
    train_inline(corpus_file, tmp_path, runtime, **TWO)
    report = report_of(tmp_path)
    assert bytes_of(tmp_path) == calm[2] and (report["failures"], report["preemptions"]) == (0, 1)
    assert runtime.calls["take_over"] == 1 and runtime.calls["commit"] == 2 * report["rounds"]
    cluster.remove_node(node, allow_graceful=False)


@pytest.mark.slow
def test_a_round_that_would_outlast_the_notice_is_cut(cluster, calm, freeze, corpus_file, tmp_path):
    node = cluster.add_node(num_cpus=1)
    runtime = Watched({("train", 12): lambda it: (freeze(it), drain(cluster, node, seconds=9))})
    train_inline(corpus_file, tmp_path, runtime, stall_seconds=999, **TWO)
    report = report_of(tmp_path)
    assert bytes_of(tmp_path) == calm[2] and (report["failures"], report["preemptions"]) == (0, 1)
    assert runtime.calls["train"] > runtime.calls["commit"] and "restore" not in runtime.calls
    cluster.remove_node(node, allow_graceful=False)


def test_a_run_takes_on_a_node_and_goes_on_without_it(
    cluster, corpus_file, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("rayvec.cluster.actors.SECONDS_BETWEEN_LOOKS", 0)
    nodes = []
    runtime = Watched(
        {
            ("train_kept", 1): lambda _: nodes.append(cluster.add_node(num_cpus=1)),
            ("train", 4): lambda _: cluster.remove_node(nodes[0], allow_graceful=False),
        }
    )
    monkeypatch.setattr("rayvec.cluster.plan.PIECES_FOR_A_TRAINER", 1)
    vectors = train_inline(corpus_file, tmp_path, runtime, epochs=6, quiet=False, **SAFE)
    sizes = [
        line.split()[2]
        for line in capsys.readouterr().err.splitlines()
        if line.startswith("training with")
    ]
    assert (sizes[:2], sizes[-1]) == (["1", "2"], "1") and purity(vectors) > 0.98
    report = report_of(tmp_path)
    assert [epoch["tokens_trained"] for epoch in report["epochs"]] == [report["tokens_read"]] * 6


def test_a_shard_moves_to_a_node_that_joins(
    cluster, calm, corpus_file, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("rayvec.cluster.actors.SECONDS_BETWEEN_LOOKS", 0)
    nodes = []
    runtime = Watched({("train", 5): lambda _: nodes.append(cluster.add_node(num_cpus=1))})
    try:
        train_inline(corpus_file, tmp_path, runtime, quiet=False, **TWO)
    finally:
        cluster.remove_node(nodes[0], allow_graceful=False)
    assert runtime.calls["take_over"] == 1 and "restore" not in runtime.calls
    assert runtime.calls["not ready"] == 1
    assert "2 shards on 2 nodes" in capsys.readouterr().err and bytes_of(tmp_path) == calm[2]


def test_nodes_compile_while_a_large_corpus_is_prepared(
    cluster, calm, corpus_file, tmp_path, monkeypatch
):
    """One of the actors that do so is killed, which is no failure of the run."""
    events = []

    class Listing(Watched):
        def start(self, make, *arguments, **options):
            events.append(make.__name__)
            return super().start(make, *arguments, **options)

        def stop(self, actor):
            events.append("stop")
            super().stop(actor)

        def map(self, *arguments):
            events.append("map")
            return super().map(*arguments)

    monkeypatch.setattr("rayvec.jobs.train.SMALL_BYTES", 0)
    train_inline(corpus_file, tmp_path, Listing({("prepare_to_exchange", 1): kill}), **TWO)
    probes = events[: events.index("map")]
    assert probes and probes == ["Trainer", "Shard"] * (len(probes) // 2)
    later = events[len(probes) :]
    assert later[: later.index("Trainer")].count("stop") == len(probes)
    assert bytes_of(tmp_path) == calm[2] and report_of(tmp_path)["failures"] == 0


# The command, which sends itself a signal at its nth use of some function.
SELF_HARM = """
import importlib, itertools, os, sys
from rayvec.cli.main import main
place, name, nth, number = sys.argv[1:5]
module, calls = importlib.import_module(place), itertools.count(1)
original = getattr(module, name)
def harming(*arguments):
    if next(calls) == int(nth):
        os.kill(os.getpid(), int(number))
    return original(*arguments)
setattr(module, name, harming)
sys.exit(main(sys.argv[5:]))
"""


@pytest.mark.slow
def test_the_driver_is_killed_again_and_again(cluster, calm, corpus_file, tmp_path):
    arguments = [
        "train",
        str(corpus_file),
        *flags(**SMALL | TWO, output=tmp_path, address=cluster.address),
    ]

    def harmed(*how, seconds):
        script = [sys.executable, "-c", SELF_HARM, *map(str, how)]
        done = subprocess.run(
            [*script, *arguments, f"--checkpoint-seconds={seconds}"], capture_output=True, text=True
        )
        return done, sorted(
            int(path.parent.name[:9]) for path in tmp_path.glob("work/checkpoint/*/checkpoint.json")
        )

    in_a_round = ("rayvec.training.exchange", "stiffness_by_table")
    done, saved = harmed(*in_a_round, 3, int(signal.SIGTERM), seconds=300)
    assert (done.returncode, saved) == (1, [3]), done.stderr
    assert done.stderr == "rayvec: Stopped after round 3. The same command resumes.\n"
    # The rows of round 6 are written, and their manifest is not.
    done, saved = harmed(
        "rayvec.store.checkpoints", "write_manifest", 3, int(signal.SIGKILL), seconds=0
    )
    assert (done.returncode, saved) == (-9, [5]) and len(
        os.listdir(tmp_path / "work/checkpoint")
    ) == 2
    done = command(*arguments, "--no-quiet")
    assert done.returncode == 0 and "counting" not in done.stderr, done.stderr
    assert bytes_of(tmp_path) == calm[2] and report_of(tmp_path)["resumed_from_round"] == 5


@pytest.mark.parametrize(("trainers", "devices"), [(None, ["0", "1"]), (4, ["0", "0", "1", "1"])])
def test_cuda_gives_each_trainer_its_gpu(cluster, trainers, devices):
    from rayvec.cluster.placement import place_trainers
    from rayvec.options.sections import ClusterOptions

    runtime = OnRay()
    wait_for(lambda: not any(node.busy for node in runtime.nodes()))
    places = place_trainers(runtime.nodes(), ClusterOptions(trainers=trainers, device="cuda"), 99)
    actors = [runtime.start(lambda: os.environ.copy(), place) for place in places]
    with contextlib.ExitStack() as stack:
        for actor in actors:
            stack.callback(runtime.stop, actor)
        seen = runtime.get([runtime.call(actor, "get", "CUDA_VISIBLE_DEVICES") for actor in actors])
    assert sorted(seen) == devices


def test_cuda_never_falls_back_to_the_cpu(cluster, corpus_file, tmp_path):
    import torch

    if torch.cuda.is_available():
        pytest.skip("this machine has a real GPU")
    with pytest.raises(RayvecError, match="cannot use --device cuda"):
        train_inline(corpus_file, tmp_path, OnRay(), device="cuda", trainers=1)
    assert not (tmp_path / "work").exists()


def test_what_the_cluster_lacks_is_waited_for_and_then_refused(
    cluster, corpus_file, tmp_path, capsys
):
    with pytest.raises(RayvecError, match=r"labelled market=none.*market=on-demand"):
        train_inline(corpus_file, tmp_path, OnRay(), shard_labels="market=none", wait_seconds=1)
    assert "Waiting up to 1 s" in capsys.readouterr().err


def test_a_path_that_workers_cannot_see_is_named(cluster, corpus_file, tmp_path):
    with open(corpus_file) as file:
        os.dup2(file.fileno(), 999)  # so that /proc/self/fd/999 is a file in this process alone
    with (
        contextlib.closing(open(999)),
        pytest.raises(RayvecError, match="cannot see /proc/self/fd/999"),
    ):
        train_inline("/proc/self/fd/999", tmp_path, OnRay())
