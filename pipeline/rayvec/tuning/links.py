"""Holding edges out of a graph, to judge trials by.

The edges are taken out of the walks, which are cut wherever they cross one. So this works on a
prepared corpus too, and the graph is built only once.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rayvec.evaluation.questions import HeldEdges
from rayvec.runtime import Runtime
from rayvec.store.pieces import EncodedFile, Pieces
from rayvec.store.prepared import ENCODED, MANIFEST, Corpus
from rayvec_workers.method.generator import HOLDOUT, draw
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location

_FILES, _MOST = 2, 0.05  # edges are drawn from so many files of walks, and are so much of theirs


def draw_edges(corpus: Corpus, count: int) -> HeldEdges:
    directed = corpus.options.directed
    files = (Pieces.read(corpus.folder / ENCODED, file) for file in corpus.files[:_FILES])
    edges = np.unique(np.concatenate([_steps(pieces, directed) for pieces in files]))
    sources, targets = np.divmod(edges, 2**32)
    edges = edges[
        (edges >= 0) & (sources != targets) & (np.maximum(sources, targets) < corpus.words)
    ]
    chosen = np.argsort(draw(HOLDOUT, edges))[: min(count, int(_MOST * len(edges)))]
    return HeldEdges("held-out edges", edges[chosen], directed)


def without_edges(corpus: Corpus, held: HeldEdges, folder: Location, runtime: Runtime) -> Corpus:
    """Writes a copy of the corpus whose walks never take one of these edges."""
    (folder / MANIFEST).remove()
    shared = (corpus.folder / ENCODED, (folder / ENCODED).make_folder(), held)
    files = list(runtime.map(_cut, corpus.files, *shared))
    for name in corpus.names[: -len(files)]:  # the vocabulary, and any phrases
        (folder / name).write((corpus.folder / name).read())
    return replace(corpus, folder=folder, files=files, digest=f"{corpus.digest} cut").save()


def _steps(pieces: Pieces, directed: bool) -> Array:
    """Returns the edge that leads to each token, or −1 where a walk starts."""
    targets = pieces.tokens.astype(np.int64)
    sources = np.roll(targets, 1)
    if not directed:
        sources, targets = np.minimum(sources, targets), np.maximum(sources, targets)
    steps = sources << 32 | targets
    steps[pieces.line_starts[pieces.line_starts < len(steps)]] = -1
    return steps


def _cut(file: EncodedFile, source: Location, target: Location, links: HeldEdges) -> EncodedFile:
    pieces = Pieces.read(source, file)
    cuts = np.flatnonzero(np.isin(_steps(pieces, links.directed), links.edges))
    line_starts = np.sort(np.concatenate([pieces.line_starts, cuts]))
    piece_lines = pieces.piece_lines + cuts.searchsorted(pieces.line_starts[pieces.piece_lines])
    return Pieces(pieces.numbers, piece_lines, line_starts, pieces.tokens).write(target / file.name)
