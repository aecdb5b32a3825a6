"""A vector for a whole text or session: the mean of its known tokens' vectors."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rayvec.corpus.new_text import Splitter
from rayvec.input.meaning.tokens import Tokens
from rayvec.model.tokens import Lookup
from rayvec_workers.errors import RayvecError, shown, warn
from rayvec_workers.records import Array
from rayvec_workers.rows import blocks

TEXTS_AT_ONCE = 4096
SUMMED_BYTES = 2**21  # of rows at once: few enough to stay in the cache


def embed(texts: Iterable[Any], splitter: Splitter, lookup: Lookup) -> Array:
    """Returns a row for each text or list of tokens."""
    dim = lookup.rows.dim
    entries, parts, known = iter(_column(texts)), [np.zeros((0, dim), np.float32)], 0
    while some := list(itertools.islice(entries, TEXTS_AT_ONCE)):
        parts.append(means := np.zeros((len(some), dim), np.float32))
        kinds = np.array([_kind(entry) for entry in some])
        for kind, split in (("text", splitter.of_texts), ("list", splitter.of_lists)):
            if len(places := np.flatnonzero(kinds == kind)):
                means[places], count = _means(split([some[at] for at in places]), lookup)
                known += count
    whole = np.concatenate(parts)
    if len(whole) > 1 and not known:
        warn(
            "None of these texts has a known token, so all their vectors are zero. Give each as "
            "one string, or as a list of single tokens."
        )
    return whole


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


def _means(tokens: Tokens, lookup: Lookup) -> tuple[Array, int]:
    """Returns each line's mean, and the number of tokens that had a vector."""
    values, is_known = lookup.of(tokens.dictionary.to_pylist())
    known = is_known[tokens.ids]
    lines = np.repeat(np.arange(len(tokens.breaks)), np.diff(tokens.breaks, prepend=0))[known]
    places, sums = tokens.ids[known], np.zeros((len(tokens.breaks), values.shape[1]))
    for part in blocks(len(lines), values.shape[1], SUMMED_BYTES):
        firsts = np.flatnonzero(np.diff(lines[part], prepend=-1))
        sums[lines[part][firsts]] += np.add.reduceat(values[places[part]], firsts)
    return sums / np.bincount(lines, minlength=len(sums)).clip(1)[:, None], len(lines)
