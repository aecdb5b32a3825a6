"""A model as a pickle holds it: whole, and in plain types that a later release can read."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import pickle
from collections.abc import Callable
from typing import Any

from rayvec.corpus.subwords import Subwords
from rayvec.store.ranking import Ranking
from rayvec.store.specs import RunSpec
from rayvec.tokenizer_names import tokenizer_name
from rayvec.vectors.cached import gathered
from rayvec.vectors.composed import SubwordRows
from rayvec.vectors.stored import HeldRows, Stored
from rayvec_workers.errors import RayvecError

_VERSION = 4


def state_of(model: Stored) -> dict[str, Any]:
    nodes, ranking, held = model.nodes(), model.ranking(), model.subwords()
    return {
        "version": _VERSION,
        "path": str(model.path),
        "tokens": model.tokens,
        "counts": model.counts,
        "tables": [gathered(rows) for rows in model.tables],
        "spec": model.spec.to_json() if model.spec else None,
        "phrases": [dataclasses.asdict(phrase) for phrase in model.phrases()],
        "report": model.report(),
        "tokenizer": _or_none(pickle.dumps, model.tokenizer),
        "nodes": gathered(nodes) if nodes else None,
        "ranking": ranking.to_json() if ranking else None,
        "listed": model.listed,
        "subwords": held and (vars(held.subwords), held.buckets, gathered(held.rows)),
    }


def _or_none(convert: Callable[[Any], Any], tokenizer: Any) -> Any:
    """A function pickles as its name. If it has none, or the next program lacks it, the vectors
    still travel, and only splitting text is refused."""
    with contextlib.suppress(Exception):  # an object may raise anything to say that it cannot
        return convert(tokenizer)
    return None


def model_of_state(state: dict[str, Any]) -> Stored:
    from rayvec.corpus.phrase_table import Phrase

    if state["version"] > _VERSION:
        raise RayvecError("These vectors were pickled by a newer rayvec. Upgrade this one.")
    spec = state["spec"] and RunSpec.from_json(state["spec"])
    tokenizer = _or_none(pickle.loads, state["tokenizer"])
    if tokenizer and tokenizer_name(tokenizer) != spec.input.tokenizer:  # another of that name
        tokenizer = None
    nodes, ranking = state.get("nodes"), Ranking.from_json(state.get("ranking"))
    held = None
    if state.get("subwords"):
        lengths, buckets, values = state["subwords"]
        held = SubwordRows(Subwords(**lengths), buckets, HeldRows(values))
    return Stored(
        state["path"],
        state["tokens"],
        state["counts"],
        [HeldRows(values) for values in state["tables"]],
        spec=spec,
        phrases=[Phrase(**phrase) for phrase in state["phrases"]].copy,
        report=functools.partial(copy.deepcopy, state["report"]),
        tokenizer=tokenizer,
        nodes=lambda: None if nodes is None else HeldRows(nodes),
        ranking=lambda: ranking,
        listed=state.get("listed", 0),
        subwords=lambda: held,
    )
