"""Tokenising, in Arrow. Text is split at ASCII whitespace; all else works on the distinct words."""

from __future__ import annotations

import threading
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.options import InputOptions
from rayvec.readers.arrow_types import is_text
from rayvec.readers.decoding import MAX_TOKEN_BYTES
from rayvec.store.account import Account
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array, list_offsets
from rayvec_workers.storage.retries import raise_if_cancelled

# Under `words`, a token is a run of letters, digits, marks, _ and joiners, or one other character.
_PUNCTUATION = r"([^\pL\pN\pM\p{Pc}\x{200c}\x{200d}\x{ad}])"
_UNSEGMENTED = r"[\p{Han}\p{Hiragana}]{7}|[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{24}"
_ONE_TOKENIZER = threading.RLock()  # tasks may be threads, which a user's function need not bear


@dataclass(frozen=True)
class Words:
    """A run of words, with a line break before each offset in `breaks`."""

    values: pa.Array  # strings or int64
    breaks: Array
    from_text: bool  # these are yet to be cleaned and split; a list's items stand as they are
    weights: Array | None = None  # under --edges, every two words are an edge, and these its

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
        return list_items(lists, where, account)
    lists = pc.ascii_split_whitespace(lines)
    words = lists.flatten().cast(pa.string())
    if _longest(words) > MAX_TOKEN_BYTES:
        long = words.filter(pc.greater(pc.binary_length(words), MAX_TOKEN_BYTES))
        _check_length(pc.utf8_split_whitespace(long).flatten(), where)
    return Words(words, list_offsets(lists)[1:], from_text=True)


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


def list_items(lists: pa.Array, where: str, account: Account) -> Words:
    """Takes the items of lists, none of them null, as words, with a break after each list."""
    breaks = np.cumsum(pc.list_value_length(lists).to_numpy(), dtype=np.int64)
    values = as_tokens(pc.list_flatten(lists), where)
    present = is_present(values)
    if missing := len(values) - present.true_count:
        account.null_tokens += missing
        breaks = running_total(present.to_numpy(zero_copy_only=False))[breaks]
        values = values.filter(present)
    return Words(values, breaks, from_text=False)


def as_tokens(values: pa.Array, where: str) -> pa.Array:
    """Casts values to strings or int64, and refuses those that would not stay exact."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    try:
        if pa.types.is_integer(values.type):
            return values.cast(pa.int64())
        if is_text(values.type) or pa.types.is_null(values.type):
            values = values.cast(pa.string())
            values.validate(full=True)
            _check_length(values, where)
            return values
    except pa.ArrowInvalid as error:
        raise RayvecError(
            f"{where} holds a token that is neither UTF-8 nor an int64 ({error}). "
            "Store such tokens as strings."
        ) from error
    raise RayvecError(
        f"{where} holds tokens of type {values.type}. Tokens must be strings or integers: "
        "cast them."
    )


def is_present(values: pa.Array) -> pa.Array:
    """Where a value is neither null nor the empty string."""
    if values.type == pa.string():
        return pc.not_equal(values, "").fill_null(False)
    return values.is_valid()


def running_total(values: Array) -> Array:
    """Entry i is the sum of the values before i, and there is one for the end."""
    totals = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, out=totals[1:])
    return totals


def _longest(strings: pa.Array) -> int:
    return pc.max(pc.binary_length(strings)).as_py() or 0


def _check_length(tokens: pa.Array, where: str) -> None:
    if _longest(tokens) > MAX_TOKEN_BYTES:
        token = tokens.filter(pc.greater(pc.binary_length(tokens), MAX_TOKEN_BYTES))[0].as_py()
        raise RayvecError(
            f"{where} has a token of more than {MAX_TOKEN_BYTES:,} bytes, the limit; it starts "
            f"with {shown(token, 30)}. Separate tokens by spaces, or leave this file out."
        )


def _cleaned(strings: pa.Array) -> pa.Array:
    """Composes accents (NFC) and removes byte-order marks."""
    foreign = pc.invert(pc.string_is_ascii(strings))
    if not foreign.true_count:
        return strings
    texts = strings.filter(foreign).to_pylist()
    composed = [unicodedata.normalize("NFC", text.replace("\ufeff", "")) for text in texts]
    return pc.replace_with_mask(strings, foreign, pa.array(composed, strings.type))


def tokenize(runs: Sequence[Words], options: InputOptions) -> Tokens:
    """Joins runs of one kind, and finishes their tokenising."""
    starts = running_total(np.array([len(run.values) for run in runs]))
    breaks = np.concatenate([run.breaks + start for run, start in zip(runs, starts, strict=False)])
    values = runs[0].values if len(runs) == 1 else pa.concat_arrays([run.values for run in runs])
    encoded = pc.dictionary_encode(values)
    words, ids = encoded.dictionary, encoded.indices.to_numpy()
    lower = options.lowercase and words.type == pa.string()
    if not runs[0].from_text:
        if not lower:
            return Tokens(words, ids, breaks)
        merged = pc.dictionary_encode(pc.utf8_lower(words))
        return Tokens(merged.dictionary, merged.indices.to_numpy().take(ids), breaks)

    words = _cleaned(pc.utf8_lower(words) if lower else words)
    if options.tokenizer == "words":
        words = pc.replace_substring_regex(words, _PUNCTUATION, r" \1 ")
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
    """How many tokens look like a clause of a script that is written without spaces."""
    long = pc.greater(pc.binary_length(dictionary), 20)
    long = pc.and_not(long, pc.string_is_ascii(dictionary))
    clause = pc.match_substring_regex(dictionary.filter(long), _UNSEGMENTED)
    return pc.sum(pa.array(counts).filter(long).filter(clause)).as_py() or 0
