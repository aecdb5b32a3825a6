"""The files of a folder that model2vec and sentence-transformers load.

Its tokenizer is Hugging Face's, set up to split text as the run did. The last row is zeros, for
unknown tokens, which model2vec drops and sentence-transformers averages in.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import numpy as np

from rayvec.input.meaning.words import INVISIBLE, STANDS_ALONE
from rayvec.model.formats.tensors import Tensor, write_tensors
from rayvec.model.rows import Rows
from rayvec.model.trained import TrainedModel
from rayvec.options.sections import InputOptions
from rayvec_workers.errors import RayvecError, shown, warn
from rayvec_workers.storage.location import Location

_MODULE = {"name": "0", "path": ".", "type": "sentence_transformers.models.StaticEmbedding"}
_CONFIG = {"model_type": "model2vec", "normalize": False, "max_length": None}
_FIXED = {
    "modules.json": json.dumps([{"idx": 0} | _MODULE]).encode(),
    "config.json": json.dumps({"rayvec_format_version": 1} | _CONFIG).encode(),
}


def is_our_export(folder: Location) -> bool:
    """A program that saves the model again keeps our settings, but writes them in its own way."""
    return all(
        (folder / name).exists() and (folder / name).head(2 * len(content)) == content
        for name, content in _FIXED.items()
    )


def model2vec_files(
    model: TrainedModel, rows: Rows, precision: str
) -> dict[str, Callable[[BinaryIO], object]]:
    """Returns what writes each file, by name. The loaders know the folder by the last two."""
    tokenizer = _tokenizer(model)
    count = len(tokenizer["model"]["vocab"])

    def weights(file: BinaryIO) -> None:
        values = itertools.chain(
            rows.blocks(), [np.zeros((count - rows.count, rows.dim), np.float32)]
        )
        tensor = Tensor(precision, (count, rows.dim), values)
        write_tensors(file, {"embeddings": tensor}, {"format": "pt"})

    def writing(content: bytes) -> Callable[[BinaryIO], object]:
        return lambda file: file.write(content)

    texts = {"tokenizer.json": json.dumps(tokenizer).encode()} | _FIXED
    return {"model.safetensors": weights} | {name: writing(text) for name, text in texts.items()}


def _replacing(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": _braced(pattern)}, "content": content}


def _braced(pattern: str) -> str:
    """Writes RE2's \\pL as Oniguruma's \\p{L}."""
    return re.sub(r"\\([pP])([A-Z])", r"\\\1{\2}", pattern)


def _splitting(pattern: str, behavior: str) -> dict[str, Any]:
    return {
        "type": "Split",
        "pattern": {"Regex": _braced(pattern)},
        "behavior": behavior,
        "invert": False,
    }


def _steps(options: InputOptions) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Returns the normalizers, and the pre-tokenizers."""
    if options.tokenizer not in ("whitespace", "words"):
        raise RayvecError(
            "The corpus was split by your own tokenizer, which a model2vec folder cannot hold. "
            "Export to another format."
        )
    normalizers: list[dict[str, Any]] = [_replacing(r"\x{feff}", "")]
    if options.lowercase:  # theirs folds each letter alone, and so knows no final sigma
        normalizers += [_replacing("\u0130", "I"), _replacing(r"(?<=\pL)\x{3a3}(?!\pL)", "\u03c2")]
        normalizers.append({"type": "Lowercase"})
    normalizers.append({"type": "NFC"})
    if separator := options.token_separator:
        literal = "".join(rf"\x{{{ord(character):x}}}" for character in separator)
        return normalizers, [_splitting(rf"\A\s+|\s*{literal}\s*|\s+\z", "Removed")]
    splitters: list[dict[str, Any]] = [{"type": "WhitespaceSplit"}]
    if options.tokenizer == "words":
        normalizers += [_replacing(INVISIBLE, ""), _replacing(r"\x{200b}", " ")]
        splitters.append(_splitting(STANDS_ALONE, "Isolated"))
    return normalizers, splitters


def _tokenizer(model: TrainedModel) -> dict[str, Any]:
    options, tokens = model.input_options, list(map(str, model.tokens.to_pylist()))
    (normalizers, splitters), added = _steps(options), []
    ids = {token: number for number, token in enumerate(tokens)}
    if spellings := _phrase_spellings(model, ids):
        normalizers += _parting(options)
        for phrase, text in spellings.items():
            ids[text] = ids.pop(phrase, len(ids))  # one that proved too rare gets zeros
            flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "special"], False)
            added.append({"id": ids[text], "content": text, "normalized": True, **flags})
    unknown = next(name for n in itertools.count() if (name := f"[UNK{n or ''}]") not in ids)
    if not options.token_separator and (spaced := [it for it in tokens if len(it.split()) > 1]):
        warn(
            f"A model2vec folder splits text at spaces, so it never finds {len(spaced):,} of the "
            f"tokens, such as {shown(spaced[0])}."
        )
    if model.subwords:
        warn("A model2vec folder has no subwords, so it passes over the words that it lacks.")
    return {
        "version": "1.0",
        **dict.fromkeys(["truncation", "padding", "post_processor", "decoder"]),
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "model": {"type": "WordLevel", "vocab": ids | {unknown: len(ids)}, "unk_token": unknown},
    }


def _parting(options: InputOptions) -> Sequence[dict[str, Any]]:
    """Returns normalizers that give each token a space of its own on both sides. A phrase is an
    added token, which is found as a piece of text; so it can then only match whole tokens."""
    if options.token_separator:
        raise RayvecError(
            "A model2vec folder cannot join phrases under --token-separator. "
            "Export to another format."
        )
    alone = r"[^\pL\pN\pM\p{Pc}\s\x{200c}\x{200d}]"
    marks = [_replacing(rf"(?<=\S)(?={alone})|(?<={alone})(?=[^\s\pM])", " ")]
    spaces = [_replacing(r"\s+", "  "), _replacing(r"(?<=\S)\z", " ")]
    return [*marks * (options.tokenizer == "words"), *spaces, {"type": "Prepend", "prepend": " "}]


def _phrase_spellings(model: TrainedModel, ids: dict[str, int]) -> dict[str, str]:
    """Returns the words of each phrase, with spaces between them."""
    spellings: dict[str, str] = {}
    for phrase in (phrases := model.phrases()):
        halves = (spellings.get(half, half) for half in (phrase.left, phrase.right))
        spellings[phrase.phrase] = " ".join(halves)
    if any(phrase.step > 1 for phrase in phrases):
        warn(
            "A model2vec folder joins phrases from left to right, and the run did so pass by pass. "
            "Where two phrases overlap, they may choose differently."
        )
    by_text = {text: phrase for phrase, text in spellings.items()}
    return {phrase: text for text, phrase in by_text.items() if text not in ids}
