"""The GPU backends' one command. It needs torch, Triton, Numba and pyarrow, and no Ray:

    PYTHONPATH=pipeline:workers python benchmarks/gpu.py --corpus corpus.txt --dim 128

It checks the kernels against the autograd reference, trains all four modes on each backend, writes
the vectors to WORK, and prints words/s; with --data, scores too. Without a GPU, pass --device cpu.
Then the backend `stale` stands in for Triton: the torch arithmetic in the Triton kernel's lanes on
an H100, all of which read before any writes.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

from common import MODES, arguments, corpus_of, scores, show, standard
from in_process import prepared, train_here
from rayvec.options.sections import ClusterOptions
from rayvec_workers.kernels import Backend
from rayvec_workers.kernels.gpu import torch_engine


def check(backend: Backend) -> None:
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    from reference import awkward_cases

    # On a GPU, Triton multiplies in TF32, which has ten bits.
    tolerance = 2e-2 if backend == Backend("triton", "cuda") else 1e-3
    for mode in MODES:
        for case in awkward_cases(*mode.split("-")).values():
            kernel = case.kernel(backend)
            kernel.in_flight, kernel.engine = 1, dataclasses.replace(kernel.engine, span=10**6)
            case.attach(kernel)
            whole = [table.rows.new_ones(len(table.slots)) for table in kernel.tables]
            with mock.patch.object(kernel.damping, "factors", return_value=whole):
                case.check(case.trained(kernel), case.expected(on_device=True), tolerance)
    show(backend=backend.name, device=backend.device, agrees_with_autograd=True)


def engine_of(name: str) -> object:
    if name != "stale":
        return torch_engine.TORCH
    import torch

    from rayvec_workers.kernels.gpu.triton_engine import engine_for

    waves = engine_for(torch.device("cpu"))
    return dataclasses.replace(waves, train=torch_engine.train_wave, most_in_flight=None)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--backends", nargs="+", choices=["numba", "torch", "triton", "stale"])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    for name, default in {
        "dim": 100,
        "epochs": 1,
        "trainers": 1,
        "threads": os.cpu_count(),
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    names = given.backends or ["triton" if given.device == "cuda" else "stale", "torch", "numba"]
    backends = {
        name: Backend(name.replace("stale", "torch"), "cpu" if name == "numba" else given.device)
        for name in names
    }
    text = corpus_of(given)
    for backend in set(backends.values()) - {Backend()}:
        check(backend)
    with tempfile.TemporaryDirectory(dir=given.work) as folder:
        corpus = prepared(text, Path(folder))
        for mode, (name, backend) in itertools.product(given.modes, backends.items()):
            settings = standard(mode, dim=given.dim, epochs=given.epochs)
            cluster = {"trainers": given.trainers, "threads": given.threads}
            cluster |= {"backend": backend.name, "device": backend.device}
            output = given.work / f"{mode}-{name}-{given.trainers}.bin"
            with (
                mock.patch.object(torch_engine, "TORCH", engine_of(name)),
                mock.patch.object(ClusterOptions, "uses_gpus", name != "numba"),  # a GPU's rounds
            ):
                if backend.device != "cpu":  # compiles, and warms the allocator
                    train_here(corpus, settings | {"epochs": 1}, output, **cluster)
                state = train_here(corpus, settings, output, **cluster)
            # Here the stream runs between the rounds; on Ray it runs beside them.
            seconds = state.train_seconds - state.seconds.waiting_for_input
            speed = round(corpus.account.tokens_read * given.epochs / seconds)
            row = {
                "mode": mode,
                "backend": name,
                "device": backend.device,
                "trainers": given.trainers,
            }
            show(
                given.work / "gpu.jsonl",
                **row,
                words_per_second=speed,
                **scores(output, given.data),
            )


if __name__ == "__main__":
    main()
