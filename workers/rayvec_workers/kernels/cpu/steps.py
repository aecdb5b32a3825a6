"""One step of word2vec, on a window's words and a position's output rows: form h, score, update.

A step reads every row before it changes any, so a row that is named twice gets its exact gradient.
Only addresses pass here, as Numba would count references to arrays at every step.
"""

from typing import NamedTuple

from rayvec_workers.compiled import inlined
from rayvec_workers.kernels.cpu.tiles import (
    add_sums,
    add_sums_and_prefetch,
    copy_rows,
    gradients,
    score,
    set_sums,
    update_from_one,
)
from rayvec_workers.records import UNDIVIDED_WORDS


class RowList(NamedTuple):
    """Two lists: where rows are read, and where their changes go (if frozen, a sink)."""

    rows: int
    homes: int
    size: int


class Step(NamedTuple):
    """What a thread's steps share."""

    cbow: bool
    distinct: bool  # whether no position names an output row twice
    stride: int  # the bytes of a row
    hidden: int  # a list of spare rows, for h
    matrix: int  # the scores, and then g: a line of `pitch` bytes for each h
    pitch: int
    fractions: int  # float32: 1, 1/2, 1/3, ...
    loss: int


@inlined
def form_input(step: Step, words: RowList) -> int:
    """Forms h: the words' mean in CBOW, or each word's copy in skip-gram. Returns how many."""
    if step.cbow:
        weight = step.fractions + 4 * (words.size - 1)
        set_sums(step.hidden, 1, words.rows, words.size, weight, 0, 0, step.stride)
    else:
        copy_rows(step.hidden, words.rows, words.size, step.stride)
    return 1 if step.cbow else words.size


@inlined
def score_outputs(step: Step, count: int, outputs: RowList, signs: int, rate: float) -> None:
    """Computes g = lr · s · σ(−s · u·h), for each h and each output row u of sign s."""
    score(step.hidden, count, outputs.rows, outputs.size, step.matrix, step.pitch, step.stride)
    gradients(step.matrix, count, outputs.size, step.pitch, signs, rate, step.loss)


@inlined
def update(step: Step, count: int, words: RowList, outputs: RowList) -> None:
    """Adds Σ_u g·u to each word's row, and then Σ_h g·h to each output row."""
    g, pitch, stride, (rows, homes, size) = step.matrix, step.pitch, step.stride, outputs
    if step.cbow:
        h, distinct, share = step.hidden, step.distinct, min(1.0, UNDIVIDED_WORDS / words.size)
        update_from_one(h, rows, homes, size, distinct, g, words.homes, words.size, share, stride)
    else:
        add_sums(words.homes, words.size, rows, size, g, pitch, 4, stride)
        add_sums_and_prefetch(homes, size, step.hidden, count, g, 4, pitch, stride)
