"""Tokenizers, items that are not words, sessions, and real text."""

import functools
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import counts_of, lines_of, prepare, train_inline
from rayvec import RayvecError
from rayvec.corpus import buckets
from rayvec.options.tokenizer_names import tokenizer_name


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('Hello, "World"! It\'s x_1.', 'hello , " world " ! it \' s x_1 .'),
        ("Größe—Ära «Привет», МИР", "größe — ära « привет » , мир"),
        ("नमस्ते, दुनिया। می\u200cخواهم؟", "नमस्ते , दुनिया । می\u200cخواهم ؟"),
    ],
)
def test_words_tokenizer_in_several_scripts(text, expected, tmp_path):
    corpus = prepare(pa.table({"t": [text]}), tmp_path, tokenizer="words", lowercase=True)
    assert lines_of(corpus) == [expected.split()]


def test_own_tokenizer_gets_whole_lines(tmp_path):
    (tmp_path / "a.txt").write_text("New York|is big\nbig|New York\n")
    corpus = prepare(tmp_path / "a.txt", tmp_path / "c", 4, tokenizer=lambda line: line.split("|"))
    assert lines_of(corpus) == [["New York", "is big"], ["big", "New York"]]


def test_list_items_stand_as_they_are_and_nulls_are_counted(tmp_path):
    odd = ["red shoes", " ", "\ufeffÉ", "a\nb"]
    corpus = prepare([odd, None, [], ["x", None, "", "x"]], tmp_path)
    assert lines_of(corpus) == [odd, ["x", "x"]]
    account = corpus.account
    assert (account.lines, account.null_rows, account.empty_lines, account.null_tokens) == (
        2,
        1,
        1,
        2,
    )


IDS = [[2**63 - 1, -(2**63), 2**53 + 1], [2**53 + 1, 0, 2**53]]


@pytest.mark.parametrize("form", ["memory", "parquet", "jsonl", "csv"])
def test_ids_stay_exact_int64(form, tmp_path):
    path = tmp_path / f"a.{form}"
    pq.write_table(pa.table({"ids": IDS}), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"ids": row}) for row in IDS))
    (tmp_path / "a.csv").write_text("ids\n" + "\n".join(f'"{row}"' for row in IDS))
    vectors = train_inline(IDS if form == "memory" else path, tmp_path / "run")
    assert vectors.tokens == [2**53 + 1, -(2**63), 0, 2**53, 2**63 - 1]
    assert pq.read_table(tmp_path / "run/vectors").schema.field("token").type == pa.int64()


def test_ids_and_text_together_become_text(tmp_path):
    pq.write_table(pa.table({"ids": [[1, 2, 2]]}), tmp_path / "a.parquet")
    (tmp_path / "b.txt").write_text("2 x")
    corpus = prepare([tmp_path / "a.parquet", tmp_path / "b.txt"], tmp_path / "c")
    assert counts_of(corpus) == {"2": 3, "1": 1, "x": 1}
    assert "taken as text" in corpus.account.warnings[0]


