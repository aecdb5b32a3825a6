"""Skip-gram and CBOW on the CPU, in lock-free threads that share the tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rayvec_workers.compiled import compiled, inlined, readonly
from rayvec_workers.kernels.cpu.simd import VECTOR_FLOATS, take_ticket
from rayvec_workers.kernels.cpu.tiles import (
    LOSS_SIZE,
    PRODUCTS,
    SUMS,
    add_differences,
    add_sums,
    add_sums_and_prefetch,
    copy_rows,
    copy_twice,
    gradients,
    prefetch_row,
    score,
    set_sums,
)
from rayvec_workers.method.examples import (
    SLACK,
    Examples,
    Objective,
    Outputs,
    draw_examples,
    list_outputs,
)
from rayvec_workers.records import INPUT, OUTPUT, STEP_INPUTS, Array, Batch, LocalTable, Tally
from rayvec_workers.rows import aligned_rows
from rayvec_workers.threads import Threads

# Every position changes the top of the Huffman tree, so threads would fight over its cache lines.
# Each trains a piece on its own copy of these nodes instead. They see so much data that they
# converge within a piece, so the threads' changes are averaged, as the merge rule would have it.
_PRIVATE_NODES = 255
_SINK = STEP_INPUTS  # its place among the spare rows
_NONE = np.empty(0, bool)


class Rows(NamedTuple):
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
    weight: Array  # one number
    top_share: float


class CpuKernel:
    row_multiple = VECTOR_FLOATS

    def __init__(self, objective: Objective, threads: Threads) -> None:
        self.objective, self.threads = objective, threads
        self.tables: Sequence[LocalTable] = ()

    def warm_up(self) -> None:
        self.attach([LocalTable(aligned_rows(1, VECTOR_FLOATS), np.zeros(1, np.int32))] * 2)
        self.train(Batch.empty())

    def attach(self, tables: Sequence[LocalTable]) -> None:
        self.tables = tables

    def sync(self) -> None:
        """The attached arrays are the ones that train."""

    def train(self, batch: Batch) -> Tally:
        pieces, tickets = Batch(*map(readonly, batch)), np.zeros(1, np.int64)
        rows = [
            Rows(
                t.rows.ctypes.data,
                t.rows.strides[0],
                t.slots,
                readonly(_NONE if t.frozen is None else t.frozen),
            )
            for t in self.tables
        ]

        def work(_: int) -> Tally:
            examples = Examples.room_for(batch, self.objective)
            listed = Outputs.room_for(examples, self.objective)
            loss, pairs = _train(
                pieces,
                tickets,
                self.objective,
                rows[INPUT],
                rows[OUTPUT],
                examples,
                listed,
                self._scratch(listed, min(self.threads.count, len(batch.keys))),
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
            spare_rows=_addresses(spare, np.arange(len(spare))),
            top_rows=_addresses(table.rows, table.slots[:top]),
            spare=spare,
            matrix=aligned_rows(STEP_INPUTS, (self.objective.most_outputs + 14) // 8 * 8),
            loss=aligned_rows(1, LOSS_SIZE)[0],
            weight=np.zeros(1, np.float32),
            top_share=1 / max(1, threads),
        )


def _addresses(rows: Array, indexes: Array) -> Array:
    return rows.ctypes.data + rows.strides[0] * indexes.astype(np.int64)


@inlined
def _address(array: Array, index: int) -> int:
    return int(np.int64(array.ctypes.data)) + index * array.itemsize


@compiled
def _train(
    pieces: Batch,
    tickets: Array,
    objective: Objective,
    inputs: Rows,
    outputs: Rows,
    examples: Examples,
    listed: Outputs,
    scratch: Scratch,
) -> tuple[float, int]:
    """Trains pieces until none is left; returns their summed loss and their number of pairs."""
    token_rows, window_rows, output_rows, window_homes, output_homes, spare_rows = scratch[:6]
    (left, right, _), (starts, output_ids, signs) = examples, listed
    stride, cbow, freezing = inputs.stride, objective.cbow, len(inputs.frozen) > 0
    matrix, pitch = _address(scratch.matrix, 0), scratch.matrix.strides[0]
    terms, weight = scratch.loss, scratch.weight
    copies, change, sink = _address(spare_rows, 0), _address(spare_rows, 1), spare_rows[_SINK]
    top, shared_top = len(scratch.top_rows), _address(scratch.top_rows, 0)
    own_top, old_top = _address(spare_rows, _SINK + 1), _address(spare_rows, _SINK + 1 + top)
    lead = min(objective.window + 2, SLACK)
    loss, pairs = 0.0, 0
    while True:
        piece = take_ticket(tickets)
        if piece >= len(pieces.keys):
            break
        tokens = draw_examples(pieces, piece, objective, examples)
        list_outputs(tokens, objective, examples, listed)
        rate = pieces.rates[piece]
        for i in range(len(tokens)):
            token_rows[i] = inputs.origin + inputs.slots[np.uint32(tokens[i])] * stride
        for n in range(starts[len(tokens)]):
            row = np.int64(output_ids[n])
            shared = outputs.origin + outputs.slots[output_ids[n]] * stride
            output_rows[n] = sink + (1 + row) * stride if row < top else shared
        for n in range(starts[len(tokens)] if freezing else 0):
            output_homes[n] = sink if outputs.frozen[output_ids[n]] else output_rows[n]
        if top:
            copy_twice(shared_top, top, own_top, old_top, stride)
        for lane in range(8):
            terms[SUMS + lane], terms[PRODUCTS + lane] = 0, 1

        for i in range(len(tokens)):
            prefetch_row(token_rows[i + lead], stride)
            begin, rows = starts[i], starts[i + 1] - starts[i]
            if not rows:
                continue
            size = right[i] - left[i] - 1
            for j in range(size):
                neighbour = left[i] + j
                window_rows[j] = token_rows[np.uint64(neighbour + (neighbour >= i))]
            for j in range(size if freezing else 0):
                word = tokens[left[i] + j + (left[i] + j >= i)]
                window_homes[j] = sink if inputs.frozen[word] else window_rows[j]
            pairs += 1 if cbow else size

            # A step reads every row before it changes any, so one named twice gets its exact
            # gradient: the inputs change first, and the outputs then see their copies.
            us, u_homes = _address(output_rows, begin), _address(output_homes, begin)
            for done in range(0, 1 if cbow else size, STEP_INPUTS):
                window, homes = _address(window_rows, done), _address(window_homes, done)
                count = 1 if cbow else min(size - done, STEP_INPUTS)
                if cbow:
                    weight[0] = np.float32(1) / np.float32(size)
                    set_sums(copies, 1, window, size, _address(weight, 0), 0, 0, stride)
                else:
                    copy_rows(copies, window, count, stride)
                score(copies, count, us, rows, matrix, pitch, stride)
                its_signs = _address(signs, begin)
                gradients(matrix, count, rows, pitch, its_signs, rate, _address(terms, 0))
                sources, source_count, weights, step = us, rows, matrix, pitch
                if cbow:  # as in word2vec.c, every word of the window gets the undivided change
                    set_sums(change, 1, us, rows, matrix, 0, 4, stride)
                    weight[0] = 1
                    sources, source_count, weights, step = change, 1, _address(weight, 0), 0
                words = size if cbow else count
                add_sums(homes, words, sources, source_count, weights, step, 4, stride)
                add_sums_and_prefetch(u_homes, rows, copies, count, matrix, 4, pitch, stride)

        if top:
            add_differences(shared_top, top, own_top, old_top, scratch.top_share, stride)
        for lane in range(8):
            loss += terms[SUMS + lane] + np.log(np.float64(terms[PRODUCTS + lane]))
    return loss, pairs
