"""Asking an autoscaler for what a run lacks, and waiting for it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from rayvec.cluster.placement import UnschedulableError, trainer_bundles
from rayvec.options.sections import ClusterOptions
from rayvec.runtime import Node, Runtime
from rayvec_workers.errors import warn

Result = TypeVar("Result")

_GRACE = 3.0  # seconds of silent waiting: Ray is slow to free the CPUs of a run that has ended


def ask_for_trainers(options: ClusterOptions, nodes: Sequence[Node], runtime: Runtime) -> None:
    """Asks for the nodes of --trainers, in place of any earlier request."""
    runtime.request(trainer_bundles(options, nodes) if options.trainers else [], {})


def when_schedulable(attempt: Callable[[], Result], runtime: Runtime, seconds: float) -> Result:
    """Repeats `attempt` while the cluster lacks something, for at most `seconds`."""
    began, told = time.monotonic(), False
    deadline, silent_until = began + seconds, began + (_GRACE if seconds > 2 * _GRACE else 0)
    while True:
        try:
            return attempt()
        except UnschedulableError as error:
            if time.monotonic() >= deadline or runtime.is_local:
                raise
            if time.monotonic() >= silent_until:
                if not told:
                    warn(f"{error} Waiting up to {seconds:g} s (--wait-seconds).")
                runtime.request(error.bundles, error.labels)
                told = True
            time.sleep(0.5)
