"""`rayvec.Vectors` and `rayvec.load`. Users' pickles name this module, so the class must stay in
it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rayvec.model.filters import NO_FILTER, TokenFilter
from rayvec.model.loading import open_model
from rayvec.model.rows import CachedRows, gathered
from rayvec.model.search import Queries, nearest, unit
from rayvec.model.tokens import Lookup, Token, check_kinds
from rayvec.model.trained import TrainedModel
from rayvec.options.keywords import speaking_of_keywords
from rayvec.recommend.histories import Histories
from rayvec.recommend.recommender import Recommender
from rayvec.vectors.arguments import as_filter, as_list, check_counts, is_vector, weighted_terms
from rayvec.vectors.export import ExportOptions, chosen_rows, export
from rayvec.vectors.pickling import model_of_state, state_of
from rayvec_workers.errors import RayvecError, needed, shown, warn
from rayvec_workers.records import INPUT, Array
from rayvec_workers.storage.location import Location

if TYPE_CHECKING:  # imported when needed, so that `load` and a query start quickly
    from rayvec.model.new_text import Splitter
    from rayvec.vectors.embedding import Embedder

Term: TypeAlias = Token | Array | tuple[Token | Array, float]
Terms: TypeAlias = Term | Iterable[Term]
Tokens: TypeAlias = Token | Iterable[Token]
Neighbors: TypeAlias = list[tuple[Token, float]]


class Vectors:
    """Trained vectors, from `rayvec.train` or `rayvec.load`. Rows are read as they are needed.

    A token is a string or an integer id. An unknown one raises an error that is both a
    `RayvecError` and a `KeyError`, unless subwords give it a vector.
    """

    _temporary: object = None  # a folder that must live as long as these vectors

    def __init__(self, model: TrainedModel) -> None:
        self._model, self._index = model, model.index()
        self._rows = CachedRows(model.tables[INPUT])
        self._lookup = Lookup(self._index, self._rows, model.subwords)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the vectors themselves, and needs no file."""
        return state_of(self._model)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Vectors.__init__(self, model_of_state(state))

    def __copy__(self) -> Vectors:
        """Vectors never change, so a copy shares their rows: scikit-learn makes many."""
        twin = Vectors.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, _: object) -> Vectors:
        return self.__copy__()

    def __repr__(self) -> str:
        return f"<rayvec.Vectors: {len(self):,} tokens of {self.dim} dimensions>"

    @property
    def dim(self) -> int:
        return self._model.dim

    @functools.cached_property
    def tokens(self) -> list[Token]:
        """In the order of the rows: for a run by falling count, and then any only listed."""
        return self._model.tokens.to_pylist()

    @property
    def counts(self) -> Array | None:
        """Each token's count, unless the file had none."""
        return self._model.counts

    @functools.cached_property
    def report(self) -> dict[str, Any] | None:
        """The content of the run's report.json. A vector file has none."""
        return self._model.run.report() if self._model.run else None

    def __len__(self) -> int:
        return len(self._model.tokens)

    def __iter__(self) -> Iterator[Token]:
        return iter(self.tokens)

    def __contains__(self, token: object) -> bool:
        """Whether the token was seen in training. Others may have a vector too."""
        return bool(0 <= self._index.find([token])[0] < self._model.words)

    def __getitem__(self, tokens: Token | Iterable[Token]) -> Array:
        """Returns a token's vector; for several tokens, a matrix."""
        _, values = self._lookup.required(as_list(tokens), may_be_zero=True)
        return values if isinstance(tokens, Iterable) and not isinstance(tokens, str) else values[0]

    def similarity(self, a: Terms, b: Terms) -> float:
        """Returns the cosine between two tokens, or between two sums of tokens."""
        first, second = self._queries([(a, ()), (b, ())]).vectors
        return float(first @ second)

    def most_similar(
        self,
        positive: Terms = (),
        negative: Terms = (),
        topn: int = 10,
        restrict_vocab: int | None = None,
        *,
        allow: Tokens | None = None,
        deny: Tokens | None = None,
    ) -> Neighbors:
        """Returns the tokens nearest to the sum of the positive unit vectors less the negative
        ones.

        Terms are tokens, which are left out of the answer, or vectors; or pairs of one and its
        weight. `restrict_vocab` searches only so many of the first rows. The answer holds only
        tokens of `allow`, and none of `deny`.
        """
        return self.most_similar_batch(
            [positive], [negative], topn, restrict_vocab, allow=allow, deny=deny
        )[0]

    def most_similar_batch(
        self,
        positive: Iterable[Terms],
        negative: Iterable[Terms] | None = None,
        topn: int = 10,
        restrict_vocab: int | None = None,
        *,
        allow: Tokens | None = None,
        deny: Tokens | None = None,
    ) -> list[Neighbors]:
        """Does `most_similar` for each entry of `positive` and of `negative`, in one scan."""
        check_counts(topn=topn, restrict_vocab=1 if restrict_vocab is None else restrict_vocab)
        added = as_list(positive)
        taken = [()] * len(added) if negative is None else as_list(negative)
        if len(taken) != len(added):
            raise RayvecError("positive and negative must have one entry each for every query.")
        queries = self._queries(list(zip(added, taken, strict=True)))
        queries = dataclasses.replace(queries, offered=as_filter(allow, deny).offered(self._index))
        return self._named(*nearest(self._rows, queries, topn, restrict_vocab))

    def _named(self, ids: Array, scores: Array) -> list[Neighbors]:
        real = scores > -np.inf
        pairs = zip(
            self._model.tokens.take(ids[real]).to_pylist(), scores[real].tolist(), strict=True
        )
        return [list(itertools.islice(pairs, count)) for count in real.sum(axis=1).tolist()]

    @speaking_of_keywords()
    def recommend(
        self,
        history: Tokens,
        topn: int = 10,
        *,
        allow: Tokens | None = None,
        deny: Tokens | None = None,
        repeats: bool | None = None,
    ) -> Neighbors:
        """Returns the (token, score) pairs that are likeliest to follow a history, given oldest
        first.

        The history's own tokens are among them only with `repeats`, which by default is the run's.
        Unknown tokens are passed over. If all are, it warns, and gives the most frequent tokens.
        The answer holds only tokens of `allow`, and none of `deny`.
        """
        check_counts(topn=topn)
        histories = self._histories([tokens := as_list(history)], repeats, as_filter(allow, deny))
        answers = self._named(*self._recommender.best(histories, topn))[0]
        if tokens and not len(histories.items):
            warn(f"No token of {shown(tokens)} is known, so these are the most frequent tokens.")
        return answers

    @speaking_of_keywords()
    def recommend_batch(
        self,
        histories: Iterable[Tokens],
        topn: int = 10,
        *,
        allow: Tokens | None = None,
        deny: Tokens | None = None,
        repeats: bool | None = None,
    ) -> list[Neighbors]:
        """Does `recommend` for each history, in one scan, and without its warning."""
        check_counts(topn=topn)
        asked = self._histories(histories, repeats, as_filter(allow, deny))
        return self._named(*self._recommender.best(asked, topn))

    @speaking_of_keywords()
    def query_vectors(self, histories: Iterable[Tokens]) -> Array:
        """Returns a row for each history, to search an inner-product index of the `items` vectors
        with.

        The products are `recommend`'s scores, but for the bonus of a repeat.
        """
        return self._recommender.queries(self._histories(histories))

    def _histories(
        self, histories: Iterable[Any], repeats: bool | None = None, only: TokenFilter = NO_FILTER
    ) -> Histories:
        lists = [as_list(history) for history in as_list(histories)]
        check_kinds(tokens := list(itertools.chain(*lists)), "A history")
        repeats = self._recommender.model.repeats if repeats is None else repeats
        starts = np.cumsum([0, *map(len, lists)])
        return Histories.of(self._index.find(tokens), starts, repeats, only.offered(self._index))

    @functools.cached_property
    def _recommender(self) -> Recommender:
        return Recommender.of(self._model)

    def analogy(
        self,
        a: Token,
        b: Token,
        c: Token,
        topn: int = 10,
        *,
        allow: Tokens | None = None,
        deny: Tokens | None = None,
    ) -> Neighbors:
        """Answers: a is to b as c is to what?"""
        return self.most_similar([b, c], [a], topn, allow=allow, deny=deny)

    def _queries(self, sums: Sequence[tuple[Terms, Terms]]) -> Queries:
        vectors = np.zeros((len(sums), self.dim), np.float32)
        owners, weights, tokens = [], [], []
        for number, (added, taken) in enumerate(sums):
            # gensim's users write a negative term's weight with its sign.
            terms = weighted_terms(added) + [
                (term, -abs(weight)) for term, weight in weighted_terms(taken)
            ]
            if not terms:
                raise RayvecError("A query needs at least one token or vector.")
            for term, weight in terms:
                if not is_vector(term):
                    owners.append(number)
                    weights.append(weight)
                    tokens.append(term)
                elif len(term) == self.dim and np.isfinite(term).all():
                    vectors[number] += weight * unit(term)
                else:
                    raise RayvecError(f"A vector in a query must hold {self.dim} finite numbers.")
        ids, values = self._lookup.required(tokens, may_be_zero=False)
        who = np.array(owners, np.int64)
        np.add.at(vectors, who, unit(values) * np.array(weights, np.float32)[:, None])
        return Queries(unit(vectors), who[ids >= 0], ids[ids >= 0])

    @speaking_of_keywords()
    def tokenize(self, text: str | Iterable[str]) -> list[str]:
        """Returns one line of new text as training would see it: split, folded, and with phrases
        joined.

        A list is taken as already split.
        """
        return self._splitter(text)

    @speaking_of_keywords()
    def embed(
        self, texts: Iterable[str | Iterable[Token] | None], weighting: str = "mean"
    ) -> Array:
        """Returns a row for each text or list of tokens: the mean of its known tokens' vectors, or
        zeros.

        Texts are split as `tokenize` splits them. `weighting="sif"` counts frequent tokens less.
        """
        return self._embedder(texts, weighting)

    @functools.cached_property
    def _embedder(self) -> Embedder:
        from rayvec.vectors.embedding import Embedder

        return Embedder(self._model, self._splitter, self._lookup)

    @functools.cached_property
    def _splitter(self) -> Splitter:
        from rayvec.model.new_text import Splitter

        return Splitter(self._model.input_options, self._model.phrases())

    @speaking_of_keywords()
    def evaluate(
        self,
        file: str | os.PathLike[str],
        restrict_vocab: int | None = None,
        kind: str = "auto",
        *,
        topn: int | Iterable[int] = 10,
        train: Any = None,
        allow: Tokens | None = None,
        deny: Tokens | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Scores a file of analogies, rated pairs, sessions or links, as `rayvec eval --json` does.

        Recall is at each `topn`. Given the training input as `train`, it also scores baselines.
        """
        for depth in (depths := as_list(topn)) or [0]:
            check_counts(topn=depth)
        from rayvec.evaluation.scoring import Asked, score_files
        from rayvec.options.given import Given

        asked = Asked(kind, restrict_vocab, depths, train, as_filter(allow, deny))
        (score,) = score_files(self._model, [file], asked, Given.of("eval", options))
        return dataclasses.asdict(score)

    @speaking_of_keywords()
    def export(
        self,
        path: str | os.PathLike[str],
        vectors: str = "input",
        escape: bool = False,
        format: str = "auto",
        *,
        whole: bool = False,
        precision: str = "float32",
    ) -> None:
        """Writes the vectors as .bin, .txt, .parquet or .safetensors.

        `vectors` is `input`, `output`, `mean`, or `items` for an index of recommendations.
        `escape` percent-encodes the tokens that a word2vec file cannot hold. `format="fasttext"`
        writes fastText's own .bin, with the subwords, and `format="model2vec"` a folder. With
        `whole`, a .safetensors file answers as the run does. `precision` may be float16 or int8.
        """
        options = ExportOptions(vectors, escape, format, whole, precision)
        export(self._model, Location.of(path), options)

    @speaking_of_keywords()
    def to_numpy(self, vectors: str = "input") -> Array:
        """Returns all the rows, in the order of `tokens`."""
        return gathered(chosen_rows(self._model, vectors))

    def to_gensim(self, vectors: str = "input") -> Any:
        """Returns a `KeyedVectors`. Integer ids become strings, as gensim takes integers for
        rows."""
        keyed = needed("gensim.models").KeyedVectors(self.dim)
        keyed.add_vectors(list(map(str, self.tokens)), self.to_numpy(vectors))
        if self.counts is not None:
            keyed.expandos["count"] = self.counts.copy()
        return keyed

    def to_torch(self, vectors: str = "input", freeze: bool = True) -> Any:
        """Returns an `nn.Embedding` whose row i is the vector of `tokens[i]`."""
        torch = needed("torch")
        return torch.nn.Embedding.from_pretrained(torch.from_numpy(self.to_numpy(vectors)), freeze)


@speaking_of_keywords()
def load(path: str | os.PathLike[str]) -> Vectors:
    """Loads a run's folder, or a word2vec, fastText, Parquet or safetensors file."""
    return Vectors(open_model(Location.of(path)))
