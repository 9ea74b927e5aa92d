"""Compares the memory in use with `hotrow config plan`, and measures what reloads leak."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hotrow.benchmarks.measure.process import memory_bytes
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import MODEL, keys_of, write_benchmark_table, write_config
from hotrow.plugin.lookup.memory_plan import plan_memory
from hotrow.plugin.lookup.table import Table

_ROWS, _RELOADS = 2_000_000, 50
_SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "FP16, index on the host": {"embedding_storage_per_table": ["fp16"], "index_placement": "host"},
    "four partitions": {"placement": "partitioned", "deployed_device_list": [0, 0, 0, 0]},
}


def _in_use() -> np.ndarray[Any, Any]:
    """Return the megabytes that this process uses on the host, and that all use on the GPU."""
    resident = memory_bytes(Path("/proc/self/status"), "RssAnon", "RssShmem")
    free, total = torch.cuda.mem_get_info()
    return np.array([resident / 1e6, (total - free) / 1e6])


def _serve(config: Path) -> Table:
    table = Table.open(config, MODEL, 0)
    table.lookup(keys_of(np.arange(100)), 0)
    return table


def memory(scratch: Path) -> Iterator[Result]:
    write_benchmark_table(scratch / "large", _ROWS)
    write_benchmark_table(scratch / "small", _ROWS // 40)
    small = write_config(scratch / "small.json", scratch / "small")
    _serve(small)  # The first use of the GPU loads its code.
    for name, settings in _SETTINGS.items():
        config = write_config(scratch / "large.json", scratch / "large", **settings)
        before = _in_use()
        (plan,) = plan_memory(config, torch.cuda.mem_get_info()[0])
        table = _serve(config)
        taken, planned = _in_use() - before, (plan.host.bytes, plan.gpu_bytes[0])
        for place, found, expected in zip(("host", "GPU"), taken, planned, strict=True):
            yield Result(f"memory on the {place}, {name}", found, "MB", expected / 1e6, "planned")
        del table
    before = _in_use()
    for _ in range(_RELOADS):
        _serve(small)
    for place, grown in zip(("host", "GPU"), _in_use() - before, strict=True):
        yield Result(f"left on the {place} by {_RELOADS} reloads", grown, "MB")
