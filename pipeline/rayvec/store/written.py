"""Which files rayvec wrote. They are known from a manifest or by content, never by a common name.

Only these are ever removed, or left out of an input.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable

from rayvec.options.sections import RunOptions
from rayvec.store import prepared, runs, study
from rayvec.store.manifests import is_manifest
from rayvec.store.publishing import is_staged, old_names
from rayvec_workers.storage.local_files import is_partial
from rayvec_workers.storage.location import Location

WORK_MARKER = "rayvec.json"
# Below a marked work folder, and in a --work-dir.
_IN_WORK = re.compile(
    r"job\.json|live\.json|outline\.arrow|checkpoint|staged|validation|"
    r"corpus-[0-9a-f]{12}|used-by-[0-9a-f]{16}\.json"
)
CORPUS_NAME = r"corpus-[0-9a-f]{12}|(?s:.*)/rayvec-corpus-[0-9a-f]{12}"  # as a run notes it
_IN_WORK_DIR = re.compile(r"rayvec-corpus-[0-9a-f]{12}")


def is_page(path: Location) -> bool:
    return bool(re.match(rb"(?s)<!doctype html>\n.* \xc2\xb7 rayvec</title>", path.head(4096)))


def run_names(folder: Location) -> list[str]:
    """Returns the files of the finished run in this folder, its manifest first; none if it holds
    none."""
    if not is_manifest(folder / runs.MANIFEST, "run"):
        return []
    run = runs.Run.open(folder)
    page = [runs.PAGE] if is_page(folder / runs.PAGE) else []
    return [runs.MANIFEST, *run.table_names, runs.REPORT, *run.extras, *page]


def corpus_names(folder: Location) -> list[str]:
    """Returns the files of the prepared corpus in this folder, its manifest first; or none."""
    if not is_manifest(folder / prepared.MANIFEST, "corpus"):
        return []
    return [prepared.MANIFEST, *prepared.Corpus.open(folder).names]


def work_entries(work: Location) -> list[Location]:
    """Our files and folders in a run's work folder, the marker last."""
    children = work.children() if work.is_folder() else []
    entries = [child for child in children if is_partial(child.name)]
    if is_manifest(work / WORK_MARKER, "work"):
        entries += [child for child in children if _IN_WORK.fullmatch(child.name)]
        entries.append(work / WORK_MARKER)
    return entries


def in_output(folder: Location) -> list[Location]:
    """Returns all that commands have written to an output folder, and that a later one may
    replace."""
    if not folder.is_folder():
        return []
    names = [*run_names(folder), *corpus_names(folder)]
    if b'"renewals"' in (folder / runs.LEASE).head(100):
        names.append(runs.LEASE)
    if is_page(folder / runs.PAGE):  # an unfinished run may have one too
        names.append(runs.PAGE)
    for staged, manifest, names_of in (
        (folder / runs.WORK / runs.STAGED, runs.MANIFEST, run_names),
        (folder / prepared.STAGED, prepared.MANIFEST, corpus_names),
    ):
        if is_staged(staged, manifest):  # some of its files may have been moved in already
            names += [*old_names(staged), *names_of(staged), runs.PHRASES, runs.USER_ITEMS]
    tuning = [folder / study.FOLDER] * (folder / study.FOLDER).exists()
    return [*(folder / name for name in names), *work_entries(folder / runs.WORK), *tuning]


def in_work_dir(folder: Location) -> list[Location]:
    """Returns the corpora of any runs that share this --work-dir."""
    children = folder.children() if folder.is_folder() else []
    return [child for child in children if _IN_WORK_DIR.fullmatch(child.name)]


def is_in_result(path: Location) -> bool:
    """Whether this file belongs to some run or prepared corpus."""
    for named in {path, path.real}:
        nested = named.parent.name in (*runs.TABLE_FOLDERS, prepared.ENCODED)
        folder = named.parent.parent if nested else named.parent
        if named in [folder / name for name in (*run_names(folder), *corpus_names(folder))]:
            return True
    return False


def among(places: Iterable[Location]) -> Callable[[Location], bool]:
    """Returns a test of whether a path is one of these or lies below one, whatever links lead
    there."""
    real = {place.real for place in places}

    @functools.cache
    def look(folder: Location) -> tuple[Location, bool]:
        """Its real name, and whether it is among them. An input may have a million files."""
        path = target = folder.real
        while path not in real and path != path.parent:
            path = path.parent
        return target, path in real

    def holds(path: Location) -> bool:
        folder, inside = look(path.parent)
        return inside or folder / path.name in real

    return holds if real else lambda _: False


def written_by(options: RunOptions) -> list[Location]:
    """Lists what rayvec has written to a command's --output and --work-dir."""
    output = in_output(Location.of(options.output)) if options.output else []
    return output + (in_work_dir(Location.of(options.work_dir)) if options.work_dir else [])
