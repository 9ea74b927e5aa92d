"""Puts cache counters on Triton's metrics port. plugin/triton/metrics.cpp does so for engines."""

import contextlib
import os
import threading
from collections.abc import Sequence
from typing import Any

import triton_python_backend_utils as triton

from hotrow.plugin import _native
from hotrow.plugin.lookup.staging import stay_on_device
from hotrow.plugin.lookup.table import Table

_INTERVAL_SECONDS = 1.0
_COUNTERS = {
    "hits": "Keys answered from GPU memory",
    "misses": "Stored keys answered from host memory",
    "absent": "Keys answered with the default row",
    "admissions": "Rows copied into the cache",
    "evictions": "Rows dropped from the cache",
}


class CacheMetrics:
    """`labels` must be this instance's alone.

    Triton frees a series when any one of its users lets go of it, and the others would then write
    to freed memory inside the server.
    """

    def __init__(self, labels: dict[str, str], tables: Sequence[Table], device: int | None) -> None:
        self._families: dict[str, Any] = {}
        self._series: list[Any] = []
        self._counters: list[tuple[Any, dict[str, Any], dict[str, int]]] = []
        for table in tables:
            own = labels | {"table": table.config.name}
            self._add("hotrow_table_rows", "Rows loaded from files", own).set(table.host.row_count)
            if device is not None:
                self._watch(table.cache(device), own | {"gpu": str(device)})
        self._triton, self._stopping = os.getppid(), threading.Event()
        self._thread = threading.Thread(target=self._keep_publishing, args=[device], daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()
        # Triton wants each series gone before its family.
        self._counters.clear()
        self._series.clear()
        self._families.clear()

    def _add(self, name: str, description: str, labels: dict[str, str]) -> Any:
        if name not in self._families:
            kinds = triton.MetricFamily
            kind = kinds.COUNTER if name.endswith("_total") else kinds.GAUGE
            self._families[name] = triton.MetricFamily(name, description, kind)
        self._series.append(self._families[name].Metric(labels=labels))
        return self._series[-1]

    def _watch(self, cache: Any, labels: dict[str, str]) -> None:
        self._add("hotrow_cache_bytes", "GPU memory of the cache", labels).set(
            cache.plan.total_bytes
        )
        series = {
            name: self._add(f"hotrow_cache_{name}_total", description, labels)
            for name, description in _COUNTERS.items()
        }
        self._counters.append((cache, series, dict.fromkeys(series, 0)))

    def _keep_publishing(self, device: int | None) -> None:
        stay_on_device(device)
        while not self._stopping.wait(_INTERVAL_SECONDS):
            # Publishing to a Triton that has gone would block for good, and keep the GPU's memory.
            if os.getppid() != self._triton:
                os._exit(1)
            # A failed CUDA context cannot be repaired, so this process makes way for a new one.
            if _native.gpu_fault():
                os._exit(1)
            self._publish()

    def _publish(self) -> None:
        with contextlib.suppress(_native.DeviceError):  # The next round sees it as a fault.
            for cache, series, published in self._counters:
                counters = cache.counters()
                for name, metric in series.items():
                    if (growth := getattr(counters, name) - published[name]) > 0:
                        metric.increment(growth)
                        published[name] += growth
