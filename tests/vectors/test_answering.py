"""`recommend --histories` and `embed`: a table of answers for a whole input, with its keys."""

import gzip
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rayvec
from helpers import click_sessions, command, topic_lines, train_inline, vectors_of, write_lines
from rayvec import RayvecError
from rayvec.cli.main import main
from rayvec.corpus.phrase_table import Phrase
from rayvec.jobs import keyed_input
from rayvec.model.new_text import Splitter
from rayvec.options.sections import InputOptions

SESSIONS = click_sessions(600)
EVENTS = pd.DataFrame(
    [(user, 60 * at, item) for user, it in enumerate(SESSIONS) for at, item in enumerate(it)],
    columns=["user", "time", "item"],
).sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def items(tmp_path_factory):
    folder = tmp_path_factory.mktemp("items")
    train_inline(EVENTS, folder, group_by="user", order_by="time", column="item", holdout=60)
    return folder


@pytest.fixture(autouse=True)
def small_portions(monkeypatch):
    monkeypatch.setattr(keyed_input, "ROWS_AT_ONCE", 70)
    monkeypatch.setattr(keyed_input, "LEAST_BYTES", 5000)


def answered(verb, run, input, *flags):
    output = input.parent / "answers.parquet"
    words = [f"--histories={input}"] if verb == "recommend" else [str(input)]
    assert main([verb, str(run), *words, f"--output={output}", *flags]) == 0
    assert not list(input.parent.glob(".*"))
    return pq.read_table(output)


def tokens_for(run, histories, **options):
    answers = rayvec.load(run).recommend_batch(histories, **options)
    return [[token for token, _ in row] for row in answers]


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet", "a.jsonl"])
def test_events_are_read_as_the_run_read_its_own(name, items, tmp_path):
    path = tmp_path / name
    if name == "a.jsonl":
        EVENTS.to_json(path, orient="records", lines=True)
    else:
        (EVENTS.to_csv if "csv" in name else EVENTS.to_parquet)(path, index=False)
    table = answered("recommend", items, path).sort_by("user")
    assert table.column_names == ["user", "recommendations", "scores"]
    assert table["user"].to_pylist() == list(range(len(SESSIONS)))
    assert table["recommendations"].to_pylist() == tokens_for(items, SESSIONS)
    vectors = answered("embed", items, path).sort_by("user")["vector"].to_pylist()
    np.testing.assert_allclose(vectors, rayvec.load(items).embed(SESSIONS), atol=1e-6)


def test_keys_keep_their_spelling_their_columns_and_their_sessions(items, tmp_path):
    rows = "shop,user,time,item\na,7,0,1001\na,007,0,1002\nb,7,0,1003\na,7,5000,1004\na,7,10,1005\n"
    (path := tmp_path / "a.csv").write_text(rows)
    flags = "--group-by=shop", "--group-by=user", "--column=item", "--order-by=time"
    table = answered("recommend", items, path, *flags, "--session-gap=1800", "--repeats")
    found = {tuple(row.values())[:3]: row["recommendations"] for row in table.to_pylist()}
    keys = [("a", "7", 1), ("a", "7", 2), ("a", "007", 1), ("b", "7", 1)]
    wanted = tokens_for(items, [[1001, 1005], [1004], [1002], [1003]], repeats=True)
    assert found == dict(zip(keys, wanted, strict=True))


@pytest.mark.parametrize(
    "keys",
    [
        pa.array([0, 1], pa.date32()),
        pa.array([0, 1500], pa.timestamp("ms")),
        pa.array([0, 10**15 + 1], pa.timestamp("ns", "Europe/Prague")),
        pa.array([False, True]),
        pa.array([0.5, 7.0]),
        pa.array(["a\0b", "a\0c"]),
    ],
    ids=lambda keys: str(keys.type),
)
def test_a_sessions_key_can_be_joined_to_its_input(keys, items, tmp_path):
    events = {"user": keys.take([0, 1, 0]), "time": [0, 1, 2], "item": [1001, 1002, 1003]}
    pq.write_table(pa.table(events), path := tmp_path / "a.parquet")
    table = answered("recommend", items, path).sort_by("user")
    assert table["user"].combine_chunks() == keys
    assert table["recommendations"].to_pylist() == tokens_for(items, [[1001, 1003], [1002]])


def test_events_are_not_taken_for_rows_under_keep(items, tmp_path, capsys):
    EVENTS.astype({"item": str}).to_parquet(path := tmp_path / "a.parquet")
    words = [f"--histories={path}", f"--output={tmp_path}/b.parquet", "--keep=user"]
    assert main(["recommend", str(items), *words]) == 2 and "Drop --keep" in capsys.readouterr().err
    assert len(answered("recommend", items, path, "--keep=user", "--column=item")) == len(EVENTS)


