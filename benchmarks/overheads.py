"""What stands between the kernels and the clock: threads, short lines, and peaks."""

from __future__ import annotations

import time
from pathlib import Path

import numpy as np
from numba import njit, types

from common import MODES, ON_RAY, arguments, corpus_of, show, sized, standard, train
from rayvec_workers.kernels.cpu.simd import VECTOR_FLOATS, Address, Code, Variable, generated
from rayvec_workers.records import RING_POSITIONS

_CHAINS = 12


@generated(types.int64, Address)
def _multiply_adds(code: Code, steps: object, cell: Address) -> None:
    factor = cell.load()
    chains = [Variable(factor + float(n)) for n in range(_CHAINS)]
    with code.loop(steps):
        for chain in chains:
            chain.set(factor.times_plus(factor, chain.get()))
    for chain in chains:
        cell.store(cell.load() + chain.get())


@njit
def _spin(steps: int, cell: np.ndarray) -> None:
    _multiply_adds(steps, cell.ctypes.data)


def peak_multiply_adds() -> float:
    """Of one core, a second."""
    times, steps = [], sized(10**8, 10**5)
    for _ in range(4):
        began = time.perf_counter()
        _spin(steps, np.zeros(VECTOR_FLOATS, np.float32))
        times.append(time.perf_counter() - began)
    return steps * _CHAINS * VECTOR_FLOATS / min(times)


def peak_bandwidth() -> float:
    """Bytes a second that one core can read, change and write back, in order, in main memory."""
    values, times = np.ones(sized(10**8, 10**5), np.float32), []
    for _ in range(4):
        began = time.perf_counter()
        values += 1
        times.append(time.perf_counter() - began)
    return values.nbytes / min(times)


def kernels(corpus: Path, work: Path) -> None:
    """Useful work only: the textbook's three multiply-adds a dimension for each pair and output
    row, and each position's new rows (one input, and its outputs) read and written once."""
    from in_process import prepared, train_here
    from rayvec_workers.method.huffman import code_lengths, huffman_tree
    from rayvec_workers.method.sampling import keep_probability

    peak, bandwidth, encoded = (
        peak_multiply_adds(),
        peak_bandwidth(),
        prepared(corpus, work / "encoded"),
    )
    show(peak_multiply_adds_per_second=f"{peak:.3g}", peak_bytes_per_second=f"{bandwidth:.3g}")
    kept = encoded.counts * keep_probability(encoded.counts, 1e-4, "word2vec")
    path = np.average(code_lengths(huffman_tree(encoded.counts)), weights=kept)
    for mode, dim in [*((mode, 100) for mode in MODES), ("skipgram-ns", 300)]:
        state = train_here(
            encoded, standard(mode, dim=dim, epochs=1), work / "kernel.bin", trainers=1, threads=1
        )
        outputs, seconds, (epoch,) = (
            6 if mode.endswith("ns") else path,
            state.seconds.compute,
            state.epochs,
        )
        new_rows = 1 + (1 + 5 / RING_POSITIONS if mode == "skipgram-ns" else outputs)
        show(
            mode=mode,
            dim=dim,
            ns_per_token=round(1e9 * seconds / epoch.tokens_trained),
            of_multiply_add_peak=3 * dim * outputs * epoch.pairs / seconds / peak,
            of_bandwidth=4 * dim * new_rows * epoch.tokens_trained / seconds / bandwidth,
        )


def scaling(corpus: Path, work: Path) -> None:
    settings, words = standard("skipgram-ns"), corpus.read_text().split()
    (short := work / "short.txt").write_text(
        "".join(" ".join(words[at : at + 4]) + "\n" for at in range(0, len(words), 4))
    )
    del words
    for name, source, trainers, threads in [
        ("one thread", corpus, 1, 1),
        ("two threads", corpus, 1, 2),
        ("two trainers", corpus, 2, 1),
        ("lines of four tokens", short, 1, 2),
    ]:
        where = {"trainers": trainers, "address": ON_RAY if trainers > 1 else "none"}
        _, report = train(source, work / "scaling", **settings, **where, threads=threads)
        shares = {key: value / report["train_seconds"] for key, value in report["seconds"].items()}
        show(case=name, words_per_second=round(report["words_per_second"]), **shares)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=["kernels", "scaling"],
        default=["kernels", "scaling"],
    )
    given = parser.parse_args()
    corpus = corpus_of(given)
    for part in given.parts:
        {"kernels": kernels, "scaling": scaling}[part](corpus, given.work)


if __name__ == "__main__":
    main()
