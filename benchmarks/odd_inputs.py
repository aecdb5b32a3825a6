"""Small or oddly shaped inputs that could cost far more than their size.

Each command runs with its memory capped at 2 GB, and should finish (status 0) or be refused
(status 2) within 15 s.
"""

from __future__ import annotations

import contextlib
import json
import resource
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from common import RAYVEC, arguments, fresh, measure, show, sized

_CAP = 2 * 10**9
_SCALE = sized(1, 1000)
_TRAIN = ["train", "--output", "run", "--address", "none", "--min-count", "1", "--epochs", "1"]
RNG = np.random.default_rng(0)


def words(count: int) -> list[str]:
    return [f"w{number}" for number in RNG.zipf(1.3, count) % 20_000]


def write(name: str, lines: list[str]) -> str:
    Path(name).write_text("\n".join([*lines, ""]))
    return name


def sessions(count: int, items: int) -> str:
    rows = RNG.integers(items, size=(count, 1)) + RNG.integers(20, size=(count, 5))
    return write("sessions.txt", [" ".join(map(str, row)) for row in rows.tolist()])


def bracketed_prose() -> list[str]:
    cells = (f'"[{", ".join(words(4000 // _SCALE))}"' for _ in range(200))
    return [*_TRAIN, write("a.csv", ["text", *cells])]


def sparse_attributes() -> list[str]:
    keys = RNG.integers(5000, size=(120_000 // _SCALE, 3)).tolist()
    rows = [json.dumps({"id": n, **{f"key{k}": "ab" for k in ks}}) for n, ks in enumerate(keys)]
    return [*_TRAIN, sessions(len(rows) // 4, len(rows)), "--attributes", write("a.jsonl", rows)]


def long_cell() -> list[str]:
    return [*_TRAIN, write("a.csv", ["id,text", f'1,"{" ".join(words(9_000_000 // _SCALE))}"'])]


def long_list() -> list[str]:
    return [*_TRAIN, write("a.csv", ["id,items", f'1,"{words(5_000_000 // _SCALE)}"'])]


def _wide() -> str:
    width = 20_000 // _SCALE
    header = ",".join(["item", *(f"c{number}" for number in range(width))])
    rows = enumerate(RNG.choice(["yes", "no", ""], (100, width)).tolist())
    return write("a.csv", [header, *(",".join([str(n), *cells]) for n, cells in rows)])


def wide_text() -> list[str]:
    return [*_TRAIN, _wide(), "--column", "item", "--group-by", "c7"]


def wide_edges() -> list[str]:
    return [*_TRAIN, _wide(), "--edges"]


def wide_attributes() -> list[str]:
    return [*_TRAIN, sessions(100, 5), "--attributes", _wide()]


def deep_recall() -> list[str]:
    file = sessions(20_000 // _SCALE, 30_000 // _SCALE)
    subprocess.run(
        [*RAYVEC, *_TRAIN, file, "--config", "sessions"], check=True, capture_output=True
    )
    return ["eval", "run", file, "--topn", "10000"]


def star() -> list[str]:
    edges = write("a.txt", [f"hub n{leaf}" for leaf in range(20_000 // _SCALE)])
    return [*_TRAIN, edges, "--edges", "--explore-q", "100000", "--walks", "2"]


def deep_nesting() -> list[str]:
    rows = [f'{{"id": {n}, "a": {"[" * 900}1{"]" * 900}}}' for n in range(100)]
    return [*_TRAIN, write("a.jsonl", rows), "--column", "a"]


def yaml_aliases() -> list[str]:
    lines = [f"k{n}: &k{n} [{','.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 9)]
    config = write("a.yaml", ["k0: &k0 [a,a,a,a,a,a,a,a,a]", *lines, "dim: *k8"])
    return [*_TRAIN, sessions(10, 10), "--config", config]


def long_line() -> list[str]:
    with open("a.csv", "w") as file:
        file.writelines(["id,text\n1,", *["ab cd " * 10**5] * (2000 // _SCALE)])
    return [*_TRAIN, "a.csv"]


def packed_rows() -> list[str]:
    cells = pa.DictionaryArray.from_arrays([0] * (10_000 // _SCALE), ["a b " * 42_500])
    pq.write_table(pa.table({"text": cells}), "a.parquet", compression="zstd", store_schema=False)
    return [*_TRAIN, "a.parquet"]


def packed_page() -> list[str]:
    cells = pa.array(["a b " * (425_000_000 // _SCALE**2)], pa.large_string())
    pq.write_table(pa.table({"text": cells}), "a.parquet", compression="brotli")
    return [*_TRAIN, "a.parquet"]


def huge_window() -> list[str]:
    return [*_TRAIN, sessions(10, 10), "--window", str(2**31 - 1)]


CASES: list[Callable[[], list[str]]] = [
    *(bracketed_prose, sparse_attributes, long_cell, long_list, wide_text, wide_edges),
    *(wide_attributes, deep_recall, star, deep_nesting, yaml_aliases, long_line, packed_rows),
    *(packed_page, huge_window),
]


def _cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_CAP, _CAP))


def main() -> None:
    parser, cases = arguments(__doc__), {case.__name__: case for case in CASES}
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    given = parser.parse_args()
    for name in given.cases:
        (folder := fresh(given.work / "odd")).mkdir(parents=True)
        with contextlib.chdir(folder):
            command = cases[name]()
            size = sum(file.stat().st_size for file in Path().iterdir() if file.is_file())
            done = measure([*RAYVEC, *command], statuses=(0, 2), preexec_fn=_cap_memory)
        said = done.output.splitlines()[-1][-100:] if done.status else ""
        show(
            case=name, bytes=size, status=done.status, seconds=done.seconds, mb=done.peak, said=said
        )
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
