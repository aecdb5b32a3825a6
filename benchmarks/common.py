"""What the benchmarks share: the corpus, the scores, and measuring a command."""

from __future__ import annotations

import argparse
import bz2
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

RAYVEC = [sys.executable, "-m", "rayvec"]
MODES = ("skipgram-ns", "skipgram-hs", "cbow-ns", "cbow-hs")
STANDARD = {"dim": 100, "window": 5, "negative": 5, "sample": 1e-4, "min_count": 5, "epochs": 5}
SCORE_FILES = {
    "analogy": "questions-words.txt",
    "men": "EN-MEN-TR-3k.txt",
    "ws353": "wordsim353.tsv",
}


Value = TypeVar("Value")


def standard(mode: str, **changes: Any) -> dict[str, Any]:
    architecture, loss = mode.split("-")
    rate = 0.025 if architecture == "skipgram" else 0.05
    return {**STANDARD, "architecture": architecture, "loss": loss, "lr": rate, **changes}


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("RAYVEC_DATA"), help="default: RAYVEC_DATA"
    )
    parser.add_argument("--corpus", type=Path, help="default: wiki17m.txt.bz2 in --data")
    parser.add_argument(
        "--work", type=Path, default=Path(tempfile.gettempdir(), "rayvec-benchmarks")
    )
    parser.add_argument("--toy", action="store_true", help="only show that it runs, at a tiny size")
    return parser


def sized(full: Value, toy: Value) -> Value:
    return toy if "--toy" in sys.argv else full


# Where a run goes that is to be measured on Ray. A toy run spares itself Ray's start.
ON_RAY = sized("local", "none")


def run_parts(parser: argparse.ArgumentParser, *functions: Callable[..., None]) -> None:
    """Calls those of the functions that --parts names, each with the parsed arguments."""
    parts = {function.__name__: function for function in functions}
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for name in given.parts:
        parts[name](given)


def corpus_of(given: argparse.Namespace) -> Path:
    """Unpacked, so that no peer is timed on decompression."""
    if not (given.corpus or given.data):
        sys.exit("Pass --corpus or --data, or set RAYVEC_DATA.")
    given.work.mkdir(parents=True, exist_ok=True)
    path = given.corpus or given.data / "wiki17m.txt.bz2"
    if path.suffix != ".bz2":
        return path.absolute()
    plain = given.work / path.stem
    if not plain.exists():
        with (
            bz2.open(path) as packed,
            tempfile.NamedTemporaryFile(dir=given.work, delete=False) as file,
        ):
            shutil.copyfileobj(packed, file)
        os.replace(file.name, plain)
    return plain


def fresh(path: Path) -> Path:
    shutil.rmtree(path, ignore_errors=True)
    return path


def flags(**options: Any) -> list[str]:
    named = {"--" + name.replace("_", "-"): value for name, value in options.items()}
    return [name if value is True else f"{name}={value}" for name, value in named.items()]


def scores(model: Path, data: Path | None) -> dict[str, float]:
    """Analogies in percent among the 30,000 most frequent words, and Spearman correlations."""
    import rayvec

    if data is None:
        return {}
    vectors, found = rayvec.load(model), {}
    for name, file in SCORE_FILES.items():
        metrics = vectors.evaluate(data / "eval" / file, 30_000 if name == "analogy" else None)[
            "metrics"
        ]
        found[name] = (
            round(100 * metrics["accuracy"], 1)
            if name == "analogy"
            else round(metrics["spearman"], 3)
        )
    return found


def _rounded(value: Any) -> Any:
    """To three decimals, unless that would leave nothing."""
    return (round(value, 3) or value) if isinstance(value, float) else value


def show(log: Path | None = None, **row: Any) -> dict[str, Any]:
    """Prints a line of JSON, and appends it to `log`."""
    line = json.dumps({key: _rounded(value) for key, value in row.items()})
    print(line, flush=True)
    if log:
        with log.open("a") as file:
            print(line, file=file)
    return row


@dataclass
class Measured:
    """Memory is private (anonymous, resident) memory in MB, sampled twice a second."""

    seconds: float = 0.0
    output: str = ""
    status: int = 0
    peak: float = 0.0  # of all the processes together
    peaks: dict[int, float] | None = None  # of each, by process id; the command's own comes first


def busy_seconds() -> float:
    """Returns the CPU time of the whole machine so far."""
    import psutil

    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


def _private_mb(pid: int) -> float:
    with contextlib.suppress(OSError, IndexError):
        return (
            int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0])
            * 1024
            / 1e6
        )
    return 0.0


def measure(command: list[Any], statuses: tuple[int, ...] = (0,), **settings: Any) -> Measured:
    import psutil

    began, result, peaks = time.perf_counter(), Measured(), {}
    process = subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **settings,
    )
    ended = threading.Event()

    def sample() -> None:
        while not ended.wait(0.5):
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(process.pid).children(recursive=True)
                now = {pid: _private_mb(pid) for pid in (process.pid, *(p.pid for p in children))}
                peaks.update({pid: max(value, peaks.get(pid, 0)) for pid, value in now.items()})
                result.peak = max(result.peak, sum(now.values()))

    sampler = threading.Thread(target=sample)
    sampler.start()
    result.output = process.communicate()[0]
    result.seconds, result.peaks = time.perf_counter() - began, peaks
    ended.set()
    sampler.join()
    result.status = process.returncode
    if result.status not in statuses:
        sys.exit(f"{command} failed:\n{result.output[-3000:]}")
    return result


def train(corpus: Path, run: Path, **options: Any) -> tuple[Measured, dict[str, Any]]:
    """The whole command, and its report."""
    options = {"address": "none", **options}
    measured = measure([*RAYVEC, "train", corpus, "--output", fresh(run), *flags(**options)])
    return measured, json.loads((run / "report.json").read_text())
