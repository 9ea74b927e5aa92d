import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

import hotrow
from hotrow.plugin.lookup.table import Table

DEFAULT = -7.5
STORAGES = ["fp32", "fp16", "bf16", "int8", "int4"]
AWKWARD_KEYS = [0, -1, 1, 2**63 - 1, -(2**63), 5, 5 + 2**32, 5 + 2**40, 5 - 2**63, 2**32 - 1]


def model_entry(folder, width, **settings):
    return {
        "model": "m",
        "sparse_files": [str(folder)],
        "embedding_vecsize_per_table": [width],
        "maxnum_catfeature_query_per_table_per_sample": [26],
        "default_value_for_each_table": [DEFAULT],
        "deployed_device_list": [0],
    } | settings


def write_config(path, *models, **top):
    path.write_text(json.dumps({"supportlonglong": True, "models": list(models)} | top))
    return path


def segments(process="self"):
    """The inodes of the table segments that a process maps."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "/memfd:hotrow" in line}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def merge_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def as_stored(vectors, storage):
    """What a storage format makes of float32 rows."""
    if storage in ("int8", "int4"):
        last_code = np.float32(255 if storage == "int8" else 15)
        bias = vectors.min(axis=1, keepdims=True) + np.float32(0)
        step = np.abs(vectors.max(axis=1, keepdims=True) - bias) / last_code
        scale = ((step.view(np.uint32) + 0x1000) >> 13 << 13).view(np.float32)
        codes = np.rint((vectors - bias) / np.where(scale > 0, scale, np.float32(np.inf)))
        return np.abs(codes.clip(0, last_code)) * scale + bias
    dtype = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}[storage]
    return vectors.astype(dtype).astype(np.float32)


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    bits = f"u{found.itemsize}"
    np.testing.assert_array_equal(found.view(bits), expected.view(bits))


def assert_pooled(found, expected, device, atol=1e-4):
    """A GPU may round a sum differently from the host."""
    if device is None:
        assert_same_bits(found, expected)
    else:
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(found, expected, rtol=2e-5, atol=atol)


@dataclass
class Case:
    """A table on disk, and the NumPy reference for it."""

    config: Path
    keys: np.ndarray
    rows: np.ndarray

    def open(self):
        return Table.open(self.config, "m", 0)

    def expected(self, queries):
        order = np.argsort(self.keys)
        at = order[np.searchsorted(self.keys, queries, sorter=order).clip(max=len(order) - 1)]
        return np.where((self.keys[at] == queries)[..., None], self.rows[at], np.float32(DEFAULT))

    def queries(self, shape, seed=1):
        """Stored keys with repeats, and a tenth that differ from one in a single bit."""
        random = np.random.default_rng(seed)
        flips = (random.random(shape) < 0.1).astype(np.int64) << random.integers(64, size=shape)
        return random.choice(self.keys, shape) ^ flips

    def pooled(self, keys, offsets, combiner, weights=None, padding_key=None):
        """Sums in key order and in float32, as the host does."""
        rows, out = self.expected(keys), []
        weights = np.ones(len(keys), np.float32) if weights is None else weights
        for first, last in itertools.pairwise(offsets):
            total, divisor = np.zeros(self.rows.shape[1], np.float32), np.float32(0)
            for i in range(first, last):
                if keys[i] != padding_key:
                    total += weights[i] * rows[i]
                    divisor += weights[i] * weights[i] if combiner == "sqrtn" else weights[i]
            if combiner != "sum":
                divisor = np.sqrt(divisor) if combiner == "sqrtn" else divisor
                total = total / divisor if divisor else np.zeros_like(total)
            out.append(total)
        return np.array(out, np.float32).reshape(-1, self.rows.shape[1])


def make_case(folder, rows=1000, width=16, storage="fp32", keys=None, seed=0, **settings):
    random = np.random.default_rng(seed)
    if keys is None:
        scattered = random.integers(-(2**63), 2**63, rows)
        keys = random.permutation(np.concatenate([AWKWARD_KEYS, scattered])[:rows])
    vectors = random.standard_normal((len(keys), width), np.float32)
    hotrow.write_table(folder / "table", keys, vectors)
    entry = model_entry("table", width, embedding_storage_per_table=[storage], **settings)
    config = write_config(folder / "hps.json", entry)
    return Case(config, np.asarray(keys, np.int64), as_stored(vectors, storage))
