"""The runtime for small jobs: tasks are threads, and actors are objects of this process."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from rayvec.runtime import Flow, Node, Result
from rayvec.runtime.inline import Inline
from rayvec.runtime.machine import available_memory, reservation, usable_cpus
from rayvec_workers.shard_client import Future
from rayvec_workers.storage.retries import cancelled_by


class InProcess(Inline):
    def __init__(self) -> None:
        # Whether the GPU exists shows only when a trainer opens it.
        reserved = reservation()
        cpus = max(1, int(reserved.own_cpus)) if reserved else usable_cpus()
        self.node = Node("process", cpus, available_memory(), 1, shares_memory=True)
        self._executions: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    def close(self) -> None:
        """Ends the executions that an error left half read."""
        for execution in list(self._executions):
            execution.close()

    def map(
        self, task: Callable[..., Result], items: Iterable[Any], *shared: Any
    ) -> Iterator[Result]:
        threads = int(self.node.cpus)
        self._executions.add(results := _in_threads(task, items, shared, threads, 2 * threads))
        return results

    def stream(
        self, task: Callable[..., pa.Table], items: Sequence[Any], *shared: Any, flow: Flow
    ) -> Generator[Future, None, None]:
        self._executions.add(blocks := _in_threads(task, items, shared, flow.tasks, flow.ahead))
        return blocks


def _in_threads(
    task: Callable[..., Result],
    items: Iterable[Any],
    shared: Sequence[Any],
    threads: int,
    ahead: int,
) -> Generator[Result, None, None]:
    """Yields the results in order. Once it is closed, no task is running."""
    items, closed, pool = iter(items), threading.Event(), ThreadPoolExecutor(threads)

    def run(item: Any) -> Result:
        with cancelled_by(closed):
            return task(item, *shared)

    try:
        coming = deque(pool.submit(run, item) for item in itertools.islice(items, ahead))
        while coming:
            result = coming.popleft().result()
            coming.extend(pool.submit(run, item) for item in itertools.islice(items, 1))
            yield result
    finally:
        closed.set()
        pool.shutdown(cancel_futures=True)
