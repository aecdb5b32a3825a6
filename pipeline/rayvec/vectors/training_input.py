"""`eval --train`: the baselines, from the input that a model was trained on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator

from rayvec.corpus.holdout import Holdout
from rayvec.corpus.prepare import Preparer
from rayvec.options import InputOptions
from rayvec.progress import Quiet
from rayvec.readers.sources import resolve
from rayvec.runtime.in_process import InProcess
from rayvec.store.prepared import Corpus
from rayvec.vectors.baselines import baseline_places
from rayvec.vectors.questions import NextItems
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location


@contextlib.contextmanager
def baselines_from(
    given: object, options: InputOptions
) -> Iterator[Callable[[NextItems], dict[str, Array]]]:
    """A function from held-out sessions to the baselines' places. Its first call reads the input,
    and keeps every item, however rare."""
    source = resolve(given)
    options = dataclasses.replace(options, min_count=1, max_vocab=None, phrases=0)
    with (
        tempfile.TemporaryDirectory(prefix="rayvec-") as folder,
        contextlib.closing(InProcess()) as runtime,
    ):

        @functools.cache
        def corpus() -> Corpus:
            if isinstance(source, Corpus):
                return source
            return Preparer(Location.of(folder), options.restored(), runtime, Quiet()).prepare(
                source
            )

        def places(sessions: NextItems) -> dict[str, Array]:
            cases = sessions.cases(corpus().tokens())
            return baseline_places(corpus(), Holdout(), cases, runtime, Quiet())

        yield places
