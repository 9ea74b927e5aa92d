"""Measures what a stream of live updates costs the lookups, and how soon one is served.

The updates come from another process, as those of `hotrow update` do. They give rows the values
that they had, so that every answer can still be checked.
"""

import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from hotrow.benchmarks.lookup.power_law import CACHED_SHARE, Driver, Traffic
from hotrow.benchmarks.measure.report import Result
from hotrow.benchmarks.measure.tables import MODEL, keys_of, values_of, write_config
from hotrow.benchmarks.measure.timing import summarise
from hotrow.bundle.delta import Delta, read_delta, write_delta
from hotrow.bundle.table_files import LOG_FILE
from hotrow.plugin import _native
from hotrow.plugin.lookup.table import Table
from hotrow.plugin.updates.live import LiveTable

_DELTA_ROWS, _DISTINCT_DELTAS, _ROWS_A_SECOND = 100_000, 5, 1_000_000
_SECONDS, _ROUNDS, _WARMING_CALLS = 1.5, 2, 3000
_KEYS_A_CALL = {26_624: 480, 262_144: 50}


def _send(
    config: Path, folders: list[Path], rate: float, seconds: float = _SECONDS
) -> tuple[int, float]:
    """Send deltas at `rate` rows a second. Returns the rows sent and the seconds until served."""
    live = LiveTable(_native.find_table(str(config), MODEL, 0))
    deltas: list[Delta] = [read_delta(folder, live.log.width) for folder in folders]
    started, sent = time.monotonic(), 0
    while sent == 0 or time.monotonic() < started + seconds:
        time.sleep(max(0, started + sent / rate - time.monotonic()))
        delta = deltas[live.log.version % len(deltas)]
        live.update(delta, "benchmark")
        sent += len(delta.keys)
    live.wait_until_served(live.log.version)
    return sent, time.monotonic() - started


def _write_deltas(traffic: Traffic, scratch: Path) -> list[Path]:
    """Keys are drawn from the lookups' distribution, so the hottest rows are in every delta."""
    folders = [scratch / f"delta{number}" for number in range(_DISTINCT_DELTAS)]
    for folder in folders:
        ranks = traffic.draw_ranks(1, 6 * _DELTA_ROWS)[0].cpu().numpy()
        firsts = np.sort(np.unique(ranks, return_index=True)[1])[:_DELTA_ROWS]
        rows = traffic.rows_of(torch.from_numpy(ranks[firsts]))
        write_delta(folder, keys_of(rows).numpy(), values_of(rows).numpy())
    return folders


def live_updates(folder: Path, rows: int) -> Iterator[Result]:
    """Measure updates on the large table, under power-law lookups."""
    config = write_config(
        folder.parent / "updates.json", folder, gpucacheper=CACHED_SHARE, init_ec=False
    )
    traffic = Traffic(rows)
    driver = Driver(traffic, Table.open(config, MODEL, 0).cache(0))
    deltas = _write_deltas(traffic, folder.parent)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        unpaced = pool.submit(_send, config, deltas, float("inf"))
        driver.warm("warm the cache", _WARMING_CALLS)
        sent, seconds = unpaced.result()
        yield Result("updates, as fast as they go", sent / seconds / 1e6, "M rows/s")
        _, seconds = pool.submit(_send, config, deltas, 1, 0).result()
        yield Result(f"an update of {_DELTA_ROWS:,} rows, logged and served", seconds, "s")
        for count, calls in _KEYS_A_CALL.items():
            quiet, busy, rates = [], [], []
            for _ in range(_ROUNDS):
                until = time.monotonic() + _SECONDS
                while time.monotonic() < until:
                    quiet += driver.run(calls, count).times
                sending = pool.submit(_send, config, deltas, 1.05 * _ROWS_A_SECOND)
                while not sending.done():
                    busy += driver.run(calls, count).times
                sent, seconds = sending.result()
                rates.append(sent / seconds)
            before, during = summarise(quiet), summarise(busy)
            yield Result(
                f"power-law keys under updates, {count:,} keys",
                during.p99,
                "us p99",
                before.p99,
                "without",
                details={
                    "M rows/s": min(rates) / 1e6,
                    "p50": during.p50,
                    "p50 without": before.p50,
                },
            )
    (folder / LOG_FILE).unlink()
