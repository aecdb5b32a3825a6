"""Reading the files of --allow and --deny."""

from __future__ import annotations

import argparse
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rayvec.input.meaning.listed import ListedTokens
from rayvec.input.reader import Reader
from rayvec.input.sources import source_of
from rayvec.model.filters import TokenFilter
from rayvec.model.tokens import Token
from rayvec.model.trained import TrainedModel
from rayvec.options.sections import InputOptions
from rayvec_workers.errors import RayvecError, shown, warn
from rayvec_workers.storage.location import Location


def read_filter(parsed: argparse.Namespace, model: TrainedModel) -> TokenFilter:
    output = Location.of(parsed.output) if getattr(parsed, "output", None) else None
    files = {"--allow": parsed.allow, "--deny": parsed.deny}
    return TokenFilter(
        *(paths and _read(flag, paths, model, output) for flag, paths in files.items())
    )


def _read(flag: str, paths: list[str], model: TrainedModel, output: Location | None) -> list[Token]:
    trained, index, source = model.input_options, model.index(), source_of(paths)
    cure = f"Give {flag} a file with one token on each line, or a table with a column `token`."
    if not source.entries:
        raise RayvecError(cure)
    if output and any(map(output.is_same, source.files())):
        raise RayvecError(f"{output} is the file of {flag}. Name another --output.")
    options = InputOptions(keeps_decimals=trained.keeps_decimals, null_values="")
    meaning = ListedTokens(
        options, items=trained.column, has_any=lambda names: index.find_items(names).max() >= 0
    )
    batches = map(pa.table, Reader(meaning).read_files(source.entries))
    tokens = [token for batch in batches for token in batch["token"].to_pylist()]
    replace(meaning.findings, has_tokens={}).tell(options, source.from_folders)
    unknown = np.flatnonzero(index.find_items(tokens) < 0)
    such = f", such as {shown(tokens[unknown[0]])}" if len(unknown) else ""
    if flag == "--allow" and len(unknown) == len(tokens):
        raise RayvecError(f"{model.path} has none of the tokens in {paths[0]}{such}. {cure}")
    if len(unknown):
        warn(f"{model.path} lacks {len(unknown):,} of the {len(tokens):,} tokens of {flag}{such}.")
    return tokens
