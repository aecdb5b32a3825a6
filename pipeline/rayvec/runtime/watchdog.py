"""Ends actors that have frozen, so that whoever waits for one sees it die.

An actor is frozen only if two things hold. It has not answered a call, which it takes in a thread
of its own, for the whole limit. And a task on its node finds that its process has used no CPU time
for half of that: native code may keep Python's threads waiting, but Ray's own threads go on. So
neither a long call nor a slow node counts. The actors of a node that the lookout has given up are
ended too. Ray then never calls them again, even if the node comes back.

While the driver's own calls are answered quickly, no actor is asked.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import psutil
import ray
from ray.exceptions import RayError

from rayvec.runtime.lookout import Lookout
from rayvec.runtime.tasks import pinned
from rayvec_workers.shard_client import Future

# Time is counted in ticks, which stop when the driver itself stands still.
_TICK = 0.25


def _activity(pid: int) -> tuple[float, int] | None:
    """Counters that stand still only when all of a process's threads do."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        switches = 0  # CPU time is coarse, and an idle actor uses little
        for thread in process.threads():
            with contextlib.suppress(psutil.Error):  # only on Linux is a thread a process
                switches += sum(psutil.Process(thread.id).num_ctx_switches())
        return sum(process.cpu_times()[:2]), switches
    return None


@dataclass
class _Watched:
    handle: Any
    name: str
    node: str
    pulse: Future  # None once it is answered
    pid: int | None = None  # once it has started
    asked: float = 0.0  # seconds since the pulse was sent
    looks: list[Future] = field(default_factory=list)
    looked: float = 0.0  # seconds since the last look was sent
    activity: object = ()
    still: float = 0.0  # seconds since that was first seen

    def is_frozen(self, limit: float, look: Any, held_up: float) -> bool:
        """Whether the actor has given no sign of life for `limit`. Called once a tick."""
        self.asked, self.looked, self.still = (
            seconds + _TICK for seconds in (self.asked, self.looked, self.still)
        )
        if self.pulse and ray.wait([self.pulse], timeout=0)[0]:
            (self.pid,), self.looks, self.activity = ray.get([self.pulse]), [], ()
            self.pulse = None
        if not self.pulse:
            if min(self.asked, held_up) >= limit / 8:
                self.pulse, self.asked = self.handle.pid.remote(), 0.0
            return False
        if self.pid is None or self.asked < limit / 4:
            return False
        if self.looked >= limit / 4 and len(self.looks) < 4:  # one may get a frozen worker itself
            self.looks.append(look.options(scheduling_strategy=pinned(self.node)).remote(self.pid))
            self.looked = 0.0
        ready, self.looks = ray.wait(self.looks, timeout=0)
        for activity in ray.get(ready):
            if activity != self.activity:
                self.activity, self.still = activity, 0.0
            elif self.asked >= limit and self.still >= limit / 2:
                return True
        return False


class Watchdog:
    """Watches actors, in a thread that runs for as long as it has any."""

    def __init__(self, lookout: Lookout) -> None:
        self._lookout = lookout
        self._look: Any = ray.remote(num_cpus=0)(_activity)
        self._watched: dict[Any, _Watched] = {}
        self._lock, self._running = threading.Lock(), False

    def add(self, handle: Any, name: str, node: str) -> None:
        if self._lookout.stall_seconds() == math.inf:
            return
        with self._lock:
            self._watched[handle] = _Watched(handle, name, node, handle.pid.remote())
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, daemon=True).start()

    def remove(self, handle: Any) -> None:
        with self._lock:
            self._watched.pop(handle, None)

    def clear(self) -> None:
        """Ends the watching, so that no later call to Ray starts a new one by accident."""
        with self._lock:
            self._watched.clear()

    def _run(self) -> None:
        time.sleep(_TICK)
        while self._tick():
            time.sleep(_TICK)

    def _tick(self) -> bool:
        # Nothing of Ray's may outlive the lock: dropping it during a shutdown ends the process.
        with self._lock:
            limit, held_up = self._lookout.stall_seconds(), self._lookout.held_up_seconds()
            for handle in list(self._watched):
                self._check(self._watched[handle], limit, held_up)
            handle = None
            self._running = bool(self._watched)
            return self._running

    def _check(self, actor: _Watched, limit: float, held_up: float) -> None:
        lookout = self._lookout
        if not lookout.is_lost(actor.node):
            try:
                if lookout.is_in_doubt(actor.node) or not actor.is_frozen(
                    limit, self._look, held_up
                ):
                    return
            except RayError:  # it has died, or its node has; whoever calls it will hear of that
                actor.pulse, actor.asked, actor.looks = actor.handle.pid.remote(), 0.0, []
                return
            lookout.warn(
                f"{actor.name} (process {actor.pid}) has given no sign of life for {limit:g} s "
                "(--stall-seconds), and is ended."
            )
        del self._watched[actor.handle]
        ray.kill(actor.handle)
