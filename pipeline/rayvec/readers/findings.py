"""What shows only when all of the input has been read: idle files, odd sessions, and codes."""

from __future__ import annotations

from dataclasses import dataclass, field

from rayvec.store.account import Account
from rayvec_workers.errors import shown

_MOST_NAMED = 100
_NAMES = {"text": "plain text", "parquet": "Parquet", "jsonl": "JSON Lines"}
# A session is too large if it has this share of the events, and so many times the others' mean.
_SHARE, _TIMES, _LEAST_EVENTS = 0.1, 10, 20


@dataclass
class Findings:
    has_tokens: dict[str, bool] = field(default_factory=dict)  # of idle files, and of split ones
    formats: dict[str, str] = field(default_factory=dict)  # a file of each
    sessions: int = 0
    events: int = 0
    largest: tuple[int, str] = (0, "")  # session: its events, and its key
    endings: dict[tuple[str, object], set[str]] = field(default_factory=dict)  # by file and column

    @property
    def tells_decimals_apart(self) -> bool:
        """Whether some column has 38.0 beside ids that are written otherwise, as 39 or 39.00.

        Its ids are then codes, and no floats that stand for integers.
        """
        return any(len(endings) > 1 for endings in self.endings.values())

    def add(self, other: Findings) -> None:
        for file, has_tokens in other.has_tokens.items():
            self.has_tokens[file] = has_tokens or self.has_tokens.get(file, False)
        for column, endings in other.endings.items():
            self.endings.setdefault(column, set()).update(endings)
        self.formats = other.formats | self.formats
        self.sessions, self.events = self.sessions + other.sessions, self.events + other.events
        self.largest = max(self.largest, other.largest)

    def warn(self, account: Account, from_folders: bool) -> None:
        """These come before any warnings of single files, which could crowd them out."""
        found = []
        if idle := [file for file, has_tokens in self.has_tokens.items() if not has_tokens]:
            more = f", and {len(idle) - _MOST_NAMED:,} more" * (len(idle) > _MOST_NAMED)
            found.append(f"These files gave no tokens: {', '.join(idle[:_MOST_NAMED])}{more}.")
        if from_folders and len(self.formats) > 1:
            kinds = (f"{_NAMES.get(it, it.upper())} ({file})" for it, file in self.formats.items())
            found.append(
                f"The input has mixed formats, and all were read: {', '.join(kinds)}. To read one "
                "alone, give a pattern such as 'folder/**/*.parquet'."
            )
        events, key = self.largest
        usual = (self.events - events) / max(1, self.sessions - 1)
        if events >= max(_LEAST_EVENTS, _SHARE * self.events, _TIMES * usual):
            found.append(
                f"One session, {shown(key)}, holds {events:,} of the {self.events:,} events "
                f"({events / self.events:.0%}). If it stands for unknown visitors, list it in "
                "--null-values; otherwise check --group-by."
            )
        account.warnings[:0] = found
