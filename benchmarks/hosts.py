"""A Ray cluster on separate test hosts. docs/development.md says what makes those."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

NO_HOSTS = "needs separate hosts: see docs/development.md"
_VARIABLES = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


def unused_hosts() -> list[int]:
    """A host serves one cluster, as one that was powered off does not come back."""
    folder = os.environ.get("HOSTS_FOLDER")
    files = Path(folder).glob("*.pid") if folder else ()
    return sorted(int(file.stem) for file in files if not file.with_suffix(".used").exists())


class Command:
    """A process on a host. Its lines of output are kept, each with the time at which it came."""

    def __init__(self, host: int, *words: Any, **variables: str) -> None:
        environment = os.environ | _VARIABLES | variables
        for name in ("RAY_ADDRESS", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
            environment.pop(name, None)
        self.lines: list[tuple[float, str]] = []
        self.process = subprocess.Popen(
            ["on", str(host), *map(str, words)],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        for line in self.process.stdout or ():
            self.lines.append((time.monotonic(), line.rstrip()))

    @property
    def output(self) -> str:
        return "\n".join(line for _, line in self.lines)

    def times(self, pattern: str, since: float = 0.0) -> list[float]:
        return [at for at, line in list(self.lines) if at >= since and re.search(pattern, line)]

    def until(self, condition: Callable[[], Any], seconds: float = 180) -> Any:
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            if time.monotonic() > deadline or not self._reader.is_alive():
                if value := condition():
                    break
                raise TimeoutError(f"waited in vain, and the output is:\n{self.output}")
            time.sleep(0.05)
        return value

    def says(self, pattern: str, since: float = 0.0, seconds: float = 180) -> float:
        """Waits for such a line, and returns when it came."""
        return self.until(lambda: self.times(pattern, since), seconds)[0]

    def send(self, number: int) -> None:
        """Signals the command itself, and not the process that entered its host."""
        psutil.Process(self.process.pid).children()[0].send_signal(number)

    def terminate(self) -> None:
        self.send(signal.SIGTERM)

    def status(self, seconds: float = 600) -> int:
        self.until(lambda: self.process.poll() is not None or not self._reader.is_alive(), seconds)
        self._reader.join(2)
        return self.process.wait()


class Cluster(contextlib.AbstractContextManager["Cluster"]):
    """A head, and workers of one CPU each. Ray has its default time limits."""

    def __init__(self, workers: int, head_cpus: int = 0, dashboard: bool = False) -> None:
        self.rays: dict[int, Command] = {}
        self.head = unused_hosts()[0]
        self.address = f"10.77.0.{self.head}:6379"
        self._start("--head", f"--num-cpus={head_cpus}", f"--include-dashboard={dashboard}")
        self.workers = [self.add() for _ in range(workers)]

    def add(self, cpus: int = 1, core: int | None = None, is_cold: bool = False) -> int:
        """With a `core`, all the node's processes run on that one. A cold node has compiled
        nothing yet."""
        under = [] if core is None else ["taskset", "-c", str(core)]
        under += ["env", "NUMBA_CACHE_DIR=/mnt/numba"] if is_cold else []
        return self._start(f"--address={self.address}", f"--num-cpus={cpus}", under=under)

    def _start(self, *flags: str, under: Sequence[str] = ()) -> int:
        host = unused_hosts()[0]
        Path(os.environ["HOSTS_FOLDER"], f"{host}.used").touch()
        own = f"--node-ip-address=10.77.0.{host}", "--object-store-memory=1500000000"
        self.rays[host] = Command(host, *under, "ray", "start", "--block", *own, *flags)
        self.rays[host].says("will now block")
        return host

    def rayvec(self, *words: Any, host: int | None = None, **variables: str) -> Command:
        return telling(host or self.head, *words, f"--address={self.address}", **variables)

    def actor_memory(self, host: int) -> int:
        """Returns the KiB of the host's largest actor, which is a trainer if it has one; or 0."""
        (listing := Command(host, "ps", "-eo", "rss,args")).status()
        rows = (line.split() for _, line in listing.lines if "ray::Host" in line)
        return max((int(row[0]) for row in rows), default=0)

    def give_notice(self, host: int, seconds: float = 30) -> threading.Timer:
        """Does what a pod's eviction does. Ray drains the node for 30 s."""
        self.rays[host].terminate()
        timer = threading.Timer(seconds, self.do, ["power-off", host])
        timer.daemon = True
        timer.start()
        return timer

    def do(self, verb: str, host: int) -> None:
        """The verbs are `unplug`, `plug` and `power-off`."""
        subprocess.run([verb, str(host)], check=False, stderr=subprocess.DEVNULL)

    def __exit__(self, *_: object) -> None:
        for host in self.rays:
            self.do("power-off", host)


def telling(host: int, *words: Any, **variables: str) -> Command:
    """Starts a command of rayvec, which also tells of each round and each checkpoint."""
    return Command(host, sys.executable, "-c", _TELLING, *words, **variables)


_TELLING = """
import sys
from rayvec.cli.main import main
from rayvec.progress import Lines, Meter
from rayvec.training.checkpointing import Checkpointer
Lines.advance = lambda lines, status: lines.note(f"round ends at {status.fraction:.9f}")
start_meter = Meter.__init__
def starting(*arguments):
    print("round begins", flush=True)
    start_meter(*arguments)
Meter.__init__ = starting
note_saved = Checkpointer.note_saved
def telling(saver, state, cost, *rest):
    saver.actors.progress.note(f"checkpoint cost {cost:.3f}")
    note_saved(saver, state, cost, *rest)
Checkpointer.note_saved = telling
sys.exit(main())
"""
