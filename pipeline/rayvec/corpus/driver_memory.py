"""What a vocabulary takes of the driver's memory, and whether the driver's node has that much."""

from __future__ import annotations

from rayvec.options.sections import Config, InputOptions
from rayvec.progress import size
from rayvec.runtime.machine import available_memory
from rayvec.store.token_columns import BLOCK_BYTES
from rayvec_workers.errors import RayvecError

# Plain training keeps only numbers in the driver, chiefly each word's count and its subsampling
# threshold. Tokens pass through it a block at a time.
_NUMBER_BYTES = 13
# These uses hold all the tokens: at the peak so many copies, of their text and 16 bytes a word.
SCORING_COPIES, PHRASE_COPIES, REFRESH_COPIES = 1.8, 2.0, 5.0
_NGRAM_COPIES = 6.0  # more, for each length of n-grams, while their rows are listed
_SORTING_BYTES = 26  # for each edge
_NODE_BYTES = 80  # of a graph: its first edge, count and id, and their sorting
ALWAYS_FITS_BYTES = 64 * 2**20


def token_copies(config: Config) -> float:
    """Returns how many copies of the vocabulary's tokens the driver holds at its peak, in such a
    run."""
    scoring, lengths = config.scoring, len(config.model.ngram_lengths)
    return _NGRAM_COPIES * lengths + max(
        SCORING_COPIES * config.model.has_features,
        SCORING_COPIES * bool(scoring.eval or scoring.validation or config.model.holdout),
        PHRASE_COPIES * bool(config.input.phrases),
        REFRESH_COPIES * bool(config.refresh.init_from),
    )


def vocabulary_memory(words: int, text_bytes: int, copies: float) -> float:
    """Returns the driver's private memory for so many words, whose tokens have `text_bytes` in
    all."""
    one_copy = text_bytes + 16 * words
    passing = min(one_copy / 16, 5 * BLOCK_BYTES)  # what the allocator keeps of the blocks
    return _NUMBER_BYTES * words + passing + copies * one_copy


def check_driver_memory(words: int, text_bytes: int, copies: float) -> None:
    needed = vocabulary_memory(words, text_bytes, copies)
    if needed > ALWAYS_FITS_BYTES and needed > (available := available_memory()):
        why = (
            " With --phrases or --init-from (before --max-vocab applies), --eval, --validation, "
            "--holdout, --subwords or --attributes, it holds every token."
        )
        raise RayvecError(
            f"The vocabulary does not fit the driver: {words:,} words with {size(text_bytes)} of "
            f"text need about {size(needed)} of memory, and its node has {size(available)} "
            f"available.{why if copies else ''} Raise --min-count, lower --max-vocab, or run the "
            "command on a larger head node."
        )


def graph_memory(nodes: int, text_bytes: int, edges: int, options: InputOptions) -> float:
    """Returns the driver's memory for a graph, whose nodes' names have `text_bytes` in all. The
    edges of a bipartite one are sorted for the run once its walks are drawn."""
    walked = (1 if options.directed else 2) * (4 if options.weight is None else 12)
    return (
        edges * max(walked, _SORTING_BYTES * bool(options.bipartite))
        + 3 * text_bytes
        + _NODE_BYTES * nodes
    )


def check_graph_memory(
    nodes: int, text_bytes: int, edges: int, options: InputOptions, shared: bool
) -> None:
    """Refuses a graph that does not fit. If it is `shared`, Ray's object store holds a copy too."""
    needed = graph_memory(nodes, text_bytes, edges, options) * (1 + shared)
    if needed > ALWAYS_FITS_BYTES and needed > (available := available_memory()):
        raise RayvecError(
            f"The graph does not fit the driver: {nodes:,} nodes and {edges:,} edges need about "
            f"{size(needed)} of memory, and its node has {size(available)} available. "
            "Run the command on a larger head node, or give it walks in place of edges."
        )
