"""What a batch of rows is answered with: recommendations, or vectors. An answerer may be sent to a
task, and then takes its model along."""

from __future__ import annotations

import abc
import functools
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from rayvec.model.filters import TokenFilter
from rayvec.model.new_text import Splitter
from rayvec.model.rows import CachedRows
from rayvec.model.tokens import Lookup, Token, TokenIndex
from rayvec.model.trained import TrainedModel
from rayvec.options.sections import InputOptions
from rayvec.recommend.histories import Histories
from rayvec.recommend.recommender import Recommender
from rayvec.store.token_columns import stored_type
from rayvec.vectors.answer_tables import MOST_ANSWERS, answer_lists
from rayvec.vectors.embedding import Embedder, check_weighting
from rayvec.vectors.pickling import model_of_state, state_of
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import INPUT, Array


class Answerer(abc.ABC):
    """Splits rows by some `options`, and makes the columns of `schema` for them."""

    schema: pa.Schema
    width: int  # the values that a row gets
    blank: str  # what a row without a known token gets

    def __init__(self, model: TrainedModel, options: InputOptions) -> None:
        self.model, self.options = model, options

    def __getstate__(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return own | {"model": state_of(self.model)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, model=model_of_state(state["model"]))

    @functools.cached_property
    def _index(self) -> TokenIndex:
        return self.model.index()

    @abc.abstractmethod
    def answer(self, rows: pa.Array, nodes: pa.ChunkedArray | None) -> tuple[list[pa.Array], int]:
        """Returns the columns, and how many rows have no known token. Rows are texts or lists; in a
        graph, they are the neighbours of `nodes`."""


class Recommendations(Answerer):
    blank = "the most frequent tokens"

    def __init__(
        self,
        model: TrainedModel,
        options: InputOptions,
        count: int,
        repeats: bool,
        only: TokenFilter,
    ) -> None:
        super().__init__(model, options)
        if (width := min(count, len(model.tokens))) > MOST_ANSWERS:
            raise RayvecError(f"With --histories, --topn may be at most {MOST_ANSWERS:,}.")
        self.width = width
        self.count, self.repeats, self.offered = count, repeats, only.offered(self._index)
        kind = stored_type(model.tokens.type)
        self.schema = pa.schema(
            {"recommendations": pa.list_(kind), "scores": pa.list_(pa.float32())}
        )
        Recommender.of(model)  # it refuses a model that cannot recommend

    @functools.cached_property
    def _recommender(self) -> Recommender:
        return Recommender.of(self.model)

    def _find(self, tokens: list[Token]) -> Array:
        """Under --bipartite, a bare id is of its column's kind; or an item, if that is clear."""
        index, model, column = self._index, self.model, self.options.column
        if not ((items := model.item_prefix()) and model.edges):
            return index.find(tokens)
        users = str(model.tokens[model.edges.users[0]]).partition(":")[0]
        rows, as_users = index.find(tokens), index.find([f"{users}:{token}" for token in tokens])
        if index.spelled([column or ""]) == [users]:
            return np.where(rows < 0, as_users, rows)
        is_of_items = self.options.group_by or index.spelled([f"{column}:"]) == [items]
        if not is_of_items and (may_be_user := (rows < 0) & (as_users >= 0)).any():
            raise RayvecError(
                f"{shown(token := tokens[may_be_user.argmax()])} may stand for a user. Write it as "
                f"{shown(f'{users}:{token}')} or {shown(f'{items}{token}')}; or call the column "
                f"{shown(users)} or {shown(items[:-1])}, and give that as --column."
            )
        return index.find_items(tokens)

    def _histories(self, rows: pa.Array) -> Histories:
        tokens = Splitter(self.options, ()).of_column(rows)  # `recommend` joins no phrases either
        ids = self._find(tokens.dictionary.to_pylist())[tokens.ids]
        return Histories.of(ids, np.append(0, tokens.breaks), self.repeats, self.offered)

    def answer(self, rows: pa.Array, nodes: pa.ChunkedArray | None) -> tuple[list[pa.Array], int]:
        histories = self._histories(rows)
        if nodes is not None:  # a node that the model knows asks for itself
            ids = self._index.find(nodes.to_pylist())
            asking = np.where(ids[histories.owners] < 0, histories.items, -1)
            items = np.insert(asking, histories.starts[1:], ids)
            starts = histories.starts + np.arange(len(ids) + 1)
            # Only a user's items can repeat. Elsewhere a node would be offered itself.
            asked = Histories.of(
                items, starts, self.repeats and bool(self.model.edges), self.offered
            )
            histories = asked if self.repeats else replace(asked, had=histories)
        lists = answer_lists(self.model.tokens, *self._recommender.best(histories, self.count))
        return lists, int(np.count_nonzero(histories.lengths == 0))


class Embeddings(Answerer):
    blank = "zeros"

    def __init__(self, model: TrainedModel, options: InputOptions, weighting: str) -> None:
        super().__init__(model, options)
        check_weighting(model, weighting)
        self.weighting, self.width = weighting, model.dim
        self.schema = pa.schema({"vector": pa.list_(pa.float32(), model.dim)})

    @functools.cached_property
    def _embedder(self) -> Embedder:
        rows = CachedRows(self.model.tables[INPUT])
        return Embedder(self.model, self._splitter, Lookup(self._index, rows, self.model.subwords))

    @functools.cached_property
    def _splitter(self) -> Splitter:
        return Splitter(self.options, self.model.phrases())

    def answer(self, rows: pa.Array, nodes: pa.ChunkedArray | None) -> tuple[list[pa.Array], int]:
        means, counts = self._embedder.means(self._splitter.of_column(rows), self.weighting)
        vectors = pa.FixedSizeListArray.from_arrays(means.reshape(-1), self.model.dim)
        return [vectors], int(np.count_nonzero(counts == 0))
