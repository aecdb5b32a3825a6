"""Tries an installed rayvec from outside the checkout. `make smoke` runs it in other environments.

It runs the README's lines, two trainers on a private Ray and on a cluster, and a job.
With --lowest, it only prints the lowest versions that pyproject.toml allows, as pip's constraints.
"""

import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import loopback  # noqa: F401

ROOT = Path(__file__).resolve().parent.parent
TWO = "train corpus.txt --trainers 2 --threads 1 --dim 16 --sample 0"


def run(*command):
    print("$", *command, flush=True)
    subprocess.run(command, check=True, timeout=600)


def readme_block(language, text):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (block,) = (block for block in blocks if text in block)
    return block


def main():
    rng, topics = random.Random(0), [["king", "queen", "man", "woman"], ["cat", "dog", "hen", "ox"]]
    text = "".join(" ".join(rng.choices(rng.choice(topics), k=12)) + "\n" for _ in range(20_000))
    Path("corpus").mkdir()
    for name in ("corpus.txt", "corpus/a.txt"):
        Path(name).write_text(text)
    run("python", "-c", f"import rayvec; assert not rayvec.__file__.startswith('{ROOT}/pipeline')")
    run("sh", "-ec", readme_block("sh", "rayvec train corpus.txt"))
    run("python", "-c", readme_block("python", "rayvec.train"))
    run("rayvec", *TWO.split(), "--output", "private")
    for line in (
        "export run a.safetensors --whole --precision int8",
        "export run a.parquet --precision float16",
        "embed a.parquet corpus.txt --output b.parquet",
        "recommend a.safetensors --histories corpus.txt --output c.parquet --address local",
    ):
        run("rayvec", *line.split())

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = f"rayvec {TWO} --output cluster --shard-labels market=on-demand --shards 2; "
    script += f"rayvec submit -- {TWO} --output job"
    run("python", ROOT / "deploy/local_cluster.py", f"--port={port}", "--", "sh", "-ec", script)

    assert json.loads(Path("run/report.json").read_text())["runtime"] == "process"
    for name in ("private", "cluster", "job"):
        report = json.loads(Path(name, "report.json").read_text())
        assert (report["runtime"], report["trainers"], report["failures"]) == ("ray", 2, 0)
        query = ["rayvec", "neighbors", name, "king", "--topn=3", "--json"]
        found = {row["token"] for row in json.loads(subprocess.check_output(query))["king"]}
        assert found == {"queen", "man", "woman"}, found
    print("The smoke test passed.")


if __name__ == "__main__":
    if sys.argv[1:] == ["--lowest"]:
        for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
            print("==".join(re.match(r"([\w-]+).*?>=([\d.]+)", line).groups()))
    else:
        os.environ.pop("RAY_ADDRESS", None)
        os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            main()
