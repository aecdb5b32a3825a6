"""A fixed set of threads, for compiled code that releases the GIL."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Threads:
    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count) if count > 1 else None

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return list(self._pool.map(work, items) if self._pool else map(work, items))

    def on_parts(self, work: Callable[[slice], object], size: int) -> None:
        """Cuts range(size) into a part for each thread."""
        self.on_each(lambda k: work(slice(size * k // self.count, size * (k + 1) // self.count)))

    def on_each(self, work: Callable[[int], Result]) -> list[Result]:
        return self.map(work, range(self.count))
