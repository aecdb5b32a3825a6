"""Which shard holds a row: of n shards, shard k has the ids that are k modulo n.

Ids are ordered by falling frequency, so this spreads the busiest rows evenly. Within its shard,
id i has the index i // n.
"""

import math
from dataclasses import dataclass
from typing import Self

from rayvec_workers.records import Array

Ids = slice | Array  # a range of ids, or an array of them


@dataclass(frozen=True)
class Layout:
    """The spread of rows over a number of shards."""

    shards: int

    def size(self, shard: int, rows: int) -> int:
        """Returns how many of the first `rows` ids the shard holds."""
        return len(range(shard, rows, self.shards))

    def ids(self, shard: int, indexes: Array) -> Array:
        """Returns the ids of the rows at these indexes of a shard."""
        return indexes * self.shards + shard

    def find(self, shard: int, ids: Ids) -> tuple[Ids, Ids]:
        """Returns what selects the shard's rows out of `ids`, and their indexes in the shard."""
        if isinstance(ids, slice):
            positions = slice((shard - ids.start) % self.shards, None, self.shards)
            return positions, slice(self.size(shard, ids.start), self.size(shard, ids.stop))
        is_held = ids % self.shards == shard
        return is_held, ids[is_held] // self.shards

    def overlaps(self, shard: int, other: Self, other_shard: int) -> bool:
        """Whether the shard may hold any of the ids of a shard in another layout."""
        return (shard - other_shard) % math.gcd(self.shards, other.shards) == 0
