"""Encoding: from the spool to pieces of word ids, scattered among files.

Everything here is defined by offsets in the corpus's one stream of tokens, so the result does not
depend on the files, chunks or workers that the input came through. A line longer than a piece is
cut every PIECE_TOKENS from its start. Piece p holds the lines that start in the p-th PIECE_TOKENS
of the stream. Stripes of consecutive pieces are dealt out to tasks in turn, so each task sees the
whole length of the corpus in a few large reads, and it deals its pieces at random to its files.
"""

from __future__ import annotations

from bisect import bisect, bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rayvec.corpus.spool import Chunk
from rayvec.corpus.word_ids import RARE, ChunkNumbers
from rayvec.runtime import Runtime
from rayvec.store.pieces import PIECE_TOKENS, EncodedFile, Pieces, file_tokens
from rayvec_workers.method.generator import SCATTER, derive, permutation
from rayvec_workers.records import Array
from rayvec_workers.rows import running_total
from rayvec_workers.storage.location import Location

STRIPE_TOKENS = 128 * PIECE_TOKENS
STRIPES_IN_A_TASK = 36


@dataclass(frozen=True)
class Placed:
    """A chunk's place in the stream."""

    chunk: Chunk
    start: int
    line_start: int  # of the line that is open at its start

    @property
    def stop(self) -> int:
        return self.start + self.chunk.tokens

    def line_starts(self) -> Array:
        """Returns where lines start within the chunk, counting the cuts in long lines."""
        breaks = self.chunk.read_breaks().astype(np.int64) + self.start
        # The open line counts from its last cut before the chunk.
        first = self.start - (self.start - self.line_start) % PIECE_TOKENS
        starts = cut_long_lines(np.concatenate([[first], breaks, [self.stop]]))
        return starts[starts >= self.start]


def cut_long_lines(edges: Array) -> Array:
    """Returns the starts of the lines between `edges`: none for an empty line, several for a long
    one."""
    parts = -(-np.diff(edges) // PIECE_TOKENS)
    within = np.arange(parts.sum()) - np.repeat(running_total(parts)[:-1], parts)
    return np.repeat(edges[:-1], parts) + within * PIECE_TOKENS


def place_chunks(chunks: Sequence[Chunk]) -> tuple[list[Placed], int]:
    """Returns the chunks that hold tokens, and the number of lines that do."""
    placed, start, line_start, lines = [], 0, 0, 0
    for chunk in chunks:
        if chunk.tokens:
            placed.append(Placed(chunk, start, line_start))
        if chunk.breaks:
            lines += chunk.breaks - (start + chunk.first_break == line_start)
            line_start = start + chunk.last_break
        start += chunk.tokens
    return placed, lines


@dataclass(frozen=True)
class _Task:
    number: int
    stripes: list[range]  # each reaches far enough to hold its last line
    chunks: list[tuple[Placed, ChunkNumbers]]
    files: int


def encode(
    placed: Sequence[Placed],
    chunk_ids: Sequence[ChunkNumbers],
    folder: Location,
    keep_rare: bool,
    runtime: Runtime,
) -> list[EncodedFile]:
    """Writes the encoded files. `chunk_ids` has the word ids of each chunk's dictionary."""
    total, starts = placed[-1].stop, [chunk.start for chunk in placed]
    firsts = range(0, total, STRIPE_TOKENS)
    stripes = [range(first, min(total, first + STRIPE_TOKENS + PIECE_TOKENS)) for first in firsts]
    count = -(-len(stripes) // STRIPES_IN_A_TASK)
    tasks = []
    for number in range(count):
        dealt = stripes[number::count]
        spans = (
            (bisect(starts, stripe.start) - 1, bisect_left(starts, stripe.stop)) for stripe in dealt
        )
        needed = {index for span in spans for index in range(*span)}
        files = max(1, round(sum(map(len, dealt)) / file_tokens(total)))
        chunks = [(placed[index], chunk_ids[index]) for index in sorted(needed)]
        tasks.append(_Task(number, dealt, chunks, files))
    results = runtime.map(_encode, tasks, folder.make_folder(), keep_rare)
    return [file for files in results for file in files]


def _encode(task: _Task, folder: Location, keep_rare: bool) -> list[EncodedFile]:
    pieces = _read_pieces(task)
    order = permutation(derive(SCATTER, task.number), len(pieces.numbers))
    files = []
    for number in range(min(task.files, len(order))):
        dealt = pieces.taking(order[number :: task.files])
        if not keep_rare:
            dealt = dealt.keeping(dealt.tokens != RARE)
        files.append(dealt.write(folder / f"{task.number:05}-{number:02}.arrow", not keep_rare))
    return files


def _read_pieces(task: _Task) -> Pieces:
    ids = np.empty(sum(map(len, task.stripes)), np.int32)  # the stripes, one after another
    origins = running_total(np.array([len(stripe) for stripe in task.stripes]))
    line_starts = defaultdict(list)
    for placed, chunk_ids in task.chunks:
        word_ids, line_firsts = chunk_ids.read(), placed.line_starts()
        for stripe, origin in zip(task.stripes, origins, strict=False):
            start, stop = max(stripe.start, placed.start), min(stripe.stop, placed.stop)
            if start < stop:
                entries = placed.chunk.read_ids(start - placed.start, stop - placed.start)
                at = origin + start - stripe.start
                ids[at : at + len(entries)] = word_ids.take(entries)
                line_starts[stripe].append(
                    line_firsts[slice(*line_firsts.searchsorted([start, stop]))]
                )

    filled, offsets, numbers = 0, [], []
    for stripe, origin in zip(task.stripes, origins, strict=False):
        edges = np.concatenate([*line_starts[stripe], [stripe.stop]])
        edges = edges[: 1 + edges[:-1].searchsorted(stripe.start + STRIPE_TOKENS)]
        of_stripe = ids[origin + edges[0] - stripe.start : origin + edges[-1] - stripe.start]
        ids[filled : filled + len(of_stripe)] = of_stripe
        offsets.append(edges[:-1] - edges[0] + filled)
        numbers.append(edges[:-1] // PIECE_TOKENS)
        filled += len(of_stripe)
    piece_of_line = np.concatenate(numbers)
    firsts = np.flatnonzero(np.diff(piece_of_line, prepend=-1))
    return Pieces(
        numbers=piece_of_line[firsts],
        piece_lines=np.append(firsts, len(piece_of_line)),
        line_starts=np.concatenate([*offsets, [filled]]),
        tokens=ids[:filled],
    )
