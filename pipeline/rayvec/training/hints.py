"""Telling those who train on ids with the settings for words that there are better ones."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.options import Config
from rayvec.store.prepared import Corpus, read_vocabulary

_ID = r"^\D{0,12}\d+$|\d.*\d.*\d"
_FOR_WORDS = ("sample", "ns_exponent", "negative", "context")


def settings_hint(corpus: Corpus, config: Config) -> str | None:
    chosen = {*config.given, *config.implied}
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
