"""Tokenising, in Arrow. Text is split at ASCII whitespace; all else works on the distinct words."""

from __future__ import annotations

import csv
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes.decoding import MAX_TOKEN_BYTES
from rayvec.input.meaning.ids import as_tokens, check_length
from rayvec.input.meaning.words import composed, lower_case, spaced_out
from rayvec.input.tables.labels import ColumnLabel
from rayvec.options.sections import InputOptions
from rayvec.store.account import Account
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array, list_offsets
from rayvec_workers.rows import running_total
from rayvec_workers.storage.retries import raise_if_cancelled

_UNSEGMENTED = r"[\p{Han}\p{Hiragana}]{7}|[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{24}"
_ONE_TOKENIZER = threading.RLock()  # tasks may be threads, which a user's function need not bear


@dataclass(frozen=True)
class Words:
    """A run of words, with a line break before each offset in `breaks`."""

    values: pa.Array  # strings or int64
    breaks: Array
    from_text: bool  # these are yet to be cleaned and split; a list's items stand as they are
    weights: Array | None = None  # under --edges, every two words are an edge, and these its
    are_lone_nodes: bool = False  # under --edges, nodes that may have no edge

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes + self.breaks.nbytes)


@dataclass(frozen=True)
class Tokens:
    """A run of tokens, as indexes into its own dictionary."""

    dictionary: pa.Array
    ids: Array
    breaks: Array


def split_text(lines: pa.Array, options: InputOptions, where: str, account: Account) -> Words:
    """Splits lines, none of them null, into words, with a break after each line."""
    if callable(options.tokenizer):
        with _ONE_TOKENIZER:
            lists = _call_tokenizer(options.tokenizer, lines, where)
        return list_items(lists, ColumnLabel(None, where), account)
    if options.token_separator:
        return _split_at(options.token_separator, _cleaned(lines), where)
    lists = pc.ascii_split_whitespace(lines)
    words = lists.flatten().cast(pa.string())
    if _longest(words) > MAX_TOKEN_BYTES:
        long = words.filter(pc.greater(pc.binary_length(words), MAX_TOKEN_BYTES))
        check_length(pc.utf8_split_whitespace(long).flatten(), where)
    return Words(words, list_offsets(lists)[1:], from_text=True)


def _split_at(separator: str, lines: pa.Array, where: str) -> Words:
    """Splits lines at --token-separator. As in a CSV, a token in double quotes may hold it."""
    lists = pc.split_pattern(lines, separator)
    if len(separator) == 1 and (has_quotes := pc.match_substring(lines, '"')).true_count:

        def tokens_of(line: str) -> list[str]:
            try:
                return next(
                    csv.reader([line], delimiter=separator, strict=True, skipinitialspace=True)
                )
            except csv.Error:  # the quotes are part of a name
                return line.split(separator)

        quoted = pa.array(list(map(tokens_of, lines.filter(has_quotes).to_pylist())), lists.type)
        flags = has_quotes.to_numpy(zero_copy_only=False)
        order = np.where(flags, len(lists) + np.cumsum(flags) - 1, np.arange(len(lists)))
        lists = pa.concat_arrays([lists, quoted]).take(order)
    tokens = pc.utf8_trim_whitespace(lists.flatten())
    check_length(tokens, where)
    present = is_present(tokens)
    breaks = running_total(present.to_numpy(zero_copy_only=False))[list_offsets(lists)[1:]]
    return Words(tokens.filter(present), breaks, from_text=False)


def _call_tokenizer(
    tokenizer: Callable[[str], Iterable[str]], lines: pa.Array, where: str
) -> pa.Array:
    rows = []
    for line in _cleaned(lines).to_pylist():
        raise_if_cancelled()
        try:
            tokens = tokenizer(line) if line else []
            if isinstance(tokens, str | bytes):
                raise TypeError("it returned a string, not a list of them")
            rows.append(list(tokens))
        except Exception as error:
            raise RayvecError(
                f"Your tokenizer failed on the line {shown(line)} of {where}: {error!r}."
            ) from error
    try:
        return pa.array(rows, pa.list_(pa.string()))
    except pa.ArrowException as error:
        raise RayvecError(f"Your tokenizer must return strings; on {where}: {error}.") from error


