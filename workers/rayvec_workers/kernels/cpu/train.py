"""Skip-gram and CBOW on the CPU, in lock-free threads that share the tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rayvec_workers.compiled import compiled, inlined, readonly
from rayvec_workers.kernels.cpu.simd import VECTOR_FLOATS, take_ticket
from rayvec_workers.kernels.cpu.steps import RowList, Step, form_input, score_outputs, update
from rayvec_workers.kernels.cpu.tiles import (
    LOSS_SIZE,
    PRODUCTS,
    SUMS,
    add_differences,
    copy_twice,
    prefetch_row,
)
from rayvec_workers.method.examples import (
    SLACK,
    Examples,
    Objective,
    Outputs,
    draw_examples,
    list_outputs,
)
from rayvec_workers.records import (
    INPUT,
    OUTPUT,
    STEP_INPUTS,
    TABLES,
    Array,
    Batch,
    LocalTable,
    Tally,
)
from rayvec_workers.rows import aligned_rows
from rayvec_workers.threads import Threads

# Every position changes the top of the Huffman tree, so threads would fight over its cache lines.
# Each trains a piece on its own copy of these nodes instead. They see so much data that they
# converge within a piece, so the threads' changes are averaged, as the merge rule would have it.
_PRIVATE_NODES = 255

_PIECES_FOR_A_THREAD = 16
_SINK = STEP_INPUTS  # its place among the spare rows


class TableMap(NamedTuple):
    """A local table: the model's row r lies at address origin + slots[r] · stride."""

    origin: int
    stride: int
    slots: Array
    frozen: Array  # empty if no row is


class Scratch(NamedTuple):
    """One thread's working memory. The int64 arrays list addresses of rows."""

    token_rows: Array  # of each token of the piece
    window_rows: Array  # of the current window's words
    output_rows: Array  # of each entry of the piece's `Outputs.rows`
    window_homes: Array  # where their changes go: the same rows, or for frozen ones the sink
    output_homes: Array
    spare_rows: Array  # of `spare`
    top_rows: Array  # of the nodes that this thread trains privately, if any
    spare: Array  # a step's inputs; the sink; those nodes; and their values when the piece began
    matrix: Array
    loss: Array
    fractions: Array
    top_share: float


