"""Seals: how a manifest knows the files that were written with it.

A seal is a file's size and a CRC-32 of its two ends. That tells a missing, cut or foreign file at
the cost of two small reads. Damage in the middle of a table shows by Parquet's own checksums.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping

from rayvec_workers.errors import DamagedFileError
from rayvec_workers.storage.location import Location

_END_BYTES = 2**16


def seal_of(path: Location) -> str:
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
