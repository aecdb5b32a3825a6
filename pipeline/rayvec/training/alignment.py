"""--align-to: turning a finished run onto another model, so that their vectors can be compared.

Training leaves the axes to chance. Rotating both tables by one orthogonal matrix changes no inner
product, and so no answer. The best such matrix is U Vᵀ, where U Σ Vᵀ = Σ count · new · oldᵀ over
the shared tokens' unit vectors (orthogonal Procrustes).
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from rayvec.cluster.actors import Actors
from rayvec.input.attributes.key import UnmatchedError
from rayvec.model.loading import open_model
from rayvec.model.search import unit
from rayvec.progress import counted
from rayvec.report.record import AlignmentReport
from rayvec.store.prepared import Corpus
from rayvec.store.token_columns import positions
from rayvec.training.tables import Tables
from rayvec_workers.errors import RayvecError, shown, warn
from rayvec_workers.records import INPUT, Array
from rayvec_workers.shard import Shard
from rayvec_workers.storage.location import Location
from rayvec_workers.threads import one_blas_thread

_TOKENS, _BYTES = 2**16, 2**26  # each model's most frequent take part, up to either limit


@dataclass(frozen=True)
class Anchors:
    """The other model's frequent tokens. They are read at once, as the run may replace it."""

    path: Location
    tokens: pa.Array
    vectors: Array  # of length 1

    @classmethod
    def read(cls, path: Location, dim: int) -> Anchors:
        if (model := open_model(path)).dim != dim:
            raise RayvecError(
                f"{path} has {model.dim} dimensions, and this run {dim}. To align them, pass "
                f"--dim {model.dim}."
            )
        ids = np.arange(min(model.words, _TOKENS, _BYTES // (4 * dim)))
        return cls(path, model.tokens.take(ids), unit(model.tables[INPUT].take(ids)))

    def identity(self, output: Location) -> dict[str, str]:
        """Tells these from another model's. One in the `output` is replaced by the run itself."""
        if self.path.is_same(output) or output.real.holds(self.path.real):
            return {}
        return {"aligned_to": hashlib.sha256(self.vectors.tobytes()).hexdigest()[:16]}

    def match(self, corpus: Corpus) -> Alignment:
        tokens = replace(corpus, words=min(corpus.words, _TOKENS)).tokens()
        ids = positions(self.tokens, tokens)
        if not (shared := int(np.count_nonzero(ids >= 0))):
            raise UnmatchedError(
                f"{self.path} has tokens such as {shown(self.tokens[0].as_py())}, and the input "
                f"none of its frequent ones, but {shown(tokens[0].as_py())}. Check --align-to."
            )
        if shared < min(self.vectors.shape[1], len(tokens)):
            warn(
                f"The input shares only {counted(shared, 'frequent token')} with {self.path}. "
                "That is fewer than the dimensions, so the other tokens will not line up."
            )
        weights = corpus.counts[ids[ids >= 0]]  # a rare token's vector is mostly chance
        return Alignment(ids[ids >= 0], self.vectors[ids >= 0], weights)


@dataclass(frozen=True)
class Alignment:
    ids: Array  # of the shared tokens, in this run
    targets: Array
    weights: Array

    def _vectors(self, actors: Actors) -> Array:
        return unit(Tables.of(actors).vectors(INPUT).take(self.ids))

    def rotate(self, actors: Actors) -> None:
        weighted = self._vectors(actors) * self.weights[:, None]
        with one_blas_thread():
            left, _, right = np.linalg.svd(weighted.T @ self.targets)
            rotation = (left @ right).astype(np.float32)
        actors.on_shards(Shard.multiply, [rotation, rotation])

    def report(self, actors: Actors) -> AlignmentReport:
        cosines = (self._vectors(actors) * self.targets).sum(axis=1)
        mean = float(np.average(cosines, weights=self.weights))
        return AlignmentReport(tokens=len(self.ids), mean_cosine=mean)
