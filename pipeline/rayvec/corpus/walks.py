"""From spooled edges to walks. The driver builds the graph, and tasks draw a file of walks each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.corpus.driver_memory import check_graph_memory
from rayvec.corpus.spool import Chunk
from rayvec.corpus.vocabulary import Counted, count_vocabulary
from rayvec.input.findings import Findings, TwoKinds
from rayvec.input.meaning.graphs.names import has_items_first
from rayvec.options.sections import InputOptions
from rayvec.progress import Progress, counted, size
from rayvec.runtime import Runtime
from rayvec.store.account import GraphAccount
from rayvec.store.pieces import PIECE_TOKENS, Draft, EncodedFile, Pieces, file_tokens
from rayvec.store.token_columns import TEXT
from rayvec_workers.compiled import readonly
from rayvec_workers.errors import RayvecError, shown, warn
from rayvec_workers.method.generator import WALKS, derive, draw, permutation
from rayvec_workers.method.walks import Graph, count_edges, draw_walks, merge_edges, place_edges
from rayvec_workers.records import Array
from rayvec_workers.rows import running_total
from rayvec_workers.storage.location import Location

_TRY_SHIFT = 48  # a walk's number, plus its try's shifted by this, names it


@dataclass(frozen=True)
class _Walking:
    graph: Graph
    order: Array  # walk k starts at node order[k modulo their number]
    key: int
    options: InputOptions
    folder: Location


def walk_edges(
    chunks: Sequence[Chunk],
    options: InputOptions,
    seed: int,
    findings: Findings,
    scratch: Location,
    runtime: Runtime,
    progress: Progress,
) -> Draft:
    """Draws the walks. The account then counts those as its lines, and their nodes as tokens."""
    account = findings.account
    folder, edges = (scratch / "walks").make_folder(), account.tokens_read // 2

    def check(nodes: int, text_bytes: int) -> None:
        check_graph_memory(nodes, text_bytes, edges, options, shared=runtime.name == "ray")
        _check_room(folder, nodes, options)

    nodes = count_vocabulary(chunks, 1, None, scratch / "nodes", runtime, check)
    progress.stage("building the graph")
    pa.default_memory_pool().release_unused()  # what reading left, as this stage needs the most
    at_both_ends = _at_both_ends(chunks, nodes)
    if not at_both_ends.any():
        check_graph_memory(nodes.words, 0, edges, replace(options, bipartite=True), shared=False)
    if findings.two_kinds and options.bipartite is None:
        _check_kinds_apart(at_both_ends, nodes, findings.two_kinds)
    graph, account.graph = _build(chunks, nodes, options.directed)
    if findings.has_adjacency_lists and not options.directed:  # they list an edge at both ends
        account.graph.edges -= account.graph.repeated_edges
        account.graph.repeated_edges = 0
    if not account.graph.edges:
        raise RayvecError("No line of the input has a neighbour. Check its --separator.")
    if not len(graph.targets):
        raise RayvecError("Every edge has the weight 0, so there is no walk. Check --weight.")
    progress.note(str(account.graph))

    progress.stage("drawing walks")
    order = permutation(derive(seed, WALKS, 0), nodes.words).astype(np.int32)
    walking = _Walking(graph, order, derive(seed, WALKS, 1), options, folder)
    walks = range(nodes.words * options.walks)
    step = file_tokens(len(walks) * options.walk_length) // options.walk_length
    tasks = (walks[first : first + step] for first in walks[::step])
    files, counts = list[EncodedFile](), np.zeros(nodes.words, np.int64)
    account.lines = 0
    for file, lines, ids, times in runtime.map(_walk, tasks, walking):
        files.append(file)
        counts[ids] += times
        account.lines += lines
        progress.count(min(len(files) * step, len(walks)), len(walks), "walk")
    account.tokens_read = int(counts.sum())
    del graph, walking  # the pairs take their room
    pairs = None if at_both_ends.any() else _user_items(chunks, nodes, findings)
    return Draft(folder, files, pa.table({"token": nodes.table()["token"], "count": counts}), pairs)


def _user_items(chunks: Sequence[Chunk], nodes: Counted, findings: Findings) -> Array:
    user = int(has_items_first(findings.ends))
    edges = (ends.reshape(-1, 2).astype(np.int64) for ends, _ in _edges(chunks, nodes))
    return np.concatenate([ends[:, user] << 32 | ends[:, 1 - user] for ends in edges])


def _check_room(folder: Location, nodes: int, options: InputOptions) -> None:
    needed = 8 * nodes * options.walks * options.walk_length  # they are written twice
    if (free := folder.free_bytes()) is not None and free < needed:
        problem = (
            f"The walks from {counted(nodes, 'node')} need up to {size(needed)} of disk, and there "
            f"are {size(free)}. Lower --walks or --walk-length, or use a larger disk."
        )
        if not options.directed:  # otherwise, dead ends may keep them far shorter
            raise RayvecError(problem)
        warn(problem)


def _edges(chunks: Sequence[Chunk], nodes: Counted) -> Iterator[tuple[Array, Array]]:
    """Yields each chunk's nodes, two for each edge, and any weights."""
    for chunk, ids in zip(chunks, nodes.chunk_ids, strict=True):
        if not chunk.has_lone_nodes:
            yield ids.read().take(chunk.read_ids(0, chunk.tokens)), readonly(chunk.read_weights())


