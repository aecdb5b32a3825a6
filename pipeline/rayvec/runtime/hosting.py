"""The Ray actor that holds a trainer or a shard, and the two ways to call it from elsewhere."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import ray

from rayvec.runtime import WorkerLostError
from rayvec.runtime.errors import ray_errors
from rayvec_workers.shard_client import Future
from rayvec_workers.wire import Endpoint, Line, LineError, serve

_ASKING_SECONDS = 0.5  # of waiting for an actor, before Ray is asked whether it still lives


class Host:
    """The one Ray actor class. It holds a trainer or a shard, and passes calls on."""

    _address: Endpoint | None = None

    @ray.method(concurrency_group="pulse")
    def pid(self) -> int:
        """Gives a sign of life. It has a thread of its own, to answer during another call."""
        return os.getpid()

    def create(self, make: Callable[..., Any], *arguments: Any) -> None:
        self.held = make(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self.held, method)(*arguments)

    @ray.method(concurrency_group="beside")
    def call_beside(self, method: str, *arguments: Any) -> Any:
        return self.call(method, *arguments)

    def listen(self) -> Endpoint | None:
        """Takes calls that do not go through Ray too, on the address that Ray has for this node.
        Behind a NAT, that may be none of its own."""
        with contextlib.suppress(OSError):
            self._address = self._address or serve(ray.util.get_node_ip_address(), self.call)
        return self._address


@dataclass(frozen=True)
class RayCaller:
    """Calls actors through Ray."""

    handles: Sequence[Any]

    def open(self) -> list[int]:
        return []

    def call(self, number: int, method: str, *arguments: Any) -> Future:
        return self.handles[number].call.remote(method, *arguments)

    def as_they_come(self, calls: Sequence[Future]) -> Iterator[tuple[int, Any]]:
        waiting = {call: number for number, call in enumerate(calls)}
        while waiting:
            with ray_errors():
                (call,), _ = ray.wait(list(waiting))  # which fetches all of them meanwhile
                value = ray.get(call)
            yield waiting.pop(call), value


class _Peer:
    """One actor, and the thread that calls it: over a line if it has one, or else through Ray."""

    def __init__(self, handle: Any, address: Endpoint | None) -> None:
        self.handle, self.address, self.thread = handle, address, futures.ThreadPoolExecutor(1)
        self.line: Line | None = None
        self._pulse: Future = None
        self.is_wanted, self.opened = True, self.thread.submit(self._open)

    def _open(self) -> None:
        self.line = None
        with contextlib.suppress(LineError):
            self.line = Line(self.address) if self.address else None

    def call(self, method: str, *arguments: Any) -> Any:
        """A line may break while both ends live. Then the call is made again through Ray."""
        if line := self.line:
            with contextlib.suppress(LineError):
                return line.call(method, *arguments)
            line.close()
        with ray_errors():
            if not self.is_wanted:
                raise WorkerLostError("The call was given up.")
            value = ray.get(self.handle.call.remote(method, *arguments))
        if line:
            self._open()
        return value

    def check_alive(self) -> None:
        """Raises if Ray has given the actor up. A line to a host that is gone just stays silent."""
        self._pulse = self._pulse or self.handle.pid.remote()
        if ray.wait([self._pulse], timeout=0)[0]:
            pulse, self._pulse = self._pulse, None
            with ray_errors():
                ray.get(pulse)


def _hang_up(peers: Sequence[_Peer]) -> None:
    for peer in peers:
        peer.is_wanted = False
        peer.thread.shutdown(wait=False, cancel_futures=True)
        if peer.line:
            peer.line.close()


@dataclass
class DirectCaller:
    """Calls actors over lines of its own, which it opens in the process where it is first used.
    It may make a call twice, so a second call must change nothing."""

    handles: Sequence[Any]
    addresses: Sequence[Endpoint | None]

    @functools.cached_property
    def _peers(self) -> list[_Peer]:
        peers = list(map(_Peer, self.handles, self.addresses))
        weakref.finalize(self, _hang_up, peers)
        return peers

    def open(self) -> list[int]:
        list(self.as_they_come([(peer.opened, peer) for peer in self._peers]))
        return [number for number, peer in enumerate(self._peers) if not peer.line]

    def call(self, number: int, method: str, *arguments: Any) -> Future:
        peer = self._peers[number]
        return peer.thread.submit(peer.call, method, *arguments), peer

    def as_they_come(self, calls: Sequence[Future]) -> Iterator[tuple[int, Any]]:
        waiting = {call: number for number, (call, _) in enumerate(calls)}
        while waiting:
            done, _ = futures.wait(waiting, _ASKING_SECONDS, futures.FIRST_COMPLETED)
            for call in done:
                yield waiting.pop(call), call.result()
            for number in () if done else waiting.values():
                calls[number][1].check_alive()
