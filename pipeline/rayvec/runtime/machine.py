"""What this machine and this process have, and whether Ray is running here. It imports no Ray."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from rayvec.runtime import Node

CGROUP = Path("/sys/fs/cgroup")
_RAYS_PART = 0.3  # of the memory, for its object store


def usable_cpus() -> int:
    """Returns the CPUs that this process may use, under taskset and under a container's limit."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # version 2, 1
        with contextlib.suppress(OSError, ValueError):  # there is none, or its limit is "max"
            quota, period = (
                int(number) for n in names for number in (CGROUP / n).read_text().split()
            )
            if quota > 0:
                cpus = min(cpus or 1, quota // period)
    return max(1, cpus or 1)


def available_memory() -> int:
    """Returns what this node, or the container that this process is in, has free."""
    available = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):
        used = dict(map(str.split, (CGROUP / "memory.stat").read_text().splitlines()))
        left = int((CGROUP / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"])
        available = min(available, max(0, left))
    return available


def memory_limit() -> int:
    """Returns all the memory of this node, or of the container that this process is in."""
    limit = int(psutil.virtual_memory().total)
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # version 2, 1
        with contextlib.suppress(OSError, ValueError):
            limit = min(limit, int((CGROUP / name).read_text()))
    return limit


def as_private_ray() -> Node:
    """Returns the node that a private Ray would make of this machine, apart from its GPUs."""
    store = int((memory := available_memory()) * _RAYS_PART)
    return Node("local", usable_cpus(), memory - store, store=store)


def is_connected() -> bool:
    """Whether this process is connected to a Ray already."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def running_cluster() -> str | None:
    """Returns the cluster of `ray start`, unless only its stale address file is left."""
    usual = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    file = Path(os.environ.get("RAY_TMPDIR", usual), "ray/ray_current_cluster")
    with contextlib.suppress(OSError, UnicodeError):
        if answers(address := file.read_text().strip()):
            return address
    return None


def answers(address: str, seconds: float = 10) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=seconds).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


@dataclass(frozen=True)
class Reservation:
    """What Ray has reserved for this process, if that is a task's or an actor's."""

    cpus: Mapping[str, float]  # by node
    own_node: str
    own_gpus: float

    @property
    def own_cpus(self) -> float:
        return self.cpus.get(self.own_node, 0)


def reservation() -> Reservation | None:
    """Returns the task's own CPUs; or its whole placement group's, if that takes in the task's
    children, as a Tune trial's does. A driver has none, nor has an actor that claims nothing."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized() or ray.util.client.ray.is_connected():
        return None
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        return None
    assigned, node = context.get_assigned_resources(), context.get_node_id()
    cpus, group = defaultdict[str, float](float), ray.util.get_current_placement_group()
    if group and (context.should_capture_child_tasks_in_placement_group or not assigned.get("CPU")):
        table = ray.util.placement_group_table(group)
        for number, bundle in table["bundles"].items():
            cpus[table["bundles_to_node_id"][number]] += bundle.get("CPU", 0)
    else:
        cpus[node] = assigned.get("CPU", 0)
    claimed, gpus = (
        {holder: count for holder, count in cpus.items() if count},
        assigned.get("GPU", 0),
    )
    return Reservation(claimed or {node: 1}, node, gpus) if claimed or gpus else None
