"""The output of `rayvec prepare`, where a new corpus is staged and then replaces any old one."""

from __future__ import annotations

from dataclasses import dataclass

from rayvec.store.prepared import ENCODED, MANIFEST, SEALED, STAGED, Corpus
from rayvec.store.publishing import check_free, is_half_published, publish, refuse_links
from rayvec.store.written import corpus_names
from rayvec_workers.storage.location import Location


@dataclass(frozen=True)
class CorpusFolder:
    folder: Location

    @property
    def staged(self) -> Location:
        return self.folder / STAGED

    def finished(self) -> Corpus | None:
        return Corpus.open(self.folder) if (self.folder / MANIFEST).exists() else None

    def settle(self) -> None:
        """Finishes an interrupted `publish`, and removes what an interrupted command left."""
        refuse_links(self.staged)
        if is_half_published(self.staged, MANIFEST):
            self.publish()
        self.tidy()

    def check_names(self) -> None:
        """Refuses now what would be in the way of the result."""
        ours = corpus_names(self.folder)
        check_free(self.folder, [MANIFEST, *SEALED, *([] if ours else [ENCODED])], ours)

    def publish(self) -> None:
        publish(self.staged, self.folder, MANIFEST, corpus_names)

    def tidy(self) -> None:
        if not is_half_published(self.staged, MANIFEST):
            (self.staged / MANIFEST).remove()  # first, or a part could be taken for the whole
            self.staged.remove()
