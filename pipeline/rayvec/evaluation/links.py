"""Link prediction: how high each held-out edge ranks among the edges that its source lacks.

An edge from s to t is compared with every node that s has no edge to, trained or held out. Its AUC
is the share of those that score lower than t, where a tie counts half. It is a hit at k if fewer
than k score as high. An undirected edge is asked from both its ends.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from rayvec.corpus.spool import Spool
from rayvec.evaluation.score import Score
from rayvec.input.later import lent_reading
from rayvec.input.meaning.graphs.edges import Links
from rayvec.input.meaning.graphs.names import has_items_first
from rayvec.input.sources import Source, source_of
from rayvec.model.filters import TokenFilter, both
from rayvec.model.rows import CachedRows
from rayvec.model.search import Queries, all_scores, unit
from rayvec.model.trained import TrainedModel
from rayvec.options.given import Given
from rayvec.options.resolving import resolve
from rayvec.options.sections import InputOptions
from rayvec.recommend.histories import Histories
from rayvec.recommend.recall import verdict
from rayvec.recommend.recommender import Recommender
from rayvec.runtime.in_process import InProcess
from rayvec.store.token_columns import positions
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import INPUT, Array
from rayvec_workers.storage.location import Location

_SCORES_AT_ONCE = 2**24


class _EdgeFile(NamedTuple):
    ends: Array  # a line for each edge: its nodes' rows; each unknown node has a negative one
    options: InputOptions
    has_items_first: bool


class _LinkSpool(Spool):
    def meaning(self) -> Links:
        return Links(self.options)


def _read_edges(source: Source, model: TrainedModel, given: Given) -> _EdgeFile:
    """Reads edges as the model's own were read."""
    if source.corpus:
        raise RayvecError(f"{source.corpus.folder} holds walks. Give the edges as they are.")
    is_graph = model.spec and model.spec.input.edges
    lent = lent_reading(model.spec, source, given) if model.spec and is_graph else {}
    options = resolve(given, lent=lent | {"edges": True}).input
    with (
        tempfile.TemporaryDirectory(prefix="rayvec-") as folder,
        contextlib.closing(InProcess()) as runtime,
    ):
        spooled = _LinkSpool(Location.of(folder), options).read(source, runtime)
        ends, unknown = [np.empty(0, np.int32)], dict[str, int]()
        for chunk in (chunk for chunk in spooled.chunks if not chunk.has_lone_nodes):
            nodes = chunk.dictionary.segment().read()["token"].combine_chunks()
            rows = positions(nodes, model.tokens).copy()
            names = map(str, nodes.filter(rows < 0).to_pylist())
            rows[rows < 0] = [unknown.setdefault(name, -1 - len(unknown)) for name in names]
            ends.append(rows[chunk.read_ids(0, chunk.tokens)])
    spooled.findings.tell(options, source.from_folders)
    is_turned = has_items_first(spooled.findings.ends)
    return _EdgeFile(np.concatenate(ends).reshape(-1, 2), options, is_turned)


