"""The last step of negative sampling: sharing the common direction out between the two tables.

Negative sampling learns a bias, as an offset that all input vectors share, against an opposite one
in the output vectors. Shrinking one table along that direction and stretching the other changes no
u·v, so the objective leaves the split open. Yet it matters: an offset in the input vectors blurs
their cosines. One trainer's noise happens to push it into the output table, and merging averages
that noise away. So every run ends by setting the split, whatever its number of trainers.
"""

import numpy as np

from rayvec.cluster.actors import Actors
from rayvec.training.tables import Tables
from rayvec_workers.records import TABLES
from rayvec_workers.shard import Shard

_RATIO = 3.0  # the output offset over the input offset; one skip-gram trainer reaches about 2
_FREQUENT, _SAMPLES = 2**15, 4096


def balance_tables(actors: Actors) -> None:
    model = actors.model
    if model.loss != "ns":
        return
    words = min(model.vocabulary_size, _FREQUENT)
    ids = np.arange(0, words, -(-words // _SAMPLES))
    inputs, outputs = (
        Tables.of(actors).vectors(table).take(ids).mean(axis=0, dtype=np.float64)
        for table in TABLES
    )
    offset = float(np.linalg.norm(inputs))
    opposite = -float(outputs @ inputs) / offset if offset else 0.0
    # Without an opposite offset, too little has been learned for there to be a bias.
    if offset / 10 < opposite < _RATIO * offset:
        factor = (opposite / offset / _RATIO) ** 0.5
        actors.on_shards(Shard.stretch, (inputs / offset).astype(np.float32), (factor, 1 / factor))
