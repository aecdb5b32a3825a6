"""This checkout against an earlier commit, in turns: its speed, and whether the bytes agree."""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import time
from pathlib import Path
from statistics import median
from typing import Any

from common import MODES, RAYVEC, arguments, corpus_of, flags, fresh, show, standard

ROOT = Path(__file__).parent.parent


def train(tree: Path, corpus: Path, run: Path, **options: Any) -> tuple[float, float, str]:
    """Returns the seconds of training and of the command, and a digest of the vectors."""
    command = [
        *RAYVEC,
        "train",
        str(corpus),
        *flags(output=fresh(run), json=True, quiet=True, **options),
    ]
    paths, began = {"PYTHONPATH": f"{tree}/pipeline:{tree}/workers"}, time.monotonic()
    report = json.loads(subprocess.check_output(command, env=os.environ | paths))
    seconds = time.monotonic() - began
    parts = b"".join(path.read_bytes() for path in sorted(run.glob("*vectors/*.parquet")))
    return report["train_seconds"], seconds, hashlib.sha256(parts).hexdigest()


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("revision")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    for name, default in {"trainers": 1, "threads": 1, "epochs": 1, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--options", type=json.loads, default={}, help="more of `train`, as JSON")
    given = parser.parse_args()
    corpus, old = corpus_of(given), given.work / f"revision-{given.revision}"
    if not old.exists():
        old.mkdir()
        archive = subprocess.check_output(["git", "archive", given.revision], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
    shape = {"trainers": given.trainers, "threads": given.threads, "address": "none"}
    for tree in (old, ROOT):  # compiles
        train(tree, ROOT / "README.md", given.work / "run", loss="hs", min_count=1, **shape)
    for mode in given.modes:
        settings, runs = (
            standard(mode, epochs=given.epochs, **shape) | given.options,
            {old: [], ROOT: []},
        )
        for repeat in range(given.repeats):
            for tree in (old, ROOT)[:: (-1) ** repeat]:
                runs[tree].append(train(tree, corpus, given.work / "run", **settings))
        training, whole = ([median(run[k] for run in own) for own in runs.values()] for k in (0, 1))
        show(
            mode=mode,
            **shape,
            training_seconds=[round(seconds, 1) for seconds in training],
            training_speedup=training[0] / training[1],
            command_speedup=whole[0] / whole[1],
            same_bytes=len({run[2] for own in runs.values() for run in own}) == 1,
        )


if __name__ == "__main__":
    main()
