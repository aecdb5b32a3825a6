"""Reading and scoring evaluation files as they are published: analogies, rated pairs or
sessions."""

from __future__ import annotations

import contextlib
import csv
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from rayvec.corpus.spool import group_sessions
from rayvec.evaluation.questions import Analogies, NextItems, Questions, RatedPairs
from rayvec.input.bytes.compression import members
from rayvec.input.bytes.decoding import BETWEEN_ROWS, stream_chunks
from rayvec.input.later import lent_reading
from rayvec.input.meaning.tokens import tokenize
from rayvec.input.reader import Reader, meaning_of
from rayvec.input.sources import Source, source_of
from rayvec.input.tables.formats import format_of
from rayvec.options.given import NOTHING_GIVEN, Given
from rayvec.options.groups import TABLE_OPTIONS
from rayvec.options.resolving import resolve
from rayvec.options.sections import InputOptions, ModelOptions
from rayvec.store.account import Account
from rayvec.store.specs import RunSpec
from rayvec.store.token_columns import TEXT
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.rows import running_total
from rayvec_workers.storage.location import Location

KINDS = ("auto", "analogy", "similarity", "sessions", "links")
_RATING = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_BAD_RATING = re.compile(r"^\W*(nan?|n/a|null|none|inf(inity)?|\d.*|#.*)?$|\d[.,]\d", re.IGNORECASE)
_SEPARATORS = ("\t", ";", ",", "|", " ")
_SAMPLE_LINES, _FEW_LINES = 200, 10
_GUESSED = (
    " (It was read as sessions. A line of a similarity file is two words and then a rating; "
    "--kind says what the file is.)"
)

Line: TypeAlias = tuple[int, str]


def read_questions(
    path: Location,
    trained: RunSpec | None = None,
    kind: str = "auto",
    given: Given = NOTHING_GIVEN,
    tokenizer: Callable[[str], Iterable[str]] | None = None,
) -> Questions:
    """Reads a file of any kind as the input of the `trained` run was read, but for what is `given`.

    `tokenizer` is the run's own function, if it had one and that is at hand.
    """
    if kind not in KINDS:
        raise RayvecError(f"--kind must be one of {', '.join(KINDS)}, not {shown(kind)}.")
    if (source := source_of(path)).corpus:
        raise RayvecError(f"{path} is a prepared corpus. Give the held-out sessions as they are.")
    model = trained.model if trained else ModelOptions()
    lent = lent_reading(trained, source, given) if trained else {}
    if trained and trained.input.edges:  # its ways of reading edges do not suit questions
        lent = {k: v for k, v in lent.items() if k not in (*TABLE_OPTIONS, "token_separator")}
    lent |= {"edges": False, "tokenizer": tokenizer or lent.get("tokenizer", "whitespace")}
    if str(lent["tokenizer"]).startswith("python:") or given.flags.get("token_separator"):
        del lent["tokenizer"]
    options = resolve(given, lent=lent).input
    is_table = bool(options.columns) and _has_named_columns(source, options)
    if options.columns and not is_table:  # it is of another shape than the run's input
        options = resolve(
            given, lent={k: v for k, v in lent.items() if k not in TABLE_OPTIONS}
        ).input
    model = replace(model, repeats=given.values.get("repeats", model.repeats))
    sessions = functools.partial(_sessions, path, source, options, model)
    if kind == "sessions" or (kind == "auto" and not _is_lines(path, options)):
        return sessions()
    sample = list(itertools.islice(_lines(path, options), _SAMPLE_LINES))
    if not sample:
        raise RayvecError(f"{path} holds no questions. Check the path.")
    given_separators = tuple(filter(None, (options.separator, options.token_separator)))
    pair_separator = max(
        given_separators + _SEPARATORS,
        key=lambda separator: sum(
            _pair(_fields(text, separator)) is not None for _, text in sample
        ),
    )
    analogy_separator = max(
        given_separators + _SEPARATORS[::-1],
        key=lambda separator: sum(len(_fields(text, separator)) == 4 for _, text in sample),
    )
    if kind == "auto":
        rows = [_fields(text, analogy_separator) for _, text in sample if not text.startswith(":")]
        pairs = [_pair(_fields(text, pair_separator)) for _, text in sample]
        widths = (len(_fields(text, pair_separator)) for _, text in sample)
        word_pairs = [n == 3 and _is_word_pair(pair) for n, pair in zip(widths, pairs, strict=True)]
        if is_table and not (options.no_header and _mostly(word_pairs)):
            return sessions()
        if len(rows) < len(sample) and _mostly([len(row) == 4 for row in rows]):
            kind = "analogy"
        elif _mostly([bool(pair and _is_rated(*pair)) for pair in pairs]):
            kind = "similarity"
        elif not model.holdout and _are_analogies(rows, path, model):
            kind = "analogy"
        else:
            return sessions(_GUESSED)
    if kind == "analogy":
        return _analogies(path, _lines(path, options), analogy_separator)
    return _rated_pairs(path, _lines(path, options), pair_separator)


