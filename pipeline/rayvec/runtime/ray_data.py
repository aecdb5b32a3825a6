"""Everything that calls Ray Data: the stream to the trainers, and reading a user's Dataset."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import queue
import threading
import time
import uuid
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray
import ray.data.exceptions
from ray.data import DataContext, Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata

from rayvec.runtime import Flow, WorkerLostError
from rayvec.runtime.errors import errors_named
from rayvec.runtime.lookout import Lookout
from rayvec_workers.errors import RayvecError
from rayvec_workers.shard_client import Future

_TASKS_IN_AN_EXECUTION = 2000  # an execution's start grows with its tasks: 27 s for 20,000
LEAST_STALL_SECONDS = 30.0  # a task's process may have to start first


class Rayvec(Datasource):
    """One read task for each item, giving one block."""

    def __init__(self, items: Sequence[Any], shared: Future) -> None:
        super().__init__()
        self.items, self.shared = items, shared

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [
            ReadTask(functools.partial(_run, item, self.shared), unknown) for item in self.items
        ]


@functools.cache
def _stay_alive() -> Future:
    """Keeps this worker alive between blocks, as the next would spend seconds on imports. Ray ends
    idle workers when the trainers hold all the CPUs, but spares one that owns an object."""
    return ray.put(None)


def _run(item: Any, shared: Future) -> list[pa.Table]:
    _stay_alive()
    task, arguments = ray.get(shared)
    return [task(item, *arguments)]


def _configure(dataset: Dataset) -> Dataset:
    """Sets the dataset's own copy of the context; the user's stays as it was."""
    context: DataContext = dataset.context
    context.execution_options.preserve_order = True
    context.execution_no_progress_timeout_s = -1  # the consumer may train for long on one block
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    return dataset


def _block_refs(dataset: Dataset) -> Generator[Future, None, None]:
    """Executes a dataset until this is closed, which must be before Ray shuts down."""
    bundles = dataset.iter_internal_ref_bundles()
    try:
        for bundle in bundles:
            yield from bundle.block_refs
    finally:
        del bundles  # its executor stops once nothing refers to it, and a traceback would


def _only_on(nodes: Sequence[str]) -> dict[str, Any]:
    """Returns the arguments of `read_datasource` that keep its tasks on these nodes."""
    selector = {"label_selector": {"ray.io/node-id": f"in({','.join(nodes)})"}}
    is_named = "label_selector" in inspect.signature(ray.data.read_datasource).parameters
    return selector if is_named else {"ray_remote_args": selector}


def _execute(
    items: Sequence[Any], common: Future, flow: Flow, limit: float, name: str
) -> Generator[Future, None, None]:
    """Makes the items' blocks, in tasks that claim no CPU."""
    count = len(items)
    dataset = ray.data.read_datasource(
        Rayvec(items, common),
        override_num_blocks=count,
        num_cpus=0,
        concurrency=min(flow.tasks, count),
        **_only_on(flow.nodes),
    )
    dataset.set_name(name)
    context = _configure(dataset).context
    context.target_max_block_size = None  # a block is never split
    context.execution_no_progress_timeout_s = limit if limit < math.inf else -1
    return _block_refs(dataset)


def _end_executions(name: str, producer: threading.Thread) -> None:
    """Ends the producer, which may be waiting for tasks whose nodes are gone. Ray Data has no call
    for that, but an execution is a thread that bears its dataset's name."""
    deadline = time.monotonic() + LEAST_STALL_SECONDS
    while producer.is_alive() and time.monotonic() < deadline:
        threads: list[Any] = threading.enumerate()
        for thread in threads:
            if name in thread.name and hasattr(thread, "shutdown"):
                thread.shutdown(force=False)
        producer.join(0.05)


def stream(items: Sequence[Any], common: Future, flow: Flow, lookout: Lookout) -> Iterator[Future]:
    """Yields a block for each item, made in executions of `flow.ahead` items, each one in advance.

    Ray Data's own back pressure would do, but an execution that is held back polls without rest,
    and takes half a core from the trainers. Starting one blocks, so a thread does that.
    """
    made: queue.SimpleQueue[Any] = queue.SimpleQueue()
    ahead = min(flow.ahead, _TASKS_IN_AN_EXECUTION)
    room, closed, name = threading.Semaphore(2), threading.Event(), f"rayvec-{uuid.uuid4().hex}"

    def execute(left: Sequence[Any]) -> None:
        """Makes these blocks. Tasks change nothing, so if none comes in time they are run again,
        with twice the time: a frozen task cannot be told from a slow one."""
        limit = max(lookout.stall_seconds(), LEAST_STALL_SECONDS)
        while left and not closed.is_set():
            try:
                with contextlib.closing(_execute(left, common, flow, limit, name)) as refs:
                    while not closed.is_set() and (ref := next(refs, None)):
                        made.put(ref)
                        left = left[1:]
                return
            except errors_named(ray.data.exceptions, "ExecutionTimeoutError"):
                lookout.warn(
                    f"No block of the corpus has come for {limit:g} s, so it is read again."
                )
                limit *= 2

    def produce() -> None:
        try:
            for start in range(0, len(items), ahead):
                room.acquire()
                execute(items[start : start + ahead])
                if closed.is_set():
                    return
        except BaseException as error:
            made.put(error)

    def take() -> Any:
        while True:
            with contextlib.suppress(queue.Empty):
                return made.get(timeout=1)
            if not lookout.usable().keys() >= set(flow.nodes):  # Ray may keep a task waiting for it
                raise WorkerLostError("A node that reads the corpus is gone.")

    producer = threading.Thread(target=produce, daemon=True)
    producer.start()
    try:
        for number in range(1, len(items) + 1):
            if isinstance(ref := take(), BaseException):
                raise ref
            if number % ahead == 0:
                room.release()
            yield ref
    finally:
        closed.set()
        room.release()
        with contextlib.suppress(RayvecError):
            lookout.asking_head(lambda: _end_executions(name, producer))


def arrow_blocks(dataset: Dataset) -> Generator[Future, None, None]:
    """Yields a user's dataset, in order. The added step gives Arrow tables, and a context of our
    own."""
    tables = dataset.map_batches(lambda block: block, batch_size=None, batch_format="pyarrow")
    return _block_refs(_configure(tables))
