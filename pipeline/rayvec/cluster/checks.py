"""What is checked and compiled on the cluster before training, and on each node that joins."""

from __future__ import annotations

import contextlib
import importlib.util
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rayvec.cluster.needs import model_of
from rayvec.cluster.placement import (
    UnschedulableError,
    ask_for_trainers,
    place_trainers,
    shard_nodes,
    when_schedulable,
)
from rayvec.cluster.shared_files import SharedFiles
from rayvec.cluster.starter import START_SECONDS
from rayvec.options.sections import Config
from rayvec.runtime import Node, Placement, Runtime, WorkerLostError
from rayvec_workers.errors import WARNER, RayvecError
from rayvec_workers.kernels import Backend
from rayvec_workers.layout import Layout
from rayvec_workers.records import Model, Vocabulary
from rayvec_workers.shard import Shard
from rayvec_workers.trainer import Trainer

_PACKAGES = {
    "numba": ["numba"],
    "torch": ["numba", "torch"],
    "triton": ["numba", "torch", "triton"],
}
_FREEING_SECONDS = 10.0  # Ray frees an actor's GPU a moment after it ends
_PROBE_WORDS = 10**5  # as deep a tree as most, so that the kernel compiled now serves the run


def check_cluster(config: Config, runtime: Runtime) -> None:
    """Checks the CPUs, GPUs, labels, packages and kernels, which takes no vocabulary."""
    options = config.cluster

    def attempt() -> list[Placement]:
        nodes = runtime.nodes()
        shard_nodes(nodes, options.shard_labels)
        return place_trainers(nodes, options, len(nodes))

    places = when_schedulable(attempt, runtime, options.wait_seconds)
    runtime.request([], {})
    _check_trainers(list({place.node: place for place in places}.values()), config, runtime)


def admit_nodes(files: SharedFiles, config: Config, runtime: Runtime, trains: bool) -> None:
    """Refuses files that a node does not share. From now on, a node that joins is checked once, and
    left unused if it cannot see them, or cannot run the trainers of a command that `trains`."""

    warn = WARNER.get()  # a node may be met in another thread

    def is_fit(node: Node) -> bool:
        try:
            files.check(runtime, [node])
            if trains:
                with contextlib.suppress(UnschedulableError):  # it could hold no trainer anyway
                    places = place_trainers([node], replace(config.cluster, trainers=1), 1)
                    _check_trainers(places, config, runtime)
        except (RayvecError, WorkerLostError) as error:
            warn(f"A new node is left unused. {error}")
            return False
        return True

    def wait() -> None:
        def attempt() -> None:
            if not any(node.can_work for node in runtime.nodes()):
                raise UnschedulableError(
                    "Reading the corpus needs a node with CPUs, and the cluster has none. "
                    "Add a node, or pass --address none.",
                    [{"CPU": 1.0}],
                )

        when_schedulable(attempt, runtime, config.cluster.wait_seconds)
        ask_for_trainers(config.cluster, runtime.nodes(), runtime)

    files.check(runtime, runtime.nodes())
    runtime.admit(is_fit, wait)


@contextlib.contextmanager
def compiling_meanwhile(config: Config, runtime: Runtime) -> Iterator[None]:
    """Has each node compile the CPU's kernels into its cache. Nothing waits for that, or minds if
    it fails: the run's own actors compile whatever is left."""
    model, words = _probe(config)
    probes = []
    try:
        for place in (Placement(node.id) for node in runtime.nodes() if node.can_work):
            for kind, *rest in ((Trainer, words, 1, Backend()), (Shard, Layout(1), 0)):
                probes.append(runtime.start(kind, place, model, *rest))
                runtime.call(probes[-1], "prepare_to_exchange")
        yield
    finally:
        for probe in probes:
            runtime.stop(probe)


def _probe(config: Config) -> tuple[Model, Vocabulary]:
    counts = 100 * _PROBE_WORDS // np.arange(1, _PROBE_WORDS + 1)
    return model_of(config.model, _PROBE_WORDS), Vocabulary(counts)


def _missing(packages: Sequence[str]) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]


def _check_trainers(places: Sequence[Placement], config: Config, runtime: Runtime) -> None:
    options, nodes = config.cluster, [place.node for place in places]
    name, packages = options.backend_name, _PACKAGES[options.backend_name]
    found = (
        [_missing(packages)]
        if runtime.is_local
        else list(runtime.on_nodes(_missing, nodes, packages).values())
    )
    for missing in filter(None, found):
        raise RayvecError(
            f"--backend {name} needs {' and '.join(missing)}, which a trainer's node lacks. "
            f"Run `pip install {' '.join(missing)}` on every node."
        )
    if options.device != "cpu" or name == "triton":
        _try_trainers(places, config, runtime)


def _try_trainers(places: Sequence[Placement], config: Config, runtime: Runtime) -> None:
    """Starts a trial trainer on each node, which opens its device and compiles and runs the
    kernels."""
    options, free = config.cluster, {node.id: node.gpus for node in runtime.nodes()}
    arguments = *_probe(config), 1, Backend(options.backend_name, options.device)
    probes = [runtime.start(Trainer, replace(place, cpus=0), *arguments) for place in places]
    try:
        for place, probe in zip(places, probes, strict=True):
            try:
                runtime.wait_until_started([probe], max(options.wait_seconds, START_SECONDS))
            except WorkerLostError:
                if place.node in {node.id for node in runtime.nodes()}:
                    raise
    finally:
        for probe in probes:
            runtime.stop(probe)
    deadline = time.monotonic() + _FREEING_SECONDS
    while time.monotonic() < deadline and any(n.gpus < free.get(n.id, 0) for n in runtime.nodes()):
        time.sleep(0.1)