def test_keep_leaves_the_runs_column_as_it_is(tmp_path):
    texts = [" ".join(line) for line in topic_lines(400)]
    table = pd.DataFrame({"id": range(400), "text": texts[::-1], "body": texts})
    table.to_csv(path := tmp_path / "a.csv", index=False)
    vectors = train_inline(path, run := tmp_path / "run", column="body")
    found = answered("embed", run, path, "--keep=id", "--keep=body")["vector"].to_pylist()
    np.testing.assert_allclose(found, vectors.embed(texts), atol=1e-6)


def test_with_phrases_a_table_answers_as_python_does(tmp_path):
    path, options = write_lines(tmp_path / "a.txt", SESSIONS), {"phrase_threshold": 0.01}
    vectors = train_inline(path, run := tmp_path / "run", phrases=1, **options)
    assert any("_" in token for token in vectors)
    assert answered("recommend", run, path)["recommendations"].to_pylist() == tokens_for(
        run, SESSIONS
    )


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("ending", "last"), [("\n", "\n"), ("\r\n", "")])
def test_each_line_gets_its_number_and_an_answer(ending, last, packed, items, tmp_path, capsys):
    lines = [[], *SESSIONS[:300], [], [], ["new"], *SESSIONS[300:]]
    data = (ending.join(" ".join(map(str, line)) for line in lines) + last).encode()
    (path := tmp_path / "a.txt").write_bytes(gzip.compress(data) if packed else data)
    deny = write_lines(tmp_path / "deny", [[1001]])
    table = answered("recommend", items, path, "--topn=3", f"--deny={deny}")
    assert table["row"].to_pylist() == list(range(1, len(lines) + 1))
    assert table["recommendations"].to_pylist() == tokens_for(items, lines, topn=3, deny=[1001])
    assert "4 of 604 rows have no known token" in capsys.readouterr().err


def test_a_table_of_lists_keeps_its_ids(items, tmp_path):
    lists, ids = [SESSIONS[0], None, [], [1001, None]], pa.array([5, 3, None, 1], pa.int16())
    pq.write_table(pa.table({"id": ids, "seen": lists}), path := tmp_path / "a.parquet")
    table = answered("recommend", items, path, "--keep=id")
    assert table["id"].combine_chunks() == ids
    assert table["recommendations"].to_pylist() == tokens_for(items, lists)


@pytest.mark.parametrize("weighting", ["mean", "sif"])
@pytest.mark.parametrize("last_id", ["399", "0399"])
def test_documents_are_embedded_with_their_ids(weighting, last_id, run, tmp_path):
    texts, ids = [" ".join(line) for line in topic_lines(400)], [*map(str, range(399)), last_id]
    texts[7], texts[8] = "", f'"{texts[8]}",\n{texts[9]}'
    table = pd.DataFrame({"id": ids, "body": texts, "title": "a b"})
    table.to_csv(path := tmp_path / "a.csv", index=False)
    found = answered("embed", run, path, "--keep=id", "--keep=title", f"--weighting={weighting}")
    assert found.column_names == ["id", "title", "vector"]
    assert found["id"].to_pylist() == (list(range(400)) if last_id == "399" else ids)
    wanted = rayvec.load(run).embed(texts, weighting)
    np.testing.assert_allclose(found["vector"].to_pylist(), wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("embed RUN a.parquet --output a.parquet", "part of the input"),
        ("embed RUN a.parquet --output b.csv", "End"),
        ("embed RUN a.parquet --output b.parquet --keep key", "--keep one of"),
        ("embed RUN a.parquet --output b.parquet --keep vector", "Rename"),
        ("embed RUN a.parquet --output b.parquet --column vector", "knows no token"),
        ("embed RUN a.txt --output b.parquet --keep id", "has no columns"),
        ("embed RUN empty.txt --output b.parquet", "empty"),
        ("recommend RUN --histories a.txt", "--output"),
        ("recommend RUN t0w0 --column text", "for the input of --histories"),
        ("recommend RUN --histories a.parquet --group-by a --keep b --output b.parquet", "Drop"),
    ],
)
def test_mistakes_are_named_and_leave_no_file(words, message, run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.table({"text": ["t0w0"], "vector": ["x"]}), "a.parquet")
    write_lines(tmp_path / "a.txt", [["t0w0"]]), write_lines(tmp_path / "empty.txt", [])
    assert main(words.replace("RUN", str(run)).split()) == 2
    assert message in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 3