def list_items(lists: pa.Array, label: ColumnLabel, account: Account) -> Words:
    """Takes the items of lists, none of them null, as words, with a break after each list."""
    ends = breaks = np.cumsum(pc.list_value_length(lists).to_numpy(), dtype=np.int64)
    values = as_tokens(
        pc.list_flatten(lists), label.by(lambda at: int(ends.searchsorted(at, "right")))
    )
    present = is_present(values)
    if missing := len(values) - present.true_count:
        account.null_tokens += missing
        breaks = running_total(present.to_numpy(zero_copy_only=False))[breaks]
        values = values.filter(present)
    return Words(values, breaks, from_text=False)


def is_present(values: pa.Array) -> pa.Array:
    """Returns, for each value, whether it is neither null nor the empty string."""
    if values.type == pa.string():
        return pc.not_equal(values, "").fill_null(False)
    return values.is_valid()


def _longest(strings: pa.Array) -> int:
    return pc.max(pc.binary_length(strings)).as_py() or 0


def _cleaned(strings: pa.Array) -> pa.Array:
    """Removes byte-order marks, and composes accents."""
    return composed(strings, without="\ufeff")


def tokenize(runs: Sequence[Words], options: InputOptions) -> Tokens:
    """Joins runs of one kind, and finishes their tokenising."""
    starts = running_total(np.array([len(run.values) for run in runs]))
    breaks = np.concatenate([run.breaks + start for run, start in zip(runs, starts, strict=False)])
    values = runs[0].values if len(runs) == 1 else pa.concat_arrays([run.values for run in runs])
    encoded = pc.dictionary_encode(values)
    words, ids = encoded.dictionary, encoded.indices.to_numpy()
    lower = options.lowercase and words.type == pa.string()
    if not runs[0].from_text:
        spelled = lower_case(words, options.tokenizer_version) if lower else words
        if options.tokenizer_version > 2 and words.type == pa.string():
            spelled = composed(spelled)
        if spelled is words:
            return Tokens(words, ids, breaks)
        merged = pc.dictionary_encode(spelled)
        return Tokens(merged.dictionary, merged.indices.to_numpy().take(ids), breaks)

    version, splits = options.tokenizer_version, options.tokenizer == "words"
    if splits and version > 1:  # first, as a sigma is final by what is left of its word
        words = spaced_out(_cleaned(words), version)
    words = _cleaned(lower_case(words, version) if lower else words)
    if splits and version == 1:
        words = spaced_out(words, version)
    lists = pc.utf8_split_whitespace(words)
    present = is_present(lists.flatten())
    parts = _encoded(lists.flatten().filter(present), encoded.dictionary)
    offsets = running_total(present.to_numpy(zero_copy_only=False))[list_offsets(lists)]
    if np.diff(offsets).max(initial=0) > 1:
        expanded = pa.ListArray.from_arrays(offsets.astype(np.int32), parts.indices).take(ids)
        return Tokens(
            parts.dictionary, expanded.flatten().to_numpy(), list_offsets(expanded)[breaks]
        )
    # No word falls apart, which is the usual case; some, such as the empty one, vanish.
    token_of = np.full(len(words), -1, np.int32)
    token_of[np.diff(offsets) == 1] = parts.indices.to_numpy()
    ids = token_of.take(ids)
    gone = np.flatnonzero(ids < 0)
    return Tokens(parts.dictionary, np.delete(ids, gone), breaks - gone.searchsorted(breaks))


def _encoded(parts: pa.Array, words: pa.Array) -> pa.DictionaryArray:
    """Dictionary-encodes the parts of distinct words. If they are those words, it hashes none."""
    if len(words) - len(parts) in (0, 1) and parts.equals(words.filter(is_present(words))):
        return pa.DictionaryArray.from_arrays(np.arange(len(parts), dtype=np.int32), parts)
    return pc.dictionary_encode(parts)


def count_unsegmented(dictionary: pa.Array, counts: Array) -> int:
    """Returns how many tokens look like a clause of a script that is written without spaces."""
    long = pc.greater(pc.binary_length(dictionary), 20)
    long = pc.and_not(long, pc.string_is_ascii(dictionary))
    clause = pc.match_substring_regex(dictionary.filter(long), _UNSEGMENTED)
    return pc.sum(pa.array(counts).filter(long).filter(clause)).as_py() or 0
