"""Runs a plain Triton whose tables need Python: those in an outside store, or at a URL.

`python -m hotrow.serving.triton.server.with_tables HPS.json... -- COMMAND...` opens the tables, as
`hotrow serve` would, and keeps their stores running for as long as the command does.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.lookup.table import Table
from hotrow.serving.system.environment import TABLE_OWNER_VARIABLE, prepended
from hotrow.serving.triton.server.process import end_with_parent


def needs_python(config: Path) -> bool:
    return any(table.needs_store or table.url for table in _native.read_config(str(config)))


def _run(configs: list[str], command: list[str]) -> int:
    tables = [Table(table) for config in configs for table in _native.read_config(config)]
    environment = os.environ | prepended(TABLE_OWNER_VARIABLE, os.getpid())
    # In a session of its own, Triton gets Ctrl-C once, through us.
    with subprocess.Popen(
        command, env=environment, start_new_session=True, preexec_fn=end_with_parent()
    ) as triton:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: triton.send_signal(received))
        status = triton.wait()
    tables.clear()
    return status


if __name__ == "__main__":
    separator = sys.argv.index("--")
    try:
        sys.exit(_run(sys.argv[1:separator], sys.argv[separator + 1 :]))
    except (HotrowError, OSError) as error:
        sys.exit(f"error: {error}")
