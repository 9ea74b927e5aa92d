"""The requests that tuning sends. Uniform keys would miss any cache, and so hide its effect."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays, join_batches
from hotrow.common.atomic import replacing_file
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.encoder import encoding_of
from hotrow.graph_surgery.analysis.batching import with_batching_verdict
from hotrow.graph_surgery.analysis.sample_inputs import draw_inputs
from hotrow.serving.scoring.inputs import read_inputs
from hotrow.serving.triton.repository.deployment import Ensemble

_ROWS = 100_000
_EXPORTED_ROWS = 4096
_POWER = 1.05
# A prime beyond any table's size, so that multiplying by it shuffles the rows.
_SHUFFLE = 2654435761


def pick_skewed(random: np.random.Generator, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Draw a position below each size from a power law, with the hot positions scattered."""
    span = (sizes + 1.0) ** (1 - _POWER) - 1
    ranks = ((span * random.random(len(sizes)) + 1) ** (1 / (1 - _POWER))).astype(np.int64) - 1
    return np.asarray(np.minimum(ranks, sizes - 1) * _SHUFFLE % sizes)


def count_rows(inputs: Arrays) -> int:
    return len(next(iter(inputs.values())))


def workload(bundle: Bundle, data: Path | None, ensemble: Ensemble | None = None) -> Arrays:
    """Return the first rows of `data`, or else rows with skewed keys from the bundle's tables."""
    if ensemble:
        return ensemble.sample_inputs(data)
    manifest = with_batching_verdict(bundle).manifest
    if not manifest.is_batched:
        why = manifest.why_unbatched or "its rows are not known to be independent"
        raise HotrowError(f"{bundle.folder}: cannot tune a model that is not batched: {why}")
    if data is None:
        return draw_inputs(bundle, _ROWS, pick_skewed)
    batches: list[Arrays] = []
    for inputs, _ in read_inputs(data, encoding_of(bundle)):
        batches.append(bundle.manifest.conform(inputs))
        if sum(map(count_rows, batches)) >= _ROWS:
            break
    if not sum(map(count_rows, batches)):
        raise HotrowError(f"{data}: found no rows to send")
    return {name: array[:_ROWS] for name, array in join_batches(batches).items()}


def export_for_perf_analyzer(inputs: Arrays, path: Path, has_batch_axis: bool = True) -> None:
    """Write a file for perf_analyzer's --input-data, with one row in each step.

    If Triton's model declares no batch axis, the shapes must include an axis for the row.
    """
    row_axis = [] if has_batch_axis else [1]
    steps = [
        {
            name: {
                "content": array[row].ravel().tolist(),
                "shape": [*row_axis, *array.shape[1:]],
            }
            for name, array in inputs.items()
        }
        for row in range(min(count_rows(inputs), _EXPORTED_ROWS))
    ]
    with replacing_file(path) as draft:
        draft.write_text(json.dumps({"data": steps}))
