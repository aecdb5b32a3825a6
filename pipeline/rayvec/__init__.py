"""word2vec as a streaming pipeline on Ray."""

from __future__ import annotations

import importlib
from typing import Any

from rayvec_workers.errors import RayvecError

__all__ = ["RayvecError", "Vectors", "load", "prepare", "train", "tune"]
__version__ = "0.1.0"

# Imported on first use: every worker imports this package, and most need none of these.
_HOMES = {
    "train": "api",
    "tune": "api",
    "prepare": "api",
    "load": "vectors.model",
    "Vectors": "vectors.model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rayvec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rayvec.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
