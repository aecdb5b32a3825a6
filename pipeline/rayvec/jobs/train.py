"""`rayvec train`: finding what the output folder holds, and getting a corpus to train on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from rayvec.cluster.checks import admit_nodes, compiling_meanwhile
from rayvec.cluster.placement import UnschedulableError, ask_for_trainers
from rayvec.cluster.shared_files import SharedFiles
from rayvec.corpus.driver_memory import check_driver_memory, token_copies
from rayvec.corpus.prepare import Preparer
from rayvec.input.attributes.key import UnmatchedError
from rayvec.input.sources import RayDataset, source_of
from rayvec.jobs.connecting import SMALL_BYTES, Connector, connected
from rayvec.jobs.output import Output, held_output
from rayvec.jobs.request import Request, requested
from rayvec.jobs.run import NO_WATCHER, Watcher, train_job
from rayvec.model.loading import check_whole
from rayvec.options.given import Given
from rayvec.options.sections import InputOptions, ScoringOptions
from rayvec.progress import Progress
from rayvec.runtime import Runtime
from rayvec.runtime.connection import open_runtime
from rayvec.store.prepared import Corpus
from rayvec.store.runs import LEASE, Run
from rayvec.store.workspace import Job, Workspace
from rayvec.training.defaults import Extent, fitted_to
from rayvec_workers.errors import DivergedError, UnfitDeviceError, shown, warn
from rayvec_workers.storage.location import Location


def run_training(
    input: object, given: Given, connect: Connector = open_runtime, watcher: Watcher = NO_WATCHER
) -> Location:
    with requested(input, given) as (request, progress):
        return train_as_requested(request, progress, connect, watcher)


def train_as_requested(
    request: Request, progress: Progress, connect: Connector, watcher: Watcher
) -> Location:
    """Trains into the output folder, or resumes there, unless that holds the run already."""
    with held_output(request.config, Workspace, progress) as output:
        found: Run | Job | None = _earlier_work(output, request)
        if not (request.knows_its_input and isinstance(found, Run)):
            output.check_lease()
            if not isinstance(found, Run):
                output.files.check_names(request.config.model)
            with connected(request, progress, connect) as runtime:
                # Ray Data would leave a user's Dataset none of the CPUs that are asked for.
                if not isinstance(request.source, RayDataset):
                    ask_for_trainers(request.config.cluster, runtime.nodes(), runtime)
                found = _begin(found, output, request, runtime, progress)
                if isinstance(found, Job):
                    with _giving_up_on_failure(output):
                        corpus = _corpus_of(found, output, request, runtime, progress)
                        train_job(found.spec, corpus, request, output, runtime, progress, watcher)
        if isinstance(found, Run):
            is_cut = (found.report() or {}).get("share_trained", 1) < 1
            how = ", as it was ended early. To train all its epochs, choose another --output"
            progress.note(f"{output.folder} is already finished{how * is_cut}")
        return output.folder


def _earlier_work(
    output: Output[Workspace], request: Request, corpus: Corpus | None = None
) -> Run | Job | None:
    """Returns the folder's finished run or unfinished job, if it is this one as far as can be told.

    Any other work there gives way only to --overwrite.
    """
    run = output.files.finished()
    changes = request.changes_from(run.spec, corpus) if run else []
    is_alike = run and not changes and output.is_whole(functools.partial(check_whole, run))
    if run and is_alike and not (changes := _missing_scores(run, request.config.scoring)):
        return run
    if (job := output.files.job()) and not (job_changes := request.changes_from(job.spec, corpus)):
        return job
    if job and not job.was_refused:
        output.allow_replacing("an unfinished run made otherwise", job_changes)
    elif run:
        output.allow_replacing("a run made otherwise", changes)
    return None


def _missing_scores(run: Run, wanted: ScoringOptions) -> list[str]:
    """Says which files of --eval and --validation a finished run was not scored on."""
    last = ((run.report() or {}).get("epochs") or [{}])[-1]
    scored = {score["name"] for score in last.get("eval", [])}
    missing = [
        f"it was not scored on --eval {shown(file, 200)}, which `rayvec eval` can do"
        for file in wanted.eval
        if str(Location.of(file)) not in scored
    ]
    read = {uri for files in run.spec.also_read for uri, *_ in files.get("first_files", [])[:1]}
    for file in wanted.validation:
        is_read = not read or source_of(file).entries[0].path.uri in read  # older runs do not say
        if "validation_loss" not in last or not is_read:
            missing.append(f"its loss was not taken on --validation {shown(file, 200)}")
    return missing


def _begin(
    found: Run | Job | None,
    output: Output[Workspace],
    request: Request,
    runtime: Runtime,
    progress: Progress,
) -> Run | Job:
    """Makes this the folder's job. If the input has to be read for that, it may prove finished."""
    work = output.files
    if not (found and request.knows_its_input):
        options = request.config.input
        # The content of earlier work compares only under its own defaults, which may be others.
        if found and not (
            request.config.run.overwrite or (isinstance(found, Job) and found.was_refused)
        ):
            options = found.spec.input.restored(options.tokenizer)
        name, corpus = _prepare(options, work, request, runtime, progress)
        if isinstance(found := _earlier_work(output, request, corpus), Run):
            return found
        work.check_names(request.config.model)
        output.check_lease()
        if found is None:
            spec = request.spec(corpus)
            model = fitted_to(Extent.of(corpus), spec.model, request.config.from_data)
            input = replace(spec.input, keeps_decimals=corpus.options.keeps_decimals)
            work.begin(found := Job(replace(spec, model=model, input=input), name))
        found = replace(found, corpus=name)  # the same content, and surely still there
    assert isinstance(found, Job)
    output.check_lease()
    work.take_up(job := replace(found, was_refused=False))
    return job


