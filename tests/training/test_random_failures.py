"""Failures and notices at random calls of a run, and the same command again until it finishes.

RAYVEC_SEEDS sets the number of seeds.
"""

import contextlib
import dataclasses
import os
import random
import shutil
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from chaos import Chaos
from helpers import SMALL, bytes_of, report_of, topic_lines
from rayvec import RayvecError
from rayvec.cluster import placement
from rayvec.cluster.needs import Workload
from rayvec.jobs.train import run_training
from rayvec.options.given import Given
from rayvec.runtime import WorkerLostError
from rayvec.runtime.inline import Inline
from rayvec.signals import handled_by, interrupt
from rayvec.training import recovery
from rayvec_workers import shard
from rayvec_workers.storage import retries
from rayvec_workers.storage.location import Location

SEEDS, BATCH = int(os.environ.get("RAYVEC_SEEDS", 300)), 100
KINDS = ["trainer", "shard", "SIGTERM", "outage", "full disk", "storage gone"]
KINDS += ["drain", "all drain", "driver drains"]
SHAPES = [
    {"trainers": trainers, "checkpoint_seconds": seconds, "shards": shards, "dim": 4, "epochs": 3}
    for trainers in (1, 2)
    for seconds, shards in ((0, 2), (300, None))
]


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "a.txt").write_text("\n".join(map(" ".join, topic_lines(700))))
    return path


@pytest.fixture
def finish(source, monkeypatch):
    """Repeats the command until nothing strikes it. Gives each unfinished try's saved round."""
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: None)
    for module in (recovery, retries):
        monkeypatch.setattr(module, "time", clock)
    waiting = SimpleNamespace(monotonic=time.monotonic, sleep=lambda it: current[0].sleep(it))
    monkeypatch.setattr(placement, "time", waiting)
    monkeypatch.setattr("rayvec.cluster.actors.SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    retried, current = Location.retried, []

    def failing(location, verb, operation):
        def attempt(*arguments):
            if current and threading.current_thread() is threading.main_thread():
                current[0].touch_storage(verb)
            return operation(*arguments)

        return retried(location, verb, attempt)

    monkeypatch.setattr(Location, "retried", failing)

    def finish(folder, runtime, **options):
        saved = []
        while True:
            runtime.restart()
            current[:], before, error = [runtime], len(runtime.struck), None
            try:
                with handled_by(interrupt):
                    run_training(
                        source, Given.of("train", SMALL | options | {"output": folder}), connect
                    )
            except (KeyboardInterrupt, RayvecError) as caught:
                error = caught
            current.clear()
            (folder / "lease.json").unlink(missing_ok=True)  # as if this process had ended
            if len(runtime.struck) == before:
                assert error is None
                return saved
            # Deaths and outages are overcome within the command.
            fatal = {"SIGTERM", "driver drains", "full disk", "storage gone"}
            fatal &= set(runtime.struck[before:])
            assert error is None or fatal or "6 times" in str(error), error
            # Once the whole result is staged, the next try only moves it into place.
            if (folder / "work/job.json").exists() and not (
                folder / "work/staged/run.json"
            ).exists():
                manifests = folder.glob("work/checkpoint/*/checkpoint.json")
                saved.append(max((int(path.parent.name[:9]) for path in manifests), default=0))

    def connect(address, progress):
        return contextlib.nullcontext(current[0])

    return finish


def plan_of(seed, steps):
    """Later failures mostly follow closely, and so fall into the recovery from the one before."""
    rng = random.Random(seed)
    training = range(steps.index("connect"), len(steps) - steps[::-1].index("after run"))
    when, plan = rng.choice(rng.choice([range(len(steps)), training, training])), []
    for _ in range(rng.randint(1, 3)):
        plan.append((when, rng.choices(KINDS, [3, 3, 3, 1, 1, 2, 6, 2, 1])[0]))
        when += rng.randrange(rng.choice([15, 40, 150]))
    return plan


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(BATCH, SEEDS, BATCH))]
)
def test_the_same_command_always_ends_on_the_undisturbed_bytes(first, finish, tmp_path):
    calm, struck = [], Counter()
    for number, shape in enumerate(SHAPES):
        finish(folder := tmp_path / f"calm-{number}", runtime := Chaos(), **shape)
        calm.append((bytes_of(folder), report_of(folder)["epochs"], runtime.steps))
    for seed in range(first, first + BATCH):
        shape, (expected, epochs, steps) = SHAPES[seed % 4], calm[seed % 4]
        runtime, folder = Chaos(plan := plan_of(seed, steps), seed), tmp_path / "run"
        print("seed", seed, plan)
        if seed % 3 == 0:  # over an old run
            shutil.copytree(tmp_path / "calm-0", folder)
            manifest = Path(folder, "run.json")
            manifest.write_text(manifest.read_text().replace('"seed": 0', '"seed": 1'))
        saved = finish(folder, runtime, **shape, overwrite=True)
        report = report_of(folder)
        assert bytes_of(folder) == expected and report["epochs"] == epochs
        assert saved == sorted(saved) and report["resumed_from_round"] == max(saved, default=0)
        assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "calm-0"))
        struck.update(runtime.struck)
        shutil.rmtree(folder)
    assert set(struck) == set(KINDS) and struck.total() > 1.5 * BATCH


