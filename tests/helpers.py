"""What several test modules share."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayvec.corpus.prepare import Preparer
from rayvec.input.attributes.table import AttributeTable
from rayvec.input.reader import PART_BYTES
from rayvec.input.sources import source_of
from rayvec.jobs.train import run_training
from rayvec.options.given import Given
from rayvec.options.resolving import resolve
from rayvec.options.sections import InputOptions
from rayvec.runtime.inline import Inline
from rayvec.store.pieces import Pieces
from rayvec.vectors.model import load
from rayvec_workers.storage.location import Location

MODES = [("skipgram", "ns"), ("skipgram", "hs"), ("cbow", "ns"), ("cbow", "hs")]
RAYVEC = [sys.executable, "-m", "rayvec"]
ROOT = Path(__file__).parent.parent
SMALL = {"dim": 16, "sample": 0, "epochs": 2, "threads": 1, "min_count": 1, "quiet": True}


def topic_lines(count=6000, seed=0, topics=8, words=25):
    """Each line keeps to one topic, so that a word's neighbours should too."""
    rng = np.random.default_rng(seed)
    chances = 1 / np.arange(2, words + 2)
    return [
        [
            f"t{topic}w{word}"
            for word in rng.choice(words, rng.integers(1, 20), p=chances / chances.sum())
        ]
        for topic in rng.integers(topics, size=count)
    ]


def click_sessions(count=3000, seed=0, items=120):
    """Each item is mostly followed by one of the next three."""
    rng = np.random.default_rng(seed)
    steps = (
        rng.choice([1, 2, 3, 37], rng.integers(2, 8), p=[0.5, 0.3, 0.15, 0.05])
        for _ in range(count)
    )
    return [((rng.zipf(1.3) + np.cumsum(it)) % items + 1000).tolist() for it in steps]


def user_item_edges(users, items, degree, groups=10):
    """Four in five of a user's items are of the user's group, which is its number's last digit."""
    rng = np.random.default_rng(0)
    sources = np.arange(users).repeat(degree)
    is_stray = rng.random(len(sources)) < 0.2
    group = np.where(is_stray, rng.integers(groups, size=len(sources)), sources % groups)
    targets = rng.integers(items // groups, size=len(sources)) * groups + group
    return [(f"u{user}", f"i{item}") for user, item in zip(sources, targets, strict=True)]


def write_lines(path, lines):
    path.write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
    return path


def purity(vectors):
    """The share of nearest neighbours that are of the word's own topic."""
    answers = vectors.most_similar_batch(vectors.tokens, topn=5)
    return np.mean(
        [
            near[:2] == token[:2]
            for token, row in zip(vectors, answers, strict=True)
            for near, _ in row
        ]
    )


def flags(**options):
    named = {"--" + name.replace("_", "-"): value for name, value in options.items()}
    return [
        name if value is True else f"{name}={value}"
        for name, value in named.items()
        if value is not False
    ]


def make_config(options, file=None):
    return resolve(Given.of("train", options, file))


def train_inline(source, output, runtime=None, **options):
    """The whole job, with its actors in this process."""
    given = Given.of("train", {**SMALL, **options, "output": output})
    opened = contextlib.closing if hasattr(runtime, "close") else contextlib.nullcontext
    run_training(source, given, lambda *_: opened(runtime or Inline()))
    return load(output)


class Interrupted(Inline):
    """Stops the driver dead at the nth commit."""

    def __init__(self, nth=4):
        super().__init__()
        self.left = nth

    def call(self, actor, method, *arguments, **options):
        self.left -= method == "commit"
        if not self.left:
            raise KeyboardInterrupt
        return super().call(actor, method, *arguments, **options)


def interrupted(source, folder, **options):
    with pytest.raises(KeyboardInterrupt):
        train_inline(source, folder, Interrupted(), trainers=2, checkpoint_seconds=0, **options)


def prepare(source, folder, part_bytes=PART_BYTES, runtime=None, **options):
    options = InputOptions(**{"min_count": 1, **options})
    preparer = Preparer(Location.of(folder), options, runtime or Inline(), part_bytes=part_bytes)
    return preparer.prepare(source_of(source))


def attributes_in(path, vocabulary=None, **options):
    """Each token's attributes, by the key that is given or that matches the vocabulary."""
    table = AttributeTable.read(make_config({"attributes": str(path), **options}))
    found = table.keyed(table.key_for(pa.array(vocabulary or [], pa.large_string())))
    names, (starts, rows) = found.names.to_pylist(), found.of_tokens
    return {
        token: [names[at] for at in rows[starts[number] : starts[number + 1]]]
        for number, token in enumerate(found.tokens.to_pylist())
    }


def lines_of(corpus):
    """A prepared corpus's lines of tokens, back in the input's order."""
    tokens, pieces = corpus.tokens().to_pylist(), {}
    for file in corpus.files:
        read = Pieces.read(corpus.folder / "encoded", file)
        assert not pieces.keys() & set(read.numbers.tolist())
        pieces.update(zip(read.numbers.tolist(), read.nested().to_pylist(), strict=True))
    return [[tokens[at] for at in line] for number in sorted(pieces) for line in pieces[number]]


def edges_of(source, folder, part_bytes=2**20, **options):
    """The edges, from directed walks of one step, and the account."""
    options = {"edges": True, "directed": True, "walk_length": 2, "walks": 60, **options}
    corpus = prepare(source, folder, part_bytes, **options)
    steps = {tuple(map(str, walk)) for walk in lines_of(corpus) if walk[1:]}
    return sorted(steps), corpus.account


def counts_of(corpus):
    return dict(zip(corpus.tokens().to_pylist(), corpus.counts.tolist(), strict=True))


def report_of(run):
    return json.loads(Path(run, "report.json").read_text())


def bytes_of(run):
    parts = sorted(Path(run).glob("*vectors/*.parquet"))
    assert parts
    return [path.read_bytes() for path in parts]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def command(*arguments, **settings):
    return subprocess.run(
        [*RAYVEC, *map(str, arguments)], capture_output=True, text=True, **settings
    )


def wait_for(condition, seconds=120, step=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(step)
    return value


def drain(cluster, node, seconds=None):
    """Gives a node of a cluster on loopback its notice."""
    reason = "--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test"
    reason += (f"--deadline-remaining-seconds={seconds}",) if seconds else ()
    where = f"--address={cluster.address}", f"--node-id={node.node_id}"
    subprocess.run(
        [Path(sys.executable).with_name("ray"), "drain-node", *where, *reason], check=True
    )


def vectors_of(path, tokens, values):
    """A model with these rows, by way of a Parquet file."""
    values = np.asarray(values, np.float32)
    column = pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])
    pq.write_table(pa.table({"token": tokens, "vector": column}), path, row_group_size=64)
    return load(path)
