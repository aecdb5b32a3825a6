"""The command on an S3 server on loopback: through an outage, and exporting to a slow one."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from common import RAYVEC, arguments, corpus_of, flags, show, sized
from rayvec.model.formats.parquet import write_parquet

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from stores import S3

# Where the outage begins: at the first such request.
MOMENTS = {
    "a checkpoint": ("PUT", "/checkpoint/00000000[3-9]"),
    "the stream": ("GET", "/encoded/"),
    "the final write": ("PUT", "/staged/output_vectors/"),
    "the move into place": ("PUT", r"^/bucket/[^/]*/vectors/"),
}
EXPORT = """
import re, sys
from rayvec.cli.main import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


def outages(s3: S3, corpus: Path, seconds: float) -> None:
    def train(name: str) -> tuple[list[bytes], str]:
        options = flags(trainers=2, threads=1, epochs=2, checkpoint_seconds=0, quiet=True)
        command = [*RAYVEC, "train", f"{s3.root}/corpus", f"--output={s3.root}/{name}", *options]
        done = subprocess.run(command, env=os.environ | s3.variables, capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode())
        keys = [key for key in s3.sizes() if key.startswith(f"{name}/") and ".parquet" in key]
        return [s3.get(key) for key in keys], done.stderr.decode()

    s3.put("corpus", corpus.read_bytes())
    calm, _ = train("calm")
    for number, (moment, start) in enumerate(MOMENTS.items()):
        s3.fail(*start, seconds)
        began = time.monotonic()
        result, warnings = train(f"run-{number}")
        show(
            outage_at=moment,
            struck=s3.has_failed(),
            seconds=time.monotonic() - began,
            same_bytes=bool(calm) and result == calm,
            warnings=warnings.splitlines(),
        )


def exports(s3: S3, work: Path, words: int, dim: int) -> None:
    model, rng = work / "large.parquet", np.random.default_rng(0)
    with model.open("wb") as file:
        rows = (rng.random((1000, dim), np.float32) for _ in range(words // 1000))
        write_parquet(file, pa.table({"token": [f"w{n}" for n in range(words)]}), dim, rows)
    s3.fault = lambda request: time.sleep(0.5 if request.method == "PUT" else 0)
    for name in ("a.bin", "a.parquet", "a.safetensors"):
        command = [sys.executable, "-c", EXPORT, "export", model, f"{s3.root}/{name}"]
        peak = int(subprocess.check_output(command, env=os.environ | s3.variables))
        show(export=name, mb=s3.sizes()[name] / 1e6, peak_resident_mb=peak * 1024 / 1e6)
        s3.bucket.objects.delete()
    model.unlink()


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument(
        "--seconds", type=float, default=sized(120, 1), help="of each outage; 0 skips them"
    )
    parser.add_argument(
        "--words", type=int, default=sized(200_000, 1000), help="to export; 0 skips that"
    )
    parser.add_argument("--dim", type=int, default=sized(1000, 8))
    given = parser.parse_args()
    corpus = corpus_of(given)
    with S3() as s3:
        if given.seconds:
            outages(s3, corpus, given.seconds)
        if given.words:
            exports(s3, given.work, given.words, given.dim)


if __name__ == "__main__":
    main()
