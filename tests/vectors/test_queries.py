import json
import resource
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayvec
from helpers import command, topic_lines, train_inline, vectors_of
from rayvec import RayvecError
from rayvec.cli.main import main
from rayvec.model import rows as model_rows
from rayvec.model import search
from rayvec.model.formats.parquet import write_parquet


@pytest.fixture(params=["whole", "in pieces"])
def model(request, run, tmp_path, monkeypatch):
    whole = rayvec.load(run)
    if request.param == "in pieces":
        for module, name, value in [
            (model_rows, "ALWAYS_CACHED_BYTES", 0),
            (search, "ROWS_AT_ONCE", 23),
            (search, "SCORES_AT_ONCE", 50),
        ]:
            monkeypatch.setattr(module, name, value)
    return vectors_of(tmp_path / "a.parquet", whole.tokens, whole.to_numpy()), whole.to_gensim()


@pytest.mark.parametrize(
    "query",
    [
        {"positive": "t0w0"},
        {"positive": ["t0w0", "t1w3"], "topn": 1},
        {"positive": ["t0w0", "t1w3"], "negative": ["t0w1"], "topn": 500},
        {"positive": "t0w0", "restrict_vocab": 70},
    ],
)
def test_neighbours_agree_with_gensim(model, query):
    ours, theirs = (dict(vectors.most_similar(**query)) for vectors in model)
    assert ours == pytest.approx(theirs, abs=1e-5)
    assert list(ours.values()) == sorted(ours.values(), reverse=True)


def test_lookups_sums_and_batches(model):
    ours, theirs = model
    assert (ours[["t3w1", "t0w9", "t3w1"]] == theirs[["t3w1", "t0w9", "t3w1"]]).all()
    assert ours.similarity("t0w0", "t5w1") == pytest.approx(
        theirs.similarity("t0w0", "t5w1"), abs=1e-6
    )
    assert ours.most_similar(ours["t2w2"], topn=1)[0][0] == "t2w2"
    assert ours.analogy("t0w0", "t0w1", "t1w0") == ours.most_similar(["t0w1", "t1w0"], "t0w0")
    batch = ours.most_similar_batch(["t0w0", ["t1w0", "t2w0"]], topn=3)
    assert dict(batch[1]) == pytest.approx(
        dict(ours.most_similar(["t1w0", "t2w0"], topn=3)), abs=1e-6
    )
    assert ours.most_similar_batch([]) == []
    for _ in range(20):  # past the point where an index is built
        assert (
            "t0w0" in ours and "nothing" not in ours and None not in ours and "\ud800" not in ours
        )


def test_an_unknown_token_gets_close_spellings(tmp_path):
    vectors = vectors_of(tmp_path / "a.parquet", ["king", "new_york", "zero"], np.eye(3))
    for wrong, right in {"kng": "king", "KING": "king", "New York": "new_york"}.items():
        with pytest.raises(KeyError, match=f"Did you mean '{right}'") as error:
            vectors[wrong]
        assert isinstance(error.value, RayvecError)
    with pytest.raises(KeyError):
        vectors[0]


