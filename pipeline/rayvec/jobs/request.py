"""A command as it is understood: its options resolved, its input found, its small files read.

All of that happens before any work, so that a mistake shows at once.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rayvec.corpus.prepare import check_size
from rayvec.evaluation.files import read_questions
from rayvec.evaluation.questions import Questions
from rayvec.input.attributes.table import Attributes, AttributeTable
from rayvec.input.later import naming_what_is_lent
from rayvec.input.sources import MemoryTable, NoInput, Prepared, Source, source_of
from rayvec.options.given import Given
from rayvec.options.resolving import resolve
from rayvec.options.sections import Config, RunOptions
from rayvec.progress import Progress, showing_progress
from rayvec.store.prepared import Corpus
from rayvec.store.specs import RunSpec
from rayvec.store.written import written_by
from rayvec.training.alignment import Anchors
from rayvec.training.refresh import Refresh, lent_options, open_old_model
from rayvec.training.start import Start
from rayvec_workers.errors import RayvecError, warn
from rayvec_workers.storage.location import Location


@dataclass(frozen=True)
class Request:
    """All that a job needs to know of its command."""

    config: Config
    source: Source
    start: Start
    attributes: AttributeTable | None
    validation: Source | None
    also_read: list[dict[str, Any]]  # identities of the other files that a run rests on
    anchors: Anchors | None = None  # of --align-to
    questions: Sequence[Questions] = ()
    began: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, input: object, given: Given) -> Request:
        began, ours = time.monotonic(), written_by(RunOptions.of(given.values))
        source = _source_of(input, given, ours)
        old = open_old_model(given, ours) if given.values.get("init_from") else None
        lent = lent_options(old, given, source) if old else {}
        config = resolve(given, source.corpus.options if source.corpus else None, lent)
        if isinstance(source, MemoryTable):
            with naming_what_is_lent(config):
                source.check_columns(config.input)
        if source.corpus:
            source = Prepared(corpus := source.corpus.narrowed(config.input))
            if not old:
                check_size(corpus.words, corpus.account, corpus.options.min_count)
        held_out = config.scoring.validation
        validation = source_of(list(held_out), ours) if held_out else None
        if validation and validation.corpus:
            raise RayvecError(
                f"--validation takes files as they are, and {held_out[0]} is a prepared corpus."
            )
        earlier_key = old.spec.source.get("attribute_key") if old and old.spec else None
        attributes = (
            AttributeTable.read(config, ours, earlier_key) if config.model.attributes else None
        )
        start = Refresh.of(old, config) if old else Start()
        other = config.refresh.align_to
        anchors = Anchors.read(Location.of(other), config.model.dim) if other else None
        also_read = _also_read(source, config)
        request = cls(config, source, start, attributes, validation, also_read, anchors)
        return replace(request, questions=request.read_questions(request.spec()), began=began)

    def read_questions(self, spec: RunSpec) -> list[Questions]:
        """Reads the files of --eval, as `rayvec eval` would for a run of this spec."""
        tokenizer, files = self.config.input.own_tokenizer, self.config.scoring.eval
        return [read_questions(Location.of(file), spec, tokenizer=tokenizer) for file in files]

    @property
    def files_for_workers(self) -> list[Location]:
        return [*self.source.files(), *(self.validation.files() if self.validation else [])]

    @property
    def knows_its_input(self) -> bool:
        """Whether the input can be told from another before it is read.

        Data in memory cannot. Nor can what a user's tokenizer makes of files, as that may depend
        on anything, such as a list of stop words.
        """
        is_plain = self.source.entries and not self.config.input.own_tokenizer
        return bool(self.source.corpus or is_plain) or isinstance(self.source, NoInput)

    def identity(
        self, corpus: Corpus | None = None, earlier: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Returns all that is known of the inputs: before reading, or once there is a `corpus`.

        To compare with an `earlier` identity, the attributes are taken by the key that it had.
        """
        input = corpus.source if corpus and not self.knows_its_input else self.source.identity()
        identity, table = input | self.start.identity, self.attributes
        if table and earlier is not None:
            identity["attributes"] = "unreadable by that key"
            with contextlib.suppress(RayvecError):
                identity["attributes"] = table.keyed(earlier.get("attribute_key")).digest
        elif table and corpus:
            key = table.key_for(corpus.tokens())
            identity |= {"attribute_key": key, "attributes": table.keyed(key).digest}
        return identity

    def spec(self, corpus: Corpus | None = None) -> RunSpec:
        return RunSpec.of(self.config, self.identity(corpus), self.also_read)

    def changes_from(self, old: RunSpec, corpus: Corpus | None = None) -> list[str]:
        """Says what this request changes of earlier work, as far as can be told yet."""
        identity = self.identity(corpus, old.source) | self.alignment_identity
        return old.differences(RunSpec.of(self.config, identity, []))

    @property
    def alignment_identity(self) -> dict[str, str]:
        """Only a finished run records this, as an unfinished one has not used that model yet."""
        output = self.config.run.output
        return self.anchors.identity(Location.of(output)) if self.anchors and output else {}

    def attributes_of(self, identity: Mapping[str, Any]) -> Attributes | None:
        """Returns the attributes, as the job or the search of that identity takes them."""
        return self.attributes.keyed(identity.get("attribute_key")) if self.attributes else None


def _source_of(input: object, given: Given, ours: Sequence[Location]) -> Source:
    """`input` is None if there is none."""
    if given.values.get("epochs") != 0:
        if input is None:
            raise RayvecError("Name an input to train on.")
        return source_of(input, ours)
    if input is not None:
        warn("--epochs 0 trains nothing, so the input is not read.")
    return NoInput()


def _also_read(source: Source, config: Config) -> list[dict[str, Any]]:
    """Lists the files that an export of the run must not replace, besides the input itself."""
    paths = [*config.scoring.eval, *config.scoring.validation, config.model.attributes]
    for old in filter(None, (config.refresh.init_from, config.refresh.align_to)):
        paths += [old] * bool(Location.of(old).entry())  # a run guards itself
    first = [source.corpus.source] if source.corpus else []
    return first + [source_of(path).identity() for path in paths if path]


@contextlib.contextmanager
def requested(input: object, given: Given) -> Iterator[tuple[Request, Progress]]:
    """Begins a command that has an output, and shows its progress and warnings meanwhile."""
    if given.values.get("output") is None:
        raise RayvecError("Name a folder for the result with --output.")
    with showing_progress(given.values.get("quiet", False)) as progress:
        yield Request.of(input, given), progress
