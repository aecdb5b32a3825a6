"""Large vocabularies: the time outside training, planned and measured memory, and 2 GiB of text.

`growth` trains on each number of --ids. Every id occurs once, among as many tokens from a Zipf
distribution. `long_tokens` trains on more than 2 GiB of distinct tokens, and uses the result.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from common import ON_RAY, RAYVEC, arguments, flags, fresh, measure, run_parts, show, sized

ROLES = ("driver", "trainer", "shard")
_LINE, _BYTES_AT_ONCE = 50, 2**26
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


def spelled(ids: np.ndarray, length: int) -> np.ndarray:
    """Each id as a row of `length` hexadecimal digits that look random. The first 8 are unique."""
    words = np.empty((len(ids), -(-length // 8)), np.uint32)
    words[:] = ids.astype(np.uint32)[:, None] + np.arange(words.shape[1], dtype=np.uint32) * 2**30
    words += np.arange(words.shape[1], dtype=np.uint32)
    for factor in (0x7FEB352D, 0x846CA68B):  # each step is a bijection
        words = (words ^ words >> 16) * np.uint32(factor)
    data = words.view(np.uint8)
    return _HEX[np.stack([data >> 4, data & 15], axis=2).reshape(len(ids), -1)[:, :length]]


def corpus_of_ids(work: Path, ids: int, length: int, repeats: float = 1) -> Path:
    """Each id once, and `repeats` times as many tokens from a Zipf distribution."""
    if (path := work / f"ids-{ids}-{length}-{repeats}.txt").exists():
        return path
    rng, step = np.random.default_rng(0), _BYTES_AT_ONCE // (2 * length * _LINE) * _LINE
    with (partial := path.with_suffix(".partial")).open("wb") as file:
        for start in range(0, ids, step):
            once = np.arange(start, min(ids, start + step))
            frequent = (ids ** rng.random(int(repeats * len(once)))).astype(np.int64) - 1
            text = np.full((len(once) + len(frequent), length + 1), ord(" "), np.uint8)
            text[:, :-1] = spelled(rng.permutation(np.concatenate([once, frequent])), length)
            text[_LINE - 1 :: _LINE, -1] = ord("\n")
            file.write(text.data)
    return partial.rename(path)


def command_naming_its_actors() -> None:
    """The `rayvec` command, which also prints each actor's role and process id."""
    from rayvec.cli.main import main
    from rayvec.runtime import connection

    opened = connection._Connection.open

    def open_and_watch(self: Any, *given: Any) -> None:
        from rayvec.runtime.on_ray import OnRay  # not before the command has chosen its allocator

        start = OnRay.start

        def start_and_tell(self: Any, make: Any, *rest: Any, **options: Any) -> Any:
            actor, role = start(self, make, *rest, **options), make.__name__.lower()
            actor.scheduled.future().add_done_callback(
                lambda pid: print(f"\nrole {role} {pid.result()}\n", end="", flush=True)
            )
            return actor

        OnRay.start = start_and_tell
        opened(self, *given)

    connection._Connection.open = open_and_watch
    sys.exit(main())


def options_of(given: argparse.Namespace) -> list[str]:
    return flags(dim=given.dim, min_count=1, epochs=1, trainers=2, shards=2, address="local")


def train_on(path: Path, run: Path, options: list[str]) -> tuple[float, dict[str, list[int]]]:
    """Shows one run. Returns its seconds outside training, and each role's peaks in MB."""
    script = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import vocabulary; "
    command = [sys.executable, "-c", script + "vocabulary.command_naming_its_actors()"]
    measured = measure([*command, "train", path, "--output", fresh(run), *options])
    report, peaks = json.loads((run / "report.json").read_text()), dict(measured.peaks or {})
    used: dict[str, list[int]] = {role: [] for role in ROLES}
    used["driver"].append(round(peaks.pop(next(iter(peaks)))))
    for role, pid in re.findall(r"^role (\w+) (\d+)$", measured.output, re.MULTILINE):
        used[role].append(round(peaks.pop(int(pid), 0)))
    outside = report["total_seconds"] - report["train_seconds"]
    show(
        ids=report["vocabulary_size"],
        outside_seconds=outside,
        train_seconds=report["train_seconds"],
        **{f"{role}_mb": used[role] for role in ROLES},
        largest_other_process_mb=round(max(peaks.values())),
    )
    return outside, used


def compare_with_plan(given: argparse.Namespace, path: Path, used: dict[str, list[int]]) -> None:
    """`plan` knows a prepared corpus's vocabulary, and estimates that of files from a sample."""
    prepared, options = fresh(given.work / "vocabulary-corpus"), options_of(given)
    measure(
        [*RAYVEC, "prepare", path, "--output", prepared, "--min-count=1", f"--address={ON_RAY}"]
    )
    exact, sampled = (
        json.loads(measure([*RAYVEC, "plan", source, "--json", *options]).output)
        for source in (prepared, path)
    )
    fresh(prepared)
    for role in ROLES:
        planned = exact[f"{role}_memory_bytes"] / 1e6
        show(
            role=role,
            measured_mb=used[role],
            planned_mb=round(planned),
            planned_over_measured=planned / max(used[role]),
            planned_from_a_sample_mb=round(sampled[f"{role}_memory_bytes"] / 1e6),
        )
    show(ids=exact["vocabulary_size"], ids_from_a_sample=sampled["vocabulary_size"])


def growth(given: argparse.Namespace) -> None:
    seconds, run = [], given.work / "vocabulary"
    warm_up = corpus_of_ids(given.work, 1000, given.length)  # or the first run would compile
    measure([*RAYVEC, "train", warm_up, "--output", fresh(run), *options_of(given)])
    for ids in given.ids:
        path = corpus_of_ids(given.work, ids, given.length)
        outside, used = train_on(path, run, options_of(given))
        seconds.append(outside)
        fresh(run)
        compare_with_plan(given, path, used)
    show(ids_ratio=given.ids[-1] / given.ids[0], outside_seconds_ratio=seconds[-1] / seconds[0])


def long_tokens(given: argparse.Namespace) -> None:
    ids, length, run = sized(2**31 // 1000 + 50_000, 500), 1000, given.work / "vocabulary"
    train_on(corpus_of_ids(given.work, ids, length, 0.05), run, options_of(given))
    use_long_tokens(given, run, ids, length)
    fresh(run)


def use_long_tokens(given: argparse.Namespace, run: Path, ids: int, length: int) -> None:
    import rayvec

    began, vectors = time.perf_counter(), rayvec.load(run)
    load_seconds = time.perf_counter() - began
    some = [row.tobytes().decode() for row in spelled(np.arange(0, ids, ids // 100), length)]
    values = vectors[some]
    assert len(vectors) == ids and len(vectors.most_similar(some[-1])) == 10
    for name in ("long.parquet", "long.safetensors", "long.bin"):
        vectors.export(path := given.work / name)
        assert np.array_equal(rayvec.load(path)[some], values)
        path.unlink()
        show(exported_and_read_back=name)
    show(text_gib=ids * length / 2**30, load_seconds=load_seconds)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument(
        "--ids", nargs="+", type=int, default=sized([3_000_000, 30_000_000], [3000])
    )
    parser.add_argument("--length", type=int, default=12, help="of an id, from 8; a UUID has 36")
    parser.add_argument("--dim", type=int, default=16)
    run_parts(parser, growth, long_tokens)


if __name__ == "__main__":
    main()
