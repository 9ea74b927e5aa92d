"""Helpers for tests of tables in Redis, RocksDB and Kafka."""

import os
from pathlib import Path

import numpy as np

from hotrow import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.stores.tiered_table import LATEST
from support.tables import DEFAULT, make_case, merge_json

TAG = "hps_et.m.sparse_embedding0"
# Host memory for a few hundred narrow rows.
SMALL_TIER = {"host_cache_bytes_per_table": [5 << 16]}


def with_stores(case, **sections):
    merge_json(case.config, **sections)
    return case


def rocks_case(
    folder, rows=5000, width=16, storage="fp32", host_rows=100, volatile=None, **settings
):
    """A table in RocksDB, with `host_rows` of it in host memory."""
    hash_map = {"type": "hash_map", "num_partitions": 1, "overflow_margin": host_rows}
    return with_stores(
        make_case(folder, rows, width, storage, **settings),
        volatile_db=hash_map | (volatile or {}),
        persistent_db={"type": "rocks_db", "path": "rocksdb"},
    )


def table_config(case):
    return _native.find_table(str(case.config), "m", 0)


def try_lookup(table, keys):
    """The rows, or None if the lookup fails."""
    try:
        return table.lookup(keys)
    except HotrowError:
        return None


def read_directly(store, keys):
    """Look keys up in a `Store` of this process, with no cache in front of it."""
    return read_rows(store.tables[TAG], keys)


def read_rows(table, keys):
    out = np.full((len(keys), table.layout.width), DEFAULT, np.float32)
    with table.reading(LATEST) as view:
        for positions, rows in table.read(np.asarray(keys), view):
            out[positions] = np.frombuffer(b"".join(rows), "<f4").reshape(-1, table.layout.width)
    return out


def store_processes(config):
    """The ids of this process's children that are the store of `config`."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            is_ours = f"PPid:\t{os.getpid()}\n" in (folder / "status").read_text()
            if is_ours and bytes(config) in (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
        except OSError:
            continue
    return found


def hps_partition(key, partitions):
    """HPS's choice of a key's partition, written with plain integers as a reference."""

    def rotated(value, bits):
        return (value >> bits | value << 64 - bits) % 2**64

    key %= 2**64
    key = (key ^ rotated(key, 25) ^ rotated(key, 50)) * 0xA24BAED4963EE407 % 2**64
    key = (key ^ rotated(key, 24) ^ rotated(key, 49)) * 0x9FB21C651E98DF25 % 2**64
    return (key ^ key >> 28) % partitions


def hps_pairs(keys, rows, key_type="<i8"):
    return [
        (np.array(key).astype(key_type).tobytes(), row.tobytes())
        for key, row in zip(keys, rows, strict=True)
    ]
