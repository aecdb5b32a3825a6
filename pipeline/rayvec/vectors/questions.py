"""Reading evaluation files as they are published: analogies, rated pairs, or held-out sessions."""

from __future__ import annotations

import csv
import functools
import itertools
import logging
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from rayvec.corpus.sessions import group_sessions
from rayvec.options import READING_RULES, InputOptions, ModelOptions
from rayvec.readers.compression import members
from rayvec.readers.decoding import BETWEEN_LINES, stream_chunks
from rayvec.readers.files import PART_BYTES, format_of, plan_parts, read_parts
from rayvec.readers.places import find_column
from rayvec.readers.reading import Reading
from rayvec.readers.sources import Files, resolve
from rayvec.readers.tokens import running_total, tokenize
from rayvec.store.account import Account
from rayvec.store.token_columns import TEXT, positions
from rayvec.vectors.histories import Cases
from rayvec_workers.errors import RayvecError, printable, shown
from rayvec_workers.method.generator import SETS, shuffled_lines
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location

KINDS = ("auto", "analogy", "similarity", "sessions")
_RATING = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_BAD_RATING = re.compile(r"^\W*(nan?|n/a|null|none|inf(inity)?|\d.*|#.*)?$|\d[.,]\d", re.IGNORECASE)
_SEPARATORS = ("\t", ";", ",", "|", " ")
_SAMPLE_LINES, _FEW_LINES = 200, 10
_GUESSED = (
    " (It was read as sessions. A line of a similarity file is two words and then a rating; "
    "--kind says what the file is.)"
)

Line: TypeAlias = tuple[int, str]


@dataclass(frozen=True)
class Analogies:
    file: str
    sections: dict[str, list[list[str]]]  # a is to b as c is to d


@dataclass(frozen=True)
class RatedPairs:
    file: str
    pairs: list[tuple[str, str]]
    ratings: list[float]


@dataclass(frozen=True)
class NextItems:
    """Held-out sessions of two different items or more."""

    file: str
    previous: pa.Array  # each one's nearest other item before its last
    last: pa.Array
    # Each as far as the last item that is new to it, as a history's own are never recommended.
    items: pa.Array
    starts: Array
    unordered: bool = False  # whether they are baskets, whose last item was drawn at random

    @classmethod
    def of_baskets(cls, file: str, tokens: pa.Array, edges: Array) -> NextItems:
        """Each basket's distinct items, in a random order that does not depend on the file's."""
        names = tokens.unique().sort()
        owners = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        pairs = np.unique(owners << 32 | positions(tokens, names))
        edges = (pairs >> 32).searchsorted(np.arange(len(edges)))
        shuffled = names.take(shuffled_lines(SETS, pairs.astype(np.int32), edges))
        return cls.of(file, shuffled, edges, unordered=True)

    @classmethod
    def of(cls, file: str, tokens: pa.Array, edges: Array, unordered: bool = False) -> NextItems:
        """From sessions that are not empty: tokens[edges[i]] to tokens[edges[i + 1]]."""
        ids = tokens.dictionary_encode().indices.to_numpy()
        places, last = np.arange(len(ids)), edges[1:] - 1
        run_start = np.maximum.accumulate(np.where(np.diff(ids, prepend=-1) != 0, places, 0))[last]
        usable = run_start > edges[:-1]
        owners = np.repeat(np.arange(len(last)), np.diff(edges))
        firsts, ends = np.unique(owners << 32 | ids, return_index=True)[1], edges[:-1].copy()
        np.maximum.at(ends, owners[firsts], firsts)
        items = tokens.filter(usable[owners] & (places <= ends[owners]))
        starts = running_total((ends + 1 - edges[:-1])[usable])
        previous = tokens.take(run_start[usable] - 1)
        return cls(file, previous, tokens.take(last[usable]), items, starts, unordered)

    def cases(self, vocabulary: pa.Array) -> Cases:
        return Cases.of(positions(self.items, vocabulary), self.starts, self.unordered)


Questions: TypeAlias = Analogies | RatedPairs | NextItems


def session_options(trained: InputOptions, given: Mapping[str, Any]) -> InputOptions:
    """The options to read held-out sessions with: `given`, and the run's way of splitting."""
    from rayvec.config import make_config

    tokenizer = {} if trained.lacks_tokenizer else {"tokenizer": trained.tokenizer}
    tokenizer = {} if given.get("token_separator") else tokenizer
    options = make_config({"lowercase": trained.lowercase, **tokenizer, **given}).input
    rules = {name: getattr(trained, name) for name in READING_RULES}
    return replace(options, **rules)


