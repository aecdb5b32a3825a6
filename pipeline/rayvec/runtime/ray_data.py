"""Everything that calls Ray Data: the stream of each trainer, and reading a user's Dataset."""

from __future__ import annotations

import functools
import inspect
import math
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any

import pyarrow as pa
import ray
import ray.data.exceptions
from ray.data import DataContext, Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata

from rayvec.runtime.errors import errors_named, ray_errors
from rayvec_workers.shard_client import Future
from rayvec_workers.threads import in_thread

_ONE_AT_A_TIME = threading.Lock()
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


def start_helpers() -> None:
    """Has Ray Data start its own actors, by an execution that needs no task. They would otherwise
    start beside the first trainer that reads, and all would depend on that spot machine."""
    list(_block_refs(_configure(ray.data.from_blocks([pa.table({"a": [0]})]).limit(1))))


def start_worker(warm_up: Callable[[], None]) -> None:
    """As a task, leaves a process behind that is ready for the stream's tasks."""
    _stay_alive()
    warm_up()


def _on_this_node() -> dict[str, Any]:
    """Returns the arguments of `read_datasource` that keep its tasks here."""
    selector = {"label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
    is_named = "label_selector" in inspect.signature(ray.data.read_datasource).parameters
    return selector if is_named else {"ray_remote_args": selector}


def _execute(
    items: Sequence[Any], common: Future, tasks: int, limit: float
) -> Generator[Future, None, None]:
    """Makes the items' blocks, in tasks that claim no CPU."""
    dataset = ray.data.read_datasource(
        Rayvec(items, common),
        override_num_blocks=len(items),
        num_cpus=0,
        concurrency=min(tasks, len(items)),
        **_on_this_node(),
    )
    context = _configure(dataset).context
    context.target_max_block_size = None  # a block is never split
    context.execution_no_progress_timeout_s = limit if limit < math.inf else -1
    return _block_refs(dataset)


class Execution:
    """A `Loading` that is an execution of Ray Data, run by this process and on its node.

    One long execution with back pressure would do for a whole stream, but while it is held back it
    polls without rest, and takes half a core from the trainers.
    """

    def __init__(self, items: Sequence[Any], common: Future, tasks: int, limit: float) -> None:
        self._is_cancelled, limit = False, max(limit, LEAST_STALL_SECONDS)
        self._blocks = in_thread(lambda: self._make(items, common, tasks, limit))

    def _make(self, items: Sequence[Any], common: Future, tasks: int, limit: float) -> list[Future]:
        """Tasks change nothing, so if no block comes in time they are run again, with twice the
        time: a frozen task cannot be told from a slow one."""
        made: list[Future] = []
        # Beside a cancelled one's task, Ray would start another process, which takes seconds.
        with _ONE_AT_A_TIME:
            while len(made) < len(items) and not self._is_cancelled:
                try:
                    made.extend(_execute(items[len(made) :], common, tasks, limit))
                except errors_named(ray.data.exceptions, "ExecutionTimeoutError"):
                    limit *= 2
        return made

    def result(self) -> list[pa.Table]:
        with ray_errors():
            return ray.get(self._blocks.result())

    def cancel(self) -> None:
        """An execution that has begun runs to its end, but is not tried again."""
        self._is_cancelled = True


def arrow_blocks(dataset: Dataset) -> Generator[Future, None, None]:
    """Yields a user's dataset, in order. The added step gives Arrow tables, and a context of our
    own."""
    tables = dataset.map_batches(lambda block: block, batch_size=None, batch_format="pyarrow")
    return _block_refs(_configure(tables))
