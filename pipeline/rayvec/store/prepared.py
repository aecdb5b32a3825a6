"""A prepared corpus on storage: corpus.json, vocabulary.parquet, phrases.jsonl and encoded/."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rayvec.options.sections import InputOptions
from rayvec.store.account import Account
from rayvec.store.manifests import (
    check_files,
    checked_name,
    fields_of,
    read_manifest,
    seals_of,
    write_manifest,
)
from rayvec.store.pieces import EncodedFile
from rayvec.store.runs import PHRASES, USER_ITEMS
from rayvec.store.specs import changed_settings
from rayvec.store.token_columns import joined_text, memory_type, stored_blocks, text_bytes
from rayvec_workers.errors import DamagedFileError, OutageError, RayvecError
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import retry

MANIFEST, VOCABULARY, ENCODED = "corpus.json", "vocabulary.parquet", "encoded"
SEALED = (VOCABULARY, PHRASES, USER_ITEMS)
ENCODED_FILE = r"[\d-]+\.arrow"
STAGED = "_rayvec-staged"  # where `rayvec prepare` makes a corpus, before it moves it in

Result = TypeVar("Result")


@dataclass(frozen=True)
class Corpus:
    """An encoded corpus, as its manifest describes it."""

    folder: Location
    options: InputOptions  # as stored
    source: dict[str, Any]  # the identity of the input
    digest: str  # of the content
    account: Account
    files: list[EncodedFile]
    words: int  # ids from here on are dropped as rare
    seals: dict[str, str] | None = None  # of the files that have no CRC; none before version 3

    def save(self) -> Corpus:
        """Writes the manifest, which comes last: a folder that has one is whole."""
        names = [name for name in SEALED if (self.folder / name).exists()]
        sealed = dataclasses.replace(self, seals=seals_of(self.folder, names))
        content = dataclasses.asdict(sealed) | {"account": self.account.to_json()}
        del content["folder"]
        write_manifest(self.folder / MANIFEST, "corpus", content)
        return sealed

    @classmethod
    def open(cls, folder: Location) -> Corpus:
        content = read_manifest(folder / MANIFEST, "corpus")
        with fields_of(folder / MANIFEST):
            content["options"] = InputOptions.from_json(content["options"])
            content["account"] = Account.from_json(content["account"])
            content["files"] = [EncodedFile(**file) for file in content["files"]]
            for file in content["files"]:
                checked_name(file.name, ENCODED_FILE)
            return cls(folder, **content)

    @property
    def names(self) -> list[str]:
        """Its files but the manifest, relative to the folder."""
        sealed = self.seals or [VOCABULARY, *[PHRASES] * bool(self.options.phrases)]
        encoded = [f"{ENCODED}/{file.name}" for file in self.files]
        return [*(name for name in SEALED if name in sealed), *encoded]

    def check(self) -> None:
        """Refuses a corpus that lacks a file, or has another's. Encoded files have their CRC
        checked when they are read."""
        check_files(self.folder, self.names[: -len(self.files)], self.seals)
        sizes = {entry.path.name: entry.size for entry in (self.folder / ENCODED).files()}
        for file in self.files:
            if sizes.get(file.name) != file.size:
                raise DamagedFileError.at(self.folder / ENCODED / file.name, "missing or cut")

    @property
    def unchecked_files(self) -> list[Location]:
        """The files that a worker could mistake for another corpus's. It checks an encoded one
        against the CRC that the driver has read."""
        return [self.folder / MANIFEST, self.folder / VOCABULARY]

    @property
    def pieces(self) -> int:
        return sum(file.pieces for file in self.files)

    @functools.cached_property
    def counts(self) -> Array:
        def gather(blocks: Iterator[pa.Array]) -> Array:
            counts, start = np.empty(self.words, np.int64), 0
            for block in blocks:
                counts[start : (start := start + len(block))] = block.to_numpy()
            return counts

        return read_vocabulary(self.folder, "count", slice(0, self.words), gather)

    @functools.cached_property
    def text_bytes(self) -> int:
        """The tokens' total length. Reading them for it also shows that they are undamaged."""
        ids = slice(0, self.words)
        return read_vocabulary(
            self.folder, "token", ids, lambda blocks: sum(map(text_bytes, blocks))
        )

    def tokens(self) -> pa.Array:
        def gather(blocks: Iterator[pa.Array]) -> pa.Array:
            return pa.concat_arrays([block.cast(memory_type(block.type)) for block in blocks])

        return read_vocabulary(self.folder, "token", slice(0, self.words), gather)

    def narrowed(self, options: InputOptions) -> Corpus:
        """Returns the corpus as a run sees it, which may cut the vocabulary short and no more."""
        have, wanted = self.options, vars(options.stored())
        min_count, max_vocab = options.min_count, options.max_vocab
        if min_count >= have.min_count:
            del wanted["min_count"]
        if self.words != have.max_vocab or (max_vocab and max_vocab <= self.words):
            del wanted["max_vocab"]
        if changes := changed_settings(vars(have), wanted):
            raise RayvecError(
                f"{self.folder} was prepared with other settings: {'; '.join(changes)}. "
                "Leave these out, or prepare the corpus again."
            )
        words = min(int((self.counts >= min_count).sum()), max_vocab or self.words)
        lost = int(self.counts[words:].sum())
        account = dataclasses.replace(
            self.account,
            tokens_kept=self.account.tokens_kept - lost,
            tokens_dropped_rare=self.account.tokens_dropped_rare + lost,
        )
        options = dataclasses.replace(have, min_count=min_count, max_vocab=max_vocab)
        return dataclasses.replace(self, words=words, account=account, options=options)


