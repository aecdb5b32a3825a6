"""The file that an export goes to: what it may not be, and how an old one is replaced."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import pyarrow as pa

from rayvec.model.trained import TrainedModel
from rayvec.store import runs
from rayvec.store.manifests import is_manifest
from rayvec.store.runs import Run
from rayvec.store.written import is_in_result
from rayvec_workers.errors import RayvecError
from rayvec_workers.storage.local_files import remove_abandoned
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort


def write_target(path: Location, model: TrainedModel, fill: Callable[[BinaryIO], None]) -> None:
    """Has `fill` write an export, which replaces any old file only when it is whole."""
    check_target(path, model)
    pa.default_memory_pool().release_unused()  # what loading the tokens left
    if path.is_local:
        # A link stays a link. One to a pipe has no name to follow it to.
        path = path.real if path.entry() or not path.exists() else path
        remove_abandoned(path.parent.uri)
    if path.is_replaced_whole or not path.exists():
        return path.write_with(fill, parts=1)
    # This store would commit a failed stream over the old file. The detour's name is always the
    # same, so the next export replaces one that a killed export left.
    detour = path.parent / f".{path.name}.partial"
    try:
        detour.write_with(fill, parts=1)
        detour.move_to(path)
    finally:
        with best_effort():
            detour.remove()


def write_folder(
    folder: Location,
    model: TrainedModel,
    files: Mapping[str, Callable[[BinaryIO], object]],
    is_ours: bool,
) -> None:
    """Writes an export of several files, of which the last says that the folder `is_ours`.

    The old files go only when all the new are whole, so the folder never mixes two models.
    """
    if folder.entry():
        raise RayvecError(f"{folder} is a file. Name a folder.")
    waiting = {name: folder / f".{name}.new" for name in files}
    is_ours = is_ours or waiting[[*files][-1]].exists()  # an export was killed as it moved them
    for name in files:
        check_target(folder / name, model)
        if not is_ours and (folder / name).exists():
            raise RayvecError(
                f"{folder / name} was not exported by rayvec, so it will not be replaced. "
                "Name another folder."
            )
    try:
        for name, fill in files.items():
            waiting[name].write_with(fill, parts=1)
    except BaseException:
        with best_effort():
            for file in waiting.values():
                file.remove()
            folder.remove_if_empty()
        raise
    for name in reversed([*files]):
        (folder / name).remove()
    for name, file in waiting.items():
        file.move_to(folder / name)


def check_target(path: Location, model: TrainedModel) -> None:
    if path.is_folder():
        raise RayvecError(f"{path} is a folder. Name a file.")
    # Any Parquet file in a folder of parts would be read as one of them.
    joins_parts = model.spec or path.real.name.endswith(".parquet")
    folders = {file.parent for file in model.files if joins_parts and file != model.path}
    if any(map(path.is_same, model.files)) or any(map(path.real.parent.is_same, folders)):
        raise RayvecError(f"{path} is part of the model itself. Name another file.")
    if not path.exists():
        return
    if model.spec and (table := model.spec.model.attributes) and path.is_same(Location(table)):
        raise RayvecError(f"{path} holds the attributes of {model.path}. Name another file.")
    if is_in_result(path):
        raise RayvecError(f"{path} is part of a run or a prepared corpus. Name another file.")
    run = _run_of(model)
    if (spec := run.spec if run else model.spec) is None:
        return
    made = run and (run.folder / runs.MANIFEST).entry()
    sources = [spec.source, *spec.also_read, *_scored_files(model)]
    if any(_is_input(path, source, made.modified_ns if made else 0) for source in sources):
        whose = f"the run in {run.folder}" if run else model.path
        raise RayvecError(f"{path} is the input of {whose}. Name another file.")


def _scored_files(model: TrainedModel) -> list[dict[str, Any]]:
    """Returns the files of --eval. Before format version 4, only the report names them."""
    report = model.run.report() if model.run and not model.run.spec.also_read else None
    scores = ((report or {}).get("epochs") or [{}])[-1].get("eval", [])
    return [{"files": 1, "first_files": [[score["name"]]]} for score in scores]


def _run_of(model: TrainedModel) -> Run | None:
    """Returns the run that a model is from, also if only one of its folders or parts was loaded."""
    for table in (name.parent for file in model.files[:1] for name in (file, file.real)):
        if table.name in runs.TABLE_FOLDERS and is_manifest(table.parent / runs.MANIFEST, "run"):
            return Run.open(table.parent)
    return None


def _is_input(path: Location, source: dict[str, Any], made_ns: int) -> bool:
    """Whether the file is one of those that `source` stands for, in a run made at that time."""
    listed = [Location(uri) for uri, *_ in source.get("first_files", [])]
    if any(map(path.is_same, listed)):
        return True
    if source.get("files", 0) == len(listed):
        return False
    # A run lists only its first files. The others are taken to lie beside those, older than it.
    folder = listed[0].parent
    while not folder.holds(listed[-1].parent) and folder != folder.parent:
        folder = folder.parent
    entry = path.entry()
    return bool(entry and folder.holds(path) and entry.modified_ns < made_ns)
