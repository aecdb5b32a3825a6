"""Whether a job runs on Ray or in this process."""

from __future__ import annotations

from rayvec.options import Config, InputOptions
from rayvec.readers.files import format_of
from rayvec.readers.sources import Files, RayDataset, Source
from rayvec.runtime.connection import ANY, PRIVATE, PROCESS, named_or_found
from rayvec.runtime.machine import is_connected
from rayvec.runtime.reservation import reservation
from rayvec.store.prepared import Corpus

# Up to this size, Ray's start would be a noticeable part of the job. docs/performance.md has both.
SMALL_BYTES = 2**30
# Input that Python reads row by row counts so many times, as only processes can share that work.
_ROW_BY_ROW = 16
_TOKEN_BYTES = 6  # in text, with its space


def address_for(source: Source | Corpus, config: Config) -> str | None:
    """Where a job runs, as `open_runtime` takes it."""
    options = config.cluster
    if is_connected():
        reserved = None if options.address == ANY else reservation()
        if not reserved or options.address == PROCESS:
            return options.address
        if options.uses_gpus:
            return PROCESS if reserved.own_gpus else ANY
        is_all_here = set(reserved.cpus) == {reserved.own_node}
        needs_ray = options.needs_actors or isinstance(source, RayDataset)
        return PROCESS if is_all_here and not needs_ray else options.address
    if address := named_or_found(options.address):
        return address
    if options.needs_actors or options.uses_gpus or _weight(source, config.input) > SMALL_BYTES:
        return PRIVATE
    return PROCESS


def _weight(source: Source | Corpus, options: InputOptions) -> float:
    """The input's size, as bytes of plain text that would take as long."""
    if isinstance(source, RayDataset):
        return float("inf")
    if isinstance(source, Corpus):
        return _TOKEN_BYTES * source.account.tokens_read
    if not isinstance(source, Files):
        return source.nbytes

    def is_row_by_row(name: str) -> bool:
        return callable(options.tokenizer) or format_of(name, b"", options) == "jsonl"

    return sum(
        it.size * (_ROW_BY_ROW if is_row_by_row(it.path.name) else 1) for it in source.entries
    )
