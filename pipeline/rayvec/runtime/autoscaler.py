"""A request that stands before Ray's autoscaler for as long as a run wants it.

`request_resources` has one slot for the whole cluster, and Ray Data's coordinator overwrites it at
each execution and every 20 s. So the request goes through that coordinator, which adds it to the
others, and drops it if it is not renewed. It has no public name. Where it is missing, or takes no
labels, the slot is written again and again.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import math
import threading
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources

_RENEW_SECONDS, _EXPIRE_SECONDS = 2.0, 60.0
_SELECTORS = "bundle_label_selectors"


class StandingRequest:
    """Stands from its making until it is withdrawn."""

    def __init__(self, bundles: Sequence[Mapping[str, float]], labels: Mapping[str, str]) -> None:
        self.wanted = (list(bundles), dict(labels))
        # Older versions take only whole amounts.
        self._bundles = [
            {key: math.ceil(value) for key, value in bundle.items()} for bundle in bundles
        ]
        self._selectors = [dict(labels)] * len(bundles) if labels else None
        self._id, self._withdrawn = f"rayvec-{uuid.uuid4().hex}", threading.Event()
        # Here, as two threads that import Ray Data at once may find it half loaded.
        importlib.import_module("ray.data")
        self._thread = threading.Thread(target=self._stand, daemon=True)
        self._thread.start()

    def withdraw(self) -> None:
        self._withdrawn.set()
        self._thread.join(_EXPIRE_SECONDS)

    def _stands(self) -> bool:
        """Whether to renew it. After Ray's shutdown it must not be, as that would start a new
        Ray."""
        return not self._withdrawn.is_set() and ray.is_initialized()

    def _stand(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):  # a lost cluster shows elsewhere
            try:
                self._through_coordinator()
            except (ImportError, AttributeError, TypeError):
                self._directly()

    def _through_coordinator(self) -> None:
        from ray.data._internal.cluster_autoscaler import get_or_create_autoscaling_coordinator

        coordinator = get_or_create_autoscaling_coordinator()
        labels = {"label_selectors": self._selectors} if self._selectors else {}
        while self._stands():
            renewal = coordinator.request_resources.remote(
                requester_id=self._id,
                resources=self._bundles,
                expire_after_s=_EXPIRE_SECONDS,
                **labels,
            )
            ray.get(renewal)
            self._withdrawn.wait(_RENEW_SECONDS)
        if ray.is_initialized():
            ray.get(coordinator.cancel_request.remote(self._id))

    def _directly(self) -> None:
        takes_labels = _SELECTORS in inspect.signature(request_resources).parameters
        labels: dict[str, Any] = {_SELECTORS: self._selectors} if takes_labels else {}
        while self._stands():
            request_resources(bundles=self._bundles, **labels)
            self._withdrawn.wait(_RENEW_SECONDS)
        if ray.is_initialized():
            request_resources(bundles=[])