def test_shuffled_events_become_sessions_in_order(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    sessions = [rng.integers(50, size=rng.integers(1, 15)).tolist() for _ in range(400)]
    rows = [
        {"user": user, "time": 5 * at, "item": item}
        for user, items in enumerate(sessions)
        for at, item in enumerate(items)
    ]
    rows += [
        {"user": None, "time": 1, "item": 1},
        {"user": 1, "time": None, "item": 1},
        {"user": 1, "time": 1, "item": None},
    ]
    events = pa.Table.from_pylist(rows).take(rng.permutation(len(rows)))
    options = {"group_by": "user", "order_by": "time"}
    whole = prepare(events, tmp_path / "whole", **options)
    assert sorted(lines_of(whole)) == sorted(sessions)
    assert (whole.account.null_rows, whole.account.lines) == (3, 400)

    monkeypatch.setattr(buckets, "REDUCER_BYTES", 20_000)
    (tmp_path / "in").mkdir()
    pq.write_table(events[:1000], tmp_path / "in/a.parquet", row_group_size=100)
    (tmp_path / "in/b.jsonl").write_text("\n".join(map(json.dumps, events[1000:2000].to_pylist())))
    events[2000:].to_pandas(integer_object_nulls=True).to_csv(
        tmp_path / "in/c.csv", index=False, sep=";"
    )
    assert prepare(tmp_path / "in", tmp_path / "split", 3000, **options).digest == whole.digest


@pytest.mark.parametrize(
    "times",
    [
        ["10", "9", "100"],
        ["1.5", "-2", "1e3"],
        ["2024-01-10 09:00", "2024-01-09", "2024-02-01T00:00:01.5"],
        ["2024-01-01T12:00:00Z", "2024-01-01T13:00:00+02:00", "2024-01-01T11:00:00-02:00"],
    ],
)
def test_text_orders_as_numbers_or_times(times, tmp_path):
    (tmp_path / "a.csv").write_text(
        "s,t,i\n" + "".join(f"x,{t},{i}\n" for t, i in zip(times, ["007", "7", "c"], strict=True))
    )
    assert lines_of(prepare(tmp_path / "a.csv", tmp_path / "c", group_by="s", order_by="t")) == [
        ["7", "007", "c"]
    ]


def test_events_keep_the_inputs_order_without_order_by(tmp_path):
    events = pa.table({"s": list("abab"), "i": list("zyxw")})
    assert sorted(lines_of(prepare(events, tmp_path, group_by="s"))) == [["y", "w"], ["z", "x"]]


def test_a_tsv_that_quotes_nothing(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Well" he said\n2\t"no end\n')
    assert lines_of(prepare(tmp_path / "a.tsv", tmp_path / "c")) == [
        ['"Well"', "he", "said"],
        ['"no', "end"],
    ]


@pytest.mark.parametrize(("errors", "token"), [("replace", "caf\ufffd"), ("ignore", "caf")])
def test_decoding_errors_are_counted(errors, token, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"caf\xe9 x \xef\xbf\xbd caf\xe9\n")
    corpus = prepare(tmp_path / "a.txt", tmp_path / "c", 5, encoding_errors=errors)
    assert lines_of(corpus) == [[token, "x", "\ufffd", token]]
    assert corpus.account.decoding_errors == 2 and corpus.account.warnings


@pytest.mark.parametrize(
    "name",
    [
        "wiki-raw",
        "languages/de_ud.utf8.txt",
        "languages/ru_ud.utf8.txt",
        "languages/zh_ud_segmented.utf8.txt",
    ],
)
def test_real_text_trains_as_it_is(data, name, tmp_path, capsys):
    assert len(train_inline(data / name, tmp_path, min_count=5)) > 100
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("tokenizer", ["whitespace", "words"])
def test_unsegmented_chinese_gets_a_warning(data, tokenizer, tmp_path, capsys):
    train_inline(data / "languages/zh_ud_unsegmented.utf8.txt", tmp_path, tokenizer=tokenizer)
    assert "looks unsegmented" in capsys.readouterr().err


def test_a_latin_1_novel_needs_its_encoding(data, tmp_path):
    path = data / "languages/fr_bovary.latin1.txt"
    with pytest.raises(RayvecError, match=r"fr_bovary.*byte \d.*--encoding"):
        prepare(path, tmp_path)
    assert "était" in train_inline(
        path, tmp_path / "run", encoding="latin-1", tokenizer="words", min_count=5
    )


@pytest.mark.parametrize(
    ("name", "content", "options", "expected", "warned"),
    [
        ("a.tsv", 'i\tn\tt\n1\t"hm\ta b\n2\t5"\tc\n', {"column": "t"}, [["a", "b"], ["c"]], False),
        (
            "a.tsv",
            'i\tt\n1\t"a"\n2\tb\n',
            {"input_format": "tsv-unquoted"},
            [['"a"'], ["b"]],
            False,
        ),
        ("a.csv", 'i,t\n1,"[""a"", ""b""]"\n2,NULL\n', {}, [["a", "b"]], False),
        ("a.csv", "s,i\nx,a\nx,b\nNULL,c\n\\N,d\n", {"group_by": "s"}, [["a", "b"]], False),
        ("a.csv", "i,t,n\n1,a b,5\n2,c\n", {"column": "t"}, [["a", "b"], ["c"]], True),
        (
            "corpus.json",
            r'"a \ud83d \ud83d\ude00 \\ud83d"',
            {"encoding_errors": "ignore"},
            [["a", "😀", r"\ud83d"]],
            True,
        ),
    ],
)
def test_awkward_tables(name, content, options, expected, warned, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_text(content)
    corpus = prepare(tmp_path / "in", tmp_path / "corpus", **options)
    assert (lines_of(corpus), bool(corpus.account.warnings)) == (expected, warned)


def test_different_tokenizers_are_told_apart():
    def splitting(separator):
        return lambda line: line.split(separator)

    def tokenizers():
        patterns = [re.compile(pattern).findall for pattern in "ab"]
        partials = [functools.partial(str.split, sep=separator) for separator in "ab"]
        return [*patterns, *partials, splitting("a"), splitting("b"), str.split]

    names = list(map(tokenizer_name, tokenizers()))
    assert len(set(names)) == 7 and names == list(map(tokenizer_name, tokenizers()))
