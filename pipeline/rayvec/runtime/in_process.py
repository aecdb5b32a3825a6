"""The runtime for small jobs: tasks are threads, and actors are objects of this process."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any, Generic

import pyarrow as pa

from rayvec.runtime import Loader, Loading, Node, Result
from rayvec.runtime.inline import Inline
from rayvec.runtime.machine import available_memory, reservation, usable_cpus
from rayvec_workers.storage.retries import cancelled_by


class InProcess(Inline):
    def __init__(self) -> None:
        # Whether the GPU exists shows only when a trainer opens it.
        reserved = reservation()
        cpus = max(1, int(reserved.own_cpus)) if reserved else usable_cpus()
        self.node = Node("process", cpus, available_memory(), 1, shares_memory=True)
        self._executions: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._loadings: weakref.WeakSet[Loading] = weakref.WeakSet()

    def close(self) -> None:
        """Ends the executions that an error left half read."""
        for execution in list(self._executions):
            execution.close()
        for loading in list(self._loadings):
            loading.cancel()

    def map(
        self, task: Callable[..., Result], items: Iterable[Any], *shared: Any
    ) -> Iterator[Result]:
        tasks = _TasksInThreads(task, shared, threads := int(self.node.cpus))
        self._executions.add(results := _in_order(tasks, iter(items), 2 * threads))
        return results

    def loader(self, task: Callable[..., pa.Table], *shared: Any) -> Loader:
        def start(items: Sequence[Any], tasks: int) -> Loading:
            self._loadings.add(loading := load_in_threads(task, shared, items, max(1, tasks)))
            return loading

        return start


def load_in_threads(
    task: Callable[..., pa.Table], shared: Sequence[Any], items: Sequence[Any], threads: int
) -> Loading:
    (loading := _TasksInThreads(task, shared, threads)).start(items)
    return loading


class _TasksInThreads(Generic[Result]):
    """Runs task(item, *shared) in a pool of threads."""

    def __init__(self, task: Callable[..., Result], shared: Sequence[Any], threads: int) -> None:
        self._task, self._shared, self._pool = task, shared, futures.ThreadPoolExecutor(threads)
        self.coming, self._cancelled = deque[futures.Future[Result]](), threading.Event()

    def start(self, items: Iterable[Any]) -> None:
        self.coming.extend(self._pool.submit(self._run, item) for item in items)

    def _run(self, item: Any) -> Result:
        with cancelled_by(self._cancelled):
            return self._task(item, *self._shared)

    def result(self) -> list[Result]:
        return [job.result() for job in self.coming]

    def cancel(self) -> None:
        """Returns once no task is running."""
        self._cancelled.set()
        self._pool.shutdown(cancel_futures=True)


def _in_order(
    tasks: _TasksInThreads[Result], items: Iterator[Any], ahead: int
) -> Generator[Result, None, None]:
    try:
        tasks.start(itertools.islice(items, ahead))
        while tasks.coming:
            result = tasks.coming.popleft().result()
            tasks.start(itertools.islice(items, 1))
            yield result
    finally:
        tasks.cancel()
