"""What a vocabulary takes of the driver's memory, and whether the driver's node has that much."""

from __future__ import annotations

import psutil

from rayvec.options import Config
from rayvec.progress import size
from rayvec_workers.errors import RayvecError

# Plain training keeps numbers alone in the driver: each word's id, count and subsampling threshold.
_NUMBER_BYTES = 14
# Tokens pass through it in blocks, of which it holds a few at once.
_PASSING_COPIES, _MOST_PASSING_BYTES = 2, 100e6
# These uses hold all the tokens: at the peak so many copies, of their text and 16 bytes a word.
SCORING_COPIES, PHRASE_COPIES, REFRESH_COPIES = 2.0, 3.0, 6.0
_ALWAYS_FITS = 64 * 2**20


def token_copies(config: Config) -> float:
    """How many copies of the vocabulary's tokens the driver holds at its peak, in such a run."""
    return max(
        SCORING_COPIES * bool(config.scoring.eval or config.scoring.validation),
        PHRASE_COPIES * bool(config.input.phrases),
        REFRESH_COPIES * bool(config.refresh.init_from),
    )


def vocabulary_memory(words: int, text_bytes: int, copies: float) -> float:
    """The driver's private memory for so many words, whose tokens have `text_bytes` in all."""
    one_copy = text_bytes + 16 * words
    passing = min(_PASSING_COPIES * one_copy, _MOST_PASSING_BYTES)
    return _NUMBER_BYTES * words + passing + copies * one_copy


def available_memory() -> int:
    """What this node, or the container that this process is in, has free."""
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_used_memory

    return max(0, min(psutil.virtual_memory().available, get_system_memory() - get_used_memory()))


def check_driver_memory(words: int, text_bytes: int, copies: float) -> None:
    needed = vocabulary_memory(words, text_bytes, copies)
    if needed > _ALWAYS_FITS and needed > (available := available_memory()):
        why = " With --phrases, --init-from, --eval or --validation it holds every token."
        raise RayvecError(
            f"The vocabulary does not fit the driver: {words:,} words with {size(text_bytes)} of "
            f"text need about {size(needed)} of memory, and its node has {size(available)} "
            f"available.{why if copies else ''} Raise --min-count, lower --max-vocab, or run the "
            "command on a larger head node."
        )
