"""Runs the stages that turn a source into a prepared corpus."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.corpus.encode import RARE, Placed, encode, place_chunks
from rayvec.corpus.phrase_table import Joins, Phrase, Phraser, write_phrases
from rayvec.corpus.phrases import Phrased, learn_phrases, renumber
from rayvec.corpus.spool import spool_source
from rayvec.corpus.vocabulary import count_vocabulary, most_frequent
from rayvec.options import InputOptions
from rayvec.progress import SILENT, Progress, counted
from rayvec.readers.files import PART_BYTES
from rayvec.readers.sources import Files, Source
from rayvec.runtime import Runtime
from rayvec.store.account import Account
from rayvec.store.pieces import EncodedFile
from rayvec.store.prepared import ENCODED, Corpus, digest_of
from rayvec.store.runs import PHRASES
from rayvec_workers.errors import RayvecError
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort

SCRATCH = "_scratch"


@dataclass(frozen=True)
class Preparer:
    """Runs the stages of preparation, into one folder."""

    folder: Location
    options: InputOptions
    runtime: Runtime
    progress: Progress = SILENT
    part_bytes: int = PART_BYTES

    def prepare(self, source: Source) -> Corpus:
        """Counts the source, finds its phrases and encodes it."""
        options, runtime = self.options, self.runtime
        with self.scratch() as scratch:
            placed, account = self.spool(source, scratch)
            if options.phrases:
                vocabulary, files = self._with_phrases(placed, account, scratch)
            else:
                vocabulary = count_vocabulary(placed, options.min_count, options.max_vocab, runtime)
                check_size(len(vocabulary), account, options.min_count)
                self.progress.stage("encoding")
                tokens = vocabulary["token"].combine_chunks()
                files = encode(placed, tokens, self.folder / ENCODED, False, runtime)
        return self.save(source, account, files, vocabulary)

    def prepare_for(
        self, source: Source, vocabulary: pa.Table, phrases: Sequence[Phrase]
    ) -> Corpus:
        """Encodes the source with a vocabulary and phrases that were learned elsewhere."""
        tokens = vocabulary["token"].combine_chunks()
        with self.scratch() as scratch:
            placed, account = self.spool(source, scratch)
            if not all(it.chunk.holds_integers for it in placed):
                tokens = tokens.cast(pa.string())
            if phrases:
                phraser = Phraser.of(phrases, tokens.to_pylist())
                words, folder = phraser.names[: phraser.words], scratch / "words"
                files = encode(placed, words, folder, True, self.runtime)
                files = self.renumber(files, folder, phraser.names, tokens, phraser.passes)
            else:
                files = encode(placed, tokens, self.folder / ENCODED, False, self.runtime)
        return self.save(source, account, files, vocabulary)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Location]:
        scratch = self.folder / SCRATCH
        try:
            yield scratch
        finally:
            with best_effort():  # tasks may still be writing, after a failure
                scratch.remove()

    def spool(self, source: Source, scratch: Location) -> tuple[list[Placed], Account]:
        self.progress.stage("reading and counting")
        spooled = spool_source(
            source, scratch / "spool", self.options, self.runtime, self.part_bytes
        )
        account = spooled.account
        placed, account.lines = place_chunks(spooled.chunks)
        account.empty_lines -= account.lines
        if not placed:
            entries = source.entries if isinstance(source, Files) else []
            what = entries[0].path if len(entries) == 1 else "The input"
            raise RayvecError(f"{what} is empty: it holds no tokens. Check the input.")
        if len({it.chunk.holds_integers for it in placed}) > 1:
            account.warn("Some tokens are integers and some are text, so all are taken as text.")
        if account.tokens_unsegmented > account.tokens_read / 10:
            account.warn(
                "The text looks unsegmented (Chinese, Japanese or Thai without spaces), so whole "
                "clauses are taken as tokens. Put spaces between its words, or pass a tokenizer."
            )
        if account.decoding_errors:
            done = "replaced" if self.options.encoding_errors == "replace" else "ignored"
            account.warn(
                f"{account.decoding_errors:,} byte sequences did not decode and were {done}."
            )
        for warning in account.warnings:
            self.progress.warn(warning)
        return placed, account

    def _with_phrases(
        self, placed: Sequence[Placed], account: Account, scratch: Location
    ) -> tuple[pa.Table, list[EncodedFile]]:
        options, runtime, folder = self.options, self.runtime, scratch / "words"
        # A word that is too rare to keep may still be half of a phrase, and so change the others.
        least = min(options.min_count, options.phrase_min_count + 1)
        words = count_vocabulary(placed, least, None, runtime)
        check_size(len(words), account, least)
        if words["token"].type != pa.string():
            raise RayvecError("Phrases need text, and these tokens are integers. Drop --phrases.")
        self.progress.stage("encoding")
        files = encode(placed, words["token"].combine_chunks(), folder, True, runtime)
        self.progress.stage("finding phrases")
        found = learn_phrases(Phrased(folder, files, words, []), scratch, options, runtime)
        account.tokens_joined = account.tokens_read - sum(file.tokens for file in found.files)
        vocabulary = most_frequent(found.counts, options.min_count, options.max_vocab)
        check_size(len(vocabulary), account, options.min_count)
        write_phrases(self.folder / PHRASES, found.phrases)
        names, tokens = found.counts["token"].combine_chunks(), vocabulary["token"].combine_chunks()
        return vocabulary, self.renumber(found.files, found.folder, names, tokens, [])

    def renumber(
        self,
        files: Sequence[EncodedFile],
        folder: Location,
        names: pa.Array,
        tokens: pa.Array,
        joins: Sequence[Joins],
    ) -> list[EncodedFile]:
        final_ids = pc.index_in(names, value_set=tokens).fill_null(RARE).to_numpy()
        target = (self.folder / ENCODED).make_folder()
        return list(self.runtime.map(renumber, files, folder, target, final_ids, joins))

    def save(
        self,
        source: Source | Corpus,
        account: Account,
        files: list[EncodedFile],
        vocabulary: pa.Table,
    ) -> Corpus:
        account.tokens_kept = sum(file.tokens for file in files)
        account.tokens_dropped_rare = (
            account.tokens_read - account.tokens_joined - account.tokens_kept
        )
        digest, options = digest_of(vocabulary, files), self.options.stored()
        identity = source.identity() if isinstance(source, Files) else {"digest": digest}
        corpus = Corpus(self.folder, options, identity, digest, account, files, len(vocabulary))
        return corpus.save(vocabulary)


def check_size(words: int, account: Account, min_count: int) -> None:
    if words < 2:
        raise RayvecError(
            f"The vocabulary has {counted(words, 'word')}, and training needs two: "
            f"of the {account.tokens_read:,} tokens read, "
            f"no others occur {min_count} or more times. "
            "Lower --min-count, or give more input."
        )
