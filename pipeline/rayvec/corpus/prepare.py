"""Runs the stages that turn a source into a prepared corpus."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from rayvec.corpus.driver_memory import PHRASE_COPIES, check_driver_memory
from rayvec.corpus.encode import Placed, encode, place_chunks
from rayvec.corpus.phrase_table import Joins, Phrase, Phraser, write_phrases
from rayvec.corpus.phrases import Phrased, learn_phrases, renumber
from rayvec.corpus.spool import Spool
from rayvec.corpus.vocabulary import count_vocabulary, most_frequent
from rayvec.corpus.word_ids import RARE, ids_in, look_up
from rayvec.input.reader import PART_BYTES
from rayvec.input.sources import Source, StandardInput
from rayvec.options.sections import InputOptions
from rayvec.progress import SILENT, Progress, counted
from rayvec.runtime import Runtime
from rayvec.store.account import Account
from rayvec.store.pieces import EncodedFile
from rayvec.store.prepared import ENCODED, Corpus, save_vocabulary
from rayvec.store.runs import PHRASES
from rayvec.store.token_columns import positions
from rayvec_workers.errors import RayvecError
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort

if TYPE_CHECKING:
    from rayvec.corpus.walks import Walked

SCRATCH = "_scratch"


@dataclass
class Preparer:
    """Runs the stages of preparation, into one folder."""

    folder: Location
    options: InputOptions
    runtime: Runtime
    progress: Progress = SILENT
    part_bytes: int = PART_BYTES
    token_copies: float = 0  # of the vocabulary, that the driver will hold after preparing
    seed: int = 0  # of walks

    def prepare(self, source: Source) -> Corpus:
        """Counts the source, finds its phrases and encodes it."""
        options, runtime = self.options, self.runtime
        with self.scratch() as scratch:
            placed, account = self.spool(source, scratch)
            if options.edges:
                walked = self.walk(placed, account, scratch)
                vocabulary, files = self._frequent(
                    walked.counts, walked.files, walked.folder, account
                )
                return self.save(source, account, files, lambda: [vocabulary])
            if options.phrases:
                vocabulary, files = self._with_phrases(placed, account, scratch)
                return self.save(source, account, files, lambda: [vocabulary])

            def check(words: int, text_bytes: int) -> None:
                check_size(words, account, options.min_count)
                check_driver_memory(words, text_bytes, self.token_copies)

            chunks, folder = [it.chunk for it in placed], scratch / "vocabulary"
            found = count_vocabulary(
                chunks, options.min_count, options.max_vocab, folder, runtime, check
            )
            self.progress.stage("encoding")
            files = encode(placed, found.chunk_ids, self.folder / ENCODED, False, runtime)
            return self.save(source, account, files, found.blocks)

    def prepare_for(
        self, source: Source, vocabulary: pa.Table, phrases: Sequence[Phrase]
    ) -> Corpus:
        """Encodes the source with a vocabulary and phrases that were learned elsewhere."""
        (tokens,) = vocabulary.combine_chunks()["token"].chunks
        with self.scratch() as scratch:
            placed, account = self.spool(source, scratch)
            if self.options.edges:
                walked = self.walk(placed, account, scratch)
                ids = positions(walked.counts["token"].combine_chunks(), tokens)
                files = self.renumber(walked.files, walked.folder, ids, [])
            elif phrases:
                phraser, folder = Phraser.of(phrases, tokens), scratch / "words"
                files = self.encode_as(placed, phraser.names[: phraser.words], folder, True)
                ids = positions(phraser.names, tokens)
                files = self.renumber(files, folder, ids, phraser.passes)
            else:
                files = self.encode_as(placed, tokens, self.folder / ENCODED, False)
        return self.save(source, account, files, lambda: [vocabulary])

    def encode_as(
        self, placed: Sequence[Placed], tokens: pa.Array, folder: Location, keep_rare: bool
    ) -> list[EncodedFile]:
        """Encodes each token as its row in `tokens`."""
        chunks = [it.chunk for it in placed]
        ids = look_up(chunks, tokens, self.folder / SCRATCH / "ids", self.runtime)
        return encode(placed, ids, folder, keep_rare, self.runtime)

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
        spool = Spool(scratch / "spool", self.options, self.part_bytes)
        spooled = spool.read(source, self.runtime)
        if spooled.findings.tells_decimals_apart and not self.options.keeps_decimals:
            if isinstance(source, StandardInput):
                raise RayvecError(
                    "A column of standard input has codes such as 38.0 beside others such as 39, "
                    "and keeping those apart takes a second reading. Save it to a file."
                )
            self.options = replace(self.options, keeps_decimals=True)
            (scratch / "spool").remove()
            return self.spool(source, scratch)
        findings, account = spooled.findings, spooled.findings.account
        placed, account.lines = place_chunks(spooled.chunks)
        account.empty_lines -= account.lines
        if not placed:
            what = source.entries[0].path if len(source.entries) == 1 else "The input"
            kind = "edges" if self.options.edges else "tokens"
            nulls = f" Each of its {account.null_rows:,} rows lacks a value." * bool(
                account.null_rows
            )
            raise RayvecError(f"{what} is empty: it holds no {kind}.{nulls} Check the input.")
        if len({chunk.holds_integers for chunk in spooled.chunks if chunk.tokens}) > 1:
            findings.warn("Some tokens are integers and some are text, so all are taken as text.")
        if account.null_rows:
            self.progress.note(f"skipped {counted(account.null_rows, 'row')} with a missing value")
        findings.tell(self.options, source.from_folders)
        return placed, account

    def _with_phrases(
        self, placed: Sequence[Placed], account: Account, scratch: Location
    ) -> tuple[pa.Table, list[EncodedFile]]:
        options, runtime, folder = self.options, self.runtime, scratch / "words"
        # A word that is too rare to keep may still be half of a phrase, and so change the others.
        least = min(options.min_count, options.phrase_min_count + 1)
        chunks = [it.chunk for it in placed]

        def check(words: int, text_bytes: int) -> None:
            check_size(words, account, least)
            if all(chunk.holds_integers for chunk in chunks):
                raise RayvecError(
                    "Phrases need text, and these tokens are integers. Drop --phrases."
                )
            check_driver_memory(words, text_bytes, max(self.token_copies, PHRASE_COPIES))

        words = count_vocabulary(chunks, least, None, scratch / "vocabulary", runtime, check)
        self.progress.stage("encoding")
        files = encode(placed, words.chunk_ids, folder, True, runtime)
        self.progress.stage("finding phrases")
        found = learn_phrases(Phrased(folder, files, words.table(), []), scratch, options, runtime)
        account.tokens_joined = account.tokens_read - sum(file.tokens for file in found.files)
        kept = self._frequent(found.counts, found.files, found.folder, account)
        write_phrases(self.folder / PHRASES, found.phrases)
        return kept

    def walk(self, placed: Sequence[Placed], account: Account, scratch: Location) -> Walked:
        from rayvec.corpus.walks import walk_edges  # it loads the compiler

        chunks, options = [it.chunk for it in placed], self.options
        return walk_edges(chunks, options, self.seed, account, scratch, self.runtime, self.progress)

    def _frequent(
        self, counts: pa.Table, files: Sequence[EncodedFile], folder: Location, account: Account
    ) -> tuple[pa.Table, list[EncodedFile]]:
        """The vocabulary and the encoded files, from files whose ids are rows of `counts`."""
        order = most_frequent(counts, self.options.min_count, self.options.max_vocab)
        check_size(len(order), account, self.options.min_count)
        return counts.take(order), self.renumber(files, folder, ids_in(order, len(counts)), [])

    def renumber(
        self, files: Sequence[EncodedFile], folder: Location, ids: Array, joins: Sequence[Joins]
    ) -> list[EncodedFile]:
        """Writes the encoded files from those in `folder`, whose token t becomes ids[t]."""
        target, final_ids = (self.folder / ENCODED).make_folder(), np.append(ids, np.int32(RARE))
        return list(self.runtime.map(renumber, files, folder, target, final_ids, joins))

    def save(
        self,
        source: Source,
        account: Account,
        files: list[EncodedFile],
        vocabulary: Callable[[], Iterable[pa.Table]],
    ) -> Corpus:
        account.tokens_kept = sum(file.tokens for file in files)
        account.tokens_dropped_rare = (
            account.tokens_read - account.tokens_joined - account.tokens_kept
        )
        words, digest = save_vocabulary(self.folder, vocabulary, files)
        options = self.options.stored()
        identity = source.identity() or {"digest": digest}
        identity |= {"content": digest} if self.options.own_tokenizer else {}
        identity |= {"seed": self.seed} if options.edges else {}
        return Corpus(self.folder, options, identity, digest, account, files, words).save()


def check_size(words: int, account: Account, min_count: int) -> None:
    if words < 2:
        raise RayvecError(
            f"The vocabulary has {counted(words, 'word')}, and training needs two: "
            f"of the {account.tokens_read:,} tokens read, "
            f"no others occur {min_count} or more times. "
            "Lower --min-count, or give more input."
        )
