"""The kernels: each backend trains a trainer's local tables on a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from rayvec_workers.records import TABLES, Array, Batch, Bits, LocalTable, Tally

if TYPE_CHECKING:
    from rayvec_workers.method.packing import Coding


@dataclass(frozen=True)
class Backend:
    """Which kernels a trainer uses, and on which device."""

    name: str = "numba"
    device: str = "cpu"
    row_bytes: int = 0  # the most that its tables will take
    gpu_share: float = 1.0


class Packer(Protocol):
    """Holds a round's pulled rows where a kernel trains them. Several threads call it at once."""

    def tables(
        self,
        sizes: Sequence[int],
        width: int,
        slots: Sequence[Array],
        frozen: Sequence[Array | None],
    ) -> list[LocalTable]:
        """Returns both tables with room for so many rows, in place of the last ones."""

    def unpack(
        self, coding: Coding, key: int, bits: Bits, indexes: Array, pulled: Array, rows: Array
    ) -> None:
        """rows = pulled"""

    def pack(
        self,
        coding: Coding,
        key: int,
        bits: Bits,
        indexes: Array,
        pulled: Array,
        rows: Array,
        push: Array,
    ) -> None:
        """push = rows − pulled"""

    def free_memory(self) -> None: ...


class Kernel(Protocol):
    """Trains the input and output rows that a trainer holds."""

    row_multiple: int  # rows are padded to a multiple of this many floats
    stretch: int  # the fewest pieces that it trains at nearly its full speed

    @property
    def packer(self) -> Packer: ...

    @property
    def make_composer(self) -> Callable[..., Any]:
        """Makes a `Composer` whose vectors lie where this kernel trains."""

    def warm_up(self) -> None:
        """Compiles, or loads what was compiled, so that the first round is like the others."""

    def attach(self, tables: Sequence[LocalTable]) -> None:
        """Takes the rows to train, in place of those it had. A table that it has stays as it is."""

    def train(self, batch: Batch) -> Tally: ...

    def sync(self, tables: Sequence[int] = TABLES) -> None:
        """Brings the attached arrays up to date, if training happens on a copy."""

    def read(self, table: int, ids: Array) -> Array:
        """Returns some of the model's rows as they are now."""
