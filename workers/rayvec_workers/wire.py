"""Calls from one process straight to another, over TCP.

A round has trainers times shards messages, most of them large. Ray would pass each through its
object store and two node managers, one after another. Here arrays go from their own memory into the
socket, each peer has a thread, and no copy holds the GIL. docs/performance.md compares the two.

A message is a pickle, so each side first proves that it knows the server's secret.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rayvec_workers.records import Array
from rayvec_workers.threads import in_thread

_CONNECT_SECONDS, GREETING_SECONDS = 3.5, 10.0
# Probes keep an idle line open through a NAT. One that hears nothing for a minute has broken.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 20,
    "TCP_KEEPINTVL": 10,
    "TCP_USER_TIMEOUT": 60_000,
}
_SECRET_BYTES = 32
_SMALL = 2**14  # bytes of an array that is cheaper to copy into the pickle than to send apart


@dataclass(frozen=True)
class Endpoint:
    """Where a server listens, with what its callers must say first, and what it says back."""

    host: str
    port: int
    password: bytes = field(repr=False)
    reply: bytes = field(repr=False)


def serve(host: str, answer: Callable[..., Any]) -> Endpoint:
    """From now until this process ends, runs answer(*arguments) for each call. The calls of one
    `Line` run in order, and those of several side by side."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    words = (secrets.token_bytes(_SECRET_BYTES) for _ in range(2))
    address = Endpoint(host, listener.getsockname()[1], *words)

    def accept() -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                in_thread(functools.partial(_attend, listener.accept()[0], address, answer))

    in_thread(accept)
    return address


def _attend(peer: socket.socket, address: Endpoint, answer: Callable[..., Any]) -> None:
    def outcome(arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
        try:
            return answer(*arguments), None
        except Exception as error:
            return None, error

    with peer:
        _expect(peer, address.password)
        peer.sendall(address.reply)
        while True:
            _send(peer, outcome(_receive(peer)))


class LineError(Exception):
    """A line could not be opened, or has broken."""


class Line:
    """A connection to a server. It carries one call at a time."""

    def __init__(self, address: Endpoint) -> None:
        try:
            with contextlib.ExitStack() as on_failure:
                peer = socket.create_connection((address.host, address.port), _CONNECT_SECONDS)
                on_failure.enter_context(peer).sendall(address.password)
                _expect(peer, address.reply)
                on_failure.pop_all()
        except OSError as error:
            raise LineError(f"{address.host}:{address.port} cannot be reached: {error}") from error
        self._peer, self._host = peer, address.host

    def call(self, *arguments: Any) -> Any:
        """Returns the server's answer, or raises what it raised."""
        try:
            _send(self._peer, arguments)
            value, raised = _receive(self._peer)
        except OSError as error:
            raise LineError(f"The connection to {self._host} broke: {error}") from error
        if raised:
            raise raised
        return value

    def close(self) -> None:
        """Also ends a call that waits in another thread."""
        with self._peer, contextlib.suppress(OSError):
            self._peer.shutdown(socket.SHUT_RDWR)


def _expect(peer: socket.socket, secret: bytes) -> None:
    """Checks the peer's greeting, and readies the connection for calls."""
    peer.settimeout(GREETING_SECONDS)
    if not secrets.compare_digest(_read(peer, len(secret)).tobytes(), secret):
        raise ConnectionError("another program answers there")
    peer.settimeout(None)
    for name in _TCP_OPTIONS.keys() & vars(socket):  # macOS lacks some
        peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _TCP_OPTIONS[name])
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)


def _send(peer: socket.socket, message: Any) -> None:
    """Sends the number of parts and their sizes, as int64, and the parts: a pickle, and then the
    memory of its large arrays."""
    arrays: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if (memory := buffer.raw()).nbytes > _SMALL:
            arrays.append(memory)
        return memory.nbytes <= _SMALL

    head = pickle.dumps(message, 5, buffer_callback=stays_inside)
    sizes = np.array([1 + len(arrays), len(head), *map(len, arrays)], "<i8")
    peer.sendall(sizes.tobytes() + head)
    for memory in arrays:
        peer.sendall(memory)


def _receive(peer: socket.socket) -> Any:
    (count,) = _read(peer, 8).view("<i8").tolist()
    head, *arrays = [_read(peer, size) for size in _read(peer, 8 * count).view("<i8").tolist()]
    return pickle.loads(head.data, buffers=arrays)


def _read(peer: socket.socket, size: int) -> Array:
    left = (whole := np.empty(size, np.uint8)).data
    while left:
        if not (count := peer.recv_into(left, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the other side has closed it")
        left = left[count:]
    return whole
