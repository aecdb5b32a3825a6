"""What reading finds besides the tokens. Each task has its own findings, and the driver adds them
up, as some faults show only when all of the input has been read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rayvec.options.sections import InputOptions
from rayvec.progress import counted
from rayvec.store.account import Account
from rayvec_workers.errors import shown, warn

_MOST_NAMED, _MOST_WARNINGS = 100, 20
# A session is too large if it has this share of the events, and so many times the others' mean.
_SHARE, _TIMES, _LEAST_EVENTS = 0.1, 10, 20


class TwoKinds(NamedTuple):
    """A sign that the two ends of a graph's edges are different kinds of thing."""

    reason: str
    is_sure: bool  # if not, a name at both ends is one node, and only a number is in doubt


@dataclass
class Findings:
    """One task's counts and warnings, and what it saw of files, columns and sessions."""

    account: Account = field(default_factory=Account)
    warnings: dict[str, None] = field(default_factory=dict)  # a set that keeps its order
    has_tokens: dict[str, bool] = field(default_factory=dict)  # of empty files, and of split ones
    formats: dict[str, str] = field(default_factory=dict)  # a file of each
    token_columns: dict[str, str] = field(default_factory=dict)  # a file that took each for tokens
    other_columns: dict[str, str] = field(default_factory=dict)  # a file that had each, and did not
    lacking: str = ""  # an error to raise, unless another chunk has the columns that one lacked
    sessions: int = 0
    events: int = 0
    largest: tuple[int, str] = (0, "")  # session: its events, and its key
    endings: dict[tuple[str, object], set[str]] = field(default_factory=dict)  # by file and column
    decimal_marks: dict[str, set[str]] = field(default_factory=dict)  # by file
    unread: Counter[str] = field(default_factory=Counter)  # a file's declared rows, less those read
    two_kinds: TwoKinds | None = None
    kinds: dict[str, str] = field(default_factory=dict)  # under --bipartite, a file that has each
    ends: tuple[str, ...] = ()  # the names of the first file's two
    has_adjacency_lists: bool = False
    key_types: dict[str, set[Any]] = field(default_factory=dict)  # Arrow's, by kept column

    @property
    def tells_decimals_apart(self) -> bool:
        """Whether some column has 38.0 beside ids that are written otherwise, as 39 or 39.00.

        Its ids are then codes, and no floats that stand for integers.
        """
        return any(len(endings) > 1 for endings in self.endings.values())

    def warn(self, text: str) -> None:
        """Keeps a warning for `tell`, as a task cannot reach the user."""
        self.warnings[text] = None

    def add(self, other: Findings) -> None:
        self.account.add(other.account)
        for file, has_tokens in other.has_tokens.items():
            self.has_tokens[file] = has_tokens or self.has_tokens.get(file, False)
        for column, endings in other.endings.items():
            self.endings.setdefault(column, set()).update(endings)
        for file, marks in other.decimal_marks.items():
            self.decimal_marks.setdefault(file, set()).update(marks)
        for name, kinds in other.key_types.items():
            self.key_types.setdefault(name, set()).update(kinds)
        self.unread.update(other.unread)
        self.two_kinds, self.ends = self.two_kinds or other.two_kinds, self.ends or other.ends
        self.has_adjacency_lists |= other.has_adjacency_lists
        self.kinds |= other.kinds
        self.warnings |= other.warnings
        self.token_columns |= other.token_columns
        self.other_columns |= other.other_columns
        self.formats, self.lacking = other.formats | self.formats, self.lacking or other.lacking
        self.sessions, self.events = self.sessions + other.sessions, self.events + other.events
        self.largest = max(self.largest, other.largest)

    def tell(self, options: InputOptions, from_folders: bool) -> None:
        """Gives the warnings to the user, and notes them in the account."""
        found = [*self._of_all_files(from_folders), *self._of_all_tokens(options), *self.warnings]
        if more := found[_MOST_WARNINGS:]:
            found[_MOST_WARNINGS:] = [
                f"The input has {counted(len(more), 'more warning')}. To see them, mend these, or "
                f"give fewer files. The last is: {more[-1]}"
            ]
        self.account.warnings = found
        for warning in found:
            warn(warning)

    def _of_all_files(self, from_folders: bool) -> Iterator[str]:
        if empty := [file for file, has_tokens in self.has_tokens.items() if not has_tokens]:
            more = f", and {len(empty) - _MOST_NAMED:,} more" * (len(empty) > _MOST_NAMED)
            yield f"These files gave no tokens: {', '.join(empty[:_MOST_NAMED])}{more}."
        if from_folders and len(self.formats) > 1:
            kinds = (f"{title} ({file})" for title, file in self.formats.items())
            yield (
                f"The input has mixed formats, and all were read: {', '.join(kinds)}. To read one "
                "alone, give a pattern such as 'folder/**/*.parquet'."
            )
        for file, count in self.unread.items():
            if count:
                yield (
                    f"{file} has {abs(count):,} {'fewer' if count > 0 else 'more'} entries than "
                    "its "
                    "line of sizes says. If it was cut short, copy it again."
                )
        if self.lacking:
            yield f"Some rows were taken as null: {self.lacking}"

    def _of_all_tokens(self, options: InputOptions) -> Iterator[str]:
        account, (events, key) = self.account, self.largest
        usual = (self.events - events) / max(1, self.sessions - 1)
        if events >= max(_LEAST_EVENTS, _SHARE * self.events, _TIMES * usual):
            yield (
                f"One session, {shown(key)}, holds {events:,} of the {self.events:,} events "
                f"({events / self.events:.0%}). If it stands for unknown visitors, list it in "
                "--null-values; otherwise check --group-by."
            )
        if options.session_gap and 0 < self.sessions == self.events:
            yield "No two events are closer than --session-gap. Check its unit, as in 30m."
        if account.tokens_unsegmented > account.tokens_read / 10:
            yield (
                "The text looks unsegmented (Chinese, Japanese or Thai without spaces), so whole "
                "clauses are taken as tokens. Put spaces between its words, or pass a tokenizer."
            )
        if account.decoding_errors:
            done = "replaced" if options.encoding_errors == "replace" else "ignored"
            yield f"{account.decoding_errors:,} byte sequences did not decode and were {done}."
