"""Reads the rows on which a bundle is verified or calibrated, with any labels that they have."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays, join_batches
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.encoder import encoding_of
from hotrow.serving.scoring.inputs import holds_arrays, read_inputs
from hotrow.serving.verify.quality import Sample

_LABELS = "labels"


def sample_of_arrays(arrays: Arrays, bundle: Bundle, subject: object) -> Sample:
    """An array called "labels" holds the labels, unless the model takes it."""
    if _LABELS not in arrays or any(spec.name == _LABELS for spec in bundle.manifest.inputs):
        return Sample(arrays)
    labels = np.ravel(arrays.pop(_LABELS))
    if labels.dtype.kind not in "biuf" or not np.isin(labels, (0, 1)).all():
        raise HotrowError(f"{subject}: {_LABELS}: expected only the numbers 0 and 1")
    return Sample(arrays, labels)


def read_sample(
    path: Path, bundle: Bundle, enough_rows: float = np.inf, joins: Sequence[Path] = ()
) -> Sample:
    parts, rows = [], 0
    for inputs, labels in read_inputs(path, encoding_of(bundle), joins):
        if holds_arrays(path):
            return sample_of_arrays(inputs, bundle, path)
        parts.append(Sample(inputs, labels))
        rows += min((len(array) for array in inputs.values() if array.ndim), default=0)
        if rows >= enough_rows:
            break
    if not parts:
        raise HotrowError(f"{path}: found no rows to score")
    known = [part.labels for part in parts if part.labels is not None]
    inputs = join_batches([part.inputs for part in parts])
    return Sample(inputs, np.concatenate(known) if len(known) == len(parts) else None)
