"""A run's actors: starting them, replacing the dead, and following nodes that come and go."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from rayvec.cluster.needs import Workload
from rayvec.cluster.placement import UnschedulableError, ask_for_trainers, when_schedulable
from rayvec.cluster.plan import Plan, make_plan
from rayvec.cluster.schedule import Schedule
from rayvec.cluster.starter import START_SECONDS, Post, Starter
from rayvec.corpus.stream import trial_block, try_loading, warm_up
from rayvec.model.features import FeatureTable
from rayvec.options.sections import ClusterOptions
from rayvec.progress import Progress
from rayvec.runtime import Actor, Held, Node, Placement, Result, Runtime, WorkerLostError
from rayvec_workers.errors import WARNER
from rayvec_workers.kernels import Backend
from rayvec_workers.layout import Layout
from rayvec_workers.records import Vocabulary
from rayvec_workers.shard import Shard
from rayvec_workers.shard_client import Arguments, Future, ShardClient
from rayvec_workers.trainer import Item, Trainer

SECONDS_BETWEEN_LOOKS = 2.0
PING_SECONDS = 3.0
STALL_SECONDS_WHEN_STOPPING = 10.0  # a scheduler gives a stopped job half a minute or so


class Actors:
    """A run's trainers and shards, as its plan places them."""

    plan: Plan

    def __init__(
        self,
        workload: Workload,
        words: Vocabulary,
        options: ClusterOptions,
        runtime: Runtime,
        progress: Progress,
        features: FeatureTable | None = None,
    ) -> None:
        self.features = features or FeatureTable.none(len(words.counts))
        self.workload, self.model, self.options = workload, workload.model, options
        self.runtime, self.progress, self.words = runtime, progress, runtime.share(words)
        self.trainers: list[Actor[Trainer]] = []
        self.shards: list[Actor[Shard]] = []
        self._starter = Starter(runtime)
        self._known: dict[str, Node] = {}  # each as it was before this run claimed anything there
        self._gone: set[int] = set()  # the shards whose processes have ended
        self._planned_on: set[str] = set()
        self._looked = time.monotonic()
        self._meanwhile: Callable[[], None] = lambda: None
        self.preempted: set[str] = set()  # the nodes that the run has left at their notice

    def watch(self, is_stopping: Callable[[], bool], meanwhile: Callable[[], None]) -> None:
        """From now on, an actor that freezes is ended, and so counts as lost. `meanwhile` is
        called again and again while the trainers work."""
        usual, self._meanwhile = self.options.stall_seconds, meanwhile
        hurried = min(usual, STALL_SECONDS_WHEN_STOPPING)
        self.runtime.watch(lambda: hurried if is_stopping() else usual, WARNER.get())

    def notice(self) -> float:
        """Returns the seconds until the first node goes that the run needs; or infinity."""
        notices = self.runtime.notices()
        used = {place.node for place in (*self.plan.trainers, *self.plan.shards)}
        used |= {shard.place.node for shard in self.held_shards}
        fatal = set() if self.runtime.is_reserved else {notices.driver_node}
        used |= fatal
        leaving = {node: left for node, left in notices.seconds_left.items() if node in used}
        for node in sorted(leaving.keys() - self.preempted - fatal):
            self.preempted.add(node)
            self.progress.note(f"leaving the node {self._known[node].name}, which is shutting down")
        return min(leaving.values(), default=math.inf)

    def _nodes(self) -> list[Node]:
        nodes = self.runtime.nodes()
        if not self._known and any(node.busy for node in nodes):
            time.sleep(2)  # Ray frees the resources of tasks and actors a moment after they end
            nodes = self.runtime.nodes()
        for node in nodes:
            known = self._known.get(node.id)
            if known is None or (node.cpus, node.gpus) > (known.cpus, known.gpus):
                self._known[node.id] = node
        self._planned_on = {node.id for node in nodes}
        return [self._known[node.id] for node in nodes]

    @property
    def held_shards(self) -> list[Actor[Shard]]:
        """The shards that are still running."""
        return [shard for index, shard in enumerate(self.shards) if index not in self._gone]

    def _plan(self) -> Plan:
        plan = make_plan(self.workload, nodes := self._nodes(), self.options)
        shards, held = ([it.place for it in some] for some in (self.shards, self.held_shards))
        return plan.succeeding(shards, held, nodes, self.options.shard_labels).with_copies(nodes)

    def make_plan(self, seconds: float) -> None:
        """Plans for the cluster as it is now, or as it becomes within so many seconds."""
        self.plan = when_schedulable(self._plan, self.runtime, seconds)
        ask_for_trainers(self.options, self.runtime.nodes(), self.runtime)

    def start(self, round_number: int | None) -> None:
        """Starts the actors of the plan that are not running, and stops those that it lacks. New
        shards take over the rows of that round, if the old ones hold any."""
        trainers, shards = self._posts(plan := self.plan)
        self._starter.keep_only([*trainers, *shards])
        staying = _matched(plan.trainers, self.trainers)
        self._stop([actor for actor in self.trainers if actor not in staying])
        self.trainers = [
            actor or self._starter.start(post)
            for post, actor in zip(trainers, staying, strict=True)
        ]
        self._start_shards(shards, round_number)
        # A new node has all of this to compile, and its processes do so side by side.
        compiling = []
        if not plan.keeps_rows:
            compiling += [actor.call(Trainer.prepare_to_exchange) for actor in self.trainers]
            compiling += [actor.call(Shard.prepare_to_exchange) for actor in self.shards]
        starts = zip(plan.trainers, plan.flows, staying, strict=True)
        if new := {place.node for place, flow, old in starts if flow.tasks and not old}:
            self.runtime.ready_to_load(sorted(new), warm_up)
        self._wait_for(self.trainers)
        self.runtime.get(compiling)

    def _start_shards(self, posts: list[Post[Shard]], round_number: int | None) -> None:
        """The old shards stay until the new have the rows, so a death among those loses nothing."""
        staying = self._staying_shards(posts)
        shards = [staying.get(post.index) or self._starter.start(post) for post in posts]
        spare = [shard for index, shard in enumerate(shards) if index not in staying]
        try:
            self._wait_for(spare)
            if round_number is not None and spare:
                old = self.direct_client()
                self.runtime.get([new.call(Shard.take_over, old, round_number) for new in spare])
            spare = [shard for shard in self.held_shards if shard not in shards]
            self.shards, self._gone = shards, set()
        finally:
            self._stop(spare)

    def _staying_shards(self, posts: list[Post[Shard]]) -> dict[int, Actor[Shard]]:
        same_layout = self.shards if len(self.shards) == len(posts) else []
        return {
            index: shard
            for index, shard in enumerate(same_layout)
            if index not in self._gone and shard.place == posts[index].place
        }

    def _wait_for(self, actors: Sequence[Actor[Any]]) -> None:
        seconds = max(self.options.wait_seconds, START_SECONDS)
        self.runtime.wait_until_started([actor.handle for actor in actors], seconds)

    def _posts(self, plan: Plan) -> tuple[list[Post[Trainer]], list[Post[Shard]]]:
        gpu_share = min(place.gpus for place in plan.trainers) or 1.0
        backend = Backend(self.options.backend_name, self.options.device, plan.row_bytes, gpu_share)

        def post(
            kind: type[Held], index: int, places: Sequence[Placement], *rest: Any
        ) -> Post[Held]:
            name = self._known[places[index].node].name
            return Post(kind, index, len(places), places[index], name, (self.model, *rest))

        layout = Layout(len(plan.shards))
        return [
            post(Trainer, index, plan.trainers, self.words, place.threads, backend)
            for index, place in enumerate(plan.trainers)
        ], [
            post(Shard, index, plan.shards, layout, index, place.threads)
            for index, place in enumerate(plan.shards)
        ]

    @property
    def client(self) -> ShardClient:
        """The driver's way to the rows."""
        caller = self.runtime.caller([shard.handle for shard in self.shards])
        return ShardClient(self.model, Layout(len(self.shards)), caller)

    def direct_client(self) -> ShardClient:
        """Returns the other actors' way to the rows."""
        caller = self.runtime.direct_caller([shard.handle for shard in self.shards])
        return ShardClient(self.model, Layout(len(self.shards)), caller)

    def schedule_with(self, weights: tuple[int, ...]) -> Schedule:
        """Returns the plan's schedule, with the rounds shared out in these proportions."""
        return self.plan.with_weights(weights, list(self._known.values())).schedule

    def remove_dead(self) -> bool:
        """Stops the actors that no longer answer. Returns whether the shards all live. A shard has
        all the time to answer that the watchdog allows."""
        self.remove_stuck_trainers()
        dead = self._silent(self.held_shards, Shard.ping, lambda: None)
        self._gone |= {index for index, shard in enumerate(self.shards) if shard in dead}
        return bool(self.shards) and not self._gone

    def remove_stuck_trainers(self) -> None:
        """A trainer may be waiting for something that will never come, and is cheap to replace. So
        it has little time to answer."""
        deadline = time.monotonic() + PING_SECONDS

        def give_up_when_late() -> None:
            if time.monotonic() > deadline:
                raise WorkerLostError

        silent = self._silent(self.trainers, Trainer.ping, give_up_when_late)
        self.trainers = [actor for actor in self.trainers if actor not in silent]

    def _silent(
        self, actors: list[Actor[Held]], ping: Callable[[Held], None], meanwhile: Callable[[], None]
    ) -> list[Actor[Held]]:
        silent = []
        for actor, answer in [(actor, actor.call(ping)) for actor in actors]:
            try:
                self.runtime.get([answer], meanwhile)
            except WorkerLostError:
                silent.append(actor)
        self._stop(silent)
        return silent

    def could_spread(self) -> bool:
        """Whether nodes have joined that would change the plan, and are ready for it."""
        if time.monotonic() - self._looked < SECONDS_BETWEEN_LOOKS:
            return False
        self._looked = time.monotonic()
        joined = {node.id for node in self.runtime.nodes()} - self._planned_on
        if not (joined or self._starter.has_early):
            return False
        try:
            plan = self._plan()
        except UnschedulableError:
            plan = self.plan
        # A trainer on an old node must wait for the CPUs of the one that it replaces.
        (trainers, shards), used = self._posts(plan), {place.node for place in self.plan.trainers}
        staying = self._staying_shards(shards)
        early: list[Post[Any]] = [post for post in trainers if post.place.node not in used]
        early += [post for post in shards if post.index not in staying]
        is_ready = self._starter.start_early(early, functools.partial(self._prepare, plan))
        return is_ready and (plan.trainers, plan.shards) != (self.plan.trainers, self.plan.shards)

    def _prepare(self, plan: Plan, post: Post[Any], actor: Actor[Any]) -> Future:
        """Has an early actor import and compile all that its first round needs."""
        if post.kind is Trainer and (tasks := plan.flows[post.index].tasks):
            self.runtime.ready_to_load([], warm_up)
            loader = self.runtime.loader(trial_block)
            actor.call(Trainer.rehearse, functools.partial(try_loading, loader, tasks))
        return actor.call(post.kind.prepare_to_exchange)

    def from_trainers(self, calls: Sequence[Future]) -> list[Any]:
        """Waits for calls that may take long."""
        return self.runtime.get(calls, self._meanwhile)

    def on_trainers(
        self, method: Callable[[Trainer, *Arguments], Result], *arguments: *Arguments
    ) -> list[Result]:
        return self.runtime.get([actor.call(method, *arguments) for actor in self.trainers])

    def on_shards(
        self, method: Callable[[Shard, *Arguments], Result], *arguments: *Arguments
    ) -> list[Result]:
        return self.runtime.get([actor.call(method, *arguments) for actor in self.shards])

    def run(self, job: Callable[[ShardClient, Item], Result], items: list[Item]) -> list[Result]:
        """Runs the job on each item, in the trainers, one item a trainer at a time."""
        results = []
        for start in range(0, len(items), len(self.trainers)):
            pairs = zip(self.trainers, items[start:], strict=False)
            results += self.from_trainers(
                [actor.call(Trainer.run, job, wanted) for actor, wanted in pairs]
            )
        return results

    def _stop(self, actors: Sequence[Actor[Any]]) -> None:
        for actor in actors:
            self.runtime.stop(actor.handle)

    def stop_trainers(self) -> None:
        self._stop(self.trainers)
        self.trainers = []

    def close(self) -> None:
        """Stops all the actors. The run remembers where its shards were, in case it goes on."""
        self.stop_trainers()
        self._starter.keep_only([])
        self._stop(self.held_shards)
        self._gone = set(range(len(self.shards)))


def _matched(
    places: Sequence[Placement], actors: Sequence[Actor[Held]]
) -> list[Actor[Held] | None]:
    """Returns, for each placement, a running actor that has such a one, or None."""
    free = list(actors)
    matched: list[Actor[Held] | None] = []
    for place in places:
        at = next((at for at, actor in enumerate(free) if actor.place == place), None)
        matched.append(None if at is None else free.pop(at))
    return matched
