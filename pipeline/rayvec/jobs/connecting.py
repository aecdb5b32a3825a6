"""Where a job runs, which is on Ray or in this process, and connecting to that."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from rayvec.cluster.checks import admit_nodes, check_cluster
from rayvec.cluster.shared_files import SharedFiles
from rayvec.input.sources import RayDataset, Source
from rayvec.jobs.request import Request
from rayvec.options.sections import Config
from rayvec.progress import Progress
from rayvec.runtime import Runtime
from rayvec.runtime.connection import ANY, PRIVATE, PROCESS, named_or_found, open_runtime
from rayvec.runtime.machine import is_connected, reservation
from rayvec.store.runs import LEASE
from rayvec_workers.errors import WARNER
from rayvec_workers.storage.location import Location

# Up to this size, Ray's start would be a noticeable part of the job. docs/performance.md has both.
SMALL_BYTES = 2**30


Connector = Callable[[str | None, Progress], AbstractContextManager[Runtime]]


def address_for(source: Source, config: Config) -> str | None:
    """Returns where a job runs, as `open_runtime` takes it."""
    options = config.cluster
    if is_connected():
        reserved = None if options.address == ANY else reservation()
        if not reserved or options.address == PROCESS:
            return options.address
        if options.uses_gpus:
            return PROCESS if reserved.own_gpus else ANY
        is_all_here = set(reserved.cpus) == {reserved.own_node}
        needs_ray = options.needs_actors or isinstance(source, RayDataset)
        return PROCESS if is_all_here and not needs_ray else options.address
    if address := named_or_found(options.address):
        return address
    if options.needs_actors or options.uses_gpus or source.work_bytes(config.input) > SMALL_BYTES:
        return PRIVATE
    return PROCESS


@contextlib.contextmanager
def connected(
    request: Request, progress: Progress, connect: Connector = open_runtime, trains: bool = True
) -> Iterator[Runtime]:
    """Opens the job's runtime, once its nodes prove fit and see the input and the output."""
    config, source = request.config, request.source
    with connect(address_for(source, config), progress) as runtime:
        runtime.watch(lambda: config.cluster.stall_seconds, WARNER.get())
        if trains:
            check_cluster(config, runtime)
        lease = Location.of(config.run.output or "") / LEASE
        admit_nodes(SharedFiles(request.files_for_workers, [lease]), config, runtime, trains)
        yield runtime
