"""How tokens are spelled: composed accents, --lowercase and --tokenizer words.

A run stores the version of these rules, and those of earlier versions stay for the runs made with
them. Before version 3, accents were composed only in text.
"""

from __future__ import annotations

import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

# A word is a run of letters, digits, marks, _ and joiners.
_OTHER = r"[^\pL\pN\pM\p{Pc}\x{200c}\x{200d}\x{ad}]"
_JOINERS, _SELECTORS = r"\x{200c}\x{200d}", r"\x{fe0e}\x{fe0f}"
# Soft hyphens, word joiners, and marks of the writing's direction.
INVISIBLE = r"[\x{ad}\x{61c}\x{200e}\x{200f}\x{202a}-\x{202e}\x{2060}-\x{2064}\x{2066}-\x{2069}]"
_MODIFIERS = r"[\pM\x{1f3fb}-\x{1f3ff}\x{e0020}-\x{e007f}]*"  # selectors, skin tones and tags
_SYMBOL = r"[\pS\x{1f000}-\x{1faff}]"
STANDS_ALONE = "|".join(
    [
        r"[\x{1f1e6}-\x{1f1ff}]{2}",  # a flag
        r"[0-9#*]\x{fe0f}?\x{20e3}",  # a keycap
        r"\x{2139}\x{fe0f}",  # the one emoji that is a letter
        rf"{_SYMBOL}{_MODIFIERS}(?:\x{{200d}}{_SYMBOL}{_MODIFIERS})*",
        _OTHER + r"\pM*",
    ]
)
_RULES = (
    (INVISIBLE, ""),
    (r"\x{200b}", " "),
    (f"({STANDS_ALONE})", r" \1 "),
    (rf"(^|[\s\pZ])[{_JOINERS}{_SELECTORS}]+", r"\1"),
    (rf"([^\PL\x{{2139}}])[{_SELECTORS}]+", r"\1"),
    (rf"(\pN)[{_SELECTORS}]+([^\x{{20e3}}]|$)", r"\1\2"),
    (rf"([\pL\pN])[{_JOINERS}]+( |$)", r"\1\2"),  # after a mark, a joiner shapes the letter
)


def spaced_out(words: pa.Array, version: int) -> pa.Array:
    """Puts spaces around each emoji, and around each other character that is no part of a word."""
    spaced = pc.replace_substring_regex(words, f"({_OTHER})", r" \1 ")
    if version == 1 or not (foreign := pc.invert(pc.string_is_ascii(words))).true_count:
        return spaced
    has_marks = pc.and_(foreign, pc.match_substring_regex(words, r"[^\pL\pN\pP]"))
    others = words.filter(has_marks)
    for pattern, replacement in _RULES:
        others = pc.replace_substring_regex(others, pattern, replacement)
    return pc.replace_with_mask(spaced, has_marks, others)


def lower_case(words: pa.Array, version: int) -> pa.Array:
    """Folds words to lower case. Arrow alone would miss the form of a word's last sigma."""
    lower = pc.utf8_lower(words)
    if (
        version == 1
        or not (greek := pc.match_substring(words, "\u03a3").fill_null(False)).true_count
    ):
        return lower
    folded = [word.replace("\u0130", "I").lower() for word in words.filter(greek).to_pylist()]
    return pc.replace_with_mask(lower, greek, pa.array(folded, words.type))


def composed(strings: pa.Array, without: str = "") -> pa.Array:
    """Composes accents (NFC), after removing any `without`. Mostly it returns the same array."""
    foreign = pc.invert(pc.string_is_ascii(strings)).fill_null(False)
    texts = strings.filter(foreign).to_pylist()
    spelled = [unicodedata.normalize("NFC", text.replace(without, "")) for text in texts]
    if spelled == texts:
        return strings
    return pc.replace_with_mask(strings, foreign, pa.array(spelled, strings.type))
