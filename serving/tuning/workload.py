"""The requests that tuning sends. Uniform keys would miss any cache, and so hide its effect."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.shared_rows import conform_rows, request_of
from hotrow.bundle.signature import Arrays, count_rows, join_batches
from hotrow.common.atomic import replacing_file
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.encoder import encoding_of
from hotrow.graph_surgery.analysis.batching import with_batching_verdict
from hotrow.graph_surgery.analysis.sample_inputs import InputSampler
from hotrow.serving.scoring.inputs import read_inputs
from hotrow.serving.triton.repository.deployment import Ensemble

_ROWS = 100_000
_EXPORTED_ROWS = 4096
_USERS = 200
_POWER = 1.05
# A prime beyond any table's size, so that multiplying by it shuffles the rows.
_SHUFFLE = 2654435761


def pick_skewed(random: np.random.Generator, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Draw a position below each size from a power law, with the hot positions scattered."""
    span = (sizes + 1.0) ** (1 - _POWER) - 1
    ranks = ((span * random.random(len(sizes)) + 1) ** (1 / (1 - _POWER))).astype(np.int64) - 1
    return np.asarray(np.minimum(ranks, sizes - 1) * _SHUFFLE % sizes)


def draw_rows(bundle: Bundle, rows: int) -> Arrays:
    """Make up rows. Each has shared inputs of its own, so requests cut from them differ in user."""
    sampler, shared = InputSampler.for_bundle(bundle), bundle.manifest.shared
    inputs = sampler.draw(rows, pick_skewed)
    if not shared:
        return inputs
    random = np.random.default_rng(0)  # The sampler's own generator starts afresh in each draw.
    users = [sampler.draw(1, lambda _, sizes: pick_skewed(random, sizes)) for _ in range(_USERS)]
    user_of_row = random.integers(_USERS, size=rows)
    return inputs | {n: np.concatenate([user[n] for user in users])[user_of_row] for n in shared}


def cut_into_requests(inputs: Arrays, shared: Sequence[str], rows: int) -> list[Arrays]:
    """Cut whole requests of `rows` rows. Each takes its shared inputs from its first row."""
    total = count_rows(inputs)
    if total < rows:
        raise HotrowError(f"a request needs {rows} rows, but the data has {total}")
    return [request_of(inputs, shared, end - rows, end) for end in range(rows, total + 1, rows)]


def workload(bundle: Bundle, data: Path | None, ensemble: Ensemble | None = None) -> Arrays:
    """Return the first rows of `data`, or else rows with skewed keys from the bundle's tables."""
    if ensemble:
        return ensemble.sample_inputs(data)
    manifest = with_batching_verdict(bundle).manifest
    if not manifest.can_split:
        why = manifest.why_unbatched or "its rows are not known to be independent"
        raise HotrowError(f"{bundle.folder}: cannot tune a model that is not batched: {why}")
    if data is None:
        return draw_rows(bundle, _ROWS)
    batches: list[Arrays] = []
    for inputs, _ in read_inputs(data, encoding_of(bundle)):
        batches.append(conform_rows(manifest, inputs))
        if sum(map(count_rows, batches)) >= _ROWS:
            break
    if not sum(map(count_rows, batches)):
        raise HotrowError(f"{data}: found no rows to send")
    return {name: array[:_ROWS] for name, array in join_batches(batches).items()}


def _write_steps(steps: Iterable[Arrays], path: Path) -> None:
    data = [
        {name: {"content": a.ravel().tolist(), "shape": a.shape} for name, a in step.items()}
        for step in steps
    ]
    with replacing_file(path) as draft:
        draft.write_text(json.dumps({"data": data}))


def export_for_perf_analyzer(inputs: Arrays, path: Path, has_batch_axis: bool = True) -> None:
    """Write a file for perf_analyzer's --input-data, with one row in each step.

    If Triton's model declares no batch axis, the shapes must include an axis for the row.
    """
    rows = range(min(count_rows(inputs), _EXPORTED_ROWS))
    indices = [(row, ...) if has_batch_axis else slice(row, row + 1) for row in rows]
    _write_steps(({name: array[at] for name, array in inputs.items()} for at in indices), path)


def export_requests_for_perf_analyzer(requests: Sequence[Arrays], path: Path) -> None:
    """A model with shared inputs has no batch axis, so each step is a whole request."""
    _write_steps(requests[:_EXPORTED_ROWS], path)