def _is_rated(first: str, second: str, rating: float) -> bool:
    """Whether these are a rated pair, and not the first three ids of a session."""
    return rating % 1 != 0 or (abs(rating) <= 100 and not (first + second).isdigit())


def _are_analogies(rows: list[list[str]], path: Location, model: ModelOptions) -> bool:
    """Whether lines with no section above them are analogies, and not sessions of four items.

    Analogies use the same pairs again and again, and a word keeps its partner and its side.
    """
    if not all(len(row) == 4 and not any(map(_RATING.fullmatch, row)) for row in rows):
        return False
    pairs = {pair for a, b, c, d in rows for pair in ((a, b), (c, d))}
    firsts, seconds = map(set, zip(*pairs, strict=True))
    if len(pairs) <= min(len(rows), 1.2 * len(firsts)) and len(firsts & seconds) < len(pairs) / 5:
        return True
    if model.is_for_sessions or _mostly(
        [bool(re.search(r"\d", word)) for row in rows for word in row]
    ):
        return False
    if len(rows) > _FEW_LINES:
        raise RayvecError(
            f"Each line of {path} has four words, and so may be an analogy or a session. For "
            "analogies, put the line `: all` at its top. For sessions, train with --config "
            "sessions, or score it with `rayvec eval --kind sessions`."
        )
    return True


def _is_word_pair(pair: tuple[str, str, float] | None) -> bool:
    return bool(pair and not pair[1][0].isdigit() and _is_rated(*pair))


def _has_named_columns(source: Source, options: InputOptions) -> bool:
    """Whether the input's start reads as a table with the columns that the options name."""
    reader = Reader(meaning_of(options), 2**16)
    with contextlib.suppress(RayvecError):  # a fault in its values shows when all of it is read
        next(reader.read_files(source.entries), None)
    return bool(reader.findings.token_columns)


def _is_lines(path: Location, options: InputOptions) -> bool:
    """Whether it is one file of plain lines, as analogies and rated pairs are."""
    if not path.entry():
        return False
    with path.open() as file:
        if (member := next(members(file, str(path)), None)) is None:
            return True
        is_json = options.input_format == "jsonl" and member.head.lstrip()[:1] in b'[{"'
        format = format_of(member.name, member.head)
    return not is_json and (format is None or format.rows_span_lines)


def _mostly(flags: list[bool]) -> bool:
    return sum(flags) > len(flags) / 2


def _lines(path: Location, options: InputOptions) -> Iterator[Line]:
    """Yields the file's lines with their numbers, without blank ones and comments."""
    with path.open() as file:
        for member in members(file, str(path)):
            number = 1
            for chunk in stream_chunks(
                member.stream, member.label, BETWEEN_ROWS, 2**20, options, Account()
            ):
                text = unicodedata.normalize("NFC", chunk.data.decode().replace("\ufeff", ""))
                for number, line in enumerate(re.split(r"\r\n?|\n", text), number):  # noqa: B020
                    if line.strip(" \t\xa0,;|") and not line.lstrip(' \t"').startswith("#"):
                        yield number, line.strip()


