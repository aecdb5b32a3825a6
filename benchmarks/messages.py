"""What a message between two nodes costs: on our own lines, and on Ray's two ways.

The whole machine's CPU time counts, so nothing else may run.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from common import arguments, busy_seconds, show, sized
from rayvec.cluster.costs import Cost
from rayvec.runtime import Placement, Runtime
from rayvec.runtime.connection import connect
from rayvec.runtime.quietly import environment

# With these, Ray puts messages of up to 1 GB into its calls, and not into its object store.
_INLINE = {
    "RAY_max_direct_call_object_size": str(2**30),
    "RAY_task_rpc_inlined_bytes_limit": str(2**30),
}
_SMALL, _MIDDLE, _LARGE = 100, 2**17, 2**23


@contextlib.contextmanager
def local_cluster() -> Iterator[str]:
    script = [sys.executable, Path(__file__).parent.parent / "deploy/local_cluster.py"]
    with subprocess.Popen(script, stdout=subprocess.PIPE, text=True) as cluster:
        try:
            assert cluster.stdout
            line = next(line for line in cluster.stdout if line.startswith("RAY_ADDRESS"))
            yield line.split()[0].split("=")[1]
        finally:
            cluster.terminate()


def _peer_class() -> type:
    """Made here, so that it travels by value: the nodes cannot import this file."""
    rounds = sized(60, 1)

    class Peer:
        def take(self, message: Any) -> None:
            """Has only to receive it."""

        def send(self, caller: Any, size: int, times: int) -> None:
            message = np.ones(size, np.uint8)
            for _ in range(times // 8):
                list(caller.as_they_come([caller.call(0, "take", message) for _ in range(8)]))

        def load(self, loader: Any, blocks: int, times: int) -> None:
            for _ in range(times):
                loader(range(blocks), 1).result()

        def work(self) -> float:
            """The time of a fixed piece of work, of about a second."""
            rows, began = np.ones((2**16, 100), np.float32), time.perf_counter()
            for _ in range(rounds):
                rows @ rows[:100]
            return time.perf_counter() - began

    return Peer


class Pair:
    """Two actors, each on a node of its own."""

    def __init__(self, runtime: Runtime) -> None:
        nodes = [node.id for node in runtime.nodes() if node.cpus]
        self.runtime, self.idle = runtime, 0.0
        self.peers = [runtime.start(_peer_class(), Placement(node)) for node in nodes[:2]]
        runtime.wait_until_started(self.peers, 60)
        self.nanoseconds("load", runtime.loader(lambda _: pa.table({"a": [0]})), 1, 1)
        time.sleep(pause := sized(4, 0.5))
        began = busy_seconds()
        time.sleep(pause)
        self.idle = (busy_seconds() - began) / pause  # the cores that Ray spends on nothing

    def nanoseconds(self, method: str, way: Any, size: int, times: int) -> float:
        """Returns the machine's CPU time for each of so many times."""
        began, clock = busy_seconds(), time.monotonic()
        self.runtime.get([self.runtime.call(self.peers[0], method, way, size, times)])
        return 1e9 * (busy_seconds() - began - self.idle * (time.monotonic() - clock)) / times

    def message(self, is_direct: bool) -> tuple[float, float, float]:
        """Returns the nanoseconds at one end: for a tiny message, one of 128 KiB, and a byte."""
        make = self.runtime.direct_caller if is_direct else self.runtime.caller
        caller, few = make(self.peers[1:]), sized(200, 8)
        self.nanoseconds("send", caller, _LARGE, few)  # touches the stores' pages
        small, middle, large = (
            self.nanoseconds("send", caller, size, times * few) / 2
            for size, times in ((_SMALL, 16), (_MIDDLE, 4), (_LARGE, 1))
        )
        return small, middle, (large - middle) / (_LARGE - _MIDDLE)

    def close(self) -> None:
        for peer in self.peers:
            self.runtime.stop(peer)


def cluster_costs(runtime: Runtime) -> dict[str, Any]:
    """Returns the costs of the model in `rayvec.cluster.costs` that are not our arithmetic."""
    with contextlib.closing(pair := Pair(runtime)):
        (call, *_), (message, _, byte) = pair.message(False), pair.message(True)
        loader, many = runtime.loader(lambda _: pa.table({"a": [0]})), sized(41, 3)
        one, several = (pair.nanoseconds("load", loader, n, sized(8, 1)) for n in (1, many))
        calls = ([runtime.call(peer, "work") for peer in pair.peers] for _ in range(10))
        times = np.array(list(map(runtime.get, calls)))
    block = (several - one) / (many - 1)
    return {
        "call": Cost(round(call, -3), 0),
        "message": Cost(round(message, -3), 0),
        "moved_byte": Cost(0, round(byte, 2)),
        "block": Cost(0, round(block, -5)),
        "leg": Cost(0, round(one - block, -5)),
        "spread": round(float(np.std(np.diff(times)[:, 0] / times.mean(axis=1)) / 2**0.5), 3),
        "background": round(pair.idle / len(runtime.nodes()), 3),
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--costs-of", metavar="ADDRESS", help="only print this cluster's costs")
    if address := parser.parse_args().costs_of:
        with connect(address) as runtime:
            costs = cluster_costs(runtime)
        show(**costs)
        return
    for variables, ways in (({}, ("Ray's object store", "our lines")), (_INLINE, ("Ray, inline",))):
        with (
            environment(variables),
            local_cluster() as address,
            connect(address) as runtime,
            contextlib.closing(pair := Pair(runtime)),
        ):
            for way in ways:
                small, middle, byte = pair.message(way == "our lines")
                show(way=way, tiny_ms=small / 1e6, ms_for_128_kib=middle / 1e6, ns_a_byte=byte)


if __name__ == "__main__":
    main()