class CpuKernel:
    """The `Kernel` for CPUs: threads train a batch's pieces on the same rows, without locks."""

    row_multiple = VECTOR_FLOATS

    def __init__(self, objective: Objective, threads: Threads) -> None:
        self.objective, self.threads = objective, threads
        self.tables: Sequence[LocalTable] = ()
        self.stretch = _PIECES_FOR_A_THREAD * threads.count

    def warm_up(self) -> None:
        self.attach([LocalTable(aligned_rows(1, VECTOR_FLOATS), np.zeros(1, np.int32))] * 2)
        self.train(Batch.empty())

    def attach(self, tables: Sequence[LocalTable]) -> None:
        self.tables = tables

    def sync(self, tables: Sequence[int] = TABLES) -> None:
        """The attached arrays are the ones that train."""

    def read(self, table: int, ids: Array) -> Array:
        return self.tables[table].rows[self.tables[table].slots[ids]]

    def train(self, batch: Batch) -> Tally:
        batch, objective = Batch(*map(readonly, batch)), self.objective
        tickets = np.zeros(1, np.int64)
        inputs, outputs = map(mapped, self.tables)

        def work(_: int) -> Tally:
            examples = Examples.room_for(batch, objective)
            listed = Outputs.room_for(examples, objective)
            scratch = self._scratch(listed, min(self.threads.count, len(batch.keys)))
            loss, pairs = _train(
                batch, tickets, objective, inputs, outputs, examples, listed, scratch
            )
            return Tally(pairs=pairs, loss=loss)

        return sum(self.threads.on_each(work), Tally(tokens=len(batch.tokens)))

    def _scratch(self, listed: Outputs, threads: int) -> Scratch:
        table = self.tables[OUTPUT]
        shares_tree = self.objective.hierarchical and threads > 1 and len(table.rows)
        top = min(_PRIVATE_NODES, len(table.slots)) if shares_tree else 0
        width = self.tables[INPUT].rows.shape[1]
        spare = aligned_rows(_SINK + 1 + 2 * top, width)
        window_rows = np.zeros(len(listed.starts), np.int64)
        output_rows = np.zeros(len(listed.rows), np.int64)
        freezing = self.tables[INPUT].frozen is not None
        return Scratch(
            token_rows=np.zeros(len(listed.starts) + SLACK, np.int64),
            window_rows=window_rows,
            output_rows=output_rows,
            window_homes=window_rows.copy() if freezing else window_rows,
            output_homes=output_rows.copy() if freezing else output_rows,
            spare_rows=addresses(spare, np.arange(len(spare))),
            top_rows=addresses(table.rows, table.slots[:top]),
            spare=spare,
            matrix=aligned_rows(STEP_INPUTS, (self.objective.most_outputs + 14) // 8 * 8),
            loss=aligned_rows(1, LOSS_SIZE)[0],
            fractions=1 / np.arange(1, len(listed.starts) + 1, dtype=np.float32),
            top_share=1 / max(1, threads),
        )


def mapped(table: LocalTable) -> TableMap:
    frozen = readonly(np.empty(0, bool) if table.frozen is None else table.frozen)
    return TableMap(table.rows.ctypes.data, table.rows.strides[0], table.slots, frozen)


def addresses(rows: Array, indexes: Array) -> Array:
    return rows.ctypes.data + rows.strides[0] * indexes.astype(np.int64)


@inlined
def address(array: Array, index: int) -> int:
    return int(np.int64(array.ctypes.data)) + index * array.itemsize


@compiled
def _train(
    pieces: Batch,
    tickets: Array,
    objective: Objective,
    inputs: TableMap,
    outputs: TableMap,
    examples: Examples,
    listed: Outputs,
    scratch: Scratch,
) -> tuple[float, int]:
    """Trains pieces until none is left; returns their summed loss and their number of pairs."""
    top, shared_top = len(scratch.top_rows), address(scratch.top_rows, 0)
    own_top = address(scratch.spare_rows, _SINK + 1)
    old_top, terms, loss, pairs = own_top + 8 * top, scratch.loss, 0.0, 0
    while True:
        piece = take_ticket(tickets)
        if piece >= len(pieces.keys):
            return loss, pairs
        tokens = draw_examples(pieces, piece, objective, examples)
        list_outputs(tokens, objective, examples, listed)
        _locate_rows(tokens, listed, inputs, outputs, scratch)
        if top:
            copy_twice(shared_top, top, own_top, old_top, inputs.stride)
        for k in range(8):
            terms[SUMS + k], terms[PRODUCTS + k] = 0, 1
        rate = pieces.rates[piece]
        pairs += _train_piece(tokens, rate, objective, inputs, examples, listed, scratch)
        if top:
            add_differences(shared_top, top, own_top, old_top, scratch.top_share, inputs.stride)
        for k in range(8):
            loss += terms[SUMS + k] + np.log(np.float64(terms[PRODUCTS + k]))


@compiled
def _locate_rows(
    tokens: Array, listed: Outputs, inputs: TableMap, outputs: TableMap, scratch: Scratch
) -> None:
    """Lists the addresses of a piece's input rows and output rows."""
    token_rows, _, output_rows, _, output_homes, spare_rows, top_rows = scratch[:7]
    ids, count = listed.rows, listed.starts[len(tokens)]
    stride, sink = inputs.stride, spare_rows[_SINK]
    for i in range(len(tokens)):
        token_rows[i] = inputs.origin + inputs.slots[np.uint32(tokens[i])] * stride
    for n in range(count):
        row, shared = np.int64(ids[n]), outputs.origin + outputs.slots[ids[n]] * stride
        output_rows[n] = sink + (1 + row) * stride if row < len(top_rows) else shared
    for n in range(count if len(inputs.frozen) else 0):
        output_homes[n] = sink if outputs.frozen[ids[n]] else output_rows[n]


@compiled
def _train_piece(
    tokens: Array,
    rate: float,
    objective: Objective,
    inputs: TableMap,
    examples: Examples,
    listed: Outputs,
    scratch: Scratch,
) -> int:
    """Trains each position against the words of its window. Returns the number of pairs."""
    token_rows, window_rows, output_rows, window_homes, output_homes, spare_rows = scratch[:6]
    (left, right, _), (starts, _ids, signs), cbow = examples, listed, objective.cbow
    matrix, pitch = address(scratch.matrix, 0), scratch.matrix.strides[0]
    fractions, loss = address(scratch.fractions, 0), address(scratch.loss, 0)
    hidden, distinct = address(spare_rows, 0), objective.hierarchical
    step = Step(cbow, distinct, inputs.stride, hidden, matrix, pitch, fractions, loss)
    frozen, sink = inputs.frozen, spare_rows[_SINK]
    lead, pairs = min(objective.window + 2, SLACK), 0
    for i in range(len(tokens)):
        prefetch_row(token_rows[i + lead], step.stride)
        at, size = starts[i], right[i] - left[i] - 1
        outputs = RowList(address(output_rows, at), address(output_homes, at), starts[i + 1] - at)
        if not outputs.size:
            continue
        for j in range(size):
            neighbour = left[i] + j
            window_rows[j] = token_rows[np.uint64(neighbour + (neighbour >= i))]
        for j in range(size if len(frozen) else 0):
            word = tokens[left[i] + j + (left[i] + j >= i)]
            window_homes[j] = sink if frozen[word] else window_rows[j]
        pairs += 1 if cbow else size

        for j in range(0, 1 if cbow else size, STEP_INPUTS):
            taken = size if cbow else min(size - j, STEP_INPUTS)
            words = RowList(address(window_rows, j), address(window_homes, j), taken)
            count = form_input(step, words)
            score_outputs(step, count, outputs, address(signs, at), rate)
            update(step, count, words, outputs)
    return pairs
