"""One to three failures at random calls of a run, and the same command again until it finishes.

RAYVEC_SEEDS sets the number of seeds.
"""

import contextlib
import errno
import os
import random
import shutil
import signal
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from helpers import SMALL, bytes_of, report_of, topic_lines
from rayvec import RayvecError
from rayvec.jobs.train import run_training
from rayvec.options.given import Given
from rayvec.runtime import WorkerLostError
from rayvec.runtime.inline import Inline
from rayvec.signals import handled_by, interrupt
from rayvec.training import recovery
from rayvec_workers.shard import Shard
from rayvec_workers.storage import retries
from rayvec_workers.storage.location import Location

SEEDS, BATCH = int(os.environ.get("RAYVEC_SEEDS", 300)), 100
KINDS = ["trainer", "shard", "SIGTERM", "outage", "full disk", "storage gone"]
SHAPES = [
    {"trainers": trainers, "checkpoint_seconds": seconds, "shards": 2, "dim": 4, "epochs": 3}
    for trainers in (1, 2)
    for seconds in (0, 300)
]


class Chaos(Inline):
    """Counts the calls to actors and to storage, and strikes just before those that are planned."""

    def __init__(self, plan=(), seed=0):
        super().__init__()
        self.plan, self.random = list(plan), random.Random(seed)
        self.steps, self.struck = [], []
        self.restart()

    def restart(self):
        self.living, self.errors = [], []

    def step(self, name):
        self.steps.append(name)
        while self.plan and self.is_due(self.plan[0][0]):
            self.strike(self.plan.pop(0)[1])

    def is_due(self, when):
        return len(self.steps) >= when if isinstance(when, int) else self.steps[-1] == when

    def strike(self, kind):
        if kind is None:  # only a point to wait for
            return
        self.struck.append(kind)
        victims = [it for it in self.living if isinstance(it, Shard) == (kind == "shard")]
        if kind == "SIGTERM":
            signal.raise_signal(signal.SIGTERM)
        elif kind in ("trainer", "shard"):
            if victims:
                self.living.remove(self.random.choice(victims))
        else:  # the last is as if the driver were killed: it can clean nothing up
            codes = {"outage": [errno.EIO] * 3, "full disk": [errno.ENOSPC] * 2}
            self.errors = codes.get(kind, [errno.EACCES] * 1000)

    def touch_storage(self, verb):
        self.step(verb)
        if self.errors and (verb == "write" or self.errors[0] != errno.ENOSPC):
            code = self.errors.pop()
            raise OSError(code, os.strerror(code))

    def start(self, make, place, *arguments, **_):
        self.living.append(make(*arguments))
        return self.living[-1]

    def stop(self, actor):
        if actor in self.living:
            self.living.remove(actor)

    def call(self, actor, method, *arguments):
        self.step(method)
        try:
            self.get(arguments)
            if actor in self.living:
                result = getattr(actor, method)(*arguments)
                self.step(f"after {method}")
                if actor in self.living:
                    return result
        except (WorkerLostError, RayvecError) as error:
            return error
        return WorkerLostError("killed")

    def get(self, futures):
        for future in futures:
            if isinstance(future, Exception):
                raise future
        return list(futures)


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
            fatal = {"SIGTERM", "full disk", "storage gone"} & set(runtime.struck[before:])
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
        plan.append((when, rng.choices(KINDS, [3, 3, 3, 1, 1, 2])[0]))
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
    runtime = Chaos([("after save", None), ("stage", "shard"), *then])
    assert finish(tmp_path / "run", runtime, **SHAPES[2]) == [1]
    assert not runtime.plan and bytes_of(tmp_path / "run") == bytes_of(tmp_path / "calm")
