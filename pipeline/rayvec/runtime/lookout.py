"""Which of a cluster's nodes can be counted on: not those that drain, nor those that are silent.

Ray takes about a minute to give up a host that is cut off, and meanwhile every call to it waits.
So the driver connects to each node's port once a second, and gives up a node much sooner. No wait
in this module outlasts a lost node or a lost head.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import ray

from rayvec.runtime import Future, Notices, Result, WorkerLostError
from rayvec_workers.errors import RayvecError
from rayvec_workers.threads import in_thread

TICK = 0.25  # seconds: how often a wait looks up
_FRESH_SECONDS = 0.5
_PROBE_SECONDS, _CONNECT_SECONDS = 1.0, 2.0
_LEAST_SILENCE = 5.0
_USUAL_NOTICE = 30.0  # for a drain that names no deadline
_HEAD = "head"  # among the ids of the nodes, for the cluster's own address


def node_name(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})"


@dataclass
class _Port:
    name: str
    host: str
    number: int
    silence: float = 0.0  # seconds for which it has not answered
    is_reported: bool = False
    probation: float = 0.0  # seconds for which it must answer, once it has been given up

    async def answers(self) -> bool:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                (await asyncio.open_connection(self.host, self.number))[1].close()
        except OSError:
            return False
        return True


class Lookout:
    """Watches the nodes. On a private Ray, whose one node is the driver's, it starts no thread."""

    def __init__(self, is_local: bool) -> None:
        self.stall_seconds: Callable[[], float] = lambda: math.inf
        self.warn: Callable[[str], None] = lambda text: None
        self.had_notice: set[str] = set()  # these nodes have drained, or still do
        self._is_local, self._closed = is_local, threading.Event()
        context = ray.get_runtime_context()
        host, _, port = context.gcs_address.rpartition(":")
        head = _Port(f"The cluster's head at {context.gcs_address}", host.strip("[]"), int(port))
        self._own_node, self._ports = context.get_node_id(), {_HEAD: head}
        self._alive: list[dict[str, Any]] = []
        self._deadlines: dict[str, float] = {}
        self._looked = -math.inf
        self._probing: futures.Future[None] | None = None
        self._waits: list[float] = []  # when each `get` began that is still waiting
        self._answered = time.monotonic()  # when a `get` last ended

    def watch(self, stall_seconds: Callable[[], float], warn: Callable[[str], None]) -> None:
        self.stall_seconds, self.warn = stall_seconds, warn
        if not (self._is_local or self._probing):
            self._probing = in_thread(lambda: asyncio.run(self._probe()))

    def close(self) -> None:
        self._closed.set()

    @property
    def _limit(self) -> float:
        """A host's kernel answers however busy the host is, so a node gets less time than an
        actor."""
        return max(_LEAST_SILENCE, self.stall_seconds() / 3)

    async def _probe(self) -> None:
        """Calls nothing of Ray's, which may hang, or be shut down meanwhile."""
        while not self._closed.is_set():
            began, ports = time.monotonic(), list(self._ports.items())
            probes = [port.answers() for _, port in ports]
            _, *answers = await asyncio.gather(asyncio.sleep(_PROBE_SECONDS), *probes)
            passed = min(time.monotonic() - began, _CONNECT_SECONDS)  # the driver may stand still
            for (node, port), has_answered in zip(ports, answers, strict=True):
                port.silence = 0.0 if has_answered else port.silence + passed
                if port.silence >= self._limit:
                    # Ray's connections to it have backed off, and take as long again to go on.
                    port.probation = max(port.probation, 2 * port.silence)
                elif has_answered:
                    port.probation = max(0.0, port.probation - passed)
                head = self._ports[_HEAD]
                is_told = port is not head and port.host == head.host and head.is_reported
                if not (node in self.had_notice or is_told or self._closed.is_set()):
                    self._report(port)

    def _report(self, port: _Port) -> None:
        if port.silence >= self._limit / 4 and not port.is_reported:
            port.is_reported = True
            self.warn(
                f"{port.name} does not answer. It counts as lost after {self._limit:.0f} s "
                "(see --stall-seconds)."
            )
        elif port.is_reported and not port.silence:
            port.is_reported = False
            self.warn(f"{port.name} answers again.")

    def is_lost(self, node: str) -> bool:
        return node in (ports := self._ports) and ports[node].probation > 0

    def is_in_doubt(self, node: str) -> bool:
        """Whether this node or the head has missed the last probe."""
        return any(port.silence for key, port in self._ports.items() if key in (node, _HEAD))

    def _check_head(self, patience: int = 1) -> None:
        if (head := self._ports[_HEAD]).silence >= patience * self._limit:
            raise RayvecError(
                f"{head.name} has not answered for {head.silence:.0f} s. "
                "When a cluster runs again, the same command resumes."
            )

    def asking_head(self, question: Callable[[], Result]) -> Result:
        """Runs what needs the head. Left to itself, Ray would wait, and then end this process."""
        if self._is_local:
            return question()
        self._check_head()
        answer = in_thread(question)
        while not futures.wait([answer], TICK).done:
            self._check_head()
        return answer.result()

    def _look(self) -> None:
        from ray._private.state import state

        self._looked = time.monotonic()
        # In this order, as a node that has drained is gone in a moment.
        draining, nodes = self.asking_head(lambda: (state.get_draining_nodes(), ray.nodes()))
        self._alive = [node for node in nodes if node["Alive"]]
        self._deadlines = {node: milliseconds / 1000 for node, milliseconds in draining.items()}
        self.had_notice |= draining.keys()
        self._ports = {_HEAD: self._ports[_HEAD]} | {
            node["NodeID"]: self._ports.get(node["NodeID"])
            or _Port(
                f"The node {node_name(node)}", node["NodeManagerAddress"], node["NodeManagerPort"]
            )
            for node in self._alive
        }

    def usable(self) -> dict[str, dict[str, Any]]:
        """Returns the nodes that may be given work, by id, as `ray.nodes` describes them."""
        self._look()
        nodes = {node["NodeID"]: node for node in self._alive}
        return {
            key: node
            for key, node in nodes.items()
            if key not in self.had_notice and not self.is_lost(key)
        }

    def notices(self) -> Notices:
        if not self._is_local and time.monotonic() - self._looked > _FRESH_SECONDS:
            self._look()
        left = {
            node: max(0.0, deadline - time.time()) if deadline else _USUAL_NOTICE
            for node, deadline in self._deadlines.items()
        }
        return Notices(left, self._own_node)

    def finished(self, calls: Sequence[Future], count: int) -> list[Future]:
        """Waits a moment for `count` of the calls to end, and returns those that have."""
        if not (
            done := ray.wait(list(calls), num_returns=count, timeout=TICK, fetch_local=False)[0]
        ):
            self._check_head(patience=2)  # actors need no head, and may yet write a checkpoint
        return done

    def get(self, calls: Sequence[Future], meanwhile: Callable[[], None]) -> list[Any]:
        """Does `ray.get`, and calls `meanwhile` several times a second."""
        values, waiting = dict[Future, Any](), list(dict.fromkeys(calls))
        self._waits.append(began := time.monotonic())
        try:
            while waiting:
                if done := self.finished(waiting, len(waiting)):
                    values.update(zip(done, self._fetch(done), strict=True))
                if waiting := [call for call in waiting if call not in values]:
                    meanwhile()
        finally:
            self._waits.remove(began)
        self._answered = time.monotonic()
        return [values[call] for call in calls]

    def held_up_seconds(self) -> float:
        """Returns how long the driver has gone without an answer that it may be waiting for."""
        return time.monotonic() - min([self._answered, *self._waits])

    def _fetch(self, done: Sequence[Future]) -> list[Any]:
        """A large value stays on its node until now. A fetch that times out starts afresh."""
        seconds = self._limit
        while True:
            with contextlib.suppress(ray.exceptions.GetTimeoutError):
                return ray.get(list(done), timeout=None if seconds == math.inf else seconds)
            if any(map(self.is_lost, self._ports)):
                raise WorkerLostError("A node that holds a result does not answer.")
            seconds *= 2