def test_an_integer_is_never_a_row_number(tmp_path, capsys):
    vectors = vectors_of(tmp_path / "a.parquet", [2, 2**62 + 1, -7], [[1, 0], [1, 0.1], [0, 0]])
    assert vectors[2].tolist() == vectors[np.int32(2)].tolist() == [1, 0]
    assert all(token not in vectors for token in (0, 1, 2.0, True, 2**64, "02"))
    assert vectors.most_similar(2) == [(2**62 + 1, pytest.approx(0.995, abs=1e-3)), (-7, 0)]
    assert vectors.to_gensim()["2"].tolist() == [1, 0]
    assert main(["neighbors", str(tmp_path / "a.parquet"), "2", "-7", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["2"][0]["token"] == 2**62 + 1


def test_all_neighbours(run, tmp_path):
    assert (
        main(["neighbors", str(run), "--all", "--topn=3", "--output", str(tmp_path / "a.parquet")])
        == 0
    )
    vectors, rows = rayvec.load(run), pq.read_table(tmp_path / "a.parquet").to_pylist()
    assert [row["token"] for row in rows] == vectors.tokens
    for row in rows:
        expected = dict(vectors.most_similar(row["token"], topn=3))
        assert dict(zip(row["neighbors"], row["cosines"], strict=True)) == pytest.approx(
            expected, abs=1e-5
        )


def test_tokens_stay_text_in_the_terminal(tmp_path, capsys):
    vectors_of(tmp_path / "a.parquet", ["a", "[bold]", "\x1b[2J\n"], np.eye(3) + 1)
    assert main(["neighbors", str(tmp_path / "a.parquet"), "a"]) == 0
    assert main(["analogy", str(tmp_path / "a.parquet"), "a", "a", "\x1b[3J"]) == 2
    out, err = capsys.readouterr()
    assert out == "a\n   0.833  [bold]\n   0.833  \\x1b[2J\\n\n" and "\x1b" not in err


def test_neighbours_of_a_model_twice_the_memory_cap(tmp_path):
    cap, dim, rows = 2**29, 1024, 2**18
    block = np.random.default_rng(0).normal(size=(2**12, dim)).astype(np.float32)
    blocks = (
        np.roll(block, n % 63, axis=1) for n in range(rows // len(block))
    )  # the last is the first
    with open(tmp_path / "a.parquet", "wb") as file:
        write_parquet(file, pa.table({"token": range(rows)}), dim, blocks)
    assert (tmp_path / "a.parquet").stat().st_size >= 2 * cap
    done = command(
        "neighbors",
        tmp_path / "a.parquet",
        5,
        "--topn=1",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
    )
    (tmp_path / "a.parquet").unlink()
    assert done.stdout.split() == ["5", "1.000", str(rows - len(block) + 5)], done.stderr


def test_all_neighbours_are_limited_and_written_in_batches(tmp_path, monkeypatch, capsys):
    values = np.random.default_rng(0).normal(size=(4000, 2))
    for name, count in {"large": 4000, "tiny": 50}.items():
        vectors = vectors_of(tmp_path / f"{name}.parquet", np.arange(count), values[:count])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rayvec.vectors.answer_tables.PAIRS_AT_ONCE", 1000)
    everything = ["--all", "--topn", "1000000000", "--output", "n.parquet"]
    assert main(["neighbors", "large.parquet", *everything]) == 2
    assert "10,000 or fewer" in capsys.readouterr().err and not (tmp_path / "n.parquet").exists()
    assert main(["neighbors", "tiny.parquet", *everything]) == 0
    file = pq.ParquetFile("n.parquet")
    expected = [[near for near, _ in row] for row in vectors.most_similar_batch(range(50), topn=49)]
    assert file.num_row_groups == 3 and file.read()["neighbors"].to_pylist() == expected


@pytest.mark.parametrize("subwords", [None, "3-6"])
def test_a_query_is_spelled_as_the_corpus_was(subwords, tmp_path):
    lines = [[*line, "Café"] for line in topic_lines(500)]
    vectors = train_inline(lines, tmp_path, lowercase=True, subwords=subwords)
    assert vectors.most_similar("T1W0") == vectors.most_similar("t1w0") and "T1W0" in vectors
    assert vectors.recommend_batch([["T1W0"]]) == vectors.recommend_batch([["t1w0"]])
    assert (vectors["CAFE\u0301"] == vectors["café"]).all()
    if subwords:
        assert vectors["T1W0X"].any() and (vectors["T1W0X"] == vectors["t1w0x"]).all()


FORKING = """
import os, sys, numpy as np, rayvec
from rayvec.model import rows as model_rows
model_rows.SCRATCH_MEMORY_BYTES = model_rows.ALWAYS_CACHED_BYTES = 0  # as if the file were large
model_rows.room_for_rows = lambda: 0
vectors = rayvec.load(sys.argv[1])
trained = rayvec.train([["a", "b"]] * 9, address="none", quiet=True, dim=2, loss="hs")
rows = np.random.default_rng(0).integers(3000, size=(4, 100, 200))
for own in rows:
    if not os.fork():
        sys.exit(any((vectors[some][:, 0] != some).any() for some in own))
assert [os.wait()[1] for _ in rows] == [0] * 4
assert trained.recommend("a")
"""


def test_forked_readers_get_the_right_rows_and_leave_a_temporary_run_alone(tmp_path):
    rows = np.arange(3000)[:, None] * np.ones(600)
    vectors_of(tmp_path / "a.parquet", list(map(str, range(3000))), rows).export(tmp_path / "a.bin")
    script = [sys.executable, "-c", FORKING, tmp_path / "a.bin"]
    done = subprocess.run(script, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
