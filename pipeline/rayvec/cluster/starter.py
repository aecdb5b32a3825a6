"""Starting actors. On a node that joins they start early, while the others go on training."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Generic

from rayvec.runtime import Actor, Future, Held, Placement, Runtime

START_SECONDS = 60.0  # the least that a process is given to start


@dataclass(frozen=True)
class Post(Generic[Held]):
    """What a plan wants one trainer or shard to be."""

    kind: type[Held]
    index: int
    count: int  # of its kind, in the plan
    place: Placement
    node_name: str = field(compare=False)
    arguments: tuple[Any, ...] = field(compare=False)


class Starter:
    """Gives each post its actor. A new node takes many seconds to import and compile, and no
    other should wait for that."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._deadline = runtime, 0.0
        self._early: dict[Post[Any], tuple[Actor[Any], Future]] = {}

    @property
    def has_early(self) -> bool:
        return bool(self._early)

    def start(self, post: Post[Held]) -> Actor[Held]:
        if post in self._early:
            return self._early.pop(post)[0]
        name = f"{post.kind.__name__} {post.index} on {post.node_name}"
        handle = self._runtime.start(post.kind, post.place, *post.arguments, name=name)
        return Actor(self._runtime, handle, post.place)

    def start_early(
        self, posts: Collection[Post[Any]], prepare: Callable[[Post[Any], Actor[Any]], Future]
    ) -> bool:
        """Returns whether these are all prepared, or have failed, or have had time enough."""
        self.keep_only(posts)
        for post in posts:
            if post not in self._early:
                actor, self._deadline = self.start(post), time.monotonic() + 2 * START_SECONDS
                self._early[post] = actor, prepare(post, actor)
        calls = [call for _, call in self._early.values()]
        return self._runtime.have_ended(calls) or time.monotonic() > self._deadline

    def keep_only(self, posts: Collection[Post[Any]]) -> None:
        """Stops the other early actors."""
        for post in self._early.keys() - set(posts):
            self._runtime.stop(self._early.pop(post)[0].handle)
