"""What a table is, apart from the databases that hold copies of it: its files and its log."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from hotrow.plugin import _native
from hotrow.plugin.stores.files import FileTier, TableFiles
from hotrow.plugin.stores.layout import Layout
from hotrow.plugin.stores.log_index import LogIndex
from hotrow.plugin.stores.tier import LogPosition

StoredRows = Sequence[tuple[bytes, bytes]]
"""Keys and rows as a database has them."""


@dataclass(frozen=True)
class TableSource:
    config: _native.TableConfig
    layout: Layout
    files: TableFiles | None
    log: LogIndex

    @classmethod
    def open(cls, config: _native.TableConfig) -> Self:
        files = TableFiles.find(config)
        return cls(config, Layout.of(config), files, LogIndex(config, files))

    @property
    def log_position(self) -> LogPosition:
        return self.log.view.position

    def agrees_with(self, chunks: Iterable[StoredRows]) -> bool:
        """Whether each stored row is the one in the files, or has a key that the log changes.

        If so, rows that HPS or an earlier release left in a database can serve as this table's
        copy, and no second one is needed.
        """
        if self.files is None:
            return False
        file_tier, view = FileTier(self.files), self.log.view
        for chunk in chunks:
            if any(len(key) != self.layout.key_type.itemsize for key, _ in chunk):
                return False
            keys = self.layout.decode_keys([key for key, _ in chunk])
            _, unchanged = view.find(keys)
            ((_, expected),) = file_tier.read(keys[unchanged], view.position)
            if expected != [chunk[position][1] for position in unchanged]:
                return False
        return True
