import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayvec
from helpers import click_sessions, topic_lines, train_inline, vectors_of, write_lines
from rayvec import RayvecError
from rayvec.cli.main import main


def words_of(path):
    lines = [line for line in path.read_text().splitlines() if not line.startswith((":", "#"))]
    return [line.split() for line in lines]


@pytest.mark.parametrize("name", ["questions-words.txt", "questions-phrases.txt"])
def test_analogies_agree_with_gensim(data, name, tmp_path):
    """Vectors in which the analogies half hold, with words missing and words in two cases."""
    rng, path, rows = np.random.default_rng(0), data / "eval" / name, {}
    offset = rng.normal(size=20)
    for a, b in (pair for line in words_of(path) for pair in (line[:2], line[2:])):
        rows.setdefault(a.lower(), rng.normal(size=20))
        rows.setdefault(b.lower(), rows[a.lower()] + offset + rng.normal(size=20))
    rows |= {word.upper(): row + rng.normal(size=20) / 9 for word, row in list(rows.items())[::9]}
    tokens = rng.permutation(list(rows)).tolist()
    ours, limit = (
        vectors_of(tmp_path / "a.parquet", tokens, [rows[t] for t in tokens]),
        len(rows) * 9 // 10,
    )
    accuracy, sections = ours.to_gensim().evaluate_word_analogies(str(path), restrict_vocab=limit)
    score = ours.evaluate(path, limit)
    assert 0.1 < accuracy < 0.9 and score["metrics"]["accuracy"] == pytest.approx(
        accuracy, abs=1e-3
    )
    covered = {section["name"]: section["covered"] for section in score["sections"]}
    assert all(covered[s["section"]] == len(s["correct"] + s["incorrect"]) for s in sections[:-1])
    assert score["covered"] < score["questions"] == len(words_of(path))
    if "words" in name:
        assert covered["semantic"] + covered["syntactic"] == score["covered"]


@pytest.mark.parametrize("name", ["wordsim353.tsv", "simlex999.txt", "EN-MEN-TR-3k.txt"])
def test_similarities_agree_with_gensim(data, name, tmp_path):
    path = data / "eval" / name
    tokens = sorted({word.lower() for line in words_of(path) for word in line[:2]})[20:]
    ours = vectors_of(
        tmp_path / "a.parquet", tokens, np.random.default_rng(0).normal(size=(len(tokens), 5))
    )
    pearson, spearman, unknown = ours.to_gensim().evaluate_word_pairs(str(path), delimiter=None)
    score = ours.evaluate(path)
    assert score["metrics"] == pytest.approx(
        {"spearman": spearman[0], "pearson": pearson[0]}, abs=1e-4
    )
    assert 100 * (1 - score["covered"] / score["questions"]) == pytest.approx(unknown)


@pytest.mark.parametrize(
    "text",
    [
        "t0w0 t0w1 9\nt0w0 t1w0 1.5\nt2w0 t2w3 8\nt2w0 zzz 2",
        "# by someone\r\nT0W0\tt0w1\t9\r\nt0w0\tt1w0\t1.5\r\n\r\nt2w0\tt2w3\t8\r\nt2w0\tz z\t2\r\n",
        '\ufeffWord 1,Word 2,Human (mean)\n"t0w0",t0w1,9\nt0w0, t1w0, '
        '1.5\nt2w0,t2w3,8\nt2w0,"z,z",2\n,,\n',
        "Ratings\nw1;w2;score\nt0w0;t0w1;9\nt0w0;t1w0;1,5\nt2w0;t2w3;8\nt2w0;zzz;2",
        "w1\tw2\tPOS\tSim\tconc\nt0w0\tt0w1\tA\t9\t1\nt0w0\tt1w0\tA\t1.5\t2\nt2w0\tt2w3\tN\t8\t3\nt2w0\tz\tV\t2\t4",
        ",w1,w2,sim\n0,t0w0,t0w1,9\n1,t0w0,t1w0,1.5\n2,t2w0,t2w3,8\n3,t2w0,z,2",
    ],
)
def test_similarity_files_as_published(run, text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    vectors = rayvec.load(run)
    cosines = [
        vectors.similarity(*pair) for pair in [("t0w0", "t0w1"), ("t0w0", "t1w0"), ("t2w0", "t2w3")]
    ]
    score = vectors.evaluate(tmp_path / "a.csv")
    assert (score["kind"], score["covered"], score["questions"]) == ("similarity", 3, 4)
    assert score["metrics"]["pearson"] == pytest.approx(
        np.corrcoef(cosines, [9, 1.5, 8])[0, 1], abs=1e-6
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a b 1\nc d 2\ne f\ng h 3", "Line 3 .* not two words and a rating"),
        *(
            (
                f"{head}a,b,{rating}\nc,d,2\ne,f,3\ng,h,4",
                f"Line {line} .* not two words and a rating",
            )
            for head, line in [("", 1), ("w1,w2,score\n", 2)]
            for rating in ("", "NaN", "-inf", "n/a", "#DIV/0!", "about 1.5")
        ),
        ("score,w1,w2\n1,a,b\n2,c,d", "read as sessions"),
        (": s\na b c d\r\na b c d\r\na b c\n", "Line 4 .* not an analogy"),
        ("# nothing\n", "holds no questions"),
        ("a\nb b\n", "no session of two different items"),
    ],
)
def test_bad_files_are_named(run, text, message, tmp_path):
    (path := tmp_path / ("a.csv" if "," in text else "a.txt")).write_bytes(text.encode())
    with pytest.raises(RayvecError, match=message):
        rayvec.load(run).evaluate(path)


