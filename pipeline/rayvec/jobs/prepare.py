"""`rayvec prepare`: a corpus in a folder of the user's, for any number of runs."""

from __future__ import annotations

from rayvec.corpus.prepare import Preparer
from rayvec.jobs.connecting import connected
from rayvec.jobs.output import Output, held_output
from rayvec.jobs.request import Request, requested
from rayvec.options.given import Given
from rayvec.store.corpus_folder import CorpusFolder
from rayvec.store.prepared import Corpus
from rayvec.store.specs import changes_between, earlier_defaults
from rayvec_workers.errors import RayvecError


def run_preparation(input: object, given: Given) -> Corpus:
    with requested(input, given) as (request, progress):
        config, source = request.config, request.source
        if source.corpus:
            raise RayvecError(
                f"{source.corpus.folder} is already prepared. Give it to `rayvec train`."
            )
        with held_output(config, CorpusFolder, progress) as output:
            if _holds_it(output, request) and request.knows_its_input:
                progress.note(f"{output.folder} is already prepared")
                return Corpus.open(output.folder)
            output.check_lease()
            output.files.check_names()
            with connected(request, progress, trains=False) as runtime:
                staged, seed = output.files.staged, config.model.seed
                corpus = Preparer(staged, config.input, runtime, progress, seed=seed).prepare(
                    source
                )
            if not _holds_it(output, request, corpus):
                output.publish()
            return Corpus.open(output.folder)


def _holds_it(output: Output[CorpusFolder], request: Request, new: Corpus | None = None) -> bool:
    """Whether the folder holds the corpus that is asked for, as far as can be told yet."""
    if (old := output.files.finished()) is None:
        return False
    changes = corpus_changes(old, request, new)
    if changes:
        output.allow_replacing("another prepared corpus", changes)
    return not changes and output.is_whole(old.check)


def corpus_changes(old: Corpus, request: Request, new: Corpus | None = None) -> list[str]:
    """Says how the corpus that is asked for differs from an old one."""
    config, settings = request.config, vars(request.config.input.stored())
    if old.seals is None:  # before format version 3, no config was implied
        for name in earlier_defaults(vars(old.options)):
            if config.origins.get(name) == "implied config":
                del settings[name]
    identity = request.identity(new, old.source) | {"seed": config.model.seed}
    return changes_between(vars(old.options), old.source, settings, identity)
