"""What `rayvec plan` suggests: other placements that the model of time finds clearly faster."""

from collections.abc import Sequence
from dataclasses import replace

from rayvec.cluster.costs import project
from rayvec.cluster.placement import UnschedulableError
from rayvec.cluster.plan import Plan, make_plan
from rayvec.options.sections import ClusterOptions
from rayvec.progress import counted
from rayvec.runtime import Node

_CLEARLY = 1.1


def advise(plan: Plan, nodes: Sequence[Node], options: ClusterOptions) -> list[str]:
    """Returns a sentence for each other placement that would be clearly faster."""
    seconds, advice = project(plan).seconds, []

    def gain(some: Sequence[Node], other_options: ClusterOptions) -> float:
        try:
            return seconds / project(make_plan(plan.workload, some, other_options)).seconds
        except UnschedulableError:
            return 0.0

    given = {"--shard-labels": options.shard_labels, "--shards": options.shards}
    if (times := gain(nodes, replace(options, shard_labels={}, shards=None))) > _CLEARLY:
        advice.append(
            f"With a shard on every node, training would be about {times:.1f} times as fast: "
            f"leave out {' and '.join(flag for flag, value in given.items() if value)}. "
            "Any node that is lost then costs all since the last checkpoint."
        )
    # The nodes that hold shards are the last to go, and then the largest.
    holders, training = (
        {place.node for place in places} for places in (plan.shards, plan.trainers)
    )
    used = [node for node in nodes if node.id in holders | training]
    used.sort(key=lambda node: (node.id in holders, node.gpus, node.cpus), reverse=True)
    counts = [len(used) >> halvings for halvings in range(1, len(used).bit_length())]
    gains = [(gain(used[:count], replace(options, trainers=None)), count) for count in counts]
    times, count = max(gains, default=(0.0, 0))
    if times > _CLEARLY:
        advice.append(
            f"On {counted(count, 'node')} in place of {len(used)}, training would be about "
            f"{times:.1f} times as fast."
        )
    return advice
