"""`rayvec tune`: searching for the settings that score best."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from rayvec_workers.errors import RayvecError
from rayvec_workers.storage.location import Location


def run_tuning(
    given: object, options: Mapping[str, Any], file: str | os.PathLike[str] | None
) -> Location:
    """Only the driver needs Optuna, so the modules that import it are loaded here."""
    if importlib.util.find_spec("optuna") is None:
        raise RayvecError("Tuning needs Optuna. Install it with `pip install optuna`.")
    from rayvec.tuning.job import tune_into_output

    return tune_into_output(given, options, file)
