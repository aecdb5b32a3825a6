"""A cluster in this process, on which failures and notices strike at chosen calls."""

import dataclasses
import errno
import itertools
import os
import random
import signal
from concurrent.futures import Future

from rayvec import RayvecError
from rayvec.runtime import Notices, WorkerLostError
from rayvec.runtime.inline import Inline
from rayvec_workers.shard import Shard


class Later(Future):
    """Background work, which runs some calls later, or when it is waited for."""

    def __init__(self, work):
        super().__init__()
        self.work = work

    def run(self):
        work, self.work = self.work, None
        try:
            if work:
                self.set_result(work())
        except Exception as error:
            self.set_exception(error)
        except KeyboardInterrupt:  # which is for the main thread, as a real one never gets it
            self.set_exception(WorkerLostError("It was cut off."))
            raise

    def exception(self):
        self.run()
        return super().exception()


class Chaos(Inline):
    """Counts the calls to actors and to storage, and strikes just before those that are planned.

    A node that drains is gone some calls later, and a new one then joins. Its notice is long, or
    leaves no time for the round.
    """

    is_local = False

    def __init__(self, plan=(), seed=0, nodes=2, lives=(3, 30, 300), notices=(0, 30)):
        super().__init__()
        self.plan, self.random, self.size = list(plan), random.Random(seed), nodes
        self.lives, self.lengths = lives, notices
        self.steps, self.struck, self.names = [], [], (f"node-{n:02}" for n in itertools.count())
        self.restart()

    def restart(self):
        self.living, self.errors, self.coming, self.draining = {}, [], [], {}
        self.usable = [next(self.names) for _ in range(self.size)]

    def after(self, steps, action):
        self.coming.append((len(self.steps) + steps, action))

    def step(self, name):
        self.steps.append(name)
        for due in [it for it in self.coming if it[0] <= len(self.steps)]:
            if due in self.coming:
                self.coming.remove(due)
                due[1]()
        while self.plan and self.is_due(self.plan[0][0]):
            self.strike(self.plan.pop(0)[1])

    def is_due(self, when):
        return len(self.steps) >= when if isinstance(when, int) else self.steps[-1] == when

    def strike(self, kind):
        if kind is None:  # only a point to wait for
            return
        self.struck.append(kind)
        victims = [it for it in self.living if isinstance(it, Shard) == (kind == "shard")]
        if kind == "SIGTERM":
            signal.raise_signal(signal.SIGTERM)
        elif kind in ("trainer", "shard"):
            if victims:
                self.stop(self.random.choice(victims))
        elif kind == "drain":
            used = [node for node in self.usable if node in self.living.values()] or self.usable
            self.drain(self.random.sample(used, min(1, len(used))))
        elif kind == "power off":  # and no other node comes
            node = self.usable.pop()
            self.living = {actor: home for actor, home in self.living.items() if home != node}
        elif kind == "all drain":
            self.drain(list(self.usable))
        elif kind == "driver drains":
            self.draining["driver"] = self.random.choice(self.lengths)
        else:  # the last is as if the driver were killed: it can clean nothing up
            codes = {"outage": [errno.EIO] * 3, "full disk": [errno.ENOSPC] * 2}
            self.errors = codes.get(kind, [errno.EACCES] * 1000)

    def drain(self, nodes):
        for node in nodes:
            self.usable.remove(node)
            self.draining[node] = self.random.choice(self.lengths)
            self.after(self.random.choice(self.lives), lambda node=node: self.replace(node))

    def replace(self, node):
        self.living = {actor: home for actor, home in self.living.items() if home != node}
        del self.draining[node]
        self.usable.append(next(self.names))

    def sleep(self, _):
        for _ in range(100):
            self.step("sleep")

    def nodes(self):
        return [dataclasses.replace(self.node, id=name, name=name) for name in self.usable]

    def notices(self):
        return Notices(dict(self.draining), "driver")

    def touch_storage(self, verb):
        self.step(verb)
        if self.errors and (verb == "write" or self.errors[0] != errno.ENOSPC):
            code = self.errors.pop()
            raise OSError(code, os.strerror(code))

    def start(self, make, place, *arguments, **_):
        actor = make(*arguments)
        if place.node in self.usable:
            self.living[actor] = place.node
        self.step("start")
        return actor

    def wait_until_started(self, actors, seconds):
        if not all(actor in self.living for actor in actors):
            raise WorkerLostError("refused")

    def stop(self, actor):
        self.living.pop(actor, None)

    def call(self, actor, method, *arguments):
        self.step(method)
        try:
            self.get(arguments)
            if actor in self.living:
                result = getattr(actor, method)(*arguments)
                self.step(f"after {method}")
                if actor in self.living:
                    return result
        except (WorkerLostError, RayvecError) as error:
            return error
        return WorkerLostError("killed")

    def get(self, futures, meanwhile=lambda: None):
        meanwhile()
        for future in futures:
            if isinstance(future, Exception):
                raise future
        return list(futures)

    def have_ended(self, futures):
        """So failures also strike while a new node's actors are still starting."""
        return not futures or self.random.random() < 0.5

    def in_background(self, work):
        self.after(self.random.choice([1, 10, 50]), (later := Later(work)).run)
        return later
