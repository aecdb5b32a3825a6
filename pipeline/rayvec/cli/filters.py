"""Reading the files of --allow and --deny."""

from __future__ import annotations

import argparse

import pyarrow as pa

from rayvec.input.meaning.listed import ListedTokens
from rayvec.input.reader import Reader
from rayvec.input.sources import source_of
from rayvec.model.filters import TokenFilter
from rayvec.model.tokens import Token, TokenIndex
from rayvec.model.trained import TrainedModel
from rayvec.options.sections import InputOptions
from rayvec_workers.errors import RayvecError, shown, warn


def read_filter(parsed: argparse.Namespace, model: TrainedModel) -> TokenFilter:
    files = {"--allow": parsed.allow, "--deny": parsed.deny}
    return TokenFilter(*(paths and _read(flag, paths, model) for flag, paths in files.items()))


def _read(flag: str, paths: list[str], model: TrainedModel) -> list[Token]:
    trained = model.input_options
    index, source = TokenIndex(model.tokens, trained), source_of(paths)
    if not source.entries:
        raise RayvecError(f"{flag} takes a file that has a token on each line.")
    options = InputOptions(keeps_decimals=trained.keeps_decimals, null_values="")
    meaning = ListedTokens(
        options, items=trained.column, has_any=lambda it: index.find(it).max() >= 0
    )
    batches = map(pa.table, Reader(meaning).read_files(source.entries))
    tokens = [token for batch in batches for token in batch["token"].to_pylist()]
    if model.edges and trained.bipartite:  # a list of items need not say that they are items
        kind = str(model.tokens[model.edges.first_item].as_py()).partition(":")[0]
        tokens += [f"{kind}:{token}" for token in tokens]
    if tokens and not index.marked(tokens).any():
        problem = (
            f"{model.path} has none of the tokens in {paths[0]}, such as {shown(tokens[0])}. "
            f"Give {flag} one token on each line, or a table with a column `token`."
        )
        if flag == "--allow":
            raise RayvecError(problem)
        warn(problem)
    return tokens
