"""What a vocabulary takes of the driver's memory, and whether the driver's node has that much."""

from __future__ import annotations

from rayvec.options import Config
from rayvec.progress import size
from rayvec.runtime.machine import available_memory
from rayvec.store.token_columns import BLOCK_BYTES
from rayvec_workers.errors import RayvecError

# Plain training keeps only numbers in the driver, chiefly each word's count and its subsampling
# threshold. Tokens pass through it a block at a time.
_NUMBER_BYTES = 13
# These uses hold all the tokens: at the peak so many copies, of their text and 16 bytes a word.
SCORING_COPIES, PHRASE_COPIES, REFRESH_COPIES = 1.8, 2.0, 5.0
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
    passing = min(one_copy / 16, 5 * BLOCK_BYTES)  # what the allocator keeps of the blocks
    return _NUMBER_BYTES * words + passing + copies * one_copy


def check_driver_memory(words: int, text_bytes: int, copies: float) -> None:
    needed = vocabulary_memory(words, text_bytes, copies)
    if needed > _ALWAYS_FITS and needed > (available := available_memory()):
        why = (
            " With --phrases or --init-from (before --max-vocab applies), --eval or --validation, "
            "it holds every token."
        )
        raise RayvecError(
            f"The vocabulary does not fit the driver: {words:,} words with {size(text_bytes)} of "
            f"text need about {size(needed)} of memory, and its node has {size(available)} "
            f"available.{why if copies else ''} Raise --min-count, lower --max-vocab, or run the "
            "command on a larger head node."
        )