def read_questions(
    path: Location, options: InputOptions, kind: str = "auto", model: ModelOptions | None = None
) -> Questions:
    """Reads a file of any kind. `model` has the settings of the run that is to be scored."""
    model = model or ModelOptions()
    sessions = functools.partial(_sessions, path, options, model.is_unordered)
    if kind not in KINDS:
        raise RayvecError(f"--kind must be one of {', '.join(KINDS)}, not {shown(kind)}.")
    if kind == "sessions" or (kind == "auto" and not _is_lines(path, options)):
        return sessions()
    sample = list(itertools.islice(_lines(path, options), _SAMPLE_LINES))
    if not sample:
        raise RayvecError(f"{path} holds no questions. Check the path.")
    own = tuple(filter(None, (options.separator, options.token_separator)))
    rated = max(
        own + _SEPARATORS,
        key=lambda it: sum(_pair(_fields(text, it)) is not None for _, text in sample),
    )
    four = max(
        own + _SEPARATORS[::-1],
        key=lambda it: sum(len(_fields(text, it)) == 4 for _, text in sample),
    )
    if kind == "auto":
        rows = [_fields(text, four) for _, text in sample if not text.startswith(":")]
        pairs = [_pair(_fields(text, rated)) for _, text in sample]
        if _is_table(sample, options, own + _SEPARATORS[:4]):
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
        return _analogies(path, _lines(path, options), four)
    return _rated_pairs(path, _lines(path, options), rated)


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


def _is_table(sample: list[Line], options: InputOptions, separators: tuple[str, ...]) -> bool:
    """Whether the first lines have the columns that the options name."""
    named = list(filter(None, (options.column, options.group_by)))
    for cells in (_fields(text, it) for _, text in sample[:5] for it in separators if it in text):
        if options.no_header:
            is_pair = len(cells) == 3 and _pair(cells) and not cells[1][0].isdigit()
            cells = [] if is_pair else [str(number + 1) for number in range(len(cells))]
        if any(find_column(cells, name) is not None for name in named):
            return True
    return False


def _mostly(flags: list[bool]) -> bool:
    return sum(flags) > len(flags) / 2


def _is_lines(path: Location, options: InputOptions) -> bool:
    if not path.entry():
        return False
    with path.open() as file:
        member = next(members(file, str(path)), None)
        kind = member and format_of(member.name, member.head, options)
    return kind not in ("parquet", "jsonl")


def _lines(path: Location, options: InputOptions) -> Iterator[Line]:
    """The file's lines with their numbers, without blank ones and comments."""
    with path.open() as file:
        for member in members(file, str(path)):
            number = 1
            for chunk in stream_chunks(
                member.stream, member.label, BETWEEN_LINES, 2**20, options, Account()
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
    """Two words, and the first number after them; a row number may stand before them."""
    if len(fields) > 3 and fields[0].isdigit() and not _RATING.fullmatch(fields[2]):
        fields = fields[1:]
    rating = next((field for field in fields[2:4] if _RATING.fullmatch(field)), None)
    return None if rating is None else (fields[0], fields[1], float(rating.replace(",", ".")))


def _rated_pairs(path: Location, lines: Iterator[Line], separator: str) -> RatedPairs:
    numbered = [(number, line, _fields(line, separator)) for number, line in lines]
    rows = []
    for number, line, fields in numbered[_heading_lines([it[2] for it in numbered[:5]]) :]:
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
    """How many lines are titles and one header. A pair with a bad rating must not pass for one."""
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


def _sessions(path: Location, options: InputOptions, unordered: bool, hint: str = "") -> NextItems:
    """Reads held-out sessions. `hint` is added to the message if that fails."""
    options = replace(options, edges=False)
    source, reading = resolve(path), Reading(options)
    if not isinstance(source, Files):
        raise RayvecError(f"{path} is a prepared corpus. Give the held-out sessions as they are.")
    parts = itertools.chain(*plan_parts(source.entries, PART_BYTES))
    try:
        batches = list(read_parts(parts, reading, PART_BYTES))
        reading.columns.check(reading.account, options)
        if options.group_by:
            batches = list(group_sessions(list(map(pa.table, batches)), reading))
    except RayvecError as error:
        raise RayvecError(f"{error}{hint}") from error
    if reading.findings.tells_decimals_apart and not options.keeps_decimals:
        return _sessions(path, replace(options, keeps_decimals=True), unordered, hint)
    for warning in reading.account.warnings:
        logging.getLogger("rayvec").warning("warning: %s", printable(warning))
    runs = [tokenize([words], options) for words in batches]
    items = [run.dictionary.cast(TEXT).take(run.ids) for run in runs]
    starts = running_total(np.array(list(map(len, items)), np.int64))
    breaks = [run.breaks + start for run, start in zip(runs, starts, strict=False)]
    tokens = pa.chunked_array(items, TEXT).combine_chunks()
    edges = np.unique(np.concatenate([[0], *breaks]))
    sessions = (NextItems.of_baskets if unordered else NextItems.of)(str(path), tokens, edges)
    if not len(sessions.last):
        raise RayvecError(
            f"{path} holds no analogies, no rated pairs, and no session of two different items. "
            "Check the file, or say what it is with --kind."
        )
    return sessions
