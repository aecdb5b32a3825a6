"""Skip-gram and CBOW on the CPU, in lock-free threads that share the tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rayvec_workers.compiled import compiled, inlined, readonly
from rayvec_workers.examples import SLACK, Examples, Objective, Pieces, draw_examples
from rayvec_workers.kernels.cpu.simd import LANES, take_ticket
from rayvec_workers.kernels.cpu.tiles import (
    PRODUCTS,
    STATE_SIZE,
    SUMS,
    TILE,
    add_differences,
    add_to_rows,
    average_rows,
    gather_rows,
    prefetch_row,
    train_tile,
)
from rayvec_workers.records import INPUT, OUTPUT, STEP_INPUTS, Array, Batch, LocalTable, Tally
from rayvec_workers.rows import aligned_rows
from rayvec_workers.threads import Threads

# Every position changes the top of the Huffman tree, so threads would fight over its cache lines.
# Each trains a piece on its own copy of these nodes instead. They see so much data that they
# converge within a piece, so the threads' changes are averaged, as the merge rule would have it.
_PRIVATE_NODES = 63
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
    output_rows: Array  # of each entry of the piece's `Examples.outputs`
    window_homes: Array  # where their changes go: the same rows, or for frozen ones the sink
    output_homes: Array
    copy_rows: Array  # of the rows of `copies`
    copies: Array  # a step's input vectors, then its output vectors, then the sink
    state: Array
    top_rows: Array  # of the nodes that this thread trains privately, if any
    top: Array  # its copies of them, and then their values when the piece began
    top_share: float


class CpuKernel:
    lanes = LANES

    def __init__(self, objective: Objective, threads: Threads) -> None:
        self.objective, self.threads = objective, threads
        self.tables: Sequence[LocalTable] = ()

    def warm_up(self) -> None:
        self.attach([LocalTable(aligned_rows(1, LANES), np.zeros(1, np.int32))] * 2)
        self.train(Batch.empty())

    def attach(self, tables: Sequence[LocalTable]) -> None:
        self.tables = tables

    def sync(self) -> None:
        """The attached arrays are the ones that train."""

    def train(self, batch: Batch) -> Tally:
        pieces, tickets = Pieces.of(batch), np.zeros(1, np.int64)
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
            loss, pairs = _train(
                pieces,
                tickets,
                self.objective,
                rows[INPUT],
                rows[OUTPUT],
                examples,
                self._scratch(examples, min(self.threads.count, len(batch.keys))),
            )
            return Tally(pairs=pairs, loss=loss)

        return sum(self.threads.on_each(work), Tally(tokens=len(batch.tokens)))

    def _scratch(self, examples: Examples, threads: int) -> Scratch:
        table = self.tables[OUTPUT]
        shares_tree = self.objective.hierarchical and threads > 1 and len(table.rows)
        top = min(_PRIVATE_NODES, len(table.slots)) if shares_tree else 0
        width = self.tables[INPUT].rows.shape[1]
        copies = aligned_rows(STEP_INPUTS + self.objective.most_outputs + 1, width)
        window_rows = np.zeros(len(examples.left), np.int64)
        output_rows = np.zeros(len(examples.outputs), np.int64)
        freezing = self.tables[INPUT].frozen is not None
        return Scratch(
            token_rows=np.zeros(len(examples.left) + SLACK, np.int64),
            window_rows=window_rows,
            output_rows=output_rows,
            window_homes=window_rows.copy() if freezing else window_rows,
            output_homes=output_rows.copy() if freezing else output_rows,
            copy_rows=copies.ctypes.data + copies.strides[0] * np.arange(len(copies)),
            copies=copies,
            state=aligned_rows(1, STATE_SIZE)[0],
            top_rows=table.rows.ctypes.data
            + table.rows.strides[0] * table.slots[:top].astype(np.int64),
            top=aligned_rows(2 * top, width),
            top_share=1 / max(1, threads),
        )


@inlined
def _address(array: Array, index: int) -> int:
    return int(np.int64(array.ctypes.data)) + index * array.itemsize


@compiled
def _train(
    pieces: Pieces,
    tickets: Array,
    objective: Objective,
    inputs: Rows,
    outputs: Rows,
    examples: Examples,
    scratch: Scratch,
) -> tuple[float, int]:
    """Trains pieces until none is left; returns their summed loss and their number of pairs."""
    token_rows, window_rows, output_rows, window_homes, output_homes, copy_rows = scratch[:6]
    state, top_rows, top = scratch.state, scratch.top_rows, len(scratch.top_rows)
    freezing, sink = len(inputs.frozen) > 0, copy_rows[-1]
    left, right, starts, output_ids, signs = examples
    stride, cbow = inputs.stride, objective.cbow
    lead = min(objective.window + 2, SLACK)
    own_top, old_top = _address(scratch.top, 0), _address(scratch.top, 0) + top * stride
    loss, pairs = 0.0, 0
    while True:
        piece = take_ticket(tickets)
        if piece >= len(pieces.keys):
            break
        tokens = draw_examples(pieces, piece, objective, examples)
        rate = pieces.rates[piece]
        for i in range(len(tokens)):
            token_rows[i] = inputs.origin + inputs.slots[np.uint32(tokens[i])] * stride
        for n in range(starts[len(tokens)]):
            row = np.int64(output_ids[n])
            shared = outputs.origin + outputs.slots[output_ids[n]] * stride
            output_rows[n] = own_top + row * stride if row < top else shared
        if top:
            gather_rows(_address(top_rows, 0), top, own_top, stride)
            for node in range(top):
                for column in range(scratch.top.shape[1]):
                    scratch.top[top + node, column] = scratch.top[node, column]
        for n in range(starts[len(tokens)] if freezing else 0):
            output_homes[n] = sink if outputs.frozen[output_ids[n]] else output_rows[n]
        for lane in range(8):
            state[SUMS + lane], state[PRODUCTS + lane] = 0, 1

        for i in range(len(tokens)):
            prefetch_row(token_rows[i + lead], stride)
            begin, end = starts[i], starts[i + 1]
            if begin == end:
                continue
            size = right[i] - left[i] - 1
            for j in range(size):
                neighbour = left[i] + j
                window_rows[j] = token_rows[np.uint64(neighbour + (neighbour >= i))]
            for j in range(size if freezing else 0):
                word = tokens[left[i] + j + (left[i] + j >= i)]
                window_homes[j] = sink if inputs.frozen[word] else window_rows[j]
            pairs += 1 if cbow else size

            done = 0
            while done < size:
                window = _address(window_rows, done)
                if cbow:  # one input, the window's mean, whose change gathers in the second copy
                    count, homes = 1, _address(copy_rows, 1)
                    average_rows(window, size, copy_rows[0], copy_rows[1], stride)
                    done = size
                else:
                    count, homes = min(size - done, STEP_INPUTS), _address(window_homes, done)
                    gather_rows(window, count, copy_rows[0], stride)
                    done += count
                sources = _address(output_rows, begin)
                if end - begin > TILE and not objective.hierarchical:
                    # A negative may come again in a later tile, which must see it unchanged.
                    gather_rows(sources, end - begin, copy_rows[STEP_INPUTS], stride)
                    sources = _address(copy_rows, STEP_INPUTS)
                for n in range(begin, end, TILE):
                    train_tile(
                        min(end - n, TILE),
                        copy_rows[0],
                        homes,
                        count,
                        sources + 8 * (n - begin),
                        _address(output_homes, n),
                        _address(signs, n),
                        rate,
                        stride,
                        _address(state, 0),
                    )
                if cbow:  # as in word2vec.c, every word of the window gets the undivided change
                    add_to_rows(_address(window_homes, 0), size, copy_rows[1], stride)

        if top:
            add_differences(_address(top_rows, 0), top, own_top, old_top, scratch.top_share, stride)
        for lane in range(8):
            loss += state[SUMS + lane] + np.log(np.float64(state[PRODUCTS + lane]))
    return loss, pairs
