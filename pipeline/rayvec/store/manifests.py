"""The JSON file that makes a stored folder whole. It carries the folder's format version, and seals
by which it knows the files that were written with it."""

from __future__ import annotations

import contextlib
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rayvec_workers.errors import DamagedFileError, RayvecError, shown
from rayvec_workers.storage.location import Location

# The newest version of each kind. A reader of version n must go on reading all before it.
VERSIONS = {
    "corpus": 3,
    "run": 4,
    "work": 1,
    "job": 4,
    "checkpoint": 2,
    "claim": 1,
    "study": 2,
    "live": 1,
}
_END_BYTES = 2**16


def write_manifest(path: Location, kind: str, content: dict[str, Any]) -> None:
    path.write_json({"format": f"rayvec {kind}", "format_version": VERSIONS[kind], **content})


def is_manifest(path: Location, kind: str) -> bool:
    """Whether a file is our manifest, by its first bytes: a user's may be of any size."""
    return bool(re.search(rf'[{{,]\s*"format":\s*"rayvec {kind}"'.encode(), path.head(2**16)))


def read_manifest(path: Location, kind: str) -> dict[str, Any]:
    content = path.read_json()
    version = content.pop("format_version", None)
    if content.pop("format", None) != f"rayvec {kind}" or not isinstance(version, int):
        raise RayvecError(
            f"{path} is not the manifest of a rayvec {kind}. Move it away, or use another folder."
        )
    if version > VERSIONS[kind]:
        raise RayvecError(
            f"{path} has format version {version}, and this rayvec reads up to {VERSIONS[kind]}. "
            "Upgrade rayvec."
        )
    return content


@contextlib.contextmanager
def fields_of(path: Location) -> Iterator[None]:
    """Reports a manifest whose fields are not as they were written."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        reason = error if type(error) is ValueError else repr(error)
        raise DamagedFileError.at(path, reason) from error


def checked_name(name: str, pattern: str) -> str:
    """Returns a name from a manifest, unless rayvec gives no such name: it could lead anywhere."""
    if not re.fullmatch(pattern, name):
        raise ValueError(f"rayvec gives no file the name {shown(name, 200)}")
    return name


def seal_of(path: Location) -> str:
    """Returns a file's size and a CRC-32 of its two ends.

    That tells a missing, cut or foreign file at the cost of two small reads. Damage in the middle
    of a table shows by Parquet's own checksums.
    """
    with path.open() as file:
        count = min(size := file.size(), _END_BYTES)
        ends = b"".join(file.read_at(count, start) for start in (0, size - count) if count)
    return f"{size}-{zlib.crc32(ends):08x}"


def seals_of(folder: Location, names: Iterable[str]) -> dict[str, str]:
    return {name: seal_of(folder / name) for name in names}


def check_files(folder: Location, names: Iterable[str], seals: Mapping[str, str] | None) -> None:
    """Refuses a file that is missing or is another. A folder of an older format has no seals."""
    for name in names:
        if not (folder / name).entry():
            raise DamagedFileError.at(folder / name, "it is missing")
        if seals is not None and seal_of(folder / name) != seals.get(name):
            raise DamagedFileError.at(folder / name, "it is not the file that was written there")
