"""Runs the stages that turn a source into a prepared corpus."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from rayvec.corpus.driver_memory import PHRASE_COPIES, check_driver_memory
from rayvec.corpus.encode import Placed, encode, place_chunks
from rayvec.corpus.phrase_table import Joins, Phrase, Phraser, join_phrases, write_phrases
from rayvec.corpus.phrases import learn_phrases, renumber
from rayvec.corpus.spool import Spool
from rayvec.corpus.user_items import UserItems
from rayvec.corpus.vocabulary import count_vocabulary, sort_counts
from rayvec.corpus.word_ids import RARE, look_up
from rayvec.input.findings import Findings
from rayvec.input.reader import PART_BYTES
from rayvec.input.sources import Source, StandardInput
from rayvec.options.sections import InputOptions
from rayvec.progress import SILENT, Progress, counted
from rayvec.runtime import Runtime
from rayvec.store.account import Account
from rayvec.store.pieces import Draft, EncodedFile, Pieces
from rayvec.store.prepared import ENCODED, Corpus, save_vocabulary
from rayvec.store.runs import PHRASES, USER_ITEMS
from rayvec.store.token_columns import positions
from rayvec_workers.errors import RayvecError
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort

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
    findings: Findings = field(default_factory=Findings)  # of the input, once it is spooled

    def prepare(self, source: Source) -> Corpus:
        """Counts the source, finds its phrases and encodes it."""
        options, runtime = self.options, self.runtime
        with self.scratch() as scratch:
            placed, account = self.spool(source, scratch)
            if options.edges or options.phrases:
                draft = (
                    self._walk(placed, scratch)
                    if options.edges
                    else self._phrased(placed, account, scratch)
                )
                return self.finish(source, account, draft, options.min_count)

            def check(words: int, text_bytes: int) -> None:
                check_size(words, account, options.min_count)
                check_driver_memory(words, text_bytes, self.token_copies)

            chunks, folder = [one.chunk for one in placed], scratch / "vocabulary"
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
        tokens = vocabulary["token"].combine_chunks()
        with self.scratch() as scratch:
            placed, account = self.spool(source, scratch)
            draft, joins = self.draft_with(lambda: tokens, phrases, placed, account, scratch)
            files = self._renumber(
                draft, positions(draft.counts["token"].combine_chunks(), tokens), joins
            )
        return self.save(source, account, files, lambda: [vocabulary])

    def draft_with(
        self,
        words: Callable[[], pa.Array],
        phrases: Sequence[Phrase],
        placed: Sequence[Placed],
        account: Account,
        scratch: Location,
    ) -> tuple[Draft, list[Joins]]:
        """Encodes spooled input with these words and phrases, or a graph's walks with its nodes.

        The draft's counts are those after the joins, which its files have yet to go through.
        """
        if self.options.edges:
            return self._walk(placed, scratch), []
        names = unjoined = words()
        joins: list[Joins] = []
        if phrases:
            phraser = Phraser.of(phrases, names)
            names, unjoined, joins = phraser.names, phraser.names[: phraser.words], phraser.passes
        self.progress.stage("encoding")
        ids = look_up([one.chunk for one in placed], unjoined, scratch / "ids", self.runtime)
        files = encode(placed, ids, folder := scratch / "words", True, self.runtime)
        counts = np.zeros(len(names), np.int64)
        for found, times, joined in self.runtime.map(_count, files, folder, joins):
            counts[found] += times
            account.tokens_joined += joined
        return Draft(folder, files, pa.table({"token": names, "count": counts})), joins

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
        self.findings = findings = spooled.findings
        account = findings.account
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

    def _phrased(self, placed: Sequence[Placed], account: Account, scratch: Location) -> Draft:
        options, runtime, folder = self.options, self.runtime, scratch / "words"
        # A word that is too rare to keep may still be half of a phrase, and so change the others.
        least = min(options.min_count, options.phrase_min_count + 1)
        chunks = [one.chunk for one in placed]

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
        found, phrases = learn_phrases(
            Draft(folder, files, words.table()), scratch, options, runtime
        )
        account.tokens_joined = account.tokens_read - sum(file.tokens for file in found.files)
        write_phrases(self.folder / PHRASES, phrases)
        return found

    def _walk(self, placed: Sequence[Placed], scratch: Location) -> Draft:
        from rayvec.corpus.walks import walk_edges  # it loads the compiler

        chunks, options = [one.chunk for one in placed], self.options
        return walk_edges(
            chunks, options, self.seed, self.findings, scratch, self.runtime, self.progress
        )

    def finish(
        self,
        source: Source,
        account: Account,
        draft: Draft,
        least: int,
        joins: Sequence[Joins] = (),
    ) -> Corpus:
        """Makes a corpus of a draft, with its most frequent tokens that occur `least` times.
        It uses the scratch folder."""
        folder, cap = self.folder / SCRATCH / "sorted", self.options.max_vocab
        found, ids = sort_counts(draft.counts, least, cap, folder, self.runtime)
        check_size(found.words, account, self.options.min_count)
        if draft.user_items is not None and (
            edges := UserItems.of(UserItems(draft.user_items).renumbered(ids))
        ):
            edges.write(self.folder / USER_ITEMS)
        return self.save(source, account, self._renumber(draft, ids, joins), found.blocks)

    def _renumber(self, draft: Draft, ids: Array, joins: Sequence[Joins]) -> list[EncodedFile]:
        """Writes the corpus's encoded files from a draft's, whose token t becomes ids[t]."""
        target, final_ids = (self.folder / ENCODED).make_folder(), np.append(ids, np.int32(RARE))
        return list(self.runtime.map(renumber, draft.files, draft.folder, target, final_ids, joins))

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


def _count(file: EncodedFile, folder: Location, joins: Sequence[Joins]) -> tuple[Array, Array, int]:
    """Returns a file's distinct ids after the joins, their counts, and the number of joins."""
    pieces = join_phrases(Pieces.read(folder, file), joins)
    ids, times = np.unique(pieces.tokens[pieces.tokens != RARE], return_counts=True)
    return ids, times, file.tokens - len(pieces.tokens)
