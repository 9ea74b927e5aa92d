"""How much memory a configuration will take, by the arithmetic that the core allocates with."""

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
        """By GPU, for all of its processes."""
        settings = self.config.cache
        places = Counter(settings.devices)
        caches = self.cache.total_bytes * settings.processes
        return {gpu: caches + count * self.cache.warm_bytes for gpu, count in places.items()}


def plan_memory(path: Path, free_gpu_bytes: int, rows: list[int] | None = None) -> list[TablePlan]:
    """`rows` stands in for the tables' files. `free_gpu_bytes` decides where an index goes."""
    plans = []
    for number, config in enumerate(_native.read_config(str(path))):
        count = rows[number] if rows else _native.count_table_rows(config)
        cache = _native.plan_cache(config, count, max(0, free_gpu_bytes))
        plans.append(TablePlan(config, _native.shape_table(config, count), cache))
        free_gpu_bytes -= max(plans[-1].gpu_bytes.values())
    return plans
