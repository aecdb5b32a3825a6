"""From a file's bytes to chunks of valid UTF-8 that cut no token, whatever the size of a line."""

from __future__ import annotations

import codecs
import functools
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.options.sections import InputOptions
from rayvec.store.account import Account
from rayvec_workers.errors import RayvecError

MAX_TOKEN_BYTES = 2**16
MAX_ROW_BYTES = 2**27  # of a table's row, or an edge
_MAX_LINE_BYTES = 2**30  # of text, where a tokenizer needs whole lines

_SPACES = "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_LINE_END = rb"[\r\n](?<!\r\n)"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


class UndecodableError(RayvecError):
    """A file is in another encoding."""


class TooLongError(RayvecError):
    """A token or a line is past its limit."""


@dataclass(frozen=True)
class Cut:
    """Where text may be cut: just before a match, of which one must come within `reach` bytes."""

    pattern: re.Pattern[bytes]
    reach: int
    unit: str
    cure: str = "Separate tokens by spaces and rows by line ends, or leave this file out."

    def refuse(self, label: str, offset: int) -> RayvecError:
        return TooLongError(
            f"{label} has a {self.unit} of more than {self.reach:,} bytes, the limit, near byte "
            f"{offset:,}. {self.cure}"
        )


_ANY_SPACE = b"|".join([_LINE_END, rb"[ \t\v\f\x1c-\x1f]", *(s.encode() for s in _SPACES)])
BETWEEN_TOKENS = Cut(re.compile(_ANY_SPACE), MAX_TOKEN_BYTES, "token")
BETWEEN_LINES = Cut(re.compile(_LINE_END), _MAX_LINE_BYTES, "line")
BETWEEN_ROWS = Cut(
    BETWEEN_LINES.pattern,
    MAX_ROW_BYTES,
    "line",
    "End each row with a line end; or, if the file is plain text, pass --input-format text.",
)


@dataclass(frozen=True)
class Text:
    """A chunk of UTF-8. Its first line goes on from the chunk before, and its last is open."""

    data: bytes
    label: str
    offset: int  # in the file's unpacked bytes, taken as UTF-8
    is_last: bool = False  # of its file; it then ends with a line end
    lines_before: Callable[[], int] = int  # counts the file's line ends before a chunk of lines

    @property
    def where(self) -> str:
        return f"{self.label} (from byte {self.offset:,})" if self.offset else self.label


def encoding_of(head: bytes, options: InputOptions) -> str:
    """Returns a file's encoding: that of its byte-order mark, or else the option's."""
    marked = next((name for mark, name in _MARKS if head.startswith(mark)), None)
    return marked or codecs.lookup(options.encoding).name


class Decoder:
    """Turns consecutive bytes of one file into UTF-8."""

    def __init__(
        self, label: str, encoding: str, options: InputOptions, account: Account, offset: int = 0
    ) -> None:
        self.label, self.encoding, self.account, self.offset = label, encoding, account, offset
        self.decoder = codecs.getincrementaldecoder(encoding)(options.encoding_errors)

    def decode(self, data: bytes, final: bool) -> bytes:
        start = self.offset
        self.offset += len(data)
        if not self.encoding.startswith(("utf-16", "utf-32")):
            self._refuse_binary(data, start)
        if self.encoding != "utf-8" or self.decoder.getstate()[0] or not _is_utf8(data):
            data = self._transcode(data, final)
            self._refuse_binary(data, start)
        return data

    def _transcode(self, data: bytes, final: bool) -> bytes:
        try:
            if self.decoder.errors != "strict":
                self.account.decoding_errors += self._count_errors(data, final)
            return self.decoder.decode(data, final).encode()
        except UnicodeDecodeError as error:
            offset = self.offset - len(error.object) + error.start
            raise UndecodableError(
                f"{self.label} is not {self.encoding} text: see byte {offset:,} "
                f"(0x{error.object[error.start]:02x}). Name its encoding, "
                "as in --encoding latin-1, "
                "or pass --encoding-errors replace."
            ) from error
        except UnicodeError as error:  # UTF-16 with no mark to tell its byte order
            raise RayvecError(
                f"{self.label} is not {self.encoding} text ({error}). "
                "Name the byte order, as in --encoding utf-16-le."
            ) from error

    def _count_errors(self, data: bytes, final: bool) -> int:
        """Counts the bad byte sequences: each is one character under `replace`, and none under
        `ignore`."""
        replacing, ignoring = map(
            codecs.getincrementaldecoder(self.encoding), ("replace", "ignore")
        )
        for decoder in (replacing, ignoring):
            decoder.setstate(self.decoder.getstate())
        return len(replacing.decode(data, final)) - len(ignoring.decode(data, final))

    def _refuse_binary(self, data: bytes, start: int) -> None:
        if (place := data.find(0)) >= 0:
            raise RayvecError(
                f"{self.label} is a binary file, not text: byte {start + place:,} is zero. "
                "Leave it out; or, if it is UTF-16 with no mark, pass --encoding utf-16-le."
            )


def _is_utf8(data: bytes) -> bool:
    try:
        as_string(data).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def as_string(data: bytes) -> pa.Array:
    """Returns an array of one string, over the same memory."""
    offsets = pa.array([0, len(data)], pa.int32()).buffers()[1]
    return pa.Array.from_buffers(pa.string(), 1, [None, offsets, pa.py_buffer(data)])


def stream_chunks(
    stream: io.BufferedReader,
    label: str,
    cut: Cut,
    size: int,
    options: InputOptions,
    account: Account,
) -> Iterator[Text]:
    """Yields a whole stream in any encoding, in chunks of about `size` bytes."""
    block = stream.read(max(size, 4))
    decoder = Decoder(label, encoding_of(block, options), options, account)
    held, offset, lines = bytearray(), 0, 0
    while True:
        following = stream.read(size) if block else b""
        searched = max(1, len(held) - 2)  # the start of `held` is a cut, and it holds no other
        held += decoder.decode(block, final=not following)
        if not following:
            if held:
                yield Text(_ended(bytes(held)), label, offset, True, functools.partial(int, lines))
            return
        end = _last_cut(held, searched, cut)
        if len(held) - end > cut.reach + 3:
            raise cut.refuse(label, offset + end)
        if end:
            chunk, held = bytes(memoryview(held)[:end]), held[end:]
            yield Text(chunk, label, offset, False, functools.partial(int, lines))
            lines += line_ends(chunk) if cut.unit == "line" else 0
        offset, block = offset + end, following


def _last_cut(data: bytes | bytearray, start: int, cut: Cut) -> int:
    if cut.unit == "line":  # only the last line end need be looked at
        start = max(start, data.rfind(b"\n", start) - 1, data.rfind(b"\r", start))
    for begin in dict.fromkeys([max(start, len(data) - 256), max(start, len(data) - 2**17), start]):
        if found := [match.start() for match in cut.pattern.finditer(data, begin)]:
            return found[-1]
    return 0


def range_chunk(
    file: pa.NativeFile, label: str, cut: Cut, span: range, options: InputOptions, account: Account
) -> Iterator[Text]:
    """Yields a plain UTF-8 file's text from the first cut in `span` to the first cut after it."""
    size = file.size()
    start = _next_cut(file, cut, span.start, span.stop) if span.start else 0
    if start >= span.stop:
        return  # the span lies inside a token or a line that an earlier span reads
    limit = span.stop + cut.reach + 3
    end = _next_cut(file, cut, span.stop, min(size, limit))
    data = Decoder(label, "utf-8", options, account, start).decode(
        file.read_at((span.stop if end == limit else end) - start, start), final=end != limit
    )
    if end == limit:
        raise cut.refuse(label, start + _last_cut(data, 0, cut))
    counting = functools.partial(lines_before, file, start)
    yield Text(_ended(data) if end == size else data, label, start, end == size, counting)


def _next_cut(file: pa.NativeFile, cut: Cut, start: int, stop: int) -> int:
    step = 2**12
    while start < stop:
        # One byte back tells the LF of a CRLF; a space may take two bytes more than its first.
        match = cut.pattern.search(file.read_at(step + 3, start - 1), 1)
        if match and match.start() <= step:
            return min(stop, start - 1 + match.start())
        start, step = start + step, min(4 * step, 2**22)
    return stop


def _ended(data: bytes) -> bytes:
    return data if data.endswith((b"\n", b"\r")) else data + b"\n"


def line_ends(data: bytes) -> int:
    return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")


def lines_before(file: pa.NativeFile, offset: int) -> int:
    """Returns how many lines of a plain file end before this byte. It reads all that far."""
    count, step = 0, 2**24
    for start in range(0, offset, step):  # blocks overlap by a byte, as a CRLF may lie across two
        data = file.read_at(min(step + 1, offset - start), start)
        count += line_ends(data) - line_ends(data[step:])
    return count


def lines_of(text: Text) -> pa.Array:
    """Returns the chunk's lines; the last is open, and empty after a line end. Only CR and LF end
    one."""
    data = text.data
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return pc.split_pattern(as_string(data), "\n").flatten()
