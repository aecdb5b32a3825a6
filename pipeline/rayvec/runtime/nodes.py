"""A Ray cluster's nodes as a run sees them: their memory, and which of them take part."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import ray

from rayvec.runtime import Node, WorkerLostError
from rayvec.runtime.lookout import Lookout, node_name
from rayvec.runtime.machine import Reservation, memory_limit
from rayvec_workers.errors import RayvecError

_KILLED_AT = 0.95  # of a node's memory: there Ray's monitor starts to end workers
FRESH_SECONDS = 1.0

OnNodes = Callable[[Callable[[], int], Sequence[str]], dict[str, int]]


def _reported(lookout: Lookout) -> list[Node]:
    from ray._private.state import available_resources_per_node

    free, nodes = lookout.asking_head(available_resources_per_node), []
    for key, node in sorted(lookout.usable().items()):
        total = node["Resources"]
        unclaimed = free.get(key, total)
        nodes.append(
            Node(
                id=key,
                cpus=unclaimed.get("CPU", 0),
                memory=int(unclaimed.get("memory", 0)),
                gpus=unclaimed.get("GPU", 0),
                labels=node.get("Labels", {}),
                name=node_name(node),
                busy=any(unclaimed.get(kind, 0) < total.get(kind, 0) for kind in ("CPU", "GPU")),
                all_cpus=total.get("CPU", 0),
                store=int(total.get("object_store_memory", 0)),
            )
        )
    return nodes


class Roster:
    """Meets each node once: it asks whether the node is fit, and for its memory.

    Ray's own figure leaves the object store out, unless the figure was given. KubeRay gives the
    container's whole limit. Only the node can tell which it is, and `on_nodes` asks it.
    """

    def __init__(
        self, lookout: Lookout, reserved: Reservation | None, on_nodes: OnNodes | None
    ) -> None:
        self.lookout, self._reserved, self._on_nodes = lookout, reserved, on_nodes
        self.is_fit: Callable[[Node], bool] = lambda node: True
        self.wait: Callable[[], None] = lambda: None
        self._fit: dict[str, bool] = {}
        self._limits: dict[str, int] = {}
        self._slots: dict[str, int] = {}
        self._looked = -math.inf

    def nodes(self) -> list[Node]:
        nodes = _reported(self.lookout)
        if self._reserved:
            cpus = self._reserved.cpus
            nodes = [
                replace(node, cpus=cpus[node.id], all_cpus=cpus[node.id], gpus=0, busy=False)
                for node in nodes
                if node.id in cpus
            ]
        # A node that comes back is met again, as its first check may have been cut off.
        self._fit = {node.id: self._fit[node.id] for node in nodes if node.id in self._fit}
        new = [node for node in nodes if node.id not in self._fit]
        self._fit |= {node.id: True for node in new}  # for now: `is_fit` may look at the nodes too
        self._fit |= {node.id: self.is_fit(node) for node in new}
        if self._on_nodes and (ids := [node.id for node in new if self._fit.get(node.id)]):
            # A node that lacks our code fails the next check by name.
            with contextlib.suppress(WorkerLostError, ray.exceptions.RayError):
                self._limits |= self._on_nodes(memory_limit, ids)
        return [self._without_store(node) for node in nodes if self._fit.get(node.id)]

    def _without_store(self, node: Node) -> Node:
        if node.id not in self._limits:
            return node
        room = max(0, int(_KILLED_AT * self._limits[node.id]) - (node.store or 0))
        return replace(node, memory=min(node.memory, room))

    def slots(self) -> dict[str, int]:
        """Returns how many data tasks each node is to run at once. A node without CPUs runs
        none."""
        if time.monotonic() - self._looked > FRESH_SECONDS:
            if not (nodes := [node for node in self.nodes() if node.can_work]):
                self.wait()
                nodes = [node for node in self.nodes() if node.can_work]
            if not nodes:
                raise RayvecError("No node of the cluster has a CPU to read the corpus. Add one.")
            nodes = [node for node in nodes if node.all_cpus] or nodes
            self._slots = {node.id: max(1, int(node.all_cpus)) for node in nodes}
            self._looked = time.monotonic()
        return self._slots

    def forget(self) -> None:
        """Makes the next `slots` look at the cluster afresh."""
        self._looked = -math.inf