class LinkJudge:
    """Scores a model on held-out edges, beside two baselines that know only the trained ones."""

    def __init__(self, model: TrainedModel, trained: Source, given: Given, only: TokenFilter):
        self.model, self.given = model, given
        file = _read_edges(trained, model, given)
        ends = self._known(file.ends, "--train")
        self.is_two_sided = not np.isin(ends[:, 0], ends[:, 1]).any()
        self.is_directed = file.options.directed
        is_item = model.items_of_graph()
        is_turned = file.has_items_first if is_item is None else is_item[ends[0, 0]]
        self._users = ends[:, int(is_turned)]  # if it is two-sided
        self.trained = self._matrix(self._as_asked(file))
        self.offered = only.offered(model.index())
        if self.is_two_sided:
            self.offered = both(self.offered, np.diff(self.trained.indptr) == 0)
            self.offered = both(self.offered, is_item)
        self.methods = self._methods()

    def _known(self, ends: Array, name: object) -> Array:
        if not len(known := ends[(ends >= 0).all(axis=1)]):
            raise RayvecError(
                f"{self.model.path} does not have both nodes of any edge in {name}. Its own are "
                f"such as {shown(self.model.tokens[0].as_py())}. Check the header, --edge-columns "
                "and --bipartite."
            )
        return known

    def _as_asked(self, file: _EdgeFile) -> Array:
        """Returns the edges as (source, target), each way that they go."""
        if self.is_two_sided:
            first, last = np.isin(file.ends, self._users).sum(axis=0)
            return file.ends[:, ::-1] if last > first else file.ends
        return file.ends if self.is_directed else np.vstack([file.ends, file.ends[:, ::-1]])

    def _matrix(self, ends: Array) -> Any:
        """Returns the adjacency matrix of the known nodes, without self-loops."""
        ends = ends[(ends >= 0).all(axis=1) & (ends[:, 0] != ends[:, 1])]
        shape = (len(self.model.tokens),) * 2
        return sparse.csr_array((np.ones(len(ends), np.float32), tuple(ends.T)), shape).sign()

    def _methods(self) -> dict[str, Callable[[Array], Array]]:
        """Returns each method as a function, from some sources to all the nodes' scores."""
        methods, none = dict[str, Callable[[Array], Array]](), np.empty(0, np.int64)
        if self.model.run:
            recommender = Recommender.of(self.model)
            methods["recommend"] = lambda ids: recommender.scores(
                Histories(ids, np.arange(len(ids) + 1))
            )
        rows = CachedRows(self.model.tables[INPUT])
        methods["cosine"] = lambda ids: all_scores(rows, Queries(unit(rows.take(ids)), none, none))
        if not self.is_two_sided:  # there, no user has a neighbour in common with an item
            near = (self.trained + self.trained.T).sign().astype(np.float64)
            weighted = sparse.diags_array(1 / np.log(near.sum(axis=1).clip(2))) @ near
            methods["adamic-adar"] = lambda ids: (near[ids] @ weighted).toarray().round(9)
        degrees = self.trained.sum(axis=0)
        methods["degree"] = lambda ids: np.broadcast_to(degrees, (len(ids), len(degrees)))
        return methods

    def score(self, path: Location, depths: Sequence[int]) -> Score:
        asked = self._as_asked(_read_edges(source_of(path), self.model, self.given))
        asked = np.unique(asked, axis=0)
        unknown = len(asked) - len(self._known(asked, path))
        held = self._matrix(asked)
        if not (new := held - held.multiply(self.trained)).nnz:
            raise RayvecError(
                f"Each edge of {path} is in --train, or is a self-loop. Hold some out of training."
            )
        found = self._places(new)
        count, covered = new.nnz + unknown, len(next(iter(found.values()))[0])
        ranks = {
            name: np.pad(1 + high, (0, count - covered), constant_values=np.inf)
            for name, (high, _) in found.items()
        }
        parts = []
        for name, (_, aucs) in found.items():
            metrics = {"auc": float(aucs.mean()) if covered else None}
            metrics |= {f"hits_at_{k}": float(np.mean(ranks[name] <= k)) for k in depths}
            parts.append(Score(name, "links", count, covered, metrics))
        said = verdict(ranks, depths[0], "hits")
        return replace(parts[0], name=str(path), sections=parts, verdict=said)

    def _places(self, held: Any) -> dict[str, Array]:
        """Returns, by method, two lines with an entry for each edge whose target is offered: the
        number of rivals that score as high, and its AUC."""
        sources, nodes = np.flatnonzero(np.diff(held.indptr)), held.shape[0]
        offered = np.ones(nodes, bool) if self.offered is None else self.offered
        found = {name: [np.empty((2, 0))] for name in self.methods}
        for first in range(0, len(sources), step := max(1, _SCORES_AT_ONCE // nodes)):
            ids = sources[first : first + step]
            is_target = held[ids].astype(bool).toarray() & offered
            is_rival = ~(held[ids] + self.trained[ids]).astype(bool).toarray() & offered
            is_rival[np.arange(len(ids)), ids] = False
            for name, method in self.methods.items():
                for scores, rivals, targets in zip(method(ids), is_rival, is_target, strict=True):
                    others, wanted = np.sort(scores[rivals]), scores[targets]
                    lower, no_higher = (others.searchsorted(wanted, s) for s in ("left", "right"))
                    aucs = (lower + no_higher) / (2 * len(others)) if len(others) else lower + 1
                    found[name].append(np.stack([len(others) - lower, aucs]))
        return {name: np.hstack(parts) for name, parts in found.items()}
