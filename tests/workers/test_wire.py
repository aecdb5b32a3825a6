import dataclasses
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayvec_workers import wire
from rayvec_workers.errors import RayvecError
from rayvec_workers.wire import Line, LineError, serve


@pytest.fixture(scope="module")
def echo():
    line = Line(serve("127.0.0.1", lambda *arguments: arguments))
    yield line
    line.close()


@given(st.lists(st.sampled_from([0, 1, 2**12, 2**12 + 1, 10**6]), max_size=5))
def test_arrays_of_any_size_travel_whole(echo, sizes):
    arrays = [np.arange(size, dtype=np.int32) + number for number, size in enumerate(sizes)]
    arrays += [array[::2] for array in arrays[:1]]
    name, back = echo.call("a", arrays)
    assert name == "a" and len(back) == len(arrays) and all(map(np.array_equal, back, arrays))


def test_an_error_comes_back_and_leaves_the_line_open():
    def answer(text):
        if text:
            raise RayvecError(text)
        return 7

    line = Line(serve("127.0.0.1", answer))
    with pytest.raises(RayvecError, match="No"):
        line.call("No.")
    assert line.call("") == 7


def test_two_lines_calls_run_side_by_side():
    address = serve("127.0.0.1", threading.Barrier(2, timeout=20).wait)
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(Line.call, [Line(address), Line(address)])) == [0, 1]


@pytest.mark.parametrize("secret", ["password", "reply"])
def test_neither_side_reads_a_message_from_one_without_the_secret(secret):
    address = serve("127.0.0.1", lambda: 7)
    assert repr(getattr(address, secret)) not in repr(address)
    with pytest.raises(LineError, match="cannot be reached"):
        Line(dataclasses.replace(address, **{secret: bytes(32)}))
    assert Line(address).call() == 7


def test_a_caller_that_says_nothing_holds_up_no_other_and_is_dropped(monkeypatch):
    monkeypatch.setattr(wire, "GREETING_SECONDS", 1)
    address = serve("127.0.0.1", lambda: 7)
    with socket.create_connection((address.host, address.port), 20) as silent:
        assert Line(address).call() == 7 and silent.recv(1) == b""


def test_closing_a_line_ends_the_call_that_waits_on_it():
    began, ended = threading.Event(), threading.Event()
    line = Line(serve("127.0.0.1", lambda: (began.set(), ended.wait(20))))
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(line.call)
        assert began.wait(20)
        line.close()
        assert isinstance(call.exception(20), LineError)
    ended.set()
