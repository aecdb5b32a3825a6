"""Telling the user how it goes, on standard error: a bar on a terminal, plain lines elsewhere."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rayvec_workers.errors import printable, warning_with

_SECONDS_BETWEEN_LINES = 10


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def size(count: float) -> str:
    units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB")]
    scale, unit = next((pair for pair in units if count >= pair[0]), (1e3, "kB"))
    return f"{count / scale:.{1 if count < 10 * scale else 0}f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclass(frozen=True)
class Status:
    """How far training has come."""

    fraction: float
    epoch: int
    epochs: int
    words_per_second: float
    loss: float
    seconds_left: float

    def __str__(self) -> str:
        return (
            f"epoch {self.epoch}/{self.epochs}  {self.fraction:4.0%}  "
            f"{self.words_per_second:,.0f} words/s  loss {self.loss:.4f}  "
            f"{duration(self.seconds_left)} left"
        )


class Meter:
    """Times training from some cursor on, when `seconds` have been spent before."""

    def __init__(self, cursor: int, seconds: float, pieces: int, epochs: int, tokens: int) -> None:
        self.began, self.first, self.before = time.monotonic(), cursor, seconds
        self.pieces, self.epochs, self.tokens = pieces, epochs, tokens

    @property
    def seconds(self) -> float:
        return self.before + time.monotonic() - self.began

    def status(self, cursor: int, loss: float) -> Status:
        speed = (cursor - self.first) / max(1e-9, time.monotonic() - self.began)
        end, epoch = self.pieces * self.epochs, -(-cursor // self.pieces)
        words = speed * self.tokens / self.pieces
        return Status(cursor / end, epoch, self.epochs, words, loss, (end - cursor) / speed)


class Progress:
    """Takes news of a run, and shows none of it. Its subclasses do."""

    def stage(self, name: str) -> None:
        """Tells that some work of unknown length begins."""

    def advance(self, status: Status) -> None:
        """Tells that a round has ended."""

    def count(self, done: int, total: int, noun: str) -> None:
        """Tells how far some work of known length has come."""

    def note(self, text: str) -> None:
        """Tells something that is worth keeping on the screen."""


SILENT = Progress()


class Lines(Progress):
    """Shows progress as plain lines, for a log."""

    def __init__(self) -> None:
        self._last = (0.0, 0)

    def stage(self, name: str) -> None:
        self.note(name)

    def advance(self, status: Status) -> None:
        when, epoch = self._last
        if (
            time.monotonic() - when >= _SECONDS_BETWEEN_LINES
            or status.fraction == 1
            or (status.epoch != epoch and time.monotonic() - when >= 1)
        ):
            self._last = (time.monotonic(), status.epoch)
            self.note(str(status))

    def count(self, done: int, total: int, noun: str) -> None:
        if time.monotonic() - self._last[0] >= _SECONDS_BETWEEN_LINES or done == total:
            self._last = (time.monotonic(), 0)
            self.note(f"{done:,} of {counted(total, noun)}")

    def note(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)


class Bar(Progress):
    """Shows progress as a bar, on a terminal."""

    def __init__(self, display: Any) -> None:
        self.display, self.task = display, display.add_task("", total=None)

    def stage(self, name: str) -> None:
        self.display.remove_task(self.task)
        self.task = self.display.add_task(name, total=None)

    def advance(self, status: Status) -> None:
        self.display.update(self.task, description=str(status), total=1, completed=status.fraction)

    def count(self, done: int, total: int, noun: str) -> None:
        text = f"{done:,} of {counted(total, noun)}"
        self.display.update(self.task, description=text, total=total, completed=done)

    def note(self, text: str) -> None:
        self.display.console.out(printable(text), highlight=False)


@contextlib.contextmanager
def showing_progress(quiet: bool = False) -> Iterator[Progress]:
    """Shows progress unless `quiet`, and warnings in any case, for the length of a block."""
    with _display(quiet) as progress:
        shown_on = Lines() if quiet else progress
        with warning_with(show=lambda text: shown_on.note(f"warning: {text}")):
            yield progress


@contextlib.contextmanager
def _display(quiet: bool) -> Iterator[Progress]:
    if quiet or not sys.stderr.isatty():
        yield SILENT if quiet else Lines()
        return
    from rich import console, progress

    columns = (
        progress.BarColumn(bar_width=16),
        progress.TextColumn("{task.description}", markup=False),
    )
    # Its own descriptor, as standard error is redirected while Ray starts.
    with open(
        os.dup(sys.stderr.fileno()), "w", encoding=sys.stderr.encoding, errors="backslashreplace"
    ) as terminal:
        display = progress.Progress(
            *columns,
            console=console.Console(file=terminal),
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        with display:
            yield Bar(display)
