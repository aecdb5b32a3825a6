"""Adjacency lists: each line is a node, and then its neighbours."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes import OpenFile
from rayvec.input.meaning.graphs.lines import SPACED_REMARK, filled_lines, first_lines
from rayvec.input.meaning.tokens import is_present
from rayvec.input.tables.labels import ColumnLabel
from rayvec.input.tables.nested import owners_of
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array

# Spaces would leave these in the nodes' names.
_MISPLACED = r"[,;]$|^[\[{]|^\d+(,\d+)+$|^\d+:[\d.]+$"


def adjacent_nodes(file: OpenFile) -> Iterator[tuple[pa.Array, Array, ColumnLabel]]:
    """Yields some lines' nodes, the index of each line's first, and a label for the nodes."""
    separator = file.options.separator
    first, chunks = first_lines(file)
    # NetworkX begins with the command that wrote the file, the time, and the graph's name.
    above = first[1] if first[1:] and first[1].text.startswith("# GMT ") else None
    for chunk in chunks:
        lines, label = filled_lines(chunk, file.account, above, SPACED_REMARK)
        if b":" in chunk.data or b"->" in chunk.data:  # as in `a: b c` or `a -> b c`
            lines = pc.replace_substring_regex(lines, r"^(\S+?)(?: ?:| ->)(?:\s+|$)", "\\1\t")
        lists = pc.utf8_split_whitespace(lines)
        if separator and separator != " ":
            lists = pc.split_pattern(pc.replace_substring(lines, separator, "\t"), "\t")
        nodes = pc.utf8_trim_whitespace(lists.flatten())
        owners = owners_of(lists)[is_present(nodes).to_numpy(zero_copy_only=False)]
        nodes = nodes.filter(is_present(nodes))
        for at in pc.indices_nonzero(pc.match_substring_regex(nodes, _MISPLACED))[:1].to_pylist():
            cure = "Write each neighbour's name alone, or save the graph as a list of edges."
            if nodes[at].as_py()[0] not in "[{" and "," in nodes[at].as_py():
                cure = "If commas separate the neighbours, pass --separator ','."
            raise RayvecError(
                f"In {label.row(owners[at])} of {label}, {shown(nodes[at].as_py())} is no node. "
                f"{cure}"
            )
        yield nodes, np.flatnonzero(np.diff(owners, prepend=-1)), label.by(owners.__getitem__)
