"""A vector for a whole text or session: the mean of its known tokens' vectors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayvec.input.meaning.tokens import Tokens
from rayvec.model.new_text import Splitter
from rayvec.model.tokens import Lookup
from rayvec.model.trained import TrainedModel
from rayvec_workers.errors import RayvecError, shown, warn
from rayvec_workers.records import Array
from rayvec_workers.rows import running_total

TEXTS_AT_ONCE = 2**14
WEIGHTINGS = ("mean", "sif")
_SIF = 1e-3  # a token that is a share p of the corpus weighs a / (a + p): Arora, Liang and Ma 2017
_FEW_TEXTS, _FEW_CHARACTERS = 8, 2000  # up to here, a batch's set-up costs more than it saves
_LONG_SUM = 2**12  # tokens, beyond which float32 would lose digits


def check_weighting(model: TrainedModel, weighting: str) -> None:
    if weighting not in WEIGHTINGS:
        raise RayvecError(f"--weighting must be mean or sif, not {shown(weighting)}.")
    if weighting == "sif" and model.counts is None:
        raise RayvecError(
            f"{model.path} has no counts, which --weighting sif needs. Load the run, or an export "
            "of it to Parquet or safetensors."
        )


@dataclass
class Embedder:
    model: TrainedModel
    splitter: Splitter
    lookup: Lookup

    @functools.cached_property
    def _sif(self) -> Array:
        assert self.model.counts is not None
        shares = self.model.counts / max(1, self.model.counts.sum())
        return (_SIF / (_SIF + shares)).astype(np.float32)

    def _vectors(self, tokens: Sequence[object], weighting: str) -> tuple[Array, Array]:
        return self.lookup.of(tokens, self._sif if weighting == "sif" else None)

    def __call__(self, texts: Iterable[Any], weighting: str) -> Array:
        """Returns a row for each text or list of tokens."""
        check_weighting(self.model, weighting)
        dim = self.model.dim
        entries, parts, known = iter(_column(texts)), [np.zeros((0, dim), np.float32)], 0
        while some := list(itertools.islice(entries, TEXTS_AT_ONCE)):
            parts.append(means := np.zeros((len(some), dim), np.float32))
            known += self._fill(means, some, weighting)
        whole = np.concatenate(parts)
        if len(whole) > 1 and not known:
            warn(
                "None of these texts has a known token, so all their vectors are zero. Give each "
                "as one string, or as a list of single tokens."
            )
        return whole

    def _fill(self, means: Array, entries: list[Any], weighting: str) -> int:
        """Returns the number of tokens that had a vector."""
        kinds, splitter, known = list(map(_kind, entries)), self.splitter, 0
        is_few = len(entries) <= _FEW_TEXTS and set(kinds) == {"text"}
        if is_few and sum(map(len, entries)) <= _FEW_CHARACTERS:
            for mean, text in zip(means, entries, strict=True):
                values, is_known = self._vectors(splitter.of_short_text(text), weighting)
                known += (count := int(np.count_nonzero(is_known)))
                mean[:] = values.sum(axis=0) / np.float32(max(1, count))
            return int(known)
        for kind, split in (("text", splitter.of_texts), ("list", splitter.of_lists)):
            if places := [at for at, other in enumerate(kinds) if other == kind]:
                means[places], counts = self.means(split([entries[at] for at in places]), weighting)
                known += counts.sum()
        return int(known)

    def means(self, tokens: Tokens, weighting: str) -> tuple[Array, Array]:
        """Returns each line's mean, and how many of its tokens have a vector."""
        from scipy import sparse

        values, is_known = self._vectors(tokens.dictionary.to_pylist(), weighting)
        edges = np.append(0, tokens.breaks)
        counts = np.diff(running_total(is_known[tokens.ids])[edges])
        ones = np.ones(
            len(tokens.ids), np.float64 if counts.max(initial=0) > _LONG_SUM else np.float32
        )
        sums = sparse.csr_array((ones, tokens.ids, edges), (len(counts), len(values))) @ values
        return (sums / counts.clip(1).astype(sums.dtype)[:, None]).astype(np.float32), counts


def _column(texts: Any) -> Iterable[Any]:
    if hasattr(texts, "columns"):  # a data frame would give its columns, or their names
        if len(texts.columns) != 1:
            raise RayvecError(f"embed takes one column, and this table has {len(texts.columns)}.")
        (name,) = getattr(texts, "column_names", texts.columns)
        texts = texts[name]
    if isinstance(texts, np.ndarray) and texts.shape[1:] == (1,):  # a column, in scikit-learn
        return [[cell] if isinstance(cell, int) else cell for cell in texts[:, 0].tolist()]
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise RayvecError(f"embed takes a list of texts, not {shown(texts)}. Put it in a list.")
    for method in ("to_pylist", "to_list"):  # Arrow's own iterator gives scalars
        if hasattr(texts, method):
            return getattr(texts, method)()
    return texts


def _kind(entry: object) -> str:
    if isinstance(entry, str):
        return "text"
    if isinstance(entry, Iterable) and not isinstance(entry, bytes | Mapping):
        return "list"
    if entry is None or str(entry) in ("nan", "<NA>"):  # pandas has both for a missing text
        return "missing"
    raise RayvecError(f"embed takes texts or lists of tokens, and one is {shown(entry)}.")
