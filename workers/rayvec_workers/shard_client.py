"""Reading and writing the model's rows by id, from a trainer or from the driver."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, TypeVarTuple

import numpy as np

from rayvec_workers.layout import Ids, Layout
from rayvec_workers.records import Array, Model
from rayvec_workers.shard import Shard

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")
Future: TypeAlias = Any  # as an argument of a call, it stands for its value


class Caller(Protocol):
    """Calls some actors by their numbers. It may be handed to another actor."""

    def open(self) -> list[int]:
        """Connects. Returns the actors that it can reach only by a slower way."""

    def call(self, number: int, method: str, *arguments: Any) -> Future: ...

    def as_they_come(self, calls: Sequence[Future]) -> Iterator[tuple[int, Any]]:
        """Waits for the calls, and yields each one's place among them and its value."""


def sent_bytes(message: object) -> int:
    """Returns a message's size as it is sent: a pickle, with the arrays' memory beside it."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(message, 5, buffer_callback=buffers.append)
    return len(head) + sum(buffer.raw().nbytes for buffer in buffers)


class ShardClient:
    """Calls the shards, and reads and writes rows by id wherever they lie."""

    def __init__(self, model: Model, layout: Layout, caller: Caller) -> None:
        self.model, self.layout, self._caller = model, layout, caller
        self.open, self.as_they_come = caller.open, caller.as_they_come

    def in_turn(self, first: int) -> list[int]:
        """Returns all the shards. Trainers start at different ones, so that none is swamped."""
        return [(first + step) % self.layout.shards for step in range(self.layout.shards)]

    def call(
        self, shard: int, method: Callable[[Shard, *Arguments], Any], *arguments: *Arguments
    ) -> Future:
        return self._caller.call(shard, method.__name__, *arguments)

    def each(
        self, method: Callable[[Shard, *Arguments], Result], arguments: Sequence[tuple[*Arguments]]
    ) -> list[Result]:
        """Calls shard k with arguments[k], all at once, and waits for the results."""
        calls = [self.call(shard, method, *given) for shard, given in enumerate(arguments)]
        results = dict(self.as_they_come(calls))
        return [results[shard] for shard in range(len(calls))]

    def read(self, table: int, ids: Ids) -> Array:
        if self.layout.shards == 1 and not isinstance(ids, slice):  # its answer is a copy already
            return self.each(Shard.read, [(table, ids)])[0]
        found = [self.layout.find(shard, ids) for shard in range(self.layout.shards)]
        parts = self.each(Shard.read, [(table, indexes) for _, indexes in found])
        values = np.empty((sum(map(len, parts)), self.model.dim), np.float32)
        for (positions, _), part in zip(found, parts, strict=True):
            values[positions] = part
        return values

    def write(self, table: int, ids: Ids, values: Array) -> None:
        """Overwrites rows. The shards then count as half changed, until they are sealed."""
        found = (self.layout.find(shard, ids) for shard in range(self.layout.shards))
        parts = [(table, indexes, np.ascontiguousarray(values[at])) for at, indexes in found]
        self.each(Shard.write, parts)