def test_no_coverage_is_no_score(run, tmp_path, capsys):
    (tmp_path / "a").write_text(": s\na b c d\n")
    (tmp_path / "b").write_text("a b 1\n")
    assert main(["eval", str(run), str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "a: accuracy n/a (coverage 0.0%: 0 of 1)",
        "b: spearman n/a, pearson n/a (coverage 0.0%: 0 of 1)",
    ]


@pytest.mark.parametrize("form", ["text", "lists", "events"])
def test_next_item_scores_match_brute_force(run, form, tmp_path, capsys):
    vectors, sessions = rayvec.load(run), [*topic_lines(300, seed=5), ["t0w0", "unknown"]]
    values = vectors.to_numpy() / np.linalg.norm(vectors.to_numpy(), axis=1, keepdims=True)
    places = []
    for *earlier, last in sessions[:-1]:
        if others := [token for token in earlier if token != last]:
            order = [
                vectors.tokens[at]
                for at in np.argsort(-values @ values[vectors.tokens.index(others[-1])])
            ]
            places.append([token for token in order if token != others[-1]].index(last) + 1)
    places = np.array(places)

    path, options = tmp_path / "held", []
    if form == "text":
        path.write_text("\n".join(map(" ".join, sessions)))
    elif form == "lists":
        pq.write_table(pa.table({"items": sessions}), path)
    else:
        path, options = tmp_path / "held.csv", ["--group-by=user", "--order-by=time"]
        rows = [
            f"u{n},{item},{at}" for n, items in enumerate(sessions) for at, item in enumerate(items)
        ]
        path.write_text("\n".join(["user,item,time", *rows[::-1]]))
    assert main(["eval", str(run), str(path), "--json", *options]) == 0
    (score,) = json.loads(capsys.readouterr().out)
    assert (score["covered"], score["questions"]) == (len(places), len(places) + 1)
    expected = {
        "hit_rate_at_1": np.mean(places == 1),
        "hit_rate_at_10": np.mean(places <= 10),
        "mrr": np.mean(1 / places),
    }
    assert score["metrics"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "kind"),
    [
        ("item{}".format, {"config": "sessions"}, "sessions"),
        ("item{}".format, {}, "sessions"),
        (
            lambda n: "abcdefghijkl"[n // 10] + "abcdefghij"[n % 10],
            {"config": "sessions"},
            "sessions",
        ),
        (lambda n: "abcdefghijkl"[n // 10] + "abcdefghij"[n % 10], {}, None),
    ],
)
def test_sessions_of_four_items_are_no_analogies(name, options, kind, tmp_path):
    lines = [[name(item - 1000) for item in line[:4]] for line in click_sessions(900) if line[3:]]
    file = write_lines(tmp_path / "held-out.txt", lines)
    options = {"eval": file, "address": "none", "quiet": True, "dim": 4, "epochs": 1, **options}
    if kind is None:
        with pytest.raises(RayvecError, match="may be an analogy or a session"):
            rayvec.train(lines, **options)
        return
    vectors = rayvec.train(lines, **options)
    assert vectors.report["epochs"][0]["eval"][0]["kind"] == vectors.evaluate(file)["kind"] == kind


@pytest.mark.parametrize(
    ("text", "kind"),
    [("17 18 0.5\n18 19 0.25", "similarity"), ("a17 b18 22752\nb18 a17 21730", "sessions")],
)
def test_a_rating_is_told_from_an_id(run, text, kind, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    assert rayvec.load(run).evaluate(tmp_path / "a.txt")["kind"] == kind


def test_analogies_without_a_section_are_known_by_their_pairs(tmp_path):
    vectors = train_inline(topic_lines(300), tmp_path / "run", window="all")
    analogies = [(f"t{a}w0", f"t{a}w1", f"t{b}w0", f"t{b}w1") for a in range(4) for b in range(4)]
    chains = [[f"t0w{first + n}" for n in range(4)] for first in range(9)] * 3
    for lines, kind in ((analogies, "analogy"), (chains, "sessions")):
        assert vectors.evaluate(write_lines(tmp_path / kind, lines))["kind"] == kind
