"""The result of an evaluation, and how it is shown. Coverage always stands beside a score."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from rayvec.recommend.recall import Recall


@dataclass(frozen=True)
class Score:
    """The result on one file or section. Metrics are None where nothing was covered."""

    name: str
    kind: str
    questions: int
    covered: int
    metrics: dict[str, float | None]
    sections: list[Score] = field(default_factory=list)
    recall: list[Recall] = field(default_factory=list)  # of sessions: over all, covered or not
    verdict: str | None = None  # if a baseline wins
    unseen: int | None = None  # of the covered, those that needed subwords or attributes

    @property
    def headline(self) -> tuple[str, float | None]:
        """The one figure that says most, and its name."""
        for first in self.recall[:1]:
            return f"recall@{first.k} of {first.method}", first.recall
        return next(iter(self.metrics.items()))

    def lines(self) -> list[str]:
        """Returns the score, and below it its details."""
        details = [*self.sections, *self.recall, *filter(None, [self.verdict])]
        return [str(self), *(f"  {detail}" for detail in details)]

    @property
    def figures(self) -> str:
        """For sessions, the recall comes first: the others pass over cases with unknown items."""
        figures = ", ".join(
            f"{name} {shown_metric(name, value)}" for name, value in self.metrics.items()
        )
        if not self.recall:
            return figures
        name, value = self.headline
        return f"{name} {shown_metric(name, value)} of all cases; by cosine, {figures}"

    def __str__(self) -> str:
        share = self.covered / max(1, self.questions)
        unseen = f", {self.unseen:,} of them with unseen tokens" if self.unseen else ""
        return (
            f"{os.path.basename(self.name)}: {self.figures} "
            f"(coverage {share:.1%}: {self.covered:,} of {self.questions:,}{unseen})"
        )


def shown_metric(name: str, value: float | None) -> str:
    is_share = name.startswith(("accuracy", "hit", "recall"))
    return "n/a" if value is None else format(value, ".1%" if is_share else ".3f")
