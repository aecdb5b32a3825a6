"""Text that is plainly something else, and would make nonsense as words."""

from __future__ import annotations

import re

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.findings import Findings
from rayvec.options.sections import InputOptions
from rayvec_workers.errors import RayvecError, shown

_LINES, _CHARACTERS, _MOSTLY = 50, 2000, 0.6
_JSON = re.compile(r'\{\s*"[^"]*"\s*:')
_LIST = re.compile(
    r"""[\[({]\s*(np\.\w+\()?(['"].*['"]|-?[\d.]+[ ,].*\d|-?\d+)\.?\)?,?\s*[\])}]$"""
)
_FIELD = r"[-+]?\d(?:[-+\d./TZ ]|:\d)*"
_TABLE = re.compile(
    rf"[^\s,;|]*([\t,;|]|::){_FIELD}(\1{_FIELD}){{1,8}}$|\d+( [\d.]+){{1,3}} \d{{9,13}}$"
)
_JOINED = re.compile(r"[^\s,;|]+ ?([,;|]) ?([^\s,;|]+ ?\1 ?)*[^\s,;|]+$|.*[^\W\d]([,;|])[^\W\d]")


def check_plain(
    lines: pa.Array, where: object, options: InputOptions, findings: Findings, is_file: bool
) -> None:
    """Refuses or warns if the first lines of a file, or cells of a column, are no plain text."""
    first = pc.utf8_slice_codeunits(lines[:_LINES], 0, _CHARACTERS).to_pylist()
    sample = [line.strip("\ufeff \t") for line in first if line and line.strip("\ufeff \t")]
    if (
        not sample
        or callable(options.tokenizer)
        or (is_file and options.input_format == "text" and not options.token_separator)
    ):
        return

    def mostly(pattern: re.Pattern[str]) -> list[re.Match[str]]:
        found = list(filter(None, map(pattern.match, sample)))
        return found if len(found) > _MOSTLY * len(sample) else []

    if options.token_separator:
        others = [
            mark for mark in ",;|\t" if sum(mark in line for line in sample) > len(sample) / 3
        ]
        if others and not any(options.token_separator in line for line in sample):
            findings.warn(
                f"The tokens in {where} seem to be separated by {others[0]!r}, and never by "
                f"{options.token_separator!r}. Check --token-separator."
            )
    elif is_file and mostly(_JSON):
        raise RayvecError(
            f"{where} is JSON Lines, and its name does not say so. Pass --input-format jsonl; "
            "or, to take it as plain text, --input-format text."
        )
    elif found := mostly(_LIST):
        cure = (
            "Pass --input-format tsv --no-header; or, for plain text, --input-format text"
            if is_file
            else "Store them as lists; or, to take them as plain text, pass --token-separator ' '"
        )
        raise RayvecError(
            f"There are printed lists in {where}, such as {shown(found[0].string)}, whose "
            f"brackets and quotes would become part of the tokens. {cure}."
        )
    elif (
        is_file
        and (found := mostly(_TABLE))
        and len({row.string.count(row[1] or " ") for row in found}) == 1
    ):
        findings.warn(
            f"{where} looks like a table, and all its fields were taken for tokens. If it is one, "
            "pass --no-header or --separator, and --column with --group-by and --order-by; if its "
            "lines are sessions, pass --input-format text."
        )
    elif options.tokenizer == "whitespace" and (found := mostly(_JOINED)):
        mark = found[0][1] or found[0][3]
        findings.warn(
            f"The tokens in {where} seem to be separated by {mark!r}, as in "
            f"{shown(found[0].string)}, and only spaces split them. If so, pass "
            f"--token-separator {mark!r}."
        )
