"""`rayvec prepare`: a corpus in a folder of the user's, for any number of runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rayvec.cluster.checks import admit_nodes
from rayvec.config import make_config
from rayvec.corpus.prepare import Preparer
from rayvec.options import Config
from rayvec.progress import showing_progress
from rayvec.readers.attributes import Attributes, read_attributes
from rayvec.readers.memory import InMemory
from rayvec.readers.sources import Files, Source, resolve, written_by
from rayvec.runtime.connection import open_runtime
from rayvec.store.lease import leased
from rayvec.store.prepared import ENCODED, MANIFEST, STAGED, VOCABULARY, Corpus
from rayvec.store.publishing import check_free, is_staged, publish, refuse_links
from rayvec.store.runs import LEASE, PHRASES
from rayvec.store.specs import changed_input, changed_settings, earlier_defaults
from rayvec.store.written import corpus_names
from rayvec.training.engine import address_for
from rayvec_workers.errors import DamagedFileError, RayvecError, UnwritableError
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort


def output_of(config: Config) -> Location:
    if config.run.output is None:
        raise RayvecError("Name a folder for the result with --output.")
    return Location.of(config.run.output)


def source_of(given: object, config: Config, ours: Sequence[Location]) -> Source | Corpus:
    source = resolve(given, ours)
    if isinstance(source, InMemory):
        source.check_columns(config.input)
    return source


def config_for(source: Source | Corpus, config: Config) -> Config:
    """A prepared corpus of events or edges implies a config, as those do themselves."""
    if not isinstance(source, Corpus):
        return config
    return make_config(config.given, prepared=source.options)


def attributes_of(
    config: Config, source: Source | Corpus, ours: Sequence[Location]
) -> Attributes | None:
    """Reads the table, so that a bad one stops the command before any work."""
    if config.model.attributes is None:
        return None
    lowercase = (source.options if isinstance(source, Corpus) else config.input).lowercase
    return read_attributes(
        config.model.attributes, replace(config.input, lowercase=lowercase), ours
    )


def other_inputs(source: Source | Corpus, config: Config) -> list[dict[str, Any]]:
    """The identities of the files that a run rests on besides its input, which exports spare."""
    scoring, identities = config.scoring, [source.source] if isinstance(source, Corpus) else []
    paths = [*scoring.eval, *scoring.validation, config.model.attributes]
    if (old := config.refresh.init_from) and Location.of(old).entry():  # a run guards itself
        paths.append(old)
    found = (resolve(path) for path in paths if path)
    return identities + [files.identity() for files in found if isinstance(files, Files)]


def is_whole(check: Callable[[], None], config: Config) -> bool:
    """Whether the result in --output passes its check. A damaged one gives way to --overwrite."""
    try:
        check()
    except DamagedFileError as error:
        if not config.run.overwrite:
            raise RayvecError(f"{error} Or pass --overwrite to make it anew.") from error
        return False
    return True


def samples_of(source: Source | Corpus) -> list[Location]:
    """A few of the input's files, one for each folder, to check that workers can see them."""
    if isinstance(source, Corpus):
        return [source.folder / MANIFEST]
    entries = source.entries if isinstance(source, Files) else []
    return list({entry.path.parent: entry.path for entry in entries}.values())[:32]


def run_preparation(given: object, config: Config) -> Corpus:
    folder, options, seed = output_of(config), config.input, config.model.seed
    source, staged = source_of(given, config, written_by(config)), folder / STAGED
    if isinstance(source, Corpus):
        raise RayvecError(f"{source.folder} is already prepared. Give it to `rayvec train`.")

    def is_done(identity: dict[str, object]) -> bool:
        if not (folder / MANIFEST).exists():
            return False
        old = Corpus.open(folder)
        implied = config.implied.keys() & earlier_defaults(vars(old.options))
        settings = {
            k: v for k, v in vars(options.stored()).items() if old.seals or k not in implied
        }
        changes = changed_settings(vars(old.options), settings)
        changes += changed_input(old.source, identity | {"seed": seed})
        if changes and not config.run.overwrite:
            raise RayvecError(
                f"{folder} holds another prepared corpus: {'; '.join(changes)}. "
                "Pass --overwrite to replace it, or choose another --output."
            )
        return not changes and is_whole(old.check, config)

    def is_prepared() -> bool:
        if done := isinstance(source, Files) and is_done(source.identity()):
            progress.note(f"{folder} is already prepared")
        return done

    with showing_progress(config.run.quiet) as progress, contextlib.ExitStack() as stack:
        try:
            lease = stack.enter_context(leased(folder, progress))
        except UnwritableError:
            if is_prepared():
                return Corpus.open(folder)
            raise
        refuse_links(staged)
        if is_staged(staged, MANIFEST):
            publish(staged, folder, MANIFEST, corpus_names)
        staged.remove()
        if is_prepared():
            return Corpus.open(folder)
        ours = corpus_names(folder)
        check_free(folder, [MANIFEST, VOCABULARY, PHRASES, *([] if ours else [ENCODED])], ours)
        try:
            with open_runtime(address_for(source, config), progress) as runtime:
                shared = [folder / LEASE, *samples_of(source)]
                admit_nodes(shared, config, runtime, progress, trains=False)
                corpus = Preparer(staged, options, runtime, progress, seed=seed).prepare(source)
            done = is_done(corpus.source)
        except BaseException:
            with best_effort():
                lease.check()
                _discard(staged)
            raise
        lease.check()
        if not done:
            publish(staged, folder, MANIFEST, corpus_names)
        _discard(staged)
        return Corpus.open(folder)


def _discard(staged: Location) -> None:
    (staged / MANIFEST).remove()  # first, or a part of the corpus could be taken for the whole
    staged.remove()
