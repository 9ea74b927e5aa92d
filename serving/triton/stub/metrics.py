"""Puts the meters of this process's tables on Triton's metrics port.

plugin/triton/publisher.cpp does the same for tables inside Triton's own process.
"""

import contextlib
import os
import random
import threading
import time
from collections.abc import Sequence
from typing import Any

import triton_python_backend_utils as triton

from hotrow.plugin import _native
from hotrow.plugin.lookup.staging import stay_on_device
from hotrow.plugin.lookup.table import Table

_INTERVAL_SECONDS = 1.0
_MOST_OBSERVATIONS = 100
_Key = tuple[str, frozenset[tuple[str, str]]]


class TableMetrics:
    """`labels` must be this instance's alone.

    Triton frees a series when any one of its users lets go of it, and the others would then write
    to freed memory inside the server.
    """

    def __init__(self, labels: dict[str, str], tables: Sequence[Table], device: int | None) -> None:
        self._labels = labels
        self._families: dict[str, Any] = {}
        self._series: dict[_Key, Any] = {}
        self._meters: list[_native.Meter] = []
        self._levels: dict[_Key, float] = {}
        for table in tables:
            own = {"table": table.config.name}
            rows = self._find(self._key("hotrow_table_rows", own), "Rows loaded from files")
            rows.set(table.host.row_count)
            self._meters.append(_native.Meter(table.config, table.host))
            if device is not None:
                cache = table.cache(device)
                key = self._key("hotrow_cache_bytes", own | {"gpu": str(device)})
                self._find(key, "GPU memory of the cache").set(cache.plan.total_bytes)
                self._meters.append(_native.Meter(table.config, cache))
        # Publishing to a Triton that has gone blocks for good, and would keep the GPU's memory.
        _native.exit_with_parent()
        self._publish()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_publishing, args=[device], daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()
        # Triton wants each series gone before its family.
        self._series.clear()
        self._families.clear()

    def _key(self, name: str, labels: dict[str, str]) -> _Key:
        return name, frozenset((labels | self._labels).items())

    def _find(self, key: _Key, description: str, bounds: Sequence[float] = ()) -> Any:
        name, labels = key
        if name not in self._families:
            kinds = triton.MetricFamily
            kind = kinds.COUNTER if name.endswith("_total") else kinds.GAUGE
            self._families[name] = kinds(name, description, kinds.HISTOGRAM if bounds else kind)
        if key not in self._series:
            buckets = {"buckets": bounds} if bounds else {}
            self._series[key] = self._families[name].Metric(labels=dict(labels), **buckets)
        return self._series[key]

    def _keep_publishing(self, device: int | None) -> None:
        stay_on_device(device)
        while not self._stopping.wait(_INTERVAL_SECONDS):
            # A failed CUDA context cannot be repaired, so this process makes way for a new one.
            if _native.gpu_fault():
                os._exit(1)
            self._publish()

    def _measurements(self) -> list[_native.Measurement]:
        measurements = []
        for meter in self._meters:
            # The next round sees a failed GPU as a fault, and a table reports its own failures.
            with contextlib.suppress(_native.NativeError):
                measurements += meter.read()
        return measurements

    def _publish(self) -> None:
        """Each change is a round trip to Triton, for which this holds the GIL.

        So what has not changed is left alone, and a busy histogram is sampled.
        """
        levels, measurements = {}, self._measurements()
        observations = sum(each.times for each in measurements if each.bounds)
        share = _MOST_OBSERVATIONS / max(observations, _MOST_OBSERVATIONS)
        for measurement in measurements:
            key, bounds = self._key(measurement.name, dict(measurement.labels)), measurement.bounds
            series = self._find(key, measurement.description, bounds)
            if bounds:
                for _ in range(int(measurement.times * share + random.random())):
                    series.observe(measurement.value)
                    time.sleep(0)  # A request that waits for the GIL gets it now.
            elif not measurement.name.endswith("_total"):
                levels[key] = measurement.value
                if self._levels.get(key) != measurement.value:
                    series.set(measurement.value)
            elif measurement.value:
                series.increment(measurement.value)
        for key in self._levels.keys() - levels.keys():
            del self._series[key]
        self._levels = levels
