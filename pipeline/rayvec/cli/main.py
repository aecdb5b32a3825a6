"""The entry point. Exit status: 0 done; 2 something that the user can mend; 1 anything else."""

from __future__ import annotations

import importlib
import io
import os
import sys

from rayvec.cli.parser import parse
from rayvec.progress import showing_progress
from rayvec.signals import RAY_IS_STUCK, handled_by, interrupt
from rayvec_workers.errors import RayvecError, printable

_MODULES = {
    "train": "training",
    "tune": "training",
    "prepare": "training",
    "plan": "training",
    "demo": "demo",
    "submit": "submit",
}


def main(arguments: list[str] | None = None) -> int:
    status = _run(arguments)
    if RAY_IS_STUCK.is_set():
        sys.stdout.flush()
        os._exit(status)
    return status


def _run(arguments: list[str] | None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with handled_by(interrupt), showing_progress(quiet=True):
            parsed = parse(sys.argv[1:] if arguments is None else arguments)
            if parsed.verb == "export" and sys.platform == "linux":  # it holds 30 MB less
                os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "jemalloc")
            module = importlib.import_module(f"rayvec.cli.{_MODULES.get(parsed.verb, 'queries')}")
            status = getattr(module, f"run_{parsed.verb}")(parsed)
            sys.stdout.flush()
            return status or 0
    except RayvecError as error:
        print(f"rayvec: {printable(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as stop:
        print(f"rayvec: {str(stop) or 'Interrupted.'}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `rayvec neighbors ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
