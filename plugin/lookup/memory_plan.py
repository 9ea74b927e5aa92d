"""Predicts a configuration's memory use, with the same functions that size the allocations."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from hotrow.plugin import _native


@dataclass(frozen=True)
class TablePlan:
    config: _native.TableConfig
    host: _native.TableShape
    cache: _native.CachePlan

    @property
    def gpu_bytes(self) -> dict[int, int]:
        """The bytes on each GPU, summed over the processes that share it."""
        settings = self.config.cache
        partitions = Counter(settings.devices)
        caches = self.cache.total_bytes * settings.processes
        return {gpu: caches + count * self.cache.warm_bytes for gpu, count in partitions.items()}


def plan_memory(path: Path, free_gpu_bytes: int, rows: list[int] | None = None) -> list[TablePlan]:
    """Plan each table in turn.

    `rows` gives the tables' sizes, which are otherwise read from their files. `free_gpu_bytes`
    decides whether an index fits on the GPU.
    """
    plans = []
    for number, as_written in enumerate(_native.read_config(str(path))):
        # The tables of a model are adjacent, and share a budget.
        config = _native.with_cached_share(as_written, (rows or [])[number - as_written.table_id :])
        shape = (
            _native.shape_table(config, rows[number]) if rows else _native.shape_of_files(config)
        )
        cache = _native.plan_cache(config, shape, max(0, free_gpu_bytes))
        plans.append(TablePlan(config, shape, cache))
        free_gpu_bytes -= max(plans[-1].gpu_bytes.values())
    return plans
