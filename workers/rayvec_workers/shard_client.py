"""Reading and writing the model's rows by id, from a trainer or from the driver."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, TypeVarTuple

import numpy as np

from rayvec_workers.layout import Ids, Layout
from rayvec_workers.records import Array, Model
from rayvec_workers.shard import Shard

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

# Calls a method of actor i with arguments[i], all at once, and waits for the results.
Caller: TypeAlias = Callable[[str, Sequence[tuple[Any, ...]]], list[Any]]


class ShardClient:
    def __init__(self, model: Model, layout: Layout, caller: Caller) -> None:
        self.model, self.layout, self._caller = model, layout, caller

    def each(
        self, method: Callable[[Shard, *Arguments], Result], arguments: Sequence[tuple[*Arguments]]
    ) -> list[Result]:
        """Calls shard k with arguments[k]."""
        return self._caller(method.__name__, arguments)

    def read(self, table: int, ids: Ids) -> Array:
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
