"""The JSON file that makes a stored folder whole, and that carries its format version."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from rayvec_workers.errors import DamagedFileError, RayvecError
from rayvec_workers.storage.location import Location

# The newest version of each kind. A reader of version n must go on reading all before it.
VERSIONS = {"corpus": 2, "run": 3, "work": 1, "job": 3, "checkpoint": 1, "claim": 1, "study": 1}


def write_manifest(path: Location, kind: str, content: dict[str, Any], version: int = 1) -> None:
    """`version` is the oldest that holds the content, so that older releases read what they can."""
    path.write_json({"format": f"rayvec {kind}", "format_version": version, **content})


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
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedFileError.at(path, repr(error)) from error
