"""A trained model, from a run, a vector file, a pickle, or the shards in the middle of training."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.corpus.phrase_table import Phrase
from rayvec.corpus.user_items import UserItems
from rayvec.model.composed import SubwordRows
from rayvec.model.rows import Rows
from rayvec.model.tokens import TokenIndex
from rayvec.options.sections import InputOptions
from rayvec.store.ranking import Ranking
from rayvec.store.specs import RunSpec
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location


@dataclass(frozen=True)
class RunDetails:
    """What a model knows only if rayvec trained it. Functions stand for what is costly to get."""

    spec: RunSpec
    nodes: Rows | None = None  # the output rows of hierarchical softmax
    ranking: Callable[[], Ranking | None] = lambda: None  # if one was fitted
    phrases: Callable[[], list[Phrase]] = list
    report: Callable[[], dict[str, Any] | None] = lambda: None
    tokenizer: Callable[[str], Iterable[str]] | None = None  # the user's own, which no run stores
    edges: Callable[[], UserItems | None] = lambda: None  # if the input was a two-sided graph

    def to_json(self) -> dict[str, Any]:
        """Returns all of it that is no array and no function."""
        ranking = self.ranking()
        return {
            "spec": self.spec.to_json(),
            "phrases": [vars(phrase) for phrase in self.phrases()],
            "report": self.report(),
            "ranking": ranking.to_json() if ranking else None,
        }

    @classmethod
    def of(
        cls, content: Mapping[str, Any], nodes: Rows | None, edges: UserItems | None
    ) -> RunDetails:
        """Undoes `to_json`."""
        ranking, phrases = Ranking.from_json(content.get("ranking")), content["phrases"]
        return cls(
            RunSpec.from_json(content["spec"]),
            nodes,
            lambda: ranking,
            [Phrase(**phrase) for phrase in phrases].copy,
            functools.partial(copy.deepcopy, content["report"]),
            edges=lambda: edges,
        )


@dataclass(frozen=True)
class TrainedModel:
    """Tokens in memory, and rows that are read when they are needed."""

    path: Location | str  # for a model in memory, what to call it
    tokens: pa.Array  # strings or int64
    counts: Array | None
    tables: Sequence[Rows]  # the input vectors, and the output vectors if they belong to the words
    files: Sequence[Location] = ()  # those that hold the tables
    listed: int = 0  # the last so many tokens were never seen, and only --attributes knows them
    subwords: SubwordRows | None = None
    run: RunDetails | None = None

    @property
    def words(self) -> int:
        """The number of tokens that were seen."""
        return len(self.tokens) - self.listed

    @property
    def dim(self) -> int:
        return self.tables[0].dim

    @property
    def spec(self) -> RunSpec | None:
        return self.run.spec if self.run else None

    @property
    def predicting_rows(self) -> Rows | None:
        """The output table, whether its rows belong to words or to nodes."""
        return self.tables[1] if self.tables[1:] else self.run.nodes if self.run else None

    @property
    def input_options(self) -> InputOptions:
        """How the model's corpus was read."""
        if self.run is None:
            return InputOptions()
        return replace(
            self.run.spec.input, tokenizer=self.run.tokenizer or self.run.spec.input.tokenizer
        )

    def phrases(self) -> list[Phrase]:
        return self.run.phrases() if self.run else []

    @property
    def edges(self) -> UserItems | None:
        return self.run.edges() if self.run else None

    def items_of_graph(self) -> Array | None:
        """Returns, for each token of a two-sided graph, whether it is an item and no user."""
        if not (edges := self.edges):
            return None
        is_item = np.ones(len(self.tokens), bool)
        is_item[edges.users] = False
        if self.listed and (prefix := self.item_prefix()):
            is_item[self.words :] = pc.starts_with(self.tokens[self.words :], prefix)
        return is_item

    def item_prefix(self) -> str:
        """Returns what an item's name starts with under --bipartite, such as `item:`."""
        if not (self.input_options.bipartite and (edges := self.edges)):
            return ""
        return self.tokens[edges.items[0]].as_py().partition(":")[0] + ":"

    def index(self) -> TokenIndex:
        return TokenIndex(self.tokens, self.input_options, self.item_prefix)

    def with_details(self, **changes: Any) -> TrainedModel:
        """Returns this model of a run, with some of its `RunDetails` changed."""
        assert self.run
        return replace(self, run=replace(self.run, **changes))
