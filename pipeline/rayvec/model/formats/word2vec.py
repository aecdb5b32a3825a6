"""The word2vec formats: a header `count dim`, then each token and its vector, as text or binary."""

from __future__ import annotations

import codecs
import io
import itertools
import re
import urllib.parse
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.model.rows import ScratchRows, check_finite, check_tokens
from rayvec_workers.errors import RayvecError, shown, warn
from rayvec_workers.records import Array
from rayvec_workers.rows import blocks

_HEADER = re.compile(rb"\s*(\d{1,19})[ \t]+(\d{1,19})\s*")
_NUMBER = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_MAX_DIM, _MAX_LINE, _MAX_TOKEN, _BLOCK = 2**16, 2**21, 2**18, 2**22
_WRITTEN_AT_ONCE = 2**19  # bytes of vectors; as text and its copies they take ten times as much
# Readers split at whitespace, Unicode's too, and C stops at a zero.
_UNSAFE = r"[\x00-\x20\x7f\x{85}\pZ\x{feff}]"

Block = tuple[list[bytes], Array]


def writable_tokens(tokens: pa.Array, escape: bool) -> pa.Array:
    """Refuses or escapes the tokens that the format cannot hold. `unquote` undoes that."""
    tokens = tokens.cast(pa.large_string())
    if pc.min(pc.binary_length(tokens)).as_py() == 0:
        raise RayvecError("word2vec files cannot hold an empty token. Export to .parquet.")
    unsafe = pc.match_substring_regex(tokens, _UNSAFE + ("|%" if escape else ""))
    if not unsafe.true_count:
        return tokens
    found = tokens.filter(unsafe)
    if not escape:
        raise RayvecError(
            f"word2vec files cannot hold tokens with spaces or control characters, such as "
            f"{shown(found[0].as_py())} ({len(found):,} in all). Export to .parquet, "
            "or pass --escape to percent-encode them."
        )
    escaped = [
        "".join(urllib.parse.quote(c) if c in "% " or not c.isprintable() else c for c in token)
        for token in found.to_pylist()
    ]
    return pc.replace_with_mask(tokens, unsafe, pa.array(escaped, tokens.type))


def write_word2vec(
    file: BinaryIO, tokens: pa.Array, dim: int, values: Iterable[Array], binary: bool
) -> None:
    file.write(b"%d %d\n" % (len(tokens), dim))
    start = 0
    for block in (
        given[part] for given in values for part in blocks(len(given), dim, _WRITTEN_AT_ONCE)
    ):
        names = tokens.slice(start, len(block)).cast(pa.large_binary()).to_pylist()
        start += len(block)
        if binary:
            rows = [row.tobytes() for row in block.astype("<f4", copy=False)]
        else:  # the shortest decimals that read back as the same float32
            numbers = pa.array(block.reshape(-1)).cast(pa.string())
            lists = pa.ListArray.from_arrays(
                np.arange(len(block) + 1, dtype=np.int32) * dim, numbers
            )
            rows = pc.binary_join(lists, " ").cast(pa.binary()).to_pylist()
        file.write(b"".join(b"%b %b\n" % pair for pair in zip(names, rows, strict=True)))


def read_word2vec(stream: io.BufferedReader, label: str) -> tuple[pa.Array, ScratchRows]:
    """Reads the binary or the text format. Text may lack the header, as GloVe's does."""
    stream = _as_plain_text(stream)
    lines = (
        line.removeprefix(codecs.BOM_UTF8) for line in iter(lambda: stream.readline(_MAX_LINE), b"")
    )
    first_line, first = next(
        ((n, line) for n, line in enumerate(lines, 1) if line.strip()), (1, b"")
    )
    if header := _HEADER.fullmatch(first):
        claimed, dim = int(header[1]), int(header[2])
        if not 0 < dim <= _MAX_DIM:
            raise RayvecError(
                f"The header of {label} is wrong: it claims {dim:,} dimensions. Mend it."
            )
        head = stream.read(_MAX_LINE)
        if _is_text(head, dim):
            found = _text_blocks(_lines(head, stream), dim, first_line + 1, label)
        else:
            found = _binary_blocks(head, stream, dim, label)
    else:
        if not (dim := _last_numbers(first.split()[1:])):
            raise RayvecError(
                f"{label} is not a word2vec file: it starts with {shown(first, 40)}, which is "
                "neither a header `count dim` nor a token and its vector. Check the path."
            )
        claimed = None
        found = _text_blocks(_lines(first, stream), dim, first_line, label)

    rows, names = ScratchRows(dim), []  # memory follows what is read, not what the header claims
    for tokens, values in found:
        rows.append(check_finite(values, rows.count, label))
        names.append(pa.array(tokens, pa.large_binary()))
    if claimed not in (None, rows.count):
        raise RayvecError(
            f"The header of {label} claims {claimed:,} vectors, and the file holds {rows.count:,}. "
            "Copy it again if it is truncated, or mend the header."
        )
    raw = pa.chunked_array(names, pa.large_binary()).combine_chunks()
    return check_tokens(decoded(raw, label), label), rows