@pytest.mark.parametrize(
    "then",
    [
        [("prepare_to_exchange", "SIGTERM"), ("connect", "trainer")],
        [("prepare_to_exchange", None), ("connect", "trainer")] * 5,
    ],
)
def test_shards_that_were_never_restored_are_never_saved(then, finish, tmp_path):
    finish(tmp_path / "calm", Chaos(), **SHAPES[2])
    runtime = Chaos([("after save_copy", None), ("stage", "shard"), *then])
    assert finish(tmp_path / "run", runtime, **SHAPES[2]) == [1]
    assert not runtime.plan and bytes_of(tmp_path / "run") == bytes_of(tmp_path / "calm")


@pytest.mark.parametrize("seconds", [0, 30])
@pytest.mark.parametrize(
    ("shape", "kind"), [(1, "drain"), (1, "all drain"), (3, "drain"), (3, "all drain")]
)
def test_a_notice_costs_no_finished_round(shape, kind, seconds, finish, tmp_path, recwarn):
    finish(tmp_path / "calm", calm := Chaos(), **SHAPES[shape])
    method, merge = ("train_kept",) * 2 if shape == 1 else ("train", "commit")
    plan = [(f"after {merge}", None), (method, kind)]
    runtime = Chaos(plan, lives=[300], notices=[seconds])
    assert finish(tmp_path / "run", runtime, **SHAPES[shape]) == []
    assert bytes_of(tmp_path / "run") == bytes_of(tmp_path / "calm")
    steps, calm_steps, report = (
        Counter(runtime.steps),
        Counter(calm.steps),
        report_of(tmp_path / "run"),
    )
    assert steps[merge] == calm_steps[merge] and report["failures"] == 0 < report["preemptions"]
    # Only a round that has no time left is done again, and only with nowhere to go is a file read.
    assert (steps[method] > calm_steps[method]) == (shape == 3 and not seconds)
    assert bool(steps["restore"]) == (kind == "all drain")


def test_only_the_leaving_nodes_shard_moves_and_it_moves_on_to_a_new_node(finish, tmp_path):
    runtime = Chaos([("after commit", "drain")], nodes=3, lives=[250], notices=[30])
    finish(tmp_path / "run", runtime, **SHAPES[3] | {"trainers": 3, "epochs": 9})
    assert runtime.steps.count("take_over") == 2 and report_of(tmp_path / "run")["shards"] == 3


def test_a_trainer_that_is_stuck_at_a_move_is_replaced(finish, tmp_path):
    class Stuck(Chaos):
        def call(self, actor, method, *arguments):
            if method == "ping":
                stuck.append(actor)
                return WorkerLostError("It gave no answer in time.")
            assert actor not in stuck
            return super().call(actor, method, *arguments)

    stuck, options = [], SHAPES[3] | {"trainers": 3}
    finish(tmp_path / "run", Stuck([("after commit", "drain")], 0, 3, [10**6], [30]), **options)
    assert len(stuck) == 3 and report_of(tmp_path / "run")["failures"] == 0


def test_the_driver_stops_with_a_checkpoint_when_its_own_node_drains(finish, tmp_path):
    finish(tmp_path / "calm", Chaos(), **SHAPES[3])
    runtime = Chaos([("after commit", "driver drains")], notices=[30])
    assert finish(tmp_path / "run", runtime, **SHAPES[3]) == [1]
    assert bytes_of(tmp_path / "run") == bytes_of(tmp_path / "calm")


def test_a_shard_that_lives_goes_back_without_reading_a_file(finish, tmp_path, monkeypatch):
    finish(tmp_path / "calm", Chaos(), **SHAPES[2])
    loaders, load = set(), shard.load_rows
    monkeypatch.setattr(shard, "load_rows", lambda *it: (loaders.add(it[3]), load(*it)))
    # The shard dies once the checkpoint is whole, and before the next is begun.
    runtime = Chaos([("after save_copy", None), ("write", None), ("stage", "shard")])
    runtime.in_background = Inline().in_background
    finish(tmp_path / "run", runtime, **SHAPES[2])
    assert len(loaders) == 1 and runtime.steps.count("restore") == 2
    assert bytes_of(tmp_path / "run") == bytes_of(tmp_path / "calm")


def test_inside_a_task_the_drivers_notice_saves_each_round_and_stops_nothing(finish, tmp_path):
    finish(tmp_path / "calm", calm := Chaos(), **SHAPES[3])
    (runtime := Chaos([("after commit", "driver drains")], notices=[0])).is_reserved = True
    assert finish(tmp_path / "run", runtime, **SHAPES[3]) == []
    assert bytes_of(tmp_path / "run") == bytes_of(tmp_path / "calm")
    assert (
        runtime.steps.count("save") == runtime.steps.count("commit") == calm.steps.count("commit")
    )


def test_a_lost_lone_trainer_has_no_shard_left_to_write_to(finish, tmp_path):
    finish(tmp_path / "calm", calm := Chaos(), **SHAPES[1])
    runtime = Chaos([("flush", "trainer")])
    finish(tmp_path / "run", runtime, **SHAPES[1])
    assert runtime.steps.count("start") == 2 * calm.steps.count("start")
    assert bytes_of(tmp_path / "run") == bytes_of(tmp_path / "calm")


def test_shards_that_live_give_up_their_room_if_the_others_need_it(finish, tmp_path, monkeypatch):
    """Four shards of 12 fit on four nodes of 20. Three of 16 fit, but not beside the old ones."""
    monkeypatch.setattr(Workload, "shard_memory", lambda _, shards, *__: 48e9 / shards)
    runtime = Chaos([("after commit", "power off")], nodes=4)
    runtime.node = dataclasses.replace(runtime.node, memory=20 * 10**9)
    assert finish(tmp_path / "run", runtime, **SHAPES[3] | {"trainers": 4}) == []
    assert report_of(tmp_path / "run")["shards"] == 3 and "sleep" not in runtime.steps
