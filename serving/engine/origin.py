"""Records which engines this user built on this machine.

An engine contains code, so one from elsewhere runs only if the user trusts it. Each engine built
here gets an empty marker file that is named by its SHA-256. The markers are outside the bundle,
so that whoever made the bundle cannot forge them.
"""

import os
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.trust import how_to_grant
from hotrow.common.errors import HotrowError, warn
from hotrow.serving.engine.record import EngineRecord, plan_path, read_engine_record


def _marker_path(record: EngineRecord) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(state, "hotrow", "engines", record.checksum)


def note_built_here(record: EngineRecord) -> None:
    marker = _marker_path(record)
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    except OSError as error:
        warn(f"{marker}: cannot write: {error.strerror}; to run this engine, pass --trust-engine")


def read_trusted_engine(bundle: Bundle) -> EngineRecord:
    """Return the engine's record, or fail unless the engine was built here or is trusted."""
    record = read_engine_record(bundle)
    if "engine" not in bundle.trust and not os.access(_marker_path(record), os.F_OK):
        raise HotrowError(
            f"{plan_path(bundle)} was not built here, and an engine is code; run "
            f"`hotrow engine`, or if you trust its maker, {how_to_grant('engine')}"
        )
    return record