def test_standard_input_is_answered_too(run, tmp_path):
    done = command("embed", run, "-", "--output", tmp_path / "a.parquet", input="t0w0\n\nt0w1\n")
    assert done.returncode == 0, done.stderr
    assert pq.read_table(tmp_path / "a.parquet")["row"].to_pylist() == [1, 2, 3]


def test_on_ray_the_tables_are_the_same(items, on_ray, tmp_path):
    EVENTS.to_csv(path := tmp_path / "a.csv", index=False)
    allow = f"--allow={write_lines(tmp_path / 'allow', zip(range(1000, 1060)))}"
    for verb, flag in (("recommend", allow), ("embed", "--weighting=sif")):
        here = answered(verb, items, path, flag, "--address=none")
        there = answered(verb, items, path, flag, "--address=auto")
        assert there[0] == here[0]
        np.testing.assert_allclose(there[-1].to_pylist(), here[-1].to_pylist(), atol=1e-5)


def test_loading_and_querying_import_no_ray(items, tmp_path):
    lines = write_lines(tmp_path / "a.txt", SESSIONS[:9])
    script = f"""
import sys, rayvec
from rayvec.cli.main import main
vectors = rayvec.load({str(items)!r})
vectors.recommend([1001], deny=[1002]), vectors.most_similar(1001), vectors.embed(["1001"])
assert not main(["embed", {str(items)!r}, {str(lines)!r}, "--output={tmp_path}/a.parquet"])
assert not {{"ray", "torch", "numba"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_sif_weighs_a_token_by_its_share_of_the_corpus(run, tmp_path):
    vectors, words = rayvec.load(run), ["t0w0", "t0w24", "t0w0"]
    shares = vectors.counts[[vectors.tokens.index(word) for word in words]] / vectors.counts.sum()
    wanted = (vectors[words] * (1e-3 / (1e-3 + shares))[:, None]).mean(axis=0)
    for texts in (["t0w0 t0w24 new t0w0"], [words]):
        np.testing.assert_allclose(vectors.embed(texts, weighting="sif")[0], wanted, atol=1e-6)
    with pytest.raises(RayvecError, match="has no counts"):
        vectors_of(tmp_path / "a.parquet", ["a"], [[1]]).embed(["a"], weighting="sif")


PHRASES = [
    Phrase(f"{left}_{right}", left, right, step, 9, 9.0)
    for left, right, step in [("a", "a", 1), ("a", "b", 1), ("b", ",", 1), ("a_b", "a", 2)]
]
PIECES = [*"aabbA,_'7éΣİ語😀", *" \t\n\x1c\xa0\u200b\u200d\ufeff\u0301\0", " a ", " b ", "a_b"]


@given(st.lists(st.sampled_from(PIECES)).map("".join), st.booleans(), st.booleans(), st.booleans())
def test_one_short_text_is_split_as_a_batch_is(text, splits, lowercase, has_phrases):
    options = InputOptions(tokenizer="words" if splits else "whitespace", lowercase=lowercase)
    splitter = Splitter(options, PHRASES * has_phrases)
    whole = splitter.of_texts([text])
    assert splitter.of_short_text(text) == whole.dictionary.take(whole.ids).to_pylist()


def test_another_key_keeps_the_runs_order_of_events(items, tmp_path, capsys):
    EVENTS.assign(person=EVENTS["user"]).to_csv(path := tmp_path / "a.csv", index=False)
    table = answered("recommend", items, path, "--group-by=person", "--session-gap=999")
    assert table.sort_by("person")["recommendations"].to_pylist() == tokens_for(items, SESSIONS)
    assert "warning" not in capsys.readouterr().err


def test_parts_may_differ_in_the_type_of_their_ids(run, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    for name, ids in (("a", [2**60 + 1]), ("b", [3.0, None])):
        pq.write_table(
            pa.table({"id": ids, "text": ["t0w0"] * len(ids)}), folder / f"{name}.parquet"
        )
    assert answered("embed", run, folder, "--keep=id")["id"].to_pylist() == [
        f"{2**60 + 1}",
        "3",
        None,
    ]


def test_a_csvs_blank_lines_and_ids_are_not_passed_in_silence(run, tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("text\nt0w0\n\nt0w1\n")
    assert len(answered("embed", run, path)) == 2 and "1 blank line" in capsys.readouterr().err
    path.write_text("id,text\n1,t0w0\n,t0w1\n")
    assert answered("embed", run, path, "--keep=id")["id"].to_pylist() == [1, None]
