"""The defaults that follow the data, which are settled once the corpus is counted."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.cluster.needs import model_of
from rayvec.options.sections import Config, ModelOptions
from rayvec.store.prepared import Corpus, read_vocabulary
from rayvec_workers.method.sampling import keep_probability, noise_distribution
from rayvec_workers.records import CPU_BLOCK, MOST_STEP_WEIGHT, STEP_INPUTS, Array

_SPARED = 2.6  # subsampling keeps every token of a word that is up to so many times the threshold
_MOST_GAIN = 0.6  # of one step on a row that the step names many times; at about 1.5 it diverges

# Sessions get the most epochs, unless their items have many events each or the log is large.
_MOST_EPOCHS, _FEWEST_EPOCHS = 50, 5
_EVENTS_FOR_AN_ITEM = 20_000  # over all epochs
_SMALL_LOG = 2_000_000  # events; beyond it, epochs fall with the square root of their number
# A refresh keeps only about half of what it changes, so it gets up to this many times the epochs.
_REFRESH_EPOCHS = 3

# Walks get as many epochs as give a node so many pairs: those of 10 full walks.
_PAIRS_FOR_A_NODE, _MOST_WALK_EPOCHS = 8800, 200
_ID = r"^\D{0,12}\d+$|\d.*\d.*\d"
_FOR_WORDS = ("sample", "ns_exponent", "negative", "context")


@dataclass(frozen=True)
class Extent:
    """How much data there is. Under --init-from, only `counts` includes the old model's."""

    counts: Array  # falling
    tokens: int
    lines: int

    @classmethod
    def of(cls, corpus: Corpus) -> Extent:
        return cls(corpus.counts, corpus.account.tokens_kept, corpus.account.lines)


def fitted_to(extent: Extent, model: ModelOptions, names: Collection[str]) -> ModelOptions:
    """Settles those of --sample, --lr and --epochs that are in `names`."""
    if "sample" in names:
        model = replace(model, sample=_sample(extent.counts, model))
    if "lr" in names:
        model = replace(model, lr=_rate(extent.counts, model))
    if "epochs" in names and model.is_for_sessions:
        model = replace(model, epochs=_session_epochs(extent))
    elif "epochs" in names:
        model = replace(model, epochs=_walk_epochs(extent))
    return model


def _sample(counts: Array, model: ModelOptions) -> float:
    """Returns the threshold of subsampling. In a small vocabulary the usual one would take nearly
    every token, so it rises until it spares the rarer half of the words."""
    median = counts[len(counts) // 2] / counts.sum()
    return max(model.sample, float(f"{median / _SPARED:.2g}"))


def _rate(counts: Array, model: ModelOptions) -> float:
    """Returns the mode's usual rate, unless one token or a few would fill most of a step of
    skip-gram, as its inputs and as its negatives. Each of those pairs adds its change before any
    sees another's."""
    first, last = model.rates
    if model.architecture == "cbow":
        return first
    frequent, total = counts[: 2**16], int(counts.sum())
    kept = frequent * keep_probability(frequent, model.sample, model.sample_rule, total)
    shares = kept / (kept.sum() + total - frequent.sum())
    window, noise = (
        _mean_window(model, len(counts)),
        noise_distribution(frequent, model.ns_exponent),
    )
    gain = shares[0] * min(STEP_INPUTS, window)
    if model.loss == "ns":
        # The norm of a block's matrix of weights, by input and negative, counts half as much.
        negatives = model.negative * np.linalg.norm(noise * (1 - shares))
        of_block = CPU_BLOCK * min(MOST_STEP_WEIGHT, window) * np.linalg.norm(shares) * negatives
        gain = max(gain * max(1.0, model.negative * noise[0]), of_block / 2)
    return max(last, min(first, float(f"{_MOST_GAIN / gain:.2g}")))


def _session_epochs(extent: Extent) -> int:
    tokens = max(1, extent.tokens)
    by_item = _EVENTS_FOR_AN_ITEM * len(extent.counts) / tokens
    by_size = _MOST_EPOCHS * math.sqrt(_SMALL_LOG / tokens)
    epochs = np.clip(min(by_item, by_size), _FEWEST_EPOCHS, _MOST_EPOCHS)
    return round(epochs * np.clip(extent.counts.sum() / tokens, 1, _REFRESH_EPOCHS))


def _walk_epochs(extent: Extent) -> int:
    """Returns more epochs where walks are short, as from a user to an item, and so give few
    pairs."""
    steps = max(1, extent.tokens - extent.lines)
    pairs = steps * np.clip(2 * steps / extent.lines, 2, 11)  # as under a window of 10
    return round(np.clip(_PAIRS_FOR_A_NODE * len(extent.counts) / pairs, 1, _MOST_WALK_EPOCHS))


def _mean_window(model: ModelOptions, words: int) -> float:
    shape = model_of(model, words)
    one_side = shape.window if shape.fixed_window else (shape.window + 1) / 2
    return one_side * (2 if shape.context == "both" else 1)


def settings_hint(corpus: Corpus, config: Config) -> str | None:
    """Returns a hint for those who train on ids with the settings for words."""
    chosen = config.origins.keys() - config.from_data
    if not chosen.isdisjoint(_FOR_WORDS) or not _holds_ids(corpus):
        return None
    return (
        "The tokens look like ids, and these settings are made for words. "
        "--config sessions recommends far better; for walks, see --config graph."
    )


def _holds_ids(corpus: Corpus) -> bool:
    frequent = slice(0, min(corpus.words, 200))
    tokens = pa.chunked_array(read_vocabulary(corpus.folder, "token", frequent, list))
    return bool(pc.mean(pc.match_substring_regex(tokens.cast(pa.string()), _ID)).as_py() > 0.8)
