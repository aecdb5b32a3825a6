"""Every benchmark runs, at a toy size, on made-up data in the layout of the real."""

import bz2
import gzip
import json
import subprocess
import sys

import numpy as np
import pytest

from helpers import ROOT, click_sessions, topic_lines
from hosts import NO_HOSTS, unused_hosts

# What other benchmarks import or start; `steps.py` is run by `scaling.py`.
PARTS_OF_OTHERS = {"hosts", "common", "in_process", "steps", "gensim_peer"}
QUICK = [
    "gpu --device cpu --backends numba --modes cbow-ns",
    "gpu_host --parts several",
    "graphs --parts config",
    "neighbors",
    "odd_inputs --cases yaml_aliases",
    "outages --seconds 0",
    "overheads --parts kernels",
    "paper",
    "peers --cases defaults --fasttext",
    "refresh --recipes decay",
    "scaling --parts round_cost projection --stored-costs",
    "sessions --sets beauty --parts config --trainers 1",
    "serving --parts histories",
    "starting --parts second_call",
    "sweep",
    "tables",
    "trainers --modes cbow-ns --trainers 2 --plot a.png",
    "using",
]
# The other parts, but for `graphs --parts peer`, whose PecanPy cannot be installed beside rayvec.
SLOW = [
    "cluster --parts real_actors large_model",
    "features --parts attributes subwords trainers --architectures cbow",
    "gpu --device cpu --backends torch stale --modes cbow-ns",
    "gpu_host --parts lone",
    "graphs --parts curve large links",
    "many_actors",
    "messages",
    "odd_inputs",
    "outages --words 0",
    "overheads --parts scaling",
    "peers --cases skipgram-ns --fasttext skipgram-ns --plot a.png",
    "preparing --parts sessions beside_gensim ten_times",
    "revision HEAD --modes cbow-ns --repeats 1",  # the other commit compiles from cold
    "scaling --parts projection",
    "scaling --parts two_nodes slow_node",
    "sessions --sets beauty --parts defaults tune",
    "sessions --sets beauty --parts repeats whole_taste",
    "serving --set beauty --parts filters embed exports alignment",
    "spot --parts notice joining checkpoints",
    "starting --parts ptb sizes",
    "vocabulary --parts long_tokens growth",
]


def test_every_benchmark_is_listed():
    scripts = {file.stem for file in ROOT.glob("benchmarks/*.py")}
    assert {line.split()[0] for line in QUICK + SLOW} == scripts - PARTS_OF_OTHERS


@pytest.fixture(scope="module")
def toy_data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    text = [*topic_lines(3000, words=100), *[["the", "king"]] * 9]
    words, clicks = [f"t{n % 8}w{n // 8}" for n in range(40)], click_sessions(3000)
    analogies = [[":", "all"], *(words[n : n + 4] for n in range(30))]
    pairs = [(words[n], words[n + 1], n + 0.5) for n in range(30)]
    files = {
        **dict.fromkeys(["wiki17m.txt.bz2", "languages/cs_novels.txt.bz2"], text),
        "ptb/ptb.train.txt.gz": text,
        **dict.fromkeys([f"eval/questions-{it}.txt" for it in ("words", "phrases")], analogies),
        "languages/cs_analogies.txt": analogies,
        **dict.fromkeys(["eval/EN-MEN-TR-3k.txt", "eval/EN-RW-STANFORD.txt"], pairs),
        "eval/wordsim353.tsv": pairs,
        **dict.fromkeys([f"sessions/{it}.train.txt.gz" for it in ("beauty", "diginetica")], clicks),
        "sessions/beauty.test.txt.gz": click_sessions(300, seed=1),
        "sessions/beauty.attributes.jsonl.gz": [
            [json.dumps({"item": item, "brand": item // 10})] for item in range(1000, 1120)
        ],
        "graphs/blogcatalog.edges.txt.gz": [(n % 60, rng.integers(60)) for n in range(300)],
        "graphs/blogcatalog.labels.txt": [(node, node % 2) for node in range(60)],
    }
    for name, lines in files.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        opening = {".gz": gzip.open, ".bz2": bz2.open}.get(path.suffix, open)
        with opening(path, "wt") as file:
            file.writelines(" ".join(map(str, line)) + "\n" for line in lines)
    return folder


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "line", [*QUICK, *(pytest.param(it, marks=pytest.mark.slow) for it in SLOW)]
)
def test_it_runs_and_prints_its_figures(line, toy_data, tmp_path):
    name, *arguments = line.split()
    if (name == "spot" or "two_nodes" in arguments) and not unused_hosts():
        pytest.skip(NO_HOSTS)
    arguments += ["--toy", "--data", toy_data, "--work", tmp_path]
    done = subprocess.run(
        [sys.executable, ROOT / f"benchmarks/{name}.py", *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert any(json.loads(row) for row in done.stdout.splitlines() if row.startswith("{"))
