"""`rayvec demo`: trains on the English that every Python has, its documentation strings."""

from __future__ import annotations

import argparse
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import rayvec

_WORDS = ("file", "error", "integer", "returns", "server", "three", "larger", "quickly")
_MOST_BYTES = 400 * 2**20  # of source, however much is installed
_PROSE = re.compile(r'"""(.*?)"""|((?:^[ \t]*#[^\n]*\n){2,})', re.DOTALL | re.MULTILINE)
_ENGLISH = frozenset(["the", "a", "of", "to", "is", "and", "for", "that", "be", "this", "with"])


def _sources() -> Iterator[Path]:
    """Yields the standard library, then the packages that rayvec brings, then any others."""
    library, packages = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
    roots = [
        path for path in sorted(library.iterdir()) if path.name not in ("site-packages", "test")
    ]
    roots += [packages / name for name in ("numpy", "pandas", "ray", "pyarrow", "numba")]
    roots += sorted(packages.iterdir()) if packages.is_dir() else []
    for root in dict.fromkeys(roots):
        yield from [root] if root.suffix == ".py" else sorted(root.rglob("*.py"))


def paragraphs() -> Iterator[list[str]]:
    """Yields each distinct paragraph of documentation or comment that reads as English."""
    seen, read = set(), 0
    for path in _sources():
        try:
            source = path.read_text(errors="replace")
        except OSError:
            continue
        if (read := read + len(source)) > _MOST_BYTES:
            return
        for match in _PROSE.finditer(source):
            for paragraph in re.split(r"\n[ \t#]*\n", match[1] or match[2] or ""):
                words = re.findall(r"\b[a-z]+\b", paragraph.lower())
                key = hash(tuple(words))
                if key not in seen and ">>>" not in paragraph and len(words) >= 5:
                    seen.add(key)
                    if sum(word in _ENGLISH for word in words) >= len(words) / 10:
                        yield words


def run_demo(parsed: argparse.Namespace) -> None:
    print("Training on the documentation of this Python and its packages.", file=sys.stderr)
    vectors = rayvec.train(
        paragraphs(),
        parsed.output,
        address="local",
        architecture="cbow",
        window=3,
        epochs=15,
        sample=1e-3,
        min_count=10,
    )
    print(f"\n{len(vectors):,} words. Their nearest neighbours:\n")
    for word in (word for word in _WORDS if word in vectors):
        print(
            f"  {word:10}{', '.join(str(token) for token, _ in vectors.most_similar(word, topn=6))}"
        )
    print("\nNow your own text: rayvec train corpus.txt --output run")
