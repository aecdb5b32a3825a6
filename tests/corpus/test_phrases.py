import json
import tempfile
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import counts_of, lines_of, prepare, train_inline
from rayvec import RayvecError


def joined(lines, passes, threshold, discount):
    """The paper's method, in plain loops. A token is the tuple of its words."""
    lines = [[(word,) for word in line] for line in lines]
    for step in range(passes):
        words = Counter(word for line in lines for word in line)
        pairs = Counter(pair for line in lines for pair in pairwise(line))
        total = sum(words.values())
        good = {
            (a, b)
            for (a, b), n in pairs.items()
            if (n - discount) / (words[a] * words[b]) * total > threshold / 2**step
        }
        for line in lines:
            at = 0
            while at < len(line) - 1:
                if (line[at], line[at + 1]) in good:
                    line[at : at + 2] = [line[at] + line[at + 1]]
                at += 1
    return [["_".join(token) for token in line] for line in lines]


@given(
    st.lists(st.lists(st.sampled_from("aaabbcdef"), min_size=1, max_size=12), max_size=12),
    st.integers(1, 3),
    st.sampled_from([0.5, 1.1, 2.3]),
    st.integers(0, 2),
    st.integers(1, 3),
)
def test_phrases_match_a_plain_reference(lines, passes, threshold, discount, min_count):
    lines = [*lines, *[["x"], ["y"]] * 3]
    expected = joined(lines, passes, threshold, discount)
    counts = Counter(token for line in expected for token in line)
    with tempfile.TemporaryDirectory() as folder:
        corpus = prepare(
            lines,
            folder,
            phrases=passes,
            phrase_threshold=threshold,
            phrase_min_count=discount,
            min_count=min_count,
        )
        assert lines_of(corpus) == [
            [t for t in line if counts[t] >= min_count] for line in expected
        ]
        assert counts_of(corpus) == {token: n for token, n in counts.items() if n >= min_count}
    account = corpus.account
    assert account.tokens_joined == sum(map(len, lines)) - counts.total()
    assert account.tokens_dropped_rare == sum(n for n in counts.values() if n < min_count)


def city_lines():
    rng = np.random.default_rng(0)
    filler = [[f"w{n}" for n in rng.integers(30, size=10)] for _ in range(400)]
    lines = [[*line, "new", "york", "city"] for line in filler[:20]]
    lines += [["new_york", "city", *line] for line in filler[20:24]]
    return [*lines, *filler[24:], *[["ends"], ["starts"]] * 20]


def test_the_table_is_readable_and_applies_to_new_text_as_in_training(tmp_path):
    options = {"phrases": 2, "phrase_threshold": 20, "lowercase": True}
    vectors = train_inline(city_lines(), tmp_path / "run", **options)
    table = [json.loads(line) for line in (tmp_path / "run/phrases.jsonl").read_text().splitlines()]
    assert [(row["left"], row["right"], row["pass"]) for row in table] == [
        ("new", "york", 1),
        ("york", "city", 1),
        ("new__york", "city", 2),
    ]
    counts = dict(zip(vectors.tokens, vectors.counts.tolist(), strict=True))
    assert (counts["new_york_city"], counts["new_york"], counts["city"]) == (20, 4, 4)
    assert vectors.tokenize("Unseen New York City new_york city new york") == [
        *["unseen", "new_york_city", "new_york", "city", "new__york"]
    ]
    trained = lines_of(prepare(city_lines(), tmp_path / "corpus", **options))
    assert [vectors.tokenize(line) for line in city_lines()] == trained


def test_ids_have_no_phrases(tmp_path):
    with pytest.raises(RayvecError, match="Drop --phrases"):
        prepare([[1, 2]], tmp_path, phrases=1)
