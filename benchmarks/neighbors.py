"""`rayvec neighbors --all` as a whole command, against a bare blocked product of the same size."""

from __future__ import annotations

import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from common import RAYVEC, arguments, measure, show, sized


def product_seconds(queries: np.ndarray, values: np.ndarray, rows: int, columns: int) -> float:
    began, scores = time.perf_counter(), np.empty((rows, columns), np.float32)
    for first in range(0, len(values), columns):
        right = values[first : first + columns].T
        for low in range(0, len(queries), rows):
            left = queries[low : low + rows]
            np.matmul(left, right, out=scores[: len(left), : right.shape[1]])
    return time.perf_counter() - began


def best_product_seconds(queries: np.ndarray, values: np.ndarray) -> float:
    """The product gets the blocks that are fastest on a part of the rows."""
    shapes = [(256, 4096), (1024, 1024), (1024, 4096), (4096, 4096)]
    shape = min(shapes, key=lambda it: product_seconds(queries[: 2**14], values[: 2**15], *it))
    return product_seconds(queries, values, *shape)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tokens", type=int, default=sized(200_000, 500))
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    values = np.random.default_rng(0).normal(size=(given.tokens, 100)).astype(np.float32)
    model, output = given.work / "random.parquet", given.work / "neighbors.parquet"
    column = pa.FixedSizeListArray.from_arrays(values.reshape(-1), 100)
    pq.write_table(pa.table({"token": list(map(hex, range(len(values)))), "vector": column}), model)
    ours = measure([*RAYVEC, "neighbors", model, "--all", "--output", output]).seconds
    product = best_product_seconds(values, values)
    show(command_seconds=ours, product_seconds=product, ratio=ours / product)


if __name__ == "__main__":
    main()
