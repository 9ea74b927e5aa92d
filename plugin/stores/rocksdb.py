"""A RocksDB database in HPS's layout: a column family for each table, with raw keys and rows."""

import itertools
import json
import math
import os
import resource
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from hotrow.bundle.delta import Delta
from hotrow.common.errors import HotrowError, require
from hotrow.hps_config.stores import PersistentDb
from hotrow.plugin.stores.bookmark import Bookmark, BookmarkV1
from hotrow.plugin.stores.layout import Layout
from hotrow.plugin.stores.source import StoredRows
from hotrow.plugin.stores.tier import Answer, LogPosition, Tier, rows_per_chunk
from hotrow.plugin.updates.log import Keys

_BLOCK_CACHE_MEGABYTES = 64
_BLOOM_BITS = 10
# RocksDB can read the newer default format only from version 8.6, and HPS has 6.29.
_HPS_FORMAT_VERSION = 5
_MIN_KEYS_PER_THREAD = 1024
_ROCKSDICT_FILE = "rocksdict-config.json"


class RocksDb:
    """One process at a time can open a database for writing. Others get a snapshot of it."""

    def __init__(self, settings: PersistentDb, path: Path, read_only: bool) -> None:
        self.settings, self.path, self.read_only = settings, path, read_only
        self.rocksdict = require("rocksdict", "stores")
        # rocksdict releases the GIL while it reads, so a batch is divided among threads.
        self.threads = min(settings.num_threads, len(os.sched_getaffinity(0)))
        self.pool = ThreadPoolExecutor(self.threads)
        # RocksDB keeps all its files open, and the usual limit of 1,024 holds only about 64 GB.
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        exists = (path / "CURRENT").exists()
        if read_only and not exists:
            raise self.error("there is no database, and read_only forbids creating one")
        with self.translating_errors():
            # RocksDB opens only if it is given every column family, those of other models too.
            self.families = self.rocksdict.Rdict.list_cf(str(path)) if exists else ["default"]
            if read_only:
                self.root = self._open_through_links()
            else:
                self.root = self._open(str(path), self.rocksdict.AccessType.read_write())

    def error(self, problem: object) -> HotrowError:
        return HotrowError(f"RocksDB at {self.path}: {problem}")

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except HotrowError:
            raise
        except Exception as error:  # rocksdict raises nothing more specific.
            raise self.error(error) from None

    def read_bookmark(self, tag: str) -> Bookmark | BookmarkV1 | None:
        with self.translating_errors():
            text = self.root.get(f"hotrow.{tag}".encode())
            if text is None:
                return None
            is_version_1 = json.loads(text).get("format_version") == 1
        return (BookmarkV1 if is_version_1 else Bookmark).parse(text, f"the bookmark of {tag}")

    def write_bookmark(self, tag: str, bookmark: Bookmark) -> None:
        # RocksDB recovers writes in their order, so after a crash the bookmark is still true.
        with self.translating_errors():
            self.root.put(f"hotrow.{tag}".encode(), bookmark.model_dump_json().encode())

    def create_empty_family(self, tag: str) -> None:
        """Snapshots that other processes have open keep the rows that this deletes."""
        with self.translating_errors():
            if tag in self.families:
                self.root.drop_column_family(tag)
            else:
                self.families.append(tag)
            self.root.create_column_family(tag, self._options())

    def scan(self, layout: Layout) -> Iterator[StoredRows]:
        if layout.tag not in self.families:
            return
        with self.translating_errors():
            items = iter(self.root.get_column_family(layout.tag).items())
            while chunk := list(itertools.islice(items, rows_per_chunk(layout.width))):
                yield chunk

    def _open(self, path: str, access: Any) -> Any:
        families = {name: self._options() for name in self.families}
        return self.rocksdict.Rdict(path, self._options(), families, access)

    def _open_through_links(self) -> Any:
        """rocksdict writes a file into any folder that it opens, which a read-only volume refuses.

        RocksDB opens all its files at once, so the links are not needed afterwards.
        """
        with tempfile.TemporaryDirectory(prefix="hotrow-") as links:
            for file in self.path.absolute().iterdir():
                if file.name != _ROCKSDICT_FILE:
                    Path(links, file.name).symlink_to(file)
            try:
                return self._open(links, self.rocksdict.AccessType.read_only())
            except Exception as error:
                raise self.error(str(error).replace(links, str(self.path))) from None

    def _options(self) -> Any:
        options = self.rocksdict.Options(raw_mode=True)
        options.create_if_missing(not self.read_only)
        options.set_max_open_files(-1)
        options.increase_parallelism(self.settings.num_threads)
        options.optimize_for_point_lookup(_BLOCK_CACHE_MEGABYTES)
        options.set_block_based_table_factory(self._file_options())
        return options

    def _file_options(self) -> Any:
        """The options for point lookups, in a format that HPS can still read."""
        rocksdict, options = self.rocksdict, self.rocksdict.BlockBasedOptions()
        options.set_data_block_index_type(rocksdict.DataBlockIndexType.binary_and_hash())
        options.set_bloom_filter(_BLOOM_BITS, False)
        options.set_block_cache(rocksdict.Cache(_BLOCK_CACHE_MEGABYTES << 20))
        options.set_format_version(_HPS_FORMAT_VERSION)
        options.set_checksum_type(rocksdict.ChecksumType.crc32c())
        return options