class _Recoded(io.RawIOBase):
    def __init__(self, text: io.TextIOWrapper) -> None:
        self.text = text

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.text.read(max(1, len(buffer) // 4)).encode(errors="surrogateescape")
        buffer[: len(data)] = data
        return len(data)


def _as_plain_text(stream: io.BufferedReader) -> io.BufferedReader:
    """Recodes a text file that an editor saved as UTF-16, or with CR for its line ends."""
    head = stream.peek(2**12)[: 2**12]
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.BufferedReader(_Recoded(io.TextIOWrapper(stream, "utf-16", "replace")), 2**16)
    if re.match(rb"\s*[^\r\n]+\r[^\n]", head):
        return io.BufferedReader(
            _Recoded(io.TextIOWrapper(stream, "utf-8", "surrogateescape")), 2**16
        )
    return stream


def _last_numbers(fields: list[bytes]) -> int:
    return len(list(itertools.takewhile(_NUMBER.fullmatch, reversed(fields))))


def _is_text(head: bytes, dim: int) -> bool:
    fields = head.lstrip(b"\r\n").partition(b"\n")[0].split()
    if not (numbers := _last_numbers(fields)):
        return False
    if numbers >= dim > 2:
        return True
    # A binary vector's first bytes may by chance be a digit and a line end.
    return _all_text(head)


def _all_text(head: bytes) -> bool:
    lines = [line.split() for line in head[: 2**16].splitlines()[:20]]
    return all(
        not fields or _NUMBER.fullmatch(fields[-1]) for fields in lines[: max(1, len(lines) - 1)]
    )


def _lines(head: bytes, stream: io.BufferedReader) -> Iterator[bytes]:
    if not head.endswith(b"\n"):
        head += stream.readline(_MAX_LINE)
    return itertools.chain(io.BytesIO(head), iter(lambda: stream.readline(_MAX_LINE), b""))


def _text_blocks(lines: Iterator[bytes], dim: int, first_line: int, label: str) -> Iterator[Block]:
    filled = ((number, line) for number, line in enumerate(lines, first_line) if not line.isspace())
    is_sure = False
    while some := list(itertools.islice(filled, max(1, 2**18 // dim))):
        pairs = [[*line.strip().split(None, 1), b""] for _, line in some]
        try:
            lists = pc.ascii_split_whitespace(pa.array([pair[1] for pair in pairs], pa.string()))
            if pc.not_equal(pc.list_value_length(lists), dim).true_count:
                raise ValueError
            tokens, is_sure = [pair[0] for pair in pairs], True
            values = lists.flatten().cast(pa.float64()).to_numpy()
        except (ValueError, pa.ArrowException):
            # Only if other lines bear the dimension out is a further number part of a token.
            is_sure = is_sure or any(_last_numbers(line.split()[1:]) == dim for _, line in some)
            parsed = [_parse_line(line, dim, number, label, is_sure) for number, line in some]
            tokens, values = [token for token, _ in parsed], np.array([row for _, row in parsed])
        with np.errstate(over="ignore"):
            yield tokens, values.astype(np.float32).reshape(-1, dim)


def _parse_line(
    line: bytes, dim: int, number: int, label: str, is_sure: bool
) -> tuple[bytes, list[float]]:
    """Parses a line slowly, to find its fault. A token may hold spaces, or be blank."""
    token, *fields = line.strip().rsplit(None, dim) or [b""]
    if len(fields) == dim - 1 and line[:1].isspace() and _NUMBER.fullmatch(token):
        token, fields = b"", [token, *fields]
    surplus = list(itertools.takewhile(_NUMBER.fullmatch, token.split()[:0:-1]))
    if is_sure and all(field.isdigit() for field in surplus):
        surplus = []
    bad = next((field for field in fields if not _NUMBER.fullmatch(field)), None)
    if len(fields) != dim or surplus or bad:
        problem = (
            f"{shown(bad, 20)} for a number" if bad else f"{len(fields) + len(surplus):,} numbers"
        )
        raise RayvecError(
            f"Line {number:,} of {label} has {problem}, and its header or first line calls for "
            f"{dim:,} numbers. Mend the line or the header, or copy the file again."
        )
    return token, list(map(float, fields))


def _binary_blocks(data: bytes, stream: io.BufferedReader, dim: int, label: str) -> Iterator[Block]:
    size, count = 4 * dim, 0
    while True:
        tokens, vectors, at = [], [], 0
        while 0 <= (space := data.find(b" ", at)) < len(data) - size:
            tokens.append(data[at:space].lstrip(b"\n"))  # word2vec.c ends a vector with a newline
            at = space + 1 + size
            vectors.append(data[space + 1 : at])
        broken = next((n for n, token in enumerate(tokens) if 0 in token or 10 in token), None)
        more = stream.read(_BLOCK)
        data = data[at:]
        if broken is not None or len(data) > _MAX_TOKEN + size or (not more and data.strip()):
            number = count + 1 + (len(tokens) if broken is None else broken)
            raise RayvecError(
                f"{label} breaks off at vector {number:,}: "
                f"it is truncated, or its header's {dim:,} dimensions are wrong. "
                "Copy it again, or mend the header."
            )
        yield tokens, np.frombuffer(b"".join(vectors), "<f4").reshape(-1, dim)
        count, data = count + len(tokens), data + more
        if not more:
            return


def decoded(raw: pa.Array, label: str) -> pa.Array:
    """Decodes tokens, which word2vec.c may have cut in the middle of a character."""
    try:
        return raw.cast(pa.large_string())
    except pa.ArrowInvalid:
        pass
    tokens = [token.decode(errors="replace") for token in raw.to_pylist()]
    broken = [
        at
        for at, token in enumerate(tokens)
        if "\ufffd" in token and token.encode() != raw[at].as_py()
    ]
    seen = set(tokens).difference(tokens[at] for at in broken)
    for at in broken:
        if tokens[at] in seen:
            tokens[at] = raw[at].as_py().decode(errors="backslashreplace")
        seen.add(tokens[at])
    warn(
        f"{label} has tokens that are not UTF-8 ({len(broken)}), such as "
        f"{shown(raw[broken[0]].as_py())}; their bad bytes were replaced."
    )
    return pa.array(tokens, pa.large_string())
