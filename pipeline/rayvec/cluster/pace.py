"""Fitting each trainer's share of a round to its speed, so that none waits long for a slow one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from rayvec.cluster.plan import Plan
from rayvec.options.sections import ClusterOptions
from rayvec.options.shares import EQUAL, FITTED, Weights, parse_shares
from rayvec_workers.errors import warn
from rayvec_workers.records import Tally

_MEMORY_SECONDS = 10.0  # a round counts for 1 / e as much after so much more training
# A change restarts the stream, and clocks are noisy. So the present shares must have cost this
# part of the time, and so many seconds.
_WORTH_PART, _WORTH_SECONDS = 0.1, 0.2
_FASTEST = 100  # the weight of the fastest trainer


class Pace:
    """Says in which proportions the trainers share a round.

    Speed is kept by node, from the time that its trainers take to compute. So the trainers of one
    machine always keep the plan's proportions, and no clock has a part in such a run.
    """

    def __init__(self, options: ClusterOptions) -> None:
        shares = options.shares or (EQUAL if options.threads == 1 else FITTED)
        self._fits = shares == FITTED
        self._given = {} if shares in (EQUAL, FITTED) else parse_shares(shares)
        # By node, for each unit of the plan's weights.
        self._tokens, self._seconds = defaultdict[str, float](float), defaultdict[str, float](float)

    def note(self, plan: Plan, tallies: Mapping[int, Tally]) -> None:
        """Takes what each trainer did in a round."""
        longest = max(tally.compute_seconds for tally in tallies.values())
        for totals in (self._tokens, self._seconds):
            for node in totals:
                totals[node] *= math.exp(-longest / _MEMORY_SECONDS)
        for trainer, tally in tallies.items():
            node = plan.trainers[trainer].node
            self._tokens[node] += tally.tokens / plan.schedule.weights[trainer]
            self._seconds[node] += tally.compute_seconds

    def weights(self, plan: Plan, cursor: int, present: Weights) -> Weights:
        """Returns the weights for the round that starts at `cursor`."""
        if not self._fits:
            return self._given_weights(cursor, plan.schedule.weights)
        nodes = [place.node for place in plan.trainers]
        if len(set(nodes)) == 1 or not all(self._tokens[node] for node in nodes):
            return present
        speeds = [
            weight * self._tokens[node] / self._seconds[node]
            for node, weight in zip(nodes, plan.schedule.weights, strict=True)
        ]
        wasted = waiting_part(present, speeds)
        measured = min(self._seconds[node] / nodes.count(node) for node in set(nodes))
        if wasted < _WORTH_PART or wasted / (1 - wasted) * measured < _WORTH_SECONDS:
            return present
        return tuple(max(1, round(_FASTEST * speed / max(speeds))) for speed in speeds)

    def _given_weights(self, cursor: int, planned: Weights) -> Weights:
        start = max((start for start in self._given if start <= cursor), default=-1)
        if len(weights := self._given.get(start, planned)) != len(planned):
            warn(
                f"--shares has {len(weights)} weights from piece {start} on, and the run has "
                f"{len(planned)} trainers. They get shares by their threads."
            )
            weights = self._given[start] = planned
        return weights


def waiting_part(weights: Sequence[float], speeds: Sequence[float]) -> float:
    """Returns the part of a round's time that shares in proportion to the speeds would save."""
    slowest = max(weight / speed for weight, speed in zip(weights, speeds, strict=True))
    return 1 - sum(weights) / sum(speeds) / slowest
