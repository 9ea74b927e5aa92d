"""Waiting for the processes that have a table loaded. Each posts its status on the table's folder.

plugin/core/updates/follower_status.h explains how.
"""

import time
from collections.abc import Callable
from pathlib import Path

from hotrow.bundle.table_files import LOG_FILE
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native

Status = _native.FollowerStatus

_POLL_SECONDS = 0.002
# The keys are the names in plugin/core/table/obstacle.h.
_EXPLANATIONS = {
    "": "did not catch up in time; one of its processes may be stopped",
    "no room": "has too few spare rows for the next version; it needs a reload, which makes room",
    "shared": "shares this table with another version of the model; it goes on when one unloads",
    "bad log": "cannot follow the log; its own output says why",
    "log missing": "has lost its log; restore the log, or reload the model",
    "log replaced": "cannot follow the log, which has been replaced; it needs a reload",
    "files replaced": "cannot follow the log, which is for newer table files; it needs a reload",
    "failed": "has stopped applying updates; it needs a reload",
}
# With one of these, a server's version number refers to another log than the one on disk.
_OTHER_HISTORY = ("log missing", "log replaced", "files replaced")


class Servers:
    """`timeout` is how many seconds each wait may take. That includes a server's own reload."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self._folder, self._timeout = folder, timeout

    def statuses(self) -> list[Status]:
        return _native.read_statuses(str(self._folder))

    def wait_for_at_least(self, version: int) -> None:
        self._wait(lambda server: server.version >= version and not has_other_history(server))

    def wait_for_exactly(self, version: int) -> None:
        """The caller holds the writer's lock, and `version` is the latest in the log."""
        self._wait(lambda server: server.version == version and not has_other_history(server))

    def wait_for_rewind_to_be_noticed(self, version: int) -> None:
        """Wait until each server that is past `version`, the latest, knows that the log changed.

        Until then, its version number could be mistaken for that of a new update.
        """
        self._wait(lambda server: server.version <= version or has_other_history(server))

    def _wait(self, is_ready: Callable[[Status], bool]) -> None:
        deadline = time.monotonic() + self._timeout
        while unready := [server for server in self.statuses() if not is_ready(server)]:
            if all(map(self._needs_an_operator, unready)) or time.monotonic() > deadline:
                raise HotrowError(
                    f"a running server is at version {unready[0].version}, "
                    f"and {_EXPLANATIONS[unready[0].obstacle]}"
                )
            time.sleep(_POLL_SECONDS)

    def _needs_an_operator(self, server: Status) -> bool:
        if server.obstacle == "log missing":
            return not (self._folder / LOG_FILE).exists()
        return server.obstacle == "bad log"


def has_other_history(server: Status) -> bool:
    return server.obstacle in _OTHER_HISTORY
