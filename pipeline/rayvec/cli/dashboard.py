"""Talking to Ray's dashboard: starting a job and following it, through a proxy's bad moments."""

from __future__ import annotations

import asyncio
import contextlib
import re
import shlex
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from ray.job_submission import JobSubmissionClient

from rayvec.runtime.errors import REFUSALS
from rayvec_workers.errors import RayvecError, printable, warn

Result = TypeVar("Result")

OUTAGE_SECONDS, PAUSE_SECONDS = 600.0, 2.0


def _status_of(error: Exception) -> int | None:
    """Returns the HTTP status, which Ray's client gives only in words."""
    found = re.match(
        r"Request failed with status code (\d+)|(\d+) (Client|Server) Error", str(error)
    )
    return int(found[1] or found[2]) if found else None


class Dashboard:
    """One job on one dashboard."""

    def __init__(self, address: str) -> None:
        self.address, self.job = address, f"raysubmit_{uuid.uuid4().hex[:16]}"
        self._has_answered, self._about_job, self._shown = False, "", 0
        self._client = self._ask(lambda: JobSubmissionClient(address))

    def command(self, verb: str) -> str:
        """Returns Ray's own command for this job."""
        return f"ray job {verb} --address {shlex.quote(self.address)} {self.job}"

    def _ask(self, request: Callable[[], Result]) -> Result:
        """Repeats a request while the dashboard, or a proxy before it, is away."""
        deadline = None
        while True:
            try:
                result, self._has_answered = request(), True
                return result
            except REFUSALS as error:
                raise RayvecError(
                    f"{self.address} wants the cluster's token, and got none or another. "
                    f"Set RAY_AUTH_TOKEN to it, and RAY_AUTH_MODE=token.{self._about_job}"
                ) from error
            except (OSError, RuntimeError) as error:
                status = _status_of(error)
                problem = f"{self.address} {f'answers {status}' if status else 'does not answer'}."
                if not (status or self._has_answered):
                    raise RayvecError(
                        f"No Ray dashboard answers at {self.address}. "
                        "Give its URL, as in http://HEAD:8265."
                    ) from error
                is_cut_off = not status and isinstance(error, OSError)
                if not (is_cut_off or status in (408, 429, 500, 502, 503, 504)):
                    raise RayvecError(
                        f"{self.address} refuses: {str(error)[:300]}{self._about_job}"
                    ) from error
                if deadline is None:
                    deadline = time.monotonic() + OUTAGE_SECONDS
                    warn(f"{problem} Trying again for up to {OUTAGE_SECONDS:g} s.")
                elif time.monotonic() > deadline:
                    raise RayvecError(
                        f"{problem} Gave up after {OUTAGE_SECONDS:g} s.{self._about_job}"
                    ) from error
            time.sleep(PAUSE_SECONDS)

    def submit(self, entrypoint: str, environment: dict[str, Any]) -> None:
        def attempt() -> None:
            try:
                self._client.submit_job(
                    entrypoint=entrypoint, runtime_env=environment, submission_id=self.job
                )
            except RuntimeError as error:  # an earlier try got through, and its answer was lost
                if f"{self.job} already exists" not in str(error):
                    raise

        self._about_job = f" The job may be running: see `{self.command('logs --follow')}`."
        self._ask(attempt)

    def follow(self) -> int:
        """Shows the job's log until it ends, and returns its exit status."""

        async def tail() -> None:
            async for text in self._client.tail_job_logs(self.job):
                self._show(text)

        with contextlib.suppress(Exception):  # a proxy may refuse or drop the websocket: then poll
            asyncio.run(tail())
        while True:
            info = self._ask(lambda: self._client.get_job_info(self.job))
            self._show(self._ask(lambda: self._client.get_job_logs(self.job))[self._shown :])
            if info.status.is_terminal():
                break
            time.sleep(PAUSE_SECONDS)
        if info.status == "SUCCEEDED":
            return 0
        reason = "" if info.driver_exit_code else f": {printable(info.message or '')}"
        ending = "was stopped" if info.status == "STOPPED" else "failed"
        print(f"Job {self.job} {ending}{reason}", file=sys.stderr)
        return 2 if info.driver_exit_code == 2 else 1

    def _show(self, text: str) -> None:
        self._shown += len(text)
        print("\n".join(map(printable, text.split("\n"))), end="", file=sys.stderr, flush=True)
