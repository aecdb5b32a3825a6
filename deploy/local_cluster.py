"""A head and two worker nodes on this machine's loopback, with token authentication.

    python deploy/local_cluster.py                 runs until Ctrl-C
    python deploy/local_cluster.py -- COMMAND...   runs until the command ends

The command gets RAY_ADDRESS (the cluster) and RAY_API_SERVER_ADDRESS (its dashboard, for jobs).
The first worker has the label market=on-demand, and the second market=spot.
"""

from __future__ import annotations

import argparse
import os
import signal
import socket
import subprocess
import sys


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cpus", type=int, default=1, help="of each worker (default: 1)")
    parser.add_argument(
        "--store-mb", type=int, default=1000, help="each node's object store (default: 1000)"
    )
    parser.add_argument("--port", type=int, default=8265, help="the dashboard's (default: 8265)")
    parser.add_argument("command", nargs="*")
    given = parser.parse_args()

    # Before Ray is imported. The second makes every node's address loopback; jobs run `python`.
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        PATH=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    )
    from ray.cluster_utils import Cluster

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Jobs go through the head's agent, and another Ray on this machine may hold its default port.
    with socket.create_server(("127.0.0.1", 0)) as free:
        agent_port = free.getsockname()[1]
    cluster, store = Cluster(), given.store_mb * 10**6
    try:
        head = cluster.add_node(
            num_cpus=0,
            object_store_memory=store,
            include_dashboard=True,
            dashboard_port=given.port,
            dashboard_agent_listen_port=agent_port,
        )
        for market in ("on-demand", "spot"):
            cluster.add_node(
                num_cpus=given.cpus, object_store_memory=store, labels={"market": market}
            )
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has put its own
        addresses = {
            "RAY_ADDRESS": cluster.address,
            "RAY_API_SERVER_ADDRESS": f"http://{head.webui_url}",
        }
        print(*(f"{name}={value}" for name, value in addresses.items()), flush=True)
        if given.command:
            return subprocess.call(given.command, env=os.environ | addresses)
        while True:
            signal.pause()
    except KeyboardInterrupt:
        return 0
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    sys.exit(main())
