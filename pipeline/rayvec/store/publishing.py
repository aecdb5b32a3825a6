"""Replacing a folder's result, on storage that cannot rename folders."""

from collections.abc import Callable, Collection, Iterable

from rayvec_workers.errors import DiskFullError, RayvecError
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import retry

_OLD_NAMES, _CLEARED = ".old-result.json", ".old-result-removed"


def is_staged(staged: Location, manifest: str) -> bool:
    return (staged / manifest).exists()


def old_names(staged: Location) -> list[str]:
    """The files of the result that an interrupted `publish` was removing."""
    if (staged / _CLEARED).exists() or not (staged / _OLD_NAMES).exists():
        return []
    return list((staged / _OLD_NAMES).read_json()["files"])


def check_free(folder: Location, names: Iterable[str], ours: Collection[str]) -> None:
    """Refuses if one of these names, or its folder's, is taken by a file that is not ours."""
    for name in names:
        path = folder / name
        if name not in ours and (path.exists() or (path := path.parent).entry()):
            raise in_the_way(path)


def in_the_way(path: Location) -> RayvecError:
    return RayvecError(
        f"{path} exists and was not written by rayvec, so it will not be replaced. "
        "Move it away, or choose another --output."
    )


def publish(
    staged: Location, folder: Location, manifest: str, names_of: Callable[[Location], list[str]]
) -> None:
    """Moves a whole staged result over the old one, whose files `names_of` gives, manifest first.

    That is removed first and arrives last, so no reader takes a mixture for a result. After an
    interruption the staged manifest is still there, and calling this again finishes the move.
    """

    def attempt() -> None:
        names = [entry.path.uri.removeprefix(f"{staged}/") for entry in staged.files()]
        names = [name for name in names if not any(part[0] in "._" for part in name.split("/"))]
        if not (staged / _CLEARED).exists():
            if not (staged / _OLD_NAMES).exists():
                check_free(folder, names, old := names_of(folder))
                (staged / _OLD_NAMES).write_json({"files": old})
            for name in old_names(staged):
                (folder / name).remove()
            (staged / _CLEARED).write(b"")
        for name in sorted(names, key=lambda name: name == manifest):
            (staged / name).move_to(folder / name)

    retry(DiskFullError, attempt)
