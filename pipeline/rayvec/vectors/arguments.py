"""The many forms in which Python's users give a query its tokens, terms and filters."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from rayvec.model.filters import TokenFilter
from rayvec_workers.errors import RayvecError, shown


def is_vector(term: object) -> bool:
    return isinstance(term, np.ndarray) and term.ndim == 1 and term.dtype.kind == "f"


def as_list(terms: Any) -> list[Any]:
    if hasattr(terms, "to_pylist"):  # Arrow's own iterator gives scalars
        return terms.to_pylist()
    terms = terms.item() if isinstance(terms, np.ndarray) and not terms.ndim else terms
    single = isinstance(terms, str | bytes) or is_vector(terms) or not isinstance(terms, Iterable)
    return [] if terms is None else [terms] if single else list(terms)


def as_filter(allow: Any, deny: Any) -> TokenFilter:
    """A collection is not copied, as a long one may come with every query."""

    def plain(tokens: Any) -> Any:
        if isinstance(tokens, list | tuple | set | frozenset | None):
            return tokens
        if hasattr(tokens, "columns"):
            raise RayvecError("A filter is a list of tokens, and no table. Give one column.")
        return np.asarray(tokens) if np.ndim(tokens) == 1 else as_list(tokens)

    return TokenFilter(plain(allow), plain(deny))


def weighted_terms(terms: Any) -> list[tuple[Any, float]]:
    """Returns each term and its weight. At the top, ("a", 2) is two tokens, and ("a", 2.0) one."""

    def is_pair(term: Any) -> bool:
        return (
            isinstance(term, tuple | list) and len(term) == 2 and isinstance(term[1], numbers.Real)
        )

    alone = is_pair(terms) and not isinstance(terms[1], numbers.Integral)
    pairs = [
        tuple(term) if is_pair(term) else (term, 1)
        for term in ([terms] if alone else as_list(terms))
    ]
    for term, weight in pairs:
        if not math.isfinite(weight):
            raise RayvecError(f"The weight of {shown(term)} must be a finite number, not {weight}.")
    return pairs


def check_counts(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, numbers.Integral) or value < 1:
            raise RayvecError(f"{name} must be a whole number from 1, not {shown(value)}.")
