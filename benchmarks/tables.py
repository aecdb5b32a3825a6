"""Preparing the same events from CSV, Parquet and JSON Lines, and from CSV with an earlier
commit."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from common import RAYVEC, arguments, flags, fresh, measure, show, sized

ROOT = Path(__file__).parent.parent
_BLOCK = sized(10**6, 1000)


def write_events(folder: Path, count: int) -> None:
    """Sessions of about ten events in no order, with times, and a column that is not used."""
    rng, start = np.random.default_rng(0), np.datetime64("2025-03-01T00:00:00")
    schema = pa.schema(
        {"session": pa.int64(), "time": pa.timestamp("s"), "item": pa.int64(), "price": pa.int64()}
    )
    with (
        pyarrow.csv.CSVWriter(folder / "events.csv", schema) as text,
        pq.ParquetWriter(folder / "events.parquet", schema) as parquet,
        (folder / "events.jsonl").open("w") as lines,
    ):
        for _ in range(count // _BLOCK):
            sessions, seconds, items, prices = rng.integers(
                [[count // 10], [10**7], [10**5], [1000]], size=(4, _BLOCK)
            )
            rows = pa.table([sessions, start + seconds, items, prices], schema=schema)
            text.write(rows)
            parquet.write(rows)
            rows.to_pandas().to_json(lines, orient="records", lines=True, date_format="iso")


def prepare(tree: Path, source: Path, output: Path) -> dict[str, object]:
    options = flags(group_by="session", order_by="time", column="item", address="none")
    paths = {"PYTHONPATH": f"{tree}/pipeline:{tree}/workers"}
    command = [*RAYVEC, "prepare", source, "--output", fresh(output), *options]
    measured, manifest = measure(command, env=os.environ | paths), output / "corpus.json"
    digest = json.loads(manifest.read_text())["digest"][:8]
    return {"seconds": measured.seconds, "mb": round(measured.peak), "digest": digest}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--revision", help="a commit to compare with, at the first size")
    parser.add_argument(
        "--events", nargs="+", type=int, default=sized([8_000_000, 80_000_000], [2000])
    )
    given = parser.parse_args()
    (folder := fresh(given.work / "tables")).mkdir(parents=True)
    for count in given.events:
        write_events(folder, count)
        for name in ("events.csv", "events.parquet", "events.jsonl"):
            show(events=count, file=name, **prepare(ROOT, folder / name, folder / "corpus"))
        if given.revision and count == given.events[0]:
            (old := folder / "old").mkdir()
            archive = subprocess.check_output(["git", "archive", given.revision], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
            show(
                events=count,
                revision=given.revision,
                **prepare(old, folder / "events.csv", folder / "corpus"),
            )
    fresh(folder)


if __name__ == "__main__":
    main()
