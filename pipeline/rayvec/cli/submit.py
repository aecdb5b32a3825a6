"""`rayvec submit`: runs a command as a job, through Ray's Jobs API."""

from __future__ import annotations

import argparse
import logging
import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import rayvec
import rayvec_workers
from rayvec.cli.parser import given_by, parse
from rayvec.options.given import PATH_OPTIONS, UNSETTABLE, shipped_configs
from rayvec.options.groups import WALK_OPTIONS
from rayvec.options.resolving import resolve
from rayvec.options.sections import flag, opposite_flag
from rayvec_workers.errors import RayvecError, shown, warn
from rayvec_workers.storage.location import Location

_PATH_ARGUMENTS = ("model", "file", "files", "run", "output", "train", "histories", "allow", "deny")
# Ray kills a stopped job after 3 s by default: too soon to end a round and write a checkpoint.
_ENVIRONMENT = {"RAY_JOB_STOP_WAIT_TIME_S": "120", "PYTHONUNBUFFERED": "1"}
_SECRET = r"(^|_)(SECRET|PASSWORD|TOKEN)(_|$)|_KEY$|CONNECTION_STRING"  # in a variable's name


def job_arguments(arguments: list[str]) -> list[str]:
    """Returns the same command in a form that can run elsewhere, with absolute paths, and with a
    config file spelled out as flags.

    A job starts in a folder of Ray's, where a relative output would be lost. Mistakes in the
    command show here, before anything is sent.
    """
    parsed = parse(arguments)
    if parsed.verb in ("submit", "demo"):
        raise RayvecError(f"`rayvec {parsed.verb}` cannot be a job. Submit train, prepare or plan.")
    if not hasattr(parsed, "input"):
        values = [getattr(parsed, name, None) for name in _PATH_ARGUMENTS]
        paths = [
            p for value in values if value for p in ([value] if isinstance(value, str) else value)
        ]
        for path in paths:
            if Location.of(path).is_local and not os.path.isabs(path):
                raise RayvecError(f"A job needs absolute paths, and {shown(path)} is relative.")
        return arguments
    if "-" in parsed.input:
        raise RayvecError("A job has no standard input. Save it to a file that the cluster sees.")
    given = given_by(parsed)
    if not parsed.input and given.values.get("epochs") != 0:
        raise RayvecError("Name an input to train on.")
    # The options of an old model or a prepared corpus are known only where the job runs.
    if not given.values.get("init_from"):
        is_walked = parsed.input[1:] == [] and given.values.keys() & {*WALK_OPTIONS}
        resolve(given, lent={"edges": True} if is_walked else {})
    words = [parsed.verb, *(Location.of(path).uri for path in parsed.input)]
    words += [f"--config={given.shipped}"] if given.shipped else []
    for name, value in sorted((given.flags if given.shipped else given.values).items()):
        words += _as_flags(name, value)
    return words + ["--json"] * parsed.json


def _as_flags(name: str, value: Any) -> list[str]:
    if value is None:
        return [f"{flag(name)}=none"] if name in UNSETTABLE else []
    if isinstance(value, bool):
        return [flag(name) if value else opposite_flag(name)]
    if isinstance(value, dict):
        return [f"{flag(name)}={','.join(f'{k}={v}' for k, v in value.items())}"] if value else []
    values = value if isinstance(value, tuple) else [value]
    return [
        f"{flag(name)}={Location.of(one).uri if name in PATH_OPTIONS else one}" for one in values
    ]


def _variables(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if not re.match(r"[^=\0]+=", pair):
            raise RayvecError(f"--env takes NAME=VALUE, not {shown(pair)}.")
    variables = dict(pair.split("=", 1) for pair in pairs)
    if len(variables) < len(set(pairs)):
        raise RayvecError("--env gives one variable two values. Keep one.")
    if secrets := [name for name in variables if re.search(_SECRET, name, re.IGNORECASE)]:
        warn(
            f"Anyone who may see the job can read {' and '.join(secrets)}. Set credentials on the "
            "nodes instead, as the manifests in deploy/ do from a Kubernetes Secret."
        )
    return variables


def run_submit(parsed: argparse.Namespace) -> int:
    arguments = parsed.arguments[parsed.arguments[:1] == ["--"] :]
    address = (
        parsed.address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    )
    if not arguments or not address or not re.match(r"https?://", address):
        raise RayvecError(
            "Give the dashboard's URL and a command, as in "
            "`rayvec submit --address http://HEAD:8265 -- train s3://b/corpus --output s3://b/run`."
        )
    command = shlex.join(["python", "-m", "rayvec", *job_arguments(arguments)])
    variables = _ENVIRONMENT | _variables(parsed.env)
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        os.environ.pop(name, None)  # Ray's client would let these win over --address

    from rayvec.cli.dashboard import Dashboard  # it loads Ray

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        # Copies without caches, so that the same code has the same hash, and is uploaded once.
        modules = [
            shutil.copytree(
                Path(module.__file__ or "").parent,
                Path(folder, module.__name__),
                ignore=shutil.ignore_patterns("__pycache__"),
            )
            for module in (rayvec, rayvec_workers)
        ]
        (shipped := modules[0] / "configs").mkdir(exist_ok=True)  # a checkout keeps them outside
        for config in shipped_configs().values():
            shutil.copy(config, shipped)
        environment = {"py_modules": list(map(str, modules)), "env_vars": variables}
        (dashboard := Dashboard(address)).submit(command, environment)
    print(dashboard.job, flush=True)
    try:
        return 0 if parsed.no_wait else dashboard.follow()
    except KeyboardInterrupt:
        print(
            f"Detached; the job goes on. To stop it: {dashboard.command('stop')}", file=sys.stderr
        )
        return 0
