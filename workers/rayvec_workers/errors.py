"""The errors that users can mend."""

from __future__ import annotations


class RayvecError(Exception):
    """Something wrong with the input, the settings or the cluster; the message says the cure."""

    def __init__(self, message: str = "") -> None:
        super().__init__(printable(message))  # it may hold a file's name, or a token


class DivergedError(RayvecError):
    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "Training diverged: the vectors grew without bound, and were not saved. "
            "Train again with a smaller --lr."
        )


class UntrainedError(DivergedError):
    """Training had nothing to learn from. As after divergence, its rows are worth nothing."""


class UnfitDeviceError(RayvecError):
    """The device cannot be used, or has too little memory."""


class OutageError(RayvecError):
    """Storage failed in a way that may pass by itself."""


class StorageTimeoutError(RayvecError):
    """Storage did not come back, or get room, within the time limit."""


class MissingFileError(RayvecError):
    """A file that was to be read is not there."""


class UnwritableError(RayvecError):
    """Storage refused a write."""


class DiskFullError(UnwritableError):
    """The disk, or the user's quota on it, has no room."""


class DamagedFileError(RayvecError):
    @classmethod
    def at(cls, path: object, reason: object) -> DamagedFileError:
        return cls(f"{path} is damaged ({reason}). Restore it from a copy.")


class DamagedCheckpointError(RayvecError):
    @classmethod
    def at(cls, path: object, reason: str) -> DamagedCheckpointError:
        return cls(
            f"The checkpoint file {path} is damaged ({reason}), so it was not loaded. "
            "Restore it from a copy, or remove the run's work/checkpoint folder to train afresh."
        )


def printable(text: object) -> str:
    """Users' text for a terminal or a page: control characters are spelled out, not obeyed."""
    joiners = "\u200c\u200d"
    return "".join(
        c if c.isprintable() or c in joiners else c.encode("unicode_escape").decode()
        for c in str(text)
    )


def shown(text: object, limit: int = 60) -> str:
    """Users' text as it may stand in a message: quoted, cut short, control characters escaped."""
    if isinstance(text, str | bytes) and len(text) > limit:
        return f"{text[:limit]!r}..."
    return repr(text)
