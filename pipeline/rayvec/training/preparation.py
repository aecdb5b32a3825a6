"""`rayvec prepare`: a corpus in a folder of the user's, for any number of runs."""

from __future__ import annotations

import contextlib

from rayvec.config import Config
from rayvec.corpus.inputs import Files, Source, resolve
from rayvec.corpus.options import CorpusOptions
from rayvec.corpus.prepare import Preparer
from rayvec.corpus.prepared import ENCODED, MANIFEST, VOCABULARY, Corpus
from rayvec.lease import leased
from rayvec.progress import showing_progress
from rayvec.publishing import is_staged, publish
from rayvec.runs import LEASE, PHRASES
from rayvec.runtime.connection import connect
from rayvec.training.checks import check_visible
from rayvec.training.recipes import changed_input, changed_settings
from rayvec_workers.errors import RayvecError
from rayvec_workers.storage import Location

_STAGED = "_rayvec-staged"
_RESULT = (MANIFEST, VOCABULARY, PHRASES, ENCODED)


def output_of(config: Config) -> Location:
    if config.output is None:
        raise RayvecError("Name a folder for the result with --output.")
    return Location.of(config.output)


def samples_of(source: Source | Corpus) -> list[Location]:
    """A few of the input's files, one for each folder, to check that workers can see them."""
    if isinstance(source, Corpus):
        return [source.folder / MANIFEST]
    entries = source.entries if isinstance(source, Files) else []
    return list({entry.path.parent: entry.path for entry in entries}.values())[:32]


def run_preparation(given: object, config: Config) -> Corpus:
    folder, options = output_of(config), CorpusOptions.of(config)
    source, staged = resolve(given, [folder]), folder / _STAGED
    if isinstance(source, Corpus):
        raise RayvecError(f"{source.folder} is already prepared. Give it to `rayvec train`.")
    with showing_progress(config.quiet) as progress, leased(folder, progress):
        if is_staged(staged, MANIFEST):
            publish(staged, folder, _RESULT)
        old = Corpus.open(folder) if (folder / MANIFEST).exists() else None
        for path in [] if old else [folder / name for name in _RESULT]:
            if path.exists():
                raise RayvecError(
                    f"{path} exists and is not part of a prepared corpus, so it will not be "
                    "replaced. Move it away, or choose another --output."
                )

        def is_done(identity: dict[str, object]) -> bool:
            if old is None:
                return False
            changes = changed_settings(old.options, options.recorded()) + changed_input(
                old.source, identity
            )
            if changes and not config.overwrite:
                raise RayvecError(
                    f"{folder} holds another prepared corpus: {'; '.join(changes)}. "
                    "Pass --overwrite to replace it, or choose another --output."
                )
            return not changes

        if isinstance(source, Files) and is_done(source.identity()):
            progress.note(f"{folder} is already prepared")
            return Corpus.open(folder)
        staged.remove()
        try:
            progress.stage("starting Ray")
            with connect(config.address) as runtime:
                check_visible([folder / LEASE, *samples_of(source)], runtime)
                corpus = Preparer(staged, options, runtime, progress).prepare(source)
            done = is_done(corpus.source)
        except BaseException:
            with contextlib.suppress(RayvecError):
                staged.remove()
            raise
        if not done:
            publish(staged, folder, _RESULT)
        staged.remove()
        return Corpus.open(folder)
