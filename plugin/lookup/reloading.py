"""A background thread that reloads this process's tables when they cannot follow their logs."""

import threading
import time
import weakref
from typing import Protocol

_POLL_SECONDS = 0.2


class Reloadable(Protocol):
    def reload_if_stalled(self) -> None: ...


_tables = weakref.WeakValueDictionary[int, Reloadable]()
_thread: threading.Thread | None = None


def watch(table: Reloadable) -> None:
    """Call the table's `reload_if_stalled` regularly, for as long as something else holds it."""
    global _thread
    _tables[id(table)] = table
    if _thread is None or not _thread.is_alive():  # A forked child starts without the thread.
        _thread = threading.Thread(target=_run, name="hotrow-reload", daemon=True)
        _thread.start()


def _check_tables() -> None:
    # This is a copy of the references, so other threads may add tables during the loop.
    for reference in _tables.valuerefs():
        if (table := reference()) is not None:
            table.reload_if_stalled()


def _run() -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        _check_tables()
