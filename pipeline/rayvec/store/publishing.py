"""Replacing a folder's result, on storage that cannot rename folders."""

import re
from collections.abc import Callable, Collection, Iterable

from rayvec.store import prepared, runs
from rayvec.store.manifests import checked_name, fields_of
from rayvec_workers.errors import DiskFullError, RayvecError
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import retry

_OLD_NAMES, _CLEARED = ".old-result.json", ".old-result-removed"
_RESULT_NAME = "|".join(
    [
        *map(re.escape, (runs.MANIFEST, runs.REPORT, runs.PAGE, *runs.EXTRAS)),
        *map(re.escape, (prepared.MANIFEST, prepared.VOCABULARY)),
        *(f"{table}/{runs.PART}" for table in runs.TABLE_FOLDERS),
        f"{prepared.ENCODED}/{prepared.ENCODED_FILE}",
    ]
)


def is_staged(staged: Location, manifest: str) -> bool:
    return (staged / manifest).exists()


def is_half_published(staged: Location, manifest: str) -> bool:
    return is_staged(staged, manifest) and (staged / _OLD_NAMES).exists()


def old_names(staged: Location) -> list[str]:
    """Returns the files of the result that an interrupted `publish` was removing."""
    if (staged / _CLEARED).exists() or not (staged / _OLD_NAMES).exists():
        return []
    with fields_of(path := staged / _OLD_NAMES):
        return [checked_name(name, _RESULT_NAME) for name in path.read_json()["files"]]


def refuse_links(*folders: Location) -> None:
    """Refuses if one of these folders, or a folder below, is a link. Whatever rayvec wrote or
    removed through it would lie outside the output."""
    for link in (link for folder in folders for link in folder.folder_links()):
        raise _linked(link)


def _linked(link: Location) -> RayvecError:
    return RayvecError(
        f"{link} is a link to {link.real}, and rayvec changes nothing outside --output. "
        "Remove the link, or choose another --output."
    )


def _check_inside(folder: Location, names: Iterable[str]) -> None:
    for parent in {(folder / name).parent for name in names} - {folder}:
        if parent.is_link:
            raise _linked(parent)


def check_free(folder: Location, names: Collection[str], ours: Collection[str]) -> None:
    """Refuses if one of these names, or its folder's, is taken by a file that is not ours."""
    _check_inside(folder, [*names, *ours])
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
        _check_inside(folder, [*names, *old_names(staged)])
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
