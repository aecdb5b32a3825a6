"""Keeping a run's report up to date in its work folder, for `rayvec report` to show meanwhile."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, replace

from rayvec.report.record import Report
from rayvec.store.workspace import Live
from rayvec_workers.storage.retries import best_effort
from rayvec_workers.threads import in_thread

_LEAST_SECONDS, _COST_SHARE = 2.0, 0.01


@dataclass
class LiveReport:
    """Writes it behind the training, which never waits for it, nor fails by it."""

    live: Live
    report: Callable[[], Report]
    write: Callable[[Live], None]

    def __post_init__(self) -> None:
        self._due = 0.0
        self._writing: futures.Future[None] | None = None

    def write_if_due(self) -> None:
        if (began := time.monotonic()) < self._due or (self._writing and not self._writing.done()):
            return
        live = replace(self.live, report=self.report().model_dump(exclude_none=True))

        def write() -> None:
            with best_effort():
                self.write(live)
            self._due = began + max(_LEAST_SECONDS, (time.monotonic() - began) / _COST_SHARE)

        self._writing = in_thread(write)

    def close(self) -> None:
        """Waits for the last one, which must not outlast the work folder."""
        if self._writing:
            futures.wait([self._writing])