def _at_both_ends(chunks: Sequence[Chunk], nodes: Counted) -> Array:
    sides = np.zeros((2, nodes.words), bool)
    for ends, _ in _edges(chunks, nodes):
        sides[0, ends[::2]] = sides[1, ends[1::2]] = True
    return sides[0] & sides[1]


def _check_kinds_apart(at_both_ends: Array, nodes: Counted, sign: TwoKinds) -> None:
    """Refuses a graph that seems to have two kinds of node, if one name is at both ends."""
    shared = nodes.table()["token"].filter(at_both_ends).cast(TEXT)
    if not sign.is_sure:
        shared = shared.filter(pc.match_substring_regex(shared, r"^-?\d+$"))
    if len(shared):
        raise RayvecError(
            f"{sign.reason}, and {shown(shared[0].as_py())} occurs at both ends. To keep those "
            "apart as different kinds of thing, pass --bipartite. If they are one node, pass "
            "--no-bipartite."
        )


def _build(chunks: Sequence[Chunk], nodes: Counted, directed: bool) -> tuple[Graph, GraphAccount]:
    starts, found = np.zeros(nodes.words + 1, np.int64), GraphAccount(nodes=nodes.words)
    for ends, weights in _edges(chunks, nodes):
        count_edges(ends, weights, directed, starts)
        found.edges += len(ends) // 2
        found.self_loops += int(np.count_nonzero(ends[::2] == ends[1::2]))
        found.zero_weights += int(np.count_nonzero(weights == 0))
    found.dead_ends = int(np.count_nonzero(starts[:-1] == 0))
    entries = np.cumsum(starts, out=starts)[-1]
    graph = Graph(starts, np.empty(entries, np.int32), np.empty(entries * bool(chunks[0].weights)))
    for ends, weights in _edges(chunks, nodes):
        place_edges(ends, weights, directed, graph)
    found.repeated_edges = merge_edges(graph, directed)
    return Graph(starts, graph.targets[: starts[-1]], graph.totals[: starts[-1]]), found


def _walk(numbers: range, walking: _Walking) -> tuple[EncodedFile, int, Array, Array]:
    """Writes these walks. Also returns their number, the nodes in them, and how often each is.

    A walk from a user to an item ends there, and teaches a fortieth of what a whole one does. So
    with `restarts_walks`, more are drawn from its start, until they add up to about a whole one.
    """
    options, graph = walking.options, Graph(*map(readonly, walking.graph))
    going, drawn = np.arange(numbers.start, numbers.stop), list[tuple[Array, Array, Array]]()
    left = np.full(len(going), options.walk_length)
    while len(going):
        walks = np.empty((len(going), options.walk_length), np.int32)
        walks[:, 0] = walking.order[going % len(walking.order)]
        names = going + (len(drawn) << _TRY_SHIFT)
        draw_walks(graph, draw(walking.key, names), options.return_p, options.explore_q, walks)
        lengths = (walks >= 0).sum(axis=1)
        drawn.append((names, lengths, walks[walks >= 0]))
        again = (lengths > 1) & (left >= 2 * lengths) & options.restarts_walks
        going, left = going[again], (left - lengths)[again]
    names, lengths, tokens = map(np.concatenate, zip(*drawn, strict=True))
    line_starts = running_total(lengths)
    firsts = np.flatnonzero(np.diff(line_starts[:-1] // PIECE_TOKENS, prepend=-1))
    pieces = Pieces(names[firsts], np.append(firsts, len(names)), line_starts, tokens)
    file = pieces.write(walking.folder / f"{numbers.start:015}.arrow", durable=False)
    return file, len(names), *np.unique(tokens, return_counts=True)
