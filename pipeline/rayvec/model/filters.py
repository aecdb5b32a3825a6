"""`allow` and `deny`: which of a model's tokens may be an answer."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from rayvec.model.tokens import TokenIndex
from rayvec_workers.errors import shown, warn
from rayvec_workers.records import Array


@dataclass(frozen=True)
class TokenFilter:
    """Tokens as a user gave them. Those that a model lacks can be no answer, and do no harm."""

    allow: Collection[object] | None = None
    deny: Collection[object] | None = None

    def __bool__(self) -> bool:
        return self.allow is not None or self.deny is not None

    def offered(self, index: TokenIndex) -> Array | None:
        """Returns, whether each token of the index passes; or None if there is no filter."""
        allowed = None if self.allow is None else index.marked(self.allow)
        if self.allow is not None and allowed is not None and not allowed.any():
            for first in itertools.islice(self.allow, 1):
                warn(f"No allowed token, such as {shown(first)}, is known. There is no answer.")
        return both(allowed, None if self.deny is None else ~index.marked(self.deny))


NO_FILTER = TokenFilter()


def both(first: Array | None, second: Array | None) -> Array | None:
    """Returns the tokens that pass two masks, of which None passes all."""
    return second if first is None else first if second is None else np.logical_and(first, second)
