"""Numbers that are written as text, with a decimal point or a decimal comma."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.findings import Findings
from rayvec.input.tables.arrow_types import characters_of
from rayvec.input.tables.labels import ColumnLabel
from rayvec_workers.errors import RayvecError, shown

_SPACE = r" '\x{a0}\x{202f}\x{2019}"  # between thousands
_EXPONENT = r"([eE][-+]?\d+)?$"
_WITH_COMMA = rf"^[-+]?(\d*|[1-9]\d{{0,2}}([.{_SPACE}]\d{{3}})+)(,\d+)?{_EXPONENT}"
_WITH_POINT = rf"^[-+]?(\d*|[1-9]\d{{0,2}}([,{_SPACE}]\d{{3}})+)(\.\d*)?{_EXPONENT}"


def plain_numbers(texts: pa.Array, label: ColumnLabel, findings: Findings) -> pa.Array:
    """Respells 1.200,5 or 1,200.5 as 1200.5. Text that is no number stays as it is.

    Whether 1,200 is a thousand must show in other values, and all of a file must agree.
    """
    characters, marks = characters_of(texts), findings.decimal_marks.setdefault(label.source, set())
    if not characters.translate(None, b"0123456789.+-eE"):
        marks.update("." * (b"." in characters))
        return texts
    with_comma, with_point = (
        pc.match_substring_regex(texts, pattern).fill_null(False)
        for pattern in (_WITH_COMMA, _WITH_POINT)
    )
    for mark, fits, other in ((".", with_point, with_comma), (",", with_comma, with_point)):
        marks.update(mark * bool(pc.and_not(fits, other).true_count))
    if "," in marks:
        plain = pc.replace_substring(
            pc.replace_substring_regex(texts, f"[.{_SPACE}]", ""), ",", "."
        )
        return pc.if_else(with_comma, plain, texts)
    is_unclear = pc.and_(with_comma, pc.match_substring(texts, ","))
    for at in () if marks else pc.indices_nonzero(is_unclear)[:1].to_pylist():
        raise RayvecError(
            f"{label.cell(at)} holds {shown(texts[at].as_py())}, whose comma may part thousands or "
            "decimals. Export the column without thousands separators, and with a decimal point."
        )
    return pc.if_else(with_point, pc.replace_substring_regex(texts, f"[,{_SPACE}]", ""), texts)
