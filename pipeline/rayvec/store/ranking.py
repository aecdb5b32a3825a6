"""How a run ranks recommendations."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rayvec.options.sections import ModelOptions

FADE = 0.7  # an item of a history weighs so much of the one after it
UNFITTED_REPEAT = (1.0, 1.0, 0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Ranking:
    """The weights of an item's score. With v for input vectors and u for output vectors, `last`
    weighs v·u, u·v, v·v and u·u of the history's last item and the candidate, and `history` the
    same of the history's fading mean. `popularity` weighs the log of the candidate's count.

    Under hierarchical softmax, the first of each four make the input h, and the rest are zero.

    Where items may repeat, one of the history gets more: `repeat` weighs 1, the log of its count
    there, the log of the history's length, the sum of its fading weights, and whether it is the
    last.
    """

    last: tuple[float, ...]
    history: tuple[float, ...]
    popularity: float
    fade: float = FADE
    listed: float | None = None  # is added for an item that only --attributes knows
    repeat: tuple[float, ...] | None = None  # of a run with --repeats

    @classmethod
    def own(cls, model: ModelOptions) -> Ranking:
        """Returns the model's own prediction: negative sampling learns v·u = log p − log(noise)."""
        popularity = model.ns_exponent if model.loss == "ns" else 0.0
        last, fade = (0.0, 1.0) if model.is_unordered else (0.5, FADE)  # a set has no last item
        repeat = UNFITTED_REPEAT if model.repeats else None
        return cls((last, 0.0, 0.0, 0.0), (1 - last, 0.0, 0.0, 0.0), popularity, fade, None, repeat)

    def with_weights(self, weights: Iterable[float]) -> Ranking:
        """Undoes `weights`, to five digits."""
        rounded = [float(f"{weight:.5g}") for weight in weights]
        repeat = tuple(rounded[9:]) or None
        return Ranking(tuple(rounded[:4]), tuple(rounded[4:8]), rounded[8], self.fade, None, repeat)

    @classmethod
    def from_json(cls, content: dict[str, Any] | None) -> Ranking | None:
        if content is None:
            return None
        last, history = (tuple(map(float, content[name])) for name in ("last", "history"))
        if not len(last) == len(history) == 4:
            raise ValueError("a ranking has four weights for the last item and for the history")
        listed = None if content.get("listed") is None else float(content["listed"])
        repeat = tuple(map(float, content.get("repeat") or ())) or None
        if repeat and len(repeat) != len(UNFITTED_REPEAT):
            raise ValueError("a ranking has five weights for a repeat")
        popularity, fade = float(content["popularity"]), float(content["fade"])
        return cls(last, history, popularity, fade, listed, repeat)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def weights(self) -> list[float]:
        return [*self.last, *self.history, self.popularity, *(self.repeat or ())]

    @property
    def is_blend(self) -> bool:
        """Whether it uses more than v·u."""
        return any(self.last[1:] + self.history[1:])
