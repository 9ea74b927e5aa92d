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
from hotrow.serving.scoring.inputs import read_inputs
from hotrow.serving.verify.checks import draw_inputs
from hotrow.text.description import Description
from hotrow.text.files import read_texts
from hotrow.text.samples import sample_inputs

_ROWS = 100_000
_TEXTS = 1024
_EXPORTED_ROWS = 4096
_POWER = 1.05
# A prime beyond any table's size, so that multiplying by it shuffles the rows.
_SHUFFLE = 2654435761


def pick_skewed(random: np.random.Generator, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """A position below each size, by a power law whose hot positions lie scattered."""
    span = (sizes + 1.0) ** (1 - _POWER) - 1
    ranks = ((span * random.random(len(sizes)) + 1) ** (1 / (1 - _POWER))).astype(np.int64) - 1
    return np.asarray(np.minimum(ranks, sizes - 1) * _SHUFFLE % sizes)


def count_rows(inputs: Arrays) -> int:
    return len(next(iter(inputs.values())))


def workload(bundle: Bundle, data: Path | None) -> Arrays:
    """The first rows of `data`, or else rows with skewed keys from the bundle's tables."""
    if text := Description.of(bundle.folder):
        return read_texts(data, text.input_names, _TEXTS) if data else sample_inputs(text)
    if not bundle.manifest.is_batched:
        raise HotrowError(
            f"{bundle.folder}: found a model whose rows cannot be scored apart, expected one that "
            "can be batched"
        )
    if data is None:
        return draw_inputs(bundle, _ROWS, pick_skewed)
    batches: list[Arrays] = []
    for inputs, _ in read_inputs(data, encoding_of(bundle)):
        batches.append(bundle.manifest.conform(inputs))
        if sum(map(count_rows, batches)) >= _ROWS:
            break
    if not sum(map(count_rows, batches)):
        raise HotrowError(f"{data}: found no rows, expected some to send")
    return {name: array[:_ROWS] for name, array in join_batches(batches).items()}


def export_for_perf_analyzer(inputs: Arrays, path: Path, has_batch_axis: bool = True) -> None:
    """Its --input-data, of one row a step. Without a batch axis of Triton's, a step shows ours."""
    steps = [
        {
            name: {
                "content": array[row].ravel().tolist(),
                "shape": [1] * (not has_batch_axis) + list(array.shape[1:]),
            }
            for name, array in inputs.items()
        }
        for row in range(min(count_rows(inputs), _EXPORTED_ROWS))
    ]
    with replacing_file(path) as draft:
        draft.write_text(json.dumps({"data": steps}))
