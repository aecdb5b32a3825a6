"""A prepared corpus on storage: corpus.json, vocabulary.parquet, phrases.jsonl and encoded/."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import io
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayvec.options import Config, InputOptions
from rayvec.store.account import Account
from rayvec.store.manifests import fields_of, read_manifest, write_manifest
from rayvec.store.pieces import EncodedFile
from rayvec.store.specs import changed_settings
from rayvec_workers.errors import RayvecError
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location

MANIFEST, VOCABULARY, ENCODED = "corpus.json", "vocabulary.parquet", "encoded"
STAGED = "_rayvec-staged"  # where `rayvec prepare` makes a corpus, before it moves it in


@dataclass(frozen=True)
class Corpus:
    folder: Location
    options: InputOptions  # as stored
    source: dict[str, Any]  # the identity of the input
    digest: str  # of the content
    account: Account
    files: list[EncodedFile]
    words: int  # ids from here on are dropped as rare

    def save(self, vocabulary: pa.Table) -> Corpus:
        """Writes the vocabulary, and last the manifest: a folder that has one is whole."""
        data = io.BytesIO()
        pq.write_table(vocabulary, data, use_dictionary=False, write_page_checksum=True)
        (self.folder / VOCABULARY).write(data.getbuffer())
        content = dataclasses.asdict(self)
        del content["folder"]
        write_manifest(self.folder / MANIFEST, "corpus", content)
        return self

    @classmethod
    def open(cls, folder: Location) -> Corpus:
        content = read_manifest(folder / MANIFEST, "corpus")
        with fields_of(folder / MANIFEST):
            content["options"] = InputOptions.of(content["options"])
            content["account"] = Account(**content["account"])
            content["files"] = [EncodedFile(**file) for file in content["files"]]
            return cls(folder, **content)

    @property
    def pieces(self) -> int:
        return sum(file.pieces for file in self.files)

    @functools.cached_property
    def counts(self) -> Array:
        return self._read("count").to_numpy()

    def tokens(self) -> pa.Array:
        return self._read("token").combine_chunks()

    def _read(self, column: str) -> pa.ChunkedArray:
        path = self.folder / VOCABULARY
        try:
            file = pq.ParquetFile(path.read(), page_checksum_verification=True)
            return file.read([column])[column][: self.words]
        except (pa.ArrowException, OSError) as error:
            raise RayvecError(f"{path} is damaged ({error}). Prepare the corpus again.") from error

    def narrowed(self, config: Config) -> Corpus:
        """The corpus as a run sees it. The run may cut the vocabulary short, and change no more."""
        have = self.options
        given = {k: v for k, v in vars(config.input.stored()).items() if k in config.given}
        min_count, max_vocab = given.pop("min_count", have.min_count), given.pop("max_vocab", None)
        if min_count < have.min_count:
            given["min_count"] = min_count
        if max_vocab and max_vocab > self.words == have.max_vocab:
            given["max_vocab"] = max_vocab
        if changes := changed_settings(vars(have), given):
            raise RayvecError(
                f"{self.folder} was prepared with other settings: {'; '.join(changes)}. "
                "Leave these out, or prepare the corpus again."
            )
        max_vocab = max_vocab or have.max_vocab
        words = min(int((self.counts >= min_count).sum()), max_vocab or self.words)
        lost = int(self.counts[words:].sum())
        account = dataclasses.replace(
            self.account,
            tokens_kept=self.account.tokens_kept - lost,
            tokens_dropped_rare=self.account.tokens_dropped_rare + lost,
        )
        options = dataclasses.replace(have, min_count=min_count, max_vocab=max_vocab)
        return dataclasses.replace(self, words=words, account=account, options=options)


def digest_of(vocabulary: pa.Table, files: list[EncodedFile]) -> str:
    digest = hashlib.sha256(repr([(file.tokens, file.content) for file in files]).encode())
    if len(vocabulary):
        tokens = vocabulary["token"].cast(pa.large_string()).combine_chunks()
        whole = pa.LargeListArray.from_arrays([0, len(tokens)], tokens)
        digest.update(pc.binary_join(whole, pa.scalar("\0", tokens.type))[0].as_buffer())
    return digest.hexdigest()
