"""What Ray has reserved for this process, if that is a task's or an actor's."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Reservation:
    cpus: Mapping[str, float]  # by node
    own_node: str
    own_gpus: float

    @property
    def own_cpus(self) -> float:
        return self.cpus.get(self.own_node, 0)


def reservation() -> Reservation | None:
    """The task's own CPUs; or its whole placement group's, if that takes in the task's children,
    as a Tune trial's does. A driver has none, nor has an actor that claims nothing."""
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
    claimed, gpus = {it: count for it, count in cpus.items() if count}, assigned.get("GPU", 0)
    return Reservation(claimed or {node: 1}, node, gpus) if claimed or gpus else None
