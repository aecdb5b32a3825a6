"""`allow` and `deny`: which of a model's tokens may be an answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rayvec.model.tokens import TokenIndex
from rayvec_workers.errors import shown, warn
from rayvec_workers.records import Array


@dataclass(frozen=True)
class TokenFilter:
    """Tokens as a user gave them. Those that a model lacks can be no answer, and do no harm."""

    allow: Sequence[object] | None = None
    deny: Sequence[object] | None = None

    def __bool__(self) -> bool:
        return self.allow is not None or self.deny is not None

    def offered(self, index: TokenIndex) -> Array | None:
        """Returns, whether each token of the index passes; or None if there is no filter."""
        allowed = None if self.allow is None else index.marked(self.allow)
        if allowed is not None and self.allow and not allowed.any():
            warn(f"No allowed token, such as {shown(self.allow[0])}, is known. There is no answer.")
        return both(allowed, ~index.marked(self.deny) if self.deny else None)


NO_FILTER = TokenFilter()


def both(first: Array | None, second: Array | None) -> Array | None:
    """Returns the tokens that pass two masks, of which None passes all."""
    return second if first is None else first if second is None else np.logical_and(first, second)
