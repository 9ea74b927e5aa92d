"""Which engines this user built on this machine. An engine is code, so others need trust.

The notes lie outside any bundle, where its maker cannot write, and are named by the plan's SHA-256.
"""

import os
from pathlib import Path

from hotrow.bundle.bundle import PLAN, Bundle
from hotrow.bundle.trust import how_to_grant
from hotrow.common.errors import HotrowError, warn
from hotrow.serving.engine.record import EngineRecord, read_engine_record


def _note_of(record: EngineRecord) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(state, "hotrow", "engines", record.checksum)


def note_built_here(record: EngineRecord) -> None:
    note = _note_of(record)
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()
    except OSError as error:
        warn(f"{note}: cannot write: {error.strerror}; to run this engine, pass --trust-engine")


def read_trusted_engine(bundle: Bundle) -> EngineRecord:
    """The record of an engine that may be run."""
    record = read_engine_record(bundle)
    if "engine" not in bundle.trust and not os.access(_note_of(record), os.F_OK):
        raise HotrowError(
            f"{bundle.folder / PLAN} was not built here, and an engine is code; run "
            f"`hotrow engine`, or if you trust its maker, {how_to_grant('engine')}"
        )
    return record
