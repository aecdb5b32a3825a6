"""Replacing a folder's result, on storage that cannot rename folders."""

from collections.abc import Sequence

from rayvec_workers.storage import Location


def is_staged(staged: Location, manifest: str) -> bool:
    return (staged / manifest).exists()


def publish(staged: Location, folder: Location, names: Sequence[str]) -> None:
    """Moves a whole staged result over the old one. `names` are its entries, the manifest first.

    That is removed first and arrives last, so no reader takes a mixture for a result. After an
    interruption the staged manifest is still there, and calling this again finishes the move.
    """
    cleared = staged / ".old-result-removed"
    if not cleared.exists():
        for name in names:
            (folder / name).remove()
        with cleared.create():
            pass
    for name in reversed(names):
        top = staged / name
        for path in [entry.path for entry in top.files()] if top.is_folder() else [top]:
            if path.exists() and not path.name.startswith("."):
                path.move_to(folder / path.uri.removeprefix(f"{staged}/"))