def save_vocabulary(
    folder: Location, tables: Callable[[], Iterable[pa.Table]], files: list[EncodedFile]
) -> tuple[int, str]:
    """Writes the vocabulary from its parts. Returns its size, and the corpus's digest."""

    def fill(file: BinaryIO) -> tuple[int, str]:
        digest = hashlib.sha256(repr([(file.tokens, file.content) for file in files]).encode())
        blocks = (block for table in tables() for block in stored_blocks(table) if len(block))
        first, words = next(blocks), 0
        options = {"use_dictionary": False, "write_page_checksum": True}
        with pq.ParquetWriter(file, first.schema, **options) as writer:
            for block in itertools.chain([first], blocks):
                writer.write_batch(block)
                digest.update(b"\0" if words else b"")
                digest.update(joined_text(block["token"]))
                words += len(block)
        return words, digest.hexdigest()

    return (folder / VOCABULARY).write_with(fill, parts=2)


def read_vocabulary(
    folder: Location, column: str, ids: slice, use: Callable[[Iterator[pa.Array]], Result]
) -> Result:
    """Gives `use` these rows of a column, in blocks as stored. An outage makes it start again."""
    path = folder / VOCABULARY

    def blocks(file: pq.ParquetFile) -> Iterator[pa.Array]:
        start = 0
        for group in range(file.num_row_groups):
            stop = start + file.metadata.row_group(group).num_rows
            if start < ids.stop and ids.start < stop:
                values = file.read_row_group(group, [column], use_threads=False)[column]
                if len(values) != stop - start:
                    raise OSError("a row group is incomplete")
                yield from values[max(0, ids.start - start) : ids.stop - start].chunks
            start = stop
        if start < ids.stop:
            raise OSError(f"it has only {start:,} words")

    def attempt() -> Result:
        with path.open() as file:
            try:
                return use(blocks(pq.ParquetFile(file, page_checksum_verification=True)))
            except (pa.ArrowException, OSError, KeyError) as error:
                if isinstance(error, MemoryError) or getattr(error, "errno", None):
                    raise  # the machine's fault, and not the file's
                raise RayvecError(
                    f"{path} is damaged ({error}). Prepare the corpus again."
                ) from error

    return retry(OutageError, attempt)
