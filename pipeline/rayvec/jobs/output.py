"""The one owner of an output folder: it leases it, says what may be replaced, and publishes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from rayvec.options.sections import Config
from rayvec.progress import Progress
from rayvec.store.corpus_folder import CorpusFolder
from rayvec.store.lease import leased
from rayvec.store.workspace import Workspace
from rayvec_workers.errors import DamagedFileError, RayvecError, UnwritableError
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort

Content = TypeVar("Content", Workspace, CorpusFolder)


@dataclass(frozen=True)
class Output(Generic[Content]):
    """An output folder, while this command holds its lease."""

    files: Content  # what the folder holds, finished or not
    overwrite: bool
    check_lease: Callable[[], None]  # call it before each change to the folder

    @property
    def folder(self) -> Location:
        return self.files.folder

    def allow_replacing(self, what: str, changes: Sequence[str] = ()) -> None:
        """Refuses, unless under --overwrite, to replace `what`, which another command made."""
        if not self.overwrite:
            raise RayvecError(
                f"{self.folder} holds {what}{': ' if changes else ''}{'; '.join(changes)}. "
                "Pass --overwrite to replace it, or choose another --output."
            )

    def is_whole(self, check: Callable[[], None]) -> bool:
        """Whether the result passes its check. A damaged one gives way only to --overwrite."""
        try:
            check()
        except DamagedFileError as error:
            if not self.overwrite:
                raise RayvecError(f"{error} Or pass --overwrite to make it anew.") from error
            return False
        return True

    def publish(self) -> None:
        """Moves the staged result over the old one."""
        self.check_lease()
        self.files.publish()


@contextlib.contextmanager
def held_output(
    config: Config, kind: type[Content], progress: Progress
) -> Iterator[Output[Content]]:
    """Leases --output and finishes any interrupted publishing. Afterwards it tidies the folder.

    A folder that cannot be written is an error only at `check_lease`, as it may hold the result.
    """
    files, overwrite = kind(Location.of(config.run.output or "")), config.run.overwrite
    with contextlib.ExitStack() as stack:
        try:
            check_lease = stack.enter_context(leased(files.folder, progress)).check
        except UnwritableError as error:
            check_lease = functools.partial(_raise, error)
        else:
            files.settle()
        try:
            yield Output(files, overwrite, check_lease)
        finally:
            with best_effort():
                check_lease()
                files.tidy()


def _raise(error: Exception) -> None:
    raise error