def _fields(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except (csv.Error, TypeError):  # the latter for a separator of several characters
        cells = line.split(separator)
    return [cell.strip() for cell in cells if cell.strip()]


def _pair(fields: list[str]) -> tuple[str, str, float] | None:
    """Finds two words and the first number after them. A row number may stand before them."""
    if len(fields) > 3 and fields[0].isdigit() and not _RATING.fullmatch(fields[2]):
        fields = fields[1:]
    rating = next((field for field in fields[2:4] if _RATING.fullmatch(field)), None)
    return None if rating is None else (fields[0], fields[1], float(rating.replace(",", ".")))


def _rated_pairs(path: Location, lines: Iterator[Line], separator: str) -> RatedPairs:
    numbered = [(number, line, _fields(line, separator)) for number, line in lines]
    rows = []
    for number, line, fields in numbered[
        _heading_lines([fields for _, _, fields in numbered[:5]]) :
    ]:
        if not (row := _pair(fields)):
            raise RayvecError(
                f"Line {number:,} of {path} is not two words and a rating: {shown(line)}. "
                "Mend it, or start it with # to skip it."
            )
        rows.append(row)
    if not rows:
        raise RayvecError(f"{path} holds no line of two words and a rating. Check --kind.")
    return RatedPairs(str(path), [row[:2] for row in rows], [row[2] for row in rows])


def _heading_lines(first: list[list[str]]) -> int:
    """Returns how many lines are titles and one header. A pair with a bad rating must not pass for
    one."""
    unrated = list(itertools.takewhile(lambda fields: not _pair(fields), first))
    for count, fields in enumerate(unrated, 1):
        if len(fields) > 2:
            return 0 if _BAD_RATING.search(fields[2]) else count
    return len(unrated) if all(len(fields) == 1 for fields in unrated) else 0


def _analogies(path: Location, lines: Iterator[Line], separator: str) -> Analogies:
    sections: dict[str, list[list[str]]] = {}
    name = "all"
    for number, line in lines:
        if line.startswith(":"):
            name = line.strip(": \t\xa0,;")
        elif len(words := _fields(line, separator)) == 4:
            sections.setdefault(name, []).append(words)
        else:
            raise RayvecError(
                f"Line {number:,} of {path} is not an analogy of four words: {shown(line)}. "
                "Mend it, or start it with # to skip it."
            )
    return Analogies(str(path), sections)


def _sessions(
    path: Location, source: Source, options: InputOptions, model: ModelOptions, hint: str = ""
) -> NextItems:
    """Reads held-out sessions. `hint` is added to the message if that fails."""
    reader = Reader(meaning_of(options))
    try:
        batches = list(reader.read_files(source.entries))
        reader.meaning.check_parts_agree()
        if options.group_by:
            batches = list(group_sessions(list(map(pa.table, batches)), reader.meaning))
    except RayvecError as error:
        raise RayvecError(f"{error}{hint}") from error
    if reader.findings.tells_decimals_apart and not options.keeps_decimals:
        return _sessions(path, source, replace(options, keeps_decimals=True), model, hint)
    reader.findings.tell(options, source.from_folders)
    runs = [tokenize([words], options) for words in batches]
    items = [run.dictionary.cast(TEXT).take(run.ids) for run in runs]
    starts = running_total(np.array(list(map(len, items)), np.int64))
    breaks = [run.breaks + start for run, start in zip(runs, starts, strict=False)]
    tokens = pa.chunked_array(items, TEXT).combine_chunks()
    edges = np.unique(np.concatenate([[0], *breaks]))
    make = NextItems.of_baskets if model.is_unordered else NextItems.of
    sessions = make(str(path), tokens, edges, repeats=model.repeats)
    if not len(sessions.last):
        raise RayvecError(
            f"{path} holds no analogies, no rated pairs, and no session of two different items. "
            "Check the file, or say what it is with --kind."
        )
    return sessions
