"""The record of what a copy of a table holds, which is kept in the database beside its rows."""

from typing import ClassVar, Literal

from hotrow.common.document import Document
from hotrow.plugin.stores.tier import LogPosition

FOREIGN = "foreign"
"""The `content` of rows that another program wrote."""


class BookmarkV1(Document):
    """Written by releases that kept one copy of each table, and overwrote it with new files."""

    format_version: Literal[1]
    files: str
    """Empty unless the rows were filled from files."""
    lineage: int
    version: int

    def version_of(self, log: LogPosition) -> int:
        is_this_log = self.lineage == log.lineage and self.version <= log.version
        return self.version if is_this_log else 0


class Bookmark(Document):
    """RocksDB has one for each table. Redis has one for each partition, in the same hash slot.

    It is written before the rows that it announces, and after the rows that it vouches for. So any
    snapshot or replica of the database holds a bookmark that is true of the rows in it.
    """

    NEWEST_VERSION: ClassVar[int] = 2

    format_version: Literal[2] = 2
    content: str
    """Identifies the files that the rows come from."""
    filled: float = 0
    """The share of the files' rows that a finished fill has written."""
    complete: bool = False
    """Whether every row is here, so that the copy can be read without the files."""
    pinned: bool = False
    """Set if the rows may exist nowhere else. Such a copy is never deleted."""
    log_id: str = ""
    """The update log whose changes have been written over the files' rows, if any."""
    started_version: int = 0
    """No change later than this version has been written."""
    version: int = 0
    """All changes up to this version have been written."""
    partitions: int = 0
    rows: int = 0
    """In Redis, the least number of rows that the partition has unless some were lost."""

    def follows(self, log: LogPosition) -> bool:
        """Whether every update that was written here is in this log."""
        is_this_log = self.log_id == log.log_id and self.started_version <= log.version
        return not self.log_id or is_this_log

    def version_of(self, log: LogPosition) -> int:
        return self.version if self.follows(log) else 0