def _prepare(
    options: InputOptions, work: Workspace, request: Request, runtime: Runtime, progress: Progress
) -> tuple[str | None, Corpus]:
    """Returns the name of the corpus's folder, if this run made it, and the corpus."""
    config, source, copies = request.config, request.source, token_copies(request.config)
    if source.corpus and not request.start.continues:
        check_driver_memory(source.corpus.words, source.corpus.text_bytes, copies)
        return None, source.corpus
    folder = work.locate(name := work.new_corpus_folder(config.run.work_dir))
    if config.run.work_dir:
        (probe := folder / "probe.json").write_json({}, durable=False)
        files = SharedFiles(request.files_for_workers, [work.folder / LEASE, probe])
        admit_nodes(files, config, runtime, trains=True)
    preparer = Preparer(
        folder, options, runtime, progress, token_copies=copies, seed=config.model.seed
    )
    takes_long = not runtime.is_local and source.work_bytes(options) > SMALL_BYTES
    with compiling_meanwhile(config, runtime) if takes_long else contextlib.nullcontext():
        return name, request.start.corpus(preparer, source)


def _corpus_of(
    job: Job, output: Output[Workspace], request: Request, runtime: Runtime, progress: Progress
) -> Corpus:
    work = output.files
    if job.corpus is None:
        assert request.source.corpus
        return request.source.corpus
    if work.has_corpus(job):
        return Corpus.open(work.locate(job.corpus))
    # A scratch disk was lost. The same input encodes to the same pieces, so the run can go on.
    warn("The encoded corpus is gone, and is made again.")
    name, corpus = _prepare(job.spec.input, work, request, runtime, progress)
    work.record(replace(job, corpus=name))
    return corpus


@contextlib.contextmanager
def _giving_up_on_failure(output: Output[Workspace]) -> Iterator[None]:
    """Gives the job up after a failure that other settings cure, so those need no --overwrite."""
    work = output.files
    try:
        yield
    except (DivergedError, UnmatchedError) as error:
        if isinstance(error, DivergedError) or not work.checkpoints.files():
            output.check_lease()
            work.abandon()
        raise
    except (UnschedulableError, UnfitDeviceError):  # the encoded corpus waits for the cure
        if not work.checkpoints.files() and (job := work.job()):
            output.check_lease()
            work.record(replace(job, was_refused=True))
        raise