class RocksTier(Tier):
    """One table's column family. `bookmark` describes what it holds."""

    def __init__(
        self, database: RocksDb, layout: Layout, bookmark: Bookmark, log: LogPosition
    ) -> None:
        self._database, self._layout, self.bookmark = database, layout, bookmark
        self.version = bookmark.version_of(log)
        with database.translating_errors():
            self.family = database.root.get_column_family(layout.tag)
            first_key = next(self.family.keys(), None)
        if first_key is not None:
            layout.check_stored_key(first_key, f"RocksDB at {database.path}")

    def read(self, keys: Keys, log: LogPosition) -> list[Answer]:
        database = self._database
        per_thread = max(_MIN_KEYS_PER_THREAD, math.ceil(len(keys) / database.threads))
        step = min(database.settings.keys_per_read, per_thread)
        batches = np.split(np.arange(len(keys)), range(step, len(keys), step))
        encoded = (self._layout.encode_keys(keys[batch]) for batch in batches)
        map_batches = database.pool.map if len(batches) > 1 else map
        with database.translating_errors():
            return list(zip(batches, map_batches(self.family.get, encoded), strict=True))

    def accepts_updates(self, log: LogPosition) -> bool:
        return not self._database.read_only

    def write_updates(self, deltas: Iterable[Delta], log: LogPosition) -> None:
        self.update_bookmark(log_id=log.log_id, started_version=log.version, version=self.version)
        for delta in deltas:
            self.write(delta)
        self.update_bookmark(version=log.version)
        self.version = log.version

    def update_bookmark(self, **changes: object) -> None:
        self.bookmark = self.bookmark.model_copy(update=changes)
        self._database.write_bookmark(self._layout.tag, self.bookmark)

    def write(self, delta: Delta) -> None:
        database, layout = self._database, self._layout
        changes: list[tuple[bytes, bytes | None]] = [
            (key, None) for key in layout.encode_keys(delta.deleted)
        ]
        changes += zip(
            layout.encode_keys(delta.keys), layout.encode_rows(delta.vectors), strict=True
        )
        step = database.settings.keys_per_write
        with database.translating_errors():
            # Up to rocksdict 0.3.27, a batch ignores the default family that it is given.
            handle = database.root.get_column_family_handle(layout.tag)
            for first in range(0, len(changes), step):
                batch = database.rocksdict.WriteBatch(raw_mode=True)
                for key, row in changes[first : first + step]:
                    if row is None:
                        batch.delete(key, handle)
                    else:
                        batch.put(key, row, handle)
                database.root.write(batch)
