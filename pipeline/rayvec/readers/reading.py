"""What all readers share: the options that they go by, and what they find besides tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

import pyarrow as pa

from rayvec.options import InputOptions
from rayvec.readers.decoding import Text
from rayvec.readers.findings import Findings
from rayvec.readers.ids import endings_in, ids_from_text
from rayvec.readers.places import Place
from rayvec.readers.tokens import Words
from rayvec.store.account import Account
from rayvec_workers.errors import RayvecError, shown

# Under --group-by, events, with the columns `item`, `session` and perhaps `order`.
InputBatch: TypeAlias = Words | pa.RecordBatch


@dataclass
class ColumnChoices:
    """Each column that some file or chunk took its tokens from, or had and did not, and where."""

    chosen: dict[str, str] = field(default_factory=dict)
    passed_over: dict[str, str] = field(default_factory=dict)
    lacking: str = ""  # an error to raise, unless another chunk has the columns that one lacked

    def add(self, other: ColumnChoices) -> None:
        self.chosen |= other.chosen
        self.passed_over |= other.passed_over
        self.lacking = self.lacking or other.lacking

    def check(self, account: Account, options: InputOptions) -> None:
        """Refuses an input whose parts have the same columns, and chose different ones."""
        if self.lacking and not self.chosen:
            raise RayvecError(self.lacking)
        if self.lacking:
            account.warn(f"Some rows were taken as null: {self.lacking}")
        for name in sorted(self.chosen.keys() & self.passed_over.keys()):
            what, cure = "the tokens", "Choose one with --column"
            if options.edges:
                what, cure = "each edge's first node", "Give all files one order of columns"
            raise RayvecError(
                f"Column {shown(name)} holds {what} in {self.chosen[name]}, but another does "
                f"in {self.passed_over[name]}. {cure}."
            )


@dataclass
class Reading:
    options: InputOptions
    account: Account = field(default_factory=Account)
    columns: ColumnChoices = field(default_factory=ColumnChoices)
    findings: Findings = field(default_factory=Findings)
    takes_whole_tables: bool = False  # readers then yield rows with all their columns
    root: str = ""  # only folders below this name partitions
    partition: dict[str, str] = field(default_factory=dict)  # of the open file: key=value folders
    head: Iterable[Text] | None = None  # the start of a table of which this task reads a part
    is_later_part: bool = False
    bytes_done: Callable[[], int] = int  # of the open file, for those who read only a sample
    lines_before: Callable[[int], int] = int  # a byte of a plain file, or byte 0 of any

    def ids(self, cells: pa.Array, place: Place, column: object, as_integers: bool) -> pa.Array:
        """The ids in some cells of a column of the open file. It notes how they are spelled."""
        self.findings.add(Findings(endings={(place.source, column): endings_in(cells)}))
        return ids_from_text(cells, place, as_integers, self.options.keeps_decimals)
