"""What a private Ray leaves out. Ray has no options for these, so its own names are replaced.

They serve a dashboard or an autoscaler, and a private Ray has neither. On two cores they would
take a third of a short run.
"""

from __future__ import annotations

import contextlib
import importlib
import uuid
from collections.abc import Iterator
from typing import Any


def _is_known() -> bool:
    """Whether this is the version whose insides were read. Any other keeps what only costs time."""
    import ray

    return ray.__version__.startswith("2.61.")


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    if not hasattr(owner, name):  # another version of Ray: it then behaves as it does by default
        yield
        return
    original = vars(owner)[name] if name in vars(owner) else getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _skipped(*_: Any, **__: Any) -> None:
    """Stands in for work that is not wanted."""


@contextlib.contextmanager
def fewer_processes() -> Iterator[None]:
    """Keeps `ray.init` from starting the processes that a private Ray has no use for."""
    from ray._private import node, utils

    start_raylet = node.Node.start_raylet

    def then_import_ray_data(*arguments: Any, **options: Any) -> None:
        """Uses the wait for the node to import Ray Data, which takes over a second."""
        start_raylet(*arguments, **options)
        importlib.import_module("ray.data")

    # Even with the dashboard and usage statistics off, Ray starts a process for the latter, which
    # asks cloud metadata addresses where it runs.
    with contextlib.ExitStack() as stack:
        for name in ("start_api_server", "start_monitor"):
            stack.enter_context(replaced(node.Node, name, _skipped))
        if _is_known():
            stack.enter_context(replaced(node.Node, "start_log_monitor", _skipped))
            # Makes the node's agent that of a minimal install, which collects no metrics.
            stack.enter_context(replaced(utils, "get_dashboard_dependency_error", ImportError))
            stack.enter_context(replaced(node.Node, "start_raylet", then_import_ray_data))
        yield


class _FixedCluster:
    """Ray Data's cluster autoscaler, for one machine."""

    def __init__(self, *_: Any, **__: Any) -> None:
        import ray
        from ray.data import ExecutionResources

        self.total = ExecutionResources.from_resource_dict(ray.cluster_resources())

    def get_total_resources(self) -> Any:
        return self.total

    try_trigger_scaling = on_executor_shutdown = _skipped


@contextlib.contextmanager
def no_data_actors() -> Iterator[None]:
    """Keeps Ray Data from starting, and waiting for, its statistics and autoscaling actors."""
    with contextlib.ExitStack() as stack:
        if _is_known():
            from ray.data._internal.execution import streaming_executor
            from ray.data._internal.stats import _StatsManager

            for change in [
                (streaming_executor, "create_cluster_autoscaler", _FixedCluster),
                (_StatsManager, "gen_dataset_id_from_stats_actor", lambda: uuid.uuid4().hex),
                (_StatsManager, "register_dataset_to_stats_actor", _skipped),
                (_StatsManager, "update_execution_metrics", _skipped),
            ]:
                stack.enter_context(replaced(*change))
        yield
