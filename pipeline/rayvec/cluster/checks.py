"""What is checked on the cluster before any work."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence

from rayvec.cluster.placement import place_trainers, shard_nodes
from rayvec.cluster.plan import when_schedulable
from rayvec.options import ClusterOptions
from rayvec.progress import Progress
from rayvec.runtime import Node, Runtime
from rayvec_workers.errors import RayvecError
from rayvec_workers.storage.location import Location

_PACKAGES = {
    "numba": ["numba"],
    "torch": ["numba", "torch"],
    "triton": ["numba", "torch", "triton"],
}


def _unseen(files: Sequence[Location]) -> list[Location]:
    return [file for file in files if not file.exists()]


def check_visible(files: Sequence[Location], runtime: Runtime, nodes: Sequence[Node] = ()) -> None:
    """Refuses files that one of these nodes (by default, any node) cannot see."""
    if runtime.is_local:
        return
    nodes = nodes or runtime.nodes()
    for node, unseen in zip(
        nodes, runtime.on_nodes(_unseen, [n.id for n in nodes], files), strict=True
    ):
        if unseen:
            raise RayvecError(
                f"The node {node.name} cannot see {unseen[0]}. Put the input, --output and "
                "--work-dir on storage that all nodes share: a mounted file system, s3:// or gs://."
            )


def _missing(packages: Sequence[str]) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]


def check_cluster(options: ClusterOptions, runtime: Runtime, progress: Progress) -> None:
    """Checks the CPUs, GPUs, labels and packages, which takes no vocabulary."""

    def attempt() -> list[str]:
        nodes = runtime.nodes()
        shard_nodes(nodes, options.shard_labels)
        return sorted({place.node for place in place_trainers(nodes, options, len(nodes))})

    nodes = when_schedulable(attempt, runtime, options.wait_seconds, progress)
    _check_packages(nodes, options.backend_name, runtime)


def check_node(files: Sequence[Location], backend: str, runtime: Runtime, node: Node) -> None:
    """Checks that a node which joins later sees the files and has the packages."""
    check_visible(files, runtime, [node])
    if node.gpus or backend != "triton":
        _check_packages([node.id], backend, runtime)


def _check_packages(nodes: Sequence[str], backend: str, runtime: Runtime) -> None:
    packages = _PACKAGES[backend]
    found = (
        [_missing(packages)] if runtime.is_local else runtime.on_nodes(_missing, nodes, packages)
    )
    for missing in filter(None, found):
        extra = {"numba": "", "torch": "[torch]", "triton": "[gpu]"}[backend]
        raise RayvecError(
            f"--backend {backend} needs {' and '.join(missing)}, which a trainer's node lacks. "
            f"Install rayvec{extra} on every node."
        )
