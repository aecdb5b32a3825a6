"""A model as a pickle holds it: whole, and in plain types that a later release can read."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
from collections.abc import Callable
from typing import Any

from rayvec.corpus.user_items import UserItems
from rayvec.model.composed import SubwordRows
from rayvec.model.rows import HeldRows, gathered
from rayvec.model.subwords import Subwords
from rayvec.model.trained import RunDetails, TrainedModel
from rayvec.options.tokenizer_names import tokenizer_name
from rayvec_workers.errors import RayvecError

_VERSION = 4


def state_of(model: TrainedModel) -> dict[str, Any]:
    run, held = model.run, model.subwords
    return {
        "version": _VERSION,
        "path": str(model.path),
        "tokens": model.tokens,
        "counts": model.counts,
        "tables": [gathered(rows) for rows in model.tables],
        **(run.to_json() if run else {"spec": None}),
        "tokenizer": _or_none(pickle.dumps, run and run.tokenizer),
        "nodes": gathered(run.nodes) if run and run.nodes else None,
        "listed": model.listed,
        "edges": model.edges.pairs if model.edges else None,
        "subwords": held and (vars(held.subwords), held.buckets, gathered(held.rows)),
    }


def _or_none(convert: Callable[[Any], Any], tokenizer: Any) -> Any:
    """Pickles or unpickles a tokenizer, or gives None if that fails.

    A function pickles as its name. If it has none, or the next program lacks it, the vectors still
    travel, and only splitting text is refused.
    """
    with contextlib.suppress(Exception):  # an object may raise anything to say that it cannot
        return convert(tokenizer)
    return None


def model_of_state(state: dict[str, Any]) -> TrainedModel:
    if state["version"] > _VERSION:
        raise RayvecError("These vectors were pickled by a newer rayvec. Upgrade this one.")
    held = None
    if state.get("subwords"):
        lengths, buckets, values = state["subwords"]
        held = SubwordRows(Subwords(**lengths), lambda: (buckets, HeldRows(values)))
    return TrainedModel(
        state["path"],
        state["tokens"],
        state["counts"],
        [HeldRows(values) for values in state["tables"]],
        listed=state.get("listed", 0),
        subwords=held,
        run=state["spec"] and _details_of(state),
    )


def _details_of(state: dict[str, Any]) -> RunDetails:
    nodes = None if state.get("nodes") is None else HeldRows(state["nodes"])
    edges = None if state.get("edges") is None else UserItems(state["edges"])
    details, tokenizer = (
        RunDetails.of(state, nodes, edges),
        _or_none(pickle.loads, state["tokenizer"]),
    )
    is_own = tokenizer and tokenizer_name(tokenizer) == details.spec.input.tokenizer
    return dataclasses.replace(details, tokenizer=tokenizer) if is_own else details
