"""RocksDB in HPS's layout: a column family for each table's tag, with raw keys and rows."""

import os
import resource
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from hotrow.bundle.delta import Delta
from hotrow.common.errors import HotrowError, require
from hotrow.hps_config.stores import PersistentDb
from hotrow.plugin.stores.tier import Answer, Layout
from hotrow.plugin.updates.log import Keys

_BLOCK_CACHE_MEGABYTES = 64
_BLOOM_BITS = 10
# RocksDB reads the newer default only from version 8.6, and HPS has 6.29.
_HPS_FORMAT_VERSION = 5
_FEWEST_KEYS = 1024
_LIBRARYS_FILE = "rocksdict-config.json"


class RocksDb:
    def __init__(self, settings: PersistentDb) -> None:
        self.settings, self.library = settings, require("rocksdict", "stores")
        # The library lets go of the interpreter while it reads, so a batch is worth dividing.
        self.threads = min(settings.num_threads, len(os.sched_getaffinity(0)))
        self.pool = ThreadPoolExecutor(self.threads)
        # RocksDB keeps all its files open, and the usual 1,024 hold only about 64 GB.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        with self.explaining():
            # RocksDB opens only if it is told of every family, those of other models too.
            exists = Path(settings.path, "CURRENT").exists()
            self._families = self.library.Rdict.list_cf(settings.path) if exists else ["default"]
            if settings.read_only and not exists:
                raise HotrowError("found no database, expected one since read_only is true")
            if settings.read_only:
                self.root = self._open_through_links()
            else:
                self.root = self._open(settings.path, self.library.AccessType.read_write())

    def _open(self, path: str, access: Any) -> Any:
        families = {name: self._options() for name in self._families}
        return self.library.Rdict(path, self._options(), families, access)

    def _open_through_links(self) -> Any:
        """The library writes a file into any folder that it opens, which a read-only volume
        refuses. RocksDB opens all its files at once, so the links need not outlive this."""
        with tempfile.TemporaryDirectory(prefix="hotrow-") as links:
            for file in Path(self.settings.path).absolute().iterdir():
                if file.name != _LIBRARYS_FILE:
                    Path(links, file.name).symlink_to(file)
            try:
                return self._open(links, self.library.AccessType.read_only())
            except Exception as error:
                raise HotrowError(str(error).replace(links, self.settings.path)) from None

    def _options(self) -> Any:
        options = self.library.Options(raw_mode=True)
        options.create_if_missing(not self.settings.read_only)
        options.set_max_open_files(-1)
        options.increase_parallelism(self.settings.num_threads)
        options.optimize_for_point_lookup(_BLOCK_CACHE_MEGABYTES)
        options.set_block_based_table_factory(self._file_options())
        return options

    def _file_options(self) -> Any:
        """Those for point lookups, in a format that leaves the database readable by HPS."""
        library, options = self.library, self.library.BlockBasedOptions()
        options.set_data_block_index_type(library.DataBlockIndexType.binary_and_hash())
        options.set_bloom_filter(_BLOOM_BITS, False)
        options.set_block_cache(library.Cache(_BLOCK_CACHE_MEGABYTES << 20))
        options.set_format_version(_HPS_FORMAT_VERSION)
        options.set_checksum_type(library.ChecksumType.crc32c())
        return options

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The library raises nothing more specific.
            raise HotrowError(f"RocksDB at {self.settings.path}: {error}") from None

    def family(self, tag: str, may_create: bool) -> Any:
        with self.explaining():
            if tag in self._families:
                return self.root.get_column_family(tag)
            if may_create:
                return self.root.create_column_family(tag, self._options())
        raise HotrowError(
            f"RocksDB at {self.settings.path}: found the column families {self._families}, "
            f"expected {tag}, or table files to fill it from"
        )


class RocksTier:
    def __init__(self, database: RocksDb, layout: Layout, will_be_filled: bool) -> None:
        self._database, self._layout = database, layout
        self._family = database.family(layout.tag, will_be_filled)
        self._bookmark_key = f"hotrow.{layout.tag}".encode()
        with database.explaining():
            first_key = next(self._family.keys(), None)
        if first_key is not None:
            layout.check_stored_key(first_key, f"RocksDB at {database.settings.path}")

    def read(self, keys: Keys) -> list[Answer]:
        database = self._database
        step = min(
            database.settings.keys_per_read, max(_FEWEST_KEYS, -(-len(keys) // database.threads))
        )
        parts = np.split(np.arange(len(keys)), range(step, len(keys), step))
        fields = (self._layout.encode_keys(keys[part]) for part in parts)
        spread = database.pool.map if len(parts) > 1 else map
        with database.explaining():
            return list(zip(parts, spread(self._family.get, fields), strict=True))

    def write(self, delta: Delta) -> None:
        database, layout = self._database, self._layout
        changes: list[tuple[bytes, bytes | None]] = [
            (key, None) for key in layout.encode_keys(delta.deleted)
        ]
        changes += zip(
            layout.encode_keys(delta.keys), layout.encode_rows(delta.vectors), strict=True
        )
        step = database.settings.keys_per_write
        with database.explaining():
            handle = database.root.get_column_family_handle(layout.tag)
            for first in range(0, len(changes), step):
                batch = database.library.WriteBatch(raw_mode=True)
                # Up to rocksdict 0.3.27, a batch ignores the default family that it is given.
                for key, row in changes[first : first + step]:
                    batch.delete(key, handle) if row is None else batch.put(key, row, handle)
                database.root.write(batch)

    def read_bookmark(self) -> bytes | None:
        with self._database.explaining():
            bookmark: bytes | None = self._database.root.get(self._bookmark_key)
        return bookmark

    def write_bookmark(self, bookmark: bytes) -> None:
        # RocksDB recovers writes in their order, so a bookmark never outlives the rows before it.
        with self._database.explaining():
            self._database.root.put(self._bookmark_key, bookmark)
