"""The keywords of `train`, `tune` and `prepare`, as `help`, editors and type checkers see them.

They are generated from the options' declarations. Type checkers cannot run code, so they read
`__init__.pyi`, which `make stubs` writes from here.
"""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from rayvec.options.groups import all_fields
from rayvec.options.keywords import as_keywords

Function = TypeVar("Function", bound=Callable[..., Any])

# The type that users see for each kind of value in `kinds.py`.
_ACCEPTED = {
    "ColumnName": "str | int",
    "ColumnNames": "str | int | Sequence[str | int]",
    "ColumnPair": "str | Sequence[str | int]",
    "Count": "int",
    "Duration": "str | float | timedelta",
    "Window": "int",
    "Epochs": "int | Literal['auto']",
    "Whole": "int",
    "Number": "float",
    "Lengths": "str | tuple[int, int]",
    "Markers": "str | Sequence[str]",
    "Separator": "str",
    "Shares": "str",
    "Size": "int | str",
    "Encoding": "str",
    "Labels": "Mapping[str, str] | str",
    "PathText": "PathLike",
    "Paths": "PathLike | Sequence[PathLike]",
    "Tokenizer": "Literal['whitespace', 'words'] | Callable[[str], Iterable[str]]",
}
_STUB_HEAD = """\
# Written by `make stubs`, from the options and api.py.
# fmt: off
# ruff: noqa: E501
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeAlias

from rayvec.vectors.model import Vectors, load
from rayvec_workers.errors import RayvecError

__all__ = ["RayvecError", "Vectors", "load", "prepare", "train", "tune"]
__version__: str

PathLike: TypeAlias = str | os.PathLike[str]
"""


class _TypeText(str):
    """A type that `help` shows as it is written, without quotes."""

    __repr__ = str.__str__


def with_option_signature(names: Iterable[str]) -> Callable[[Function], Function]:
    """Lists these options in place of a function's **options, and in its docstring."""

    def decorate(function: Function) -> Function:
        declared, chosen = inspect.signature(function), set(names)
        parameters = [p for p in declared.parameters.values() if p.kind is not p.VAR_KEYWORD]
        # The input is required. Its default only serves to give a better error.
        parameters[0] = parameters[0].replace(default=inspect.Parameter.empty)
        lines = [inspect.getdoc(function) or "", "", "Options:"]
        for field in all_fields():
            if field.name in chosen and field.name not in declared.parameters:
                kind = re.sub(r"\w+", lambda word: _ACCEPTED.get(word[0], word[0]), str(field.type))
                default, text = field.metadata["default"], field.metadata["description"]
                how = inspect.Parameter.KEYWORD_ONLY
                parameters.append(
                    inspect.Parameter(field.name, how, default=default, annotation=kind)
                )
                lines += textwrap.wrap(
                    f"{field.name}: {as_keywords(text)}",
                    94,
                    initial_indent=" " * 4,
                    subsequent_indent=" " * 8,
                )
        function.__doc__ = "\n".join(lines)
        vars(function)["__signature__"] = declared.replace(
            parameters=[p.replace(annotation=_TypeText(p.annotation)) for p in parameters],
            return_annotation=_TypeText(declared.return_annotation),
        )
        return function

    return decorate


def stub_of(*functions: Callable[..., Any]) -> str:
    """Returns the text of a .pyi file that declares these functions."""
    parts = [_STUB_HEAD]
    for function in functions:
        signature = inspect.signature(function)
        parameters = [str(p).replace("'", '"') for p in signature.parameters.values()]
        kinds = [p.kind for p in signature.parameters.values()]
        parameters.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
        listed = "".join(f"    {parameter},\n" for parameter in parameters)
        body = textwrap.indent(f'"""{function.__doc__}\n"""\n', " " * 4)
        parts.append(
            f"def {function.__name__}(\n{listed}) -> {signature.return_annotation}:\n{body}"
        )
    return "\n".join(parts)
