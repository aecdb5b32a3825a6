"""The account of an input: where every line and token went."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from typing import Any


@dataclass
class GraphAccount:
    """Counts of an input of edges."""

    nodes: int = 0
    edges: int = 0  # as they were read
    self_loops: int = 0
    repeated_edges: int = 0
    zero_weights: int = 0  # these are never walked
    dead_ends: int = 0  # nodes that no edge leaves

    def __str__(self) -> str:
        return "the graph has " + ", ".join(
            f"{count:,} {name.replace('_', ' ').removesuffix('s' * (count == 1))}"
            for name, count in vars(self).items()
            if count
        )


@dataclass
class FeatureAccount:
    """Counts of a vocabulary's subwords and attributes."""

    buckets: int = 0  # those that its n-grams use
    attributes: int = 0
    tokens_with_attributes: int = 0
    tokens_listed_only: int = 0  # not in the vocabulary: their vectors come from their attributes
    tokens_without_vectors: int = 0  # listed, but with no attribute that a token in it has


@dataclass
class Account:
    """Counts of an input. tokens_read = tokens_joined + tokens_dropped_rare + tokens_kept."""

    files: int = 0
    lines: int = 0  # lines, rows or sessions that hold a token
    empty_lines: int = 0
    null_rows: int = 0
    null_tokens: int = 0  # null or empty items of lists
    decoding_errors: int = 0
    tokens_read: int = 0
    tokens_unsegmented: int = 0  # those that look like whole clauses of Chinese, Japanese or Thai
    tokens_joined: int = 0  # each use of a phrase makes one token of two
    tokens_dropped_rare: int = 0
    tokens_kept: int = 0
    warnings: list[str] = field(default_factory=list)
    graph: GraphAccount | None = None  # under --edges, where lines and tokens are the walks'

    @property
    def lacks_many_tokens(self) -> bool:
        """Whether so many were dropped as rare that the encoded lines are not the input's."""
        return self.tokens_dropped_rare > 0.02 * self.tokens_read

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Account:
        graph = content.get("graph")
        return cls(**{**content, "graph": graph and GraphAccount(**graph)})

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def add(self, other: Account) -> None:
        for name in (f.name for f in fields(self) if f.type == "int"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
