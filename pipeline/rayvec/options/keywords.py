"""Options as Python's keywords: messages that speak of them, and other tools' names for them."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections.abc import Iterator

from rayvec.options.groups import SWITCHES, all_fields
from rayvec.options.sections import flag
from rayvec_workers.errors import RayvecError, warning_with

# gensim's keywords, of today and of version 3.
GENSIM = {
    "sentences": "Pass the sentences as the first argument.",
    "corpus_file": "Pass the file as the first argument.",
    "vector_size": "Use --dim.",
    "size": "Use --dim.",
    "workers": "Use --threads.",
    "sg": "Use --architecture skipgram (the default) or --architecture cbow.",
    "hs": "Use --loss hs, or --loss ns (the default).",
    "alpha": "Use --lr.",
    "min_alpha": "Use --min-lr.",
    "iter": "Use --epochs.",
    "max_final_vocab": "Use --max-vocab.",
    "max_vocab_size": "Use --max-vocab; counting needs no bound.",
    "trim_rule": "Use --min-count and --max-vocab.",
    "shrink_windows": "Use --fixed-window for its opposite.",
    **dict.fromkeys(["min_n", "max_n", "minn", "maxn"], "Use --subwords, as in 3-6."),
    "bucket": "Use --buckets.",
    "callbacks": "In Python, use on_epoch.",
    "compute_loss": "Leave it out: the report always has the loss.",
    "cbow_mean": "Leave it out: CBOW always takes the mean.",
    "sorted_vocab": "Leave it out: tokens are always in the order of their counts.",
    **dict.fromkeys(["batch_words", "hashfxn", "null_word"], "Leave it out: there is no need."),
}

_OF_METHODS = (
    "config",
    "vectors",
    "escape",
    "kind",
    "restrict_vocab",
    "topn",
    "format",
    "allow",
    "deny",
    "train",
    "weighting",
    "whole",
    "precision",
)
_NAMES = {flag(name): name for name in (*(field.name for field in all_fields()), *_OF_METHODS)}
_WORDS = (  # the values that messages suggest
    "local|none|cpu|cuda|ns|hs|skipgram|cbow|numba|torch|triton|input|replace|words|sessions|"
    "baskets|graph|links|model2vec|float16|float32|int8|sif|mean|adjacency|fasttext|analogy|similarity|text|parquet|jsonl|csv|tsv-unquoted|tsv|latin-1|cp1252|utf-16-le"
)
_NAMING = r"--(?:weight|attribute-key|group-by|column|edge-columns)"
_PARTS = re.compile(
    r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`)"""  # users' text, and commands
    rf"|(?P<before>[Pp]ass |as in )(?P<naming>{_NAMING}) (?!with |and )"
    r"""(?P<names>(?:'[^']*'|"'")+|[^\s'"\\]*[^\s'"\\.,;)])"""  # as `shlex.quote` writes them
    r"|(?P<verb>[Pp]ass )?(?<![^\s(])(?P<flag>--[a-z]+(?:-[a-z]+)*)(?![\w/-])"
    rf"(?: (?P<number>\d+)(?![\w-]|[.,]\d)| (?P<word>{_WORDS})(?![\w-]))?"
)


def as_keywords(message: str) -> str:
    """Respells a message's flags: --min-count 2 becomes min_count=2."""

    def respelled(match: re.Match[str]) -> str:
        if match["naming"]:
            (names,) = shlex.split(match["names"])
            written = names if names.isdecimal() else json.dumps(names, ensure_ascii=False)
            return f"{match['before']}{_NAMES[match['naming']]}={written}"
        if match["flag"] in ("--no-edges", "--no-bipartite"):
            return f"{match['verb'] or ''}{match['flag'].removeprefix('--no-')}=False"
        if (name := _NAMES.get(match["flag"])) is None:
            return match[0]
        value = match["number"] or (match["word"] and f'"{match["word"]}"')
        if match["verb"] and name in (*SWITCHES, "escape", "whole"):
            return f"{match['verb']}{name}=True{match[0].partition(match['flag'])[2]}"
        return f"{match['verb'] or ''}{f'{name}={value}' if value else f'`{name}`'}"

    return _PARTS.sub(respelled, message)


@contextlib.contextmanager
def speaking_of_keywords() -> Iterator[None]:
    """Has errors and warnings name keywords meanwhile. It also serves as a decorator."""
    try:
        with warning_with(reword=as_keywords):
            yield
    except RayvecError as error:
        error.args = (as_keywords(str(error)),)
        cause = error.__cause__ or error.__context__
        if (
            cause and not str(cause).replace("\n", "").isprintable()
        ):  # a traceback would show it raw
            raise error from None
        raise
