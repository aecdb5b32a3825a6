"""Groups of options, by name, and which of them each command takes."""

from __future__ import annotations

from dataclasses import Field, fields
from typing import Any

from rayvec.options.sections import SECTIONS, InputOptions, RefreshOptions, TuningOptions


def all_fields() -> list[Field[Any]]:
    return [option for kind in SECTIONS.values() for option in fields(kind) if option.metadata]


def _all_but(*names: str) -> list[str]:
    return [option.name for option in all_fields() if option.name not in names]


SWITCHES = [option.name for option in all_fields() if str(option.type).startswith("bool")]
NAMING_OPTIONS = [  # those whose values are columns, files or other things of the input
    option.name
    for option in all_fields()
    if str(option.type).startswith(("Column", "Path", "Separator", "Markers", "Labels"))
]
EDGE_OPTIONS = ("edge_columns", "bipartite", "weight")
WALK_OPTIONS = (*EDGE_OPTIONS, "directed", "walks", "walk_length", "return_p", "explore_q")
FEATURE_OPTIONS = ("subwords", "buckets", "attributes", "attribute_key")
FILE_OPTIONS = ("input_format", "separator", "no_header")  # what makes a table of a file
COLUMN_OPTIONS = ("column", "group_by", "order_by", "time_format", "session_gap")
TABLE_OPTIONS = (*FILE_OPTIONS, *COLUMN_OPTIONS)
READING_RULES = ("tokenizer_version", "keeps_decimals")  # by which a model reads any later input
NO_OPTIONS = (*READING_RULES, "restarts_walks")  # stored with the options, but set by rayvec
_OF_A_LATER_FILE = (*TABLE_OPTIONS, "token_separator", "null_values", "encoding", "encoding_errors")
_OF_A_JOB = ("address", "wait_seconds", "quiet")

# The options that each command takes. It refuses any other by name.
COMMAND_OPTIONS = {
    "train": _all_but(*TuningOptions.names()),
    "plan": _all_but(*TuningOptions.names()),
    "tune": _all_but(*RefreshOptions.names(), "validation", "work_dir"),
    "prepare": [
        *("output", *InputOptions.names(), "seed"),
        *("address", "wait_seconds", "overwrite", "quiet"),
    ],
    "eval": [*_OF_A_LATER_FILE, "edge_columns", "bipartite", "directed", "repeats"],
    "recommend": [*_OF_A_LATER_FILE, "edges", *EDGE_OPTIONS, "directed", "repeats", *_OF_A_JOB],
    "embed": [*_OF_A_LATER_FILE, "tokenizer", "lowercase", *_OF_A_JOB],
}
