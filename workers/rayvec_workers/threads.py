"""Threads: a fixed set for compiled code that releases the GIL, and single ones for waiting."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from typing import TypeVar

import numpy as np

from rayvec_workers.records import Array

Item = TypeVar("Item")
Result = TypeVar("Result")

LEAST_PART = 4096  # rows or the like: fewer do not repay the waking of a thread
_blas_lock = threading.RLock()  # the limit is the whole process's


@contextlib.contextmanager
def one_blas_thread() -> Iterator[int]:
    """Holds BLAS to one thread, and yields how many it had. Its rounding depends on their number,
    so arithmetic that must repeat to the byte on another machine runs in here."""
    from threadpoolctl import ThreadpoolController

    with _blas_lock:
        blas = ThreadpoolController().select(user_api="blas")
        count = max((library["num_threads"] for library in blas.info()), default=1)
        with blas.limit(limits=1):
            yield count


def in_thread(work: Callable[[], Result]) -> futures.Future[Result]:
    """Starts the work in a daemon thread. A pool's threads would be waited for at exit."""
    outcome = futures.Future[Result]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


class Threads:
    """An actor's pool of threads, with ways to share work out among them."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = futures.ThreadPoolExecutor(count) if count > 1 else None

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        items = list(items)
        return list(self._pool.map(work, items) if self._pool and items[1:] else map(work, items))

    def imap(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like `map`, but each item starts as it comes, and each result is yielded when it can be.
        No work outlasts an error."""
        if not self._pool:
            yield from map(work, items)
            return
        jobs: list[futures.Future[Result]] = []
        try:
            jobs.extend(self._pool.submit(work, item) for item in items)
            yield from map(futures.Future.result, jobs)
        finally:
            futures.wait(jobs)

    def on_each(self, work: Callable[[int], Result]) -> list[Result]:
        return self.map(work, range(self.count))

    def parts(self, size: int, least: int = LEAST_PART) -> list[slice]:
        """Cuts range(size) into a part for each thread, or into fewer if they would be small."""
        count = max(1, min(self.count, size // least))
        return [slice(size * k // count, size * (k + 1) // count) for k in range(count)]

    def on_parts(self, work: Callable[[slice], Result], size: int) -> list[Result]:
        return self.map(work, self.parts(size))

    def joined(self, arrays: Sequence[Array]) -> Array:
        """Does np.concatenate, with the copying shared out among the threads."""
        edges = [0, *itertools.accumulate(map(len, arrays))]
        whole = np.empty(edges[-1], arrays[0].dtype)

        def copy(part: slice) -> None:
            for array, start in zip(arrays, edges, strict=False):
                piece = array[max(0, part.start - start) : max(0, part.stop - start)]
                whole[max(start, part.start) :][: len(piece)] = piece

        self.on_parts(copy, len(whole))
        return whole
