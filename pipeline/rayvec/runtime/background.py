"""Work in a thread that never keeps the program from ending."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent import futures

from rayvec.runtime import Result


def in_thread(work: Callable[[], Result]) -> futures.Future[Result]:
    """Starts the work in a daemon thread. A pool's threads would be waited for at exit."""
    outcome = futures.Future[Result]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome
