"""The kinds of value that options take, with their validation."""

import codecs
import os
import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field

from rayvec.options.durations import seconds_in
from rayvec.options.shares import EQUAL, FITTED, parse_shares


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_name(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _as_names(value: Any) -> Any:
    """One name stays a string, and several become a tuple."""
    if not isinstance(value, list | tuple):
        return _as_name(value)
    names = tuple(map(_as_name, value))
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError("must be the name of a column, or a list of such names")
    return names if names[1:] else names[0]


def _as_pair(value: Any) -> str:
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    names = [str(part).strip() for part in parts]
    if len(set(names)) != 2 or len(names) != 2 or not all(names) or "," in "".join(names):
        raise ValueError("must be two different columns, as in user,item or 1,3")
    return ",".join(names)


def _as_duration(value: Any) -> str:
    text = f"{value.total_seconds()}s" if isinstance(value, timedelta) else str(value).strip()
    if not (float(text) if re.fullmatch(r"\d+(\.\d+)?", text) else seconds_in(text)):
        raise ValueError("must be a length of time, as in 90s, 30m, 12h or 7d, or a number above 0")
    return text


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _as_labels(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [pair.partition("=") for pair in value.split(",")]
    if not all(key and sign for key, sign, _ in pairs):
        raise ValueError("must be written KEY=VALUE,KEY=VALUE")
    return {key.strip(): label.strip() for key, _, label in pairs}


def _as_lengths(value: Any) -> Any:
    if value is None or value is False or str(value).lower() in ("none", "0", "0-0"):
        return None
    text = "-".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    found = re.fullmatch(r"(\d{1,2})(?:-(\d{1,2}))?", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]) <= 64:
        raise ValueError("must be MIN-MAX, as in 3-6, from 1 to 64; or none")
    return f"{int(found[1])}-{int(found[2] or found[1])}"


def _as_separator(text: str) -> str:
    text = {"\\t": "\t", "tab": "\t"}.get(text, text)
    if not text or re.search('["\r\n\0]', text):
        raise ValueError("must be some text without a quote or a line end")
    return text


def _as_markers(value: Any) -> Any:
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    if any("," in str(part) for part in parts):
        raise ValueError("must be values without commas")
    return ",".join(str(part).strip() for part in parts)


def _as_shares(text: str) -> str:
    if text not in (FITTED, EQUAL):
        parse_shares(text)
    return text


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name.replace("utf-8-sig", "utf-8")
    except LookupError:
        raise ValueError("must be a text encoding that Python knows, such as latin-1") from None


Number = Annotated[float, BeforeValidator(_not_a_switch)]
Whole = Annotated[int, BeforeValidator(_not_a_switch)]
Count = Annotated[Whole, Field(ge=1, lt=2**31)]
Epochs = Annotated[Whole, Field(ge=0, le=10**5)] | Literal["auto"]
ColumnName = Annotated[str, BeforeValidator(_as_name)]
ColumnNames = Annotated[str | tuple[str, ...], BeforeValidator(_as_names)]
ColumnPair = Annotated[str, BeforeValidator(_as_pair)]
Duration = Annotated[str, BeforeValidator(_as_duration)]
Window = Annotated[Whole, Field(ge=1, le=10**6)]
PathText = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Paths = Annotated[tuple[PathText, ...], BeforeValidator(_as_list)]
Labels = Annotated[dict[str, str], BeforeValidator(_as_labels)]
Lengths = Annotated[str | None, BeforeValidator(_as_lengths)]
Separator = Annotated[str, AfterValidator(_as_separator)]
Markers = Annotated[str, BeforeValidator(_as_markers)]
Shares = Annotated[str, AfterValidator(_as_shares)]
Encoding = Annotated[str, AfterValidator(_known_encoding)]
Tokenizer = Literal["whitespace", "words"] | Callable[[str], Iterable[str]]
Size = Annotated[ByteSize, Field(ge=2**20), AfterValidator(int)]
