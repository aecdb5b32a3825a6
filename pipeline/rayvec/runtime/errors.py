"""Ray's many errors, as the few that the rest of rayvec knows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ray import exceptions

from rayvec.runtime import WorkerLostError
from rayvec_workers.errors import RayvecError

_LOSSES = (
    WorkerLostError,
    exceptions.RayActorError,
    exceptions.ActorUnschedulableError,
    exceptions.TaskUnschedulableError,
    exceptions.ObjectLostError,
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.OutOfMemoryError,
)
_FULL = (exceptions.ObjectStoreFullError, exceptions.OutOfDiskError)


def errors_named(module: Any, name: str) -> tuple[type[Exception], ...]:
    """Returns a tuple for `except`: this error of Ray's, or none if its version is too old."""
    return (getattr(module, name),) if hasattr(module, name) else ()


REFUSALS = errors_named(exceptions, "AuthenticationError")


@contextlib.contextmanager
def ray_errors() -> Iterator[None]:
    """Takes our own errors out of Ray's wrapping, and gives all kinds of loss one name."""
    try:
        yield
    except exceptions.RayError as error:
        cause: BaseException = error
        while isinstance(cause, exceptions.RayTaskError):
            cause = cause.cause
        if isinstance(cause, RayvecError):
            raise cause from None
        if isinstance(cause, _LOSSES):
            raise WorkerLostError(" ".join(str(cause).split())[:300]) from error
        if isinstance(cause, _FULL):
            raise RayvecError(
                "Ray's object store and the disk that it spills to are full. "
                "Make room, or lower --trainer-memory."
            ) from error
        raise
