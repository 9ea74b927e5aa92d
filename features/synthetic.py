"""Generates a log in Criteo's format. Run it as `python -m hotrow.features.synthetic FILE`."""

import logging
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from hotrow.common.atomic import replacing_file
from hotrow.features.readers.criteo import DENSE_COLUMNS, ID_COLUMNS

# `__name__` is not under `hotrow` when this module runs as a script.
logger = logging.getLogger("hotrow.features.synthetic")

_MISSING_SHARE = 0.1


def write_synthetic_log(path: Path, rows: int = 50_000, seed: int = 0) -> None:
    """Ids follow a power law. Clicks depend on the numbers, the ids and one pair of columns."""
    random = np.random.default_rng(seed)
    columns = {}
    logit = np.full(rows, -1.5)
    for name in DENSE_COLUMNS:
        level, missing = random.normal(size=rows), random.random(rows) < _MISSING_SHARE
        logit += random.normal(0, 0.25) * level * ~missing
        columns[name] = pa.array(np.exp(1.5 + level).astype(np.int64), mask=missing)
    latent_factors = []
    for name, size in zip(
        ID_COLUMNS, np.geomspace(8, 20_000, len(ID_COLUMNS)).astype(int), strict=True
    ):
        ranks, missing = (random.zipf(1.3, rows) - 1) % size, random.random(rows) < _MISSING_SHARE
        logit += random.normal(0, 0.25, size)[ranks] * ~missing
        latent_factors.append(random.normal(size=size)[ranks] * ~missing)
        spellings = np.char.mod("%08x", random.integers(2**32, size=size))
        columns[name] = pa.array(spellings[ranks], mask=missing)
    logit += 0.5 * latent_factors[0] * latent_factors[1]
    clicked = random.random(rows) < 1 / (1 + np.exp(-logit))
    with replacing_file(path) as draft:
        arrow_csv.write_csv(
            pa.table({"label": clicked.astype(np.int8), **columns}),
            draft,
            arrow_csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none"),
        )
    logger.info(f"wrote {rows:,} synthetic rows in Criteo's format to {path}")


if __name__ == "__main__":
    write_synthetic_log(Path(sys.argv[1]))
